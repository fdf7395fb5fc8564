"""flash-attn's inference functions, with its signatures and results, on opkiln's operators.

An option that opkiln lacks raises NotImplementedError. docs/attention.md lists the differences.
"""

from typing import Any

import torch
from torch import Tensor

from opkiln.attention import flash_attention_paged, kv_cache_write

_NO_LIMIT = 2**30


def _refuse(function: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise NotImplementedError(f"opkiln.compat.{function} does not support {name}")


def _mask(causal: bool, window_size: tuple[int, int]) -> dict[str, Any]:
    """A negative side of the window has no limit, and `causal` closes the right one."""
    left, right = window_size
    lookahead = 0 if causal else right if right >= 0 else _NO_LIMIT
    return {"window": left + 1 if left >= 0 else None, "lookahead": lookahead}


def _as_pages(k: Tensor, v: Tensor, starts: Tensor, longest: int) -> tuple[Tensor, Tensor, Tensor]:
    """Packed keys and values as caches, with the table of sequences that begin at `starts`."""
    longest = min(longest, len(k))
    if len(starts) * longest <= k.numel() // 8:  # Each key is a page, and nothing is copied.
        k, v = (t[:, None] if t.stride(-1) == 1 else t.contiguous()[:, None] for t in (k, v))
        return k, v, starts[:, None] + torch.arange(longest, device=k.device, dtype=starts.dtype)
    # That table would outgrow the keys. Instead pages overlap: page i starts at key i.
    size = max(longest, 1)
    k, v = (
        torch.cat([t, t.new_empty(size, *t.shape[1:])]).contiguous().unfold(0, size, 1)[:-1]
        for t in (k, v)
    )
    return k.permute(0, 3, 1, 2), v.permute(0, 3, 1, 2), starts[:, None]


def _slots(table: Tensor, page_size: int, lengths: Tensor, count: int) -> Tensor:
    """Of each sequence's next `count` keys; -1 where the table has no place for one."""
    positions = lengths[:, None].long() + torch.arange(count, device=table.device)
    entries = positions // page_size
    inside = entries.clamp(0, table.shape[1] - 1)
    slots = table.gather(1, inside).long() * page_size + positions % page_size
    return slots.masked_fill(entries != inside, -1)


def _as_flash_attn(lse: Tensor) -> Tensor:
    """Heads come before tokens there, and a query that sees no key has +inf."""
    return lse.masked_fill(lse == -torch.inf, torch.inf).mT.contiguous()


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Appends `k` and `v`, if given, after `cache_seqlens` keys, and attends to the cache."""
    name = "flash_attn_with_kvcache"
    _refuse(
        name,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        cache_leftpad=cache_leftpad,
        alibi_slopes=alibi_slopes,
        **{"num_splits above 1": num_splits if num_splits > 1 else None},
    )
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError(f"opkiln.compat.{name}: new keys need all of k, v and cache_seqlens")
    if block_table is not None and cache_batch_idx is not None:
        raise ValueError(f"opkiln.compat.{name}: give block_table or cache_batch_idx, not both")

    batch, page_size = q.shape[0], k_cache.shape[1]
    if block_table is not None:
        table = block_table
    elif cache_batch_idx is not None:
        table = cache_batch_idx[:, None]
    else:
        table = torch.arange(batch, device=q.device)[:, None]
    if cache_seqlens is None:
        cache_seqlens = table.shape[1] * page_size
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = torch.full((batch,), cache_seqlens, device=q.device)

    def attend(queries: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return flash_attention_paged(
            queries,
            k_cache,
            v_cache,
            table,
            lengths,
            scale=softmax_scale,
            softcap=softcap,
            batch_invariant=num_splits == 1,
            **_mask(causal, window_size),
        )

    if k is not None and v is not None:
        attend(q[:, :0], cache_seqlens)  # No work, but a bad argument raises before the write.
        kv_cache_write(k_cache, v_cache, k, v, _slots(table, page_size, cache_seqlens, k.shape[1]))
        cache_seqlens = cache_seqlens + k.shape[1]
        if torch.is_grad_enabled() and (k.requires_grad or v.requires_grad):
            # A cache carries no gradient. Through q, a backward pass meets attention's error.
            q = q + (k[:0].sum() + v[:0].sum())
    out, lse = attend(q, cache_seqlens)
    return (out, _as_flash_attn(lse)) if return_softmax_lse else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Attention for packed sequences, whose keys are packed too or, with `block_table`, paged."""
    name = "flash_attn_varlen_func"
    _refuse(name, dropout_p=dropout_p or None, alibi_slopes=alibi_slopes)
    lengths = cu_seqlens_k.diff()
    if block_table is None:
        lengths = lengths.masked_fill(cu_seqlens_k[1:] > len(k), -1)  # which gives NaN
        k, v, block_table = _as_pages(k, v, cu_seqlens_k[:-1], max_seqlen_k)
    out, lse = flash_attention_paged(
        q,
        k,
        v,
        block_table,
        lengths,
        cu_seqlens_q,
        scale=softmax_scale,
        softcap=softcap,
        max_queries=max_seqlen_q,
        **_mask(causal, window_size),
    )
    # Without dropout, flash-attn's third result is empty too.
    return (out, _as_flash_attn(lse), q.new_empty(0)) if return_attn_probs else out
