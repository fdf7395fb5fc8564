"""Attention over a paged cache, for inference. Caches are [pages, page_size, kv_heads, dim].

On the CPU they may be float8_e4m3fn, and then hold each key and value over its scale.
"""

import torch
from torch import Tensor


def flash_attention_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float = 0.0,
    batch_invariant: bool = False,
    max_queries: int | None = None,
    lookahead: int = 0,
    gate: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the result and its log-sum-exp.

    `q` is [batch, q_len, heads, dim], or [tokens, heads, dim] with `cu_seqlens_q`. `seq_lens`
    counts each sequence's keys, the new ones included. The result is multiplied by sigmoid(gate).
    `sinks` has a logit for each head, which joins the softmax's denominator.
    """
    return torch.ops.opkiln.flash_attention_paged(
        q,
        k_cache,
        v_cache,
        page_table,
        seq_lens,
        cu_seqlens_q,
        scale=scale,
        causal=causal,
        window=window,
        softcap=softcap,
        batch_invariant=batch_invariant,
        max_queries=max_queries,
        lookahead=lookahead,
        gate=gate,
        sinks=sinks,
        k_scale=k_scale,
        v_scale=v_scale,
    )


def kv_cache_write(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Stores each token at slot page * page_size + offset. Slots out of range are skipped."""
    torch.ops.opkiln.kv_cache_write(
        k_cache, v_cache, k, v, slots=slots, k_scale=k_scale, v_scale=v_scale
    )


def kv_cache_write_combined(
    kv_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    layout: str,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """The same for one buffer that holds both, whose axes `layout` names, such as "P2NHD"."""
    torch.ops.opkiln.kv_cache_write(
        kv_cache, k, v, slots, layout=layout, k_scale=k_scale, v_scale=v_scale
    )
