"""Rotary position embedding of [..., heads, dim], where positions has the leading dimensions."""

import torch
from torch import Tensor


def rope(
    input: Tensor, positions: Tensor, frequencies: Tensor, interleaved: bool = False
) -> Tensor:
    """Turns pair i of each head by position * frequencies[i].

    The pair is the elements (2i, 2i + 1) if interleaved, and else (i, i + len(frequencies)).
    """
    return torch.ops.opkiln.rope(input, positions, frequencies, interleaved)


def rope_kv_cache_write(
    k_cache: Tensor,
    v_cache: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    positions: Tensor,
    frequencies: Tensor,
    interleaved: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    epsilon: float = 1e-6,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    normalize_v: bool = False,
) -> Tensor:
    """Returns rope(q), and stores rope(k) and v as kv_cache_write does. For inference."""
    return torch.ops.opkiln.rope_kv_cache_write(
        k_cache,
        v_cache,
        q,
        k,
        v,
        slots,
        positions,
        frequencies,
        interleaved,
        q_norm,
        k_norm,
        epsilon,
        k_scale,
        v_scale,
        normalize_v,
    )
