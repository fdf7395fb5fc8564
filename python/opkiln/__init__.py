"""PyTorch operators for running and tuning language models.

Importing this package loads libopkiln.so, which defines `torch.ops.opkiln`. The functions here call
those operators, and also take plain numbers for per-row settings.
"""

from opkiln import compat, nn, optim
from opkiln._library import BUILD, library_path
from opkiln._matmul import batched_matmul, matmul
from opkiln.adam import (
    adam_update,
    adam_update_many,
    adam_update_tensor,
    adamw_update,
    adamw_update_tensor,
)
from opkiln.attention import flash_attention_paged, kv_cache_write, kv_cache_write_combined
from opkiln.elementwise import (
    gelu_backward,
    gelu_double_backward,
    gelu_forward,
    relu_backward,
    relu_forward,
    sigmoid_backward,
    sigmoid_forward,
    silu_backward,
    silu_mul,
    vector_add,
    vector_mul,
)
from opkiln.gguf import (
    dequant_gguf_q4k,
    dequant_gguf_q4k_batched,
    gguf_cross_entropy,
    gguf_dequantize,
    gguf_embedding,
    gguf_gated_linear,
    gguf_linear,
    gguf_linear_backward,
    gguf_normed_linear,
    split_q4k,
)
from opkiln.linear_attention import causal_conv1d, gated_delta_rule
from opkiln.lora import lora_add
from opkiln.moe import (
    gguf_expert_linear,
    gguf_expert_linear_backward,
    gguf_experts,
    gguf_moe,
    moe_route,
)
from opkiln.norm import (
    batch_norm_backward,
    batch_norm_forward,
    batch_norm_train,
    batch_norm_train_backward,
    rms_norm,
    rms_norm_add,
    rms_norm_backward,
    rms_norm_residual,
)
from opkiln.pooling import max_pool2d_backward, max_pool2d_forward
from opkiln.rotary import rope, rope_kv_cache_write
from opkiln.sampling import (
    filter_logits,
    sample,
    sample_seeded,
    sample_tokens_seeded,
    top_k_sampling_from_probs,
    top_p_sampling_from_probs,
)
from opkiln.softmax import softmax_backward, softmax_forward

__version__ = BUILD.version

__all__ = [
    "BUILD",
    "adam_update",
    "adam_update_many",
    "adam_update_tensor",
    "adamw_update",
    "adamw_update_tensor",
    "batch_norm_backward",
    "batch_norm_forward",
    "batch_norm_train",
    "batch_norm_train_backward",
    "batched_matmul",
    "causal_conv1d",
    "compat",
    "dequant_gguf_q4k",
    "dequant_gguf_q4k_batched",
    "filter_logits",
    "flash_attention_paged",
    "gated_delta_rule",
    "gelu_backward",
    "gelu_double_backward",
    "gelu_forward",
    "gguf_cross_entropy",
    "gguf_dequantize",
    "gguf_embedding",
    "gguf_expert_linear",
    "gguf_expert_linear_backward",
    "gguf_experts",
    "gguf_gated_linear",
    "gguf_linear",
    "gguf_linear_backward",
    "gguf_moe",
    "gguf_normed_linear",
    "kv_cache_write",
    "kv_cache_write_combined",
    "library_path",
    "lora_add",
    "matmul",
    "max_pool2d_backward",
    "max_pool2d_forward",
    "moe_route",
    "nn",
    "optim",
    "relu_backward",
    "relu_forward",
    "rms_norm",
    "rms_norm_add",
    "rms_norm_backward",
    "rms_norm_residual",
    "rope",
    "rope_kv_cache_write",
    "sample",
    "sample_seeded",
    "sample_tokens_seeded",
    "sigmoid_backward",
    "sigmoid_forward",
    "silu_backward",
    "silu_mul",
    "softmax_backward",
    "softmax_forward",
    "split_q4k",
    "top_k_sampling_from_probs",
    "top_p_sampling_from_probs",
    "vector_add",
    "vector_mul",
]
