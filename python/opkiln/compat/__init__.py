"""flash-attn's and FlashInfer's functions, with their signatures, on opkiln's operators."""

from opkiln.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from opkiln.compat.flashinfer import (
    min_p_sampling_from_probs,
    sampling_from_logits,
    sampling_from_probs,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_sampling_from_probs,
)

__all__ = [
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "min_p_sampling_from_probs",
    "sampling_from_logits",
    "sampling_from_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_sampling_from_probs",
]
