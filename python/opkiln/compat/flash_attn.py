"""flash-attn's inference functions, with its signatures and results, on opkiln's operators.

An option that opkiln lacks raises NotImplementedError. docs/attention.md lists the differences.
"""

import torch
from torch import Tensor

from opkiln.attention import flash_attention_paged, kv_cache_write


def _refuse(function: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise NotImplementedError(f"opkiln.compat.{function} does not support {name}")


def _mask(function: str, causal: bool, window_size: tuple[int, int]) -> tuple[bool, int | None]:
    left, right = window_size
    if causal or right == 0:
        return True, left + 1 if left >= 0 else None
    if left >= 0 or right > 0:
        raise NotImplementedError(
            f"opkiln.compat.{function} does not support a window_size that lets a query see later"
            f" keys, as {tuple(window_size)} does without causal=True"
        )
    return False, None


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
    causal, window = _mask(name, causal, window_size)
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
            causal=causal,
            window=window,
            softcap=softcap,
            batch_invariant=num_splits == 1,
        )

    if k is not None and v is not None:
        attend(q[:, :0], cache_seqlens)  # No work, but a bad argument raises before the write.
        kv_cache_write(k_cache, v_cache, k, v, _slots(table, page_size, cache_seqlens, k.shape[1]))
        cache_seqlens = cache_seqlens + k.shape[1]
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
    causal, window = _mask(name, causal, window_size)
    if block_table is None:  # Each key is a page of its own.
        k, v = (t[:, None] if t.stride(-1) == 1 else t.contiguous()[:, None] for t in (k, v))
        steps = torch.arange(max_seqlen_k, device=q.device, dtype=cu_seqlens_k.dtype)
        block_table = cu_seqlens_k[:-1, None] + steps
    out, lse = flash_attention_paged(
        q,
        k,
        v,
        block_table,
        cu_seqlens_k.diff(),
        cu_seqlens_q,
        scale=softmax_scale,
        causal=causal,
        window=window,
        softcap=softcap,
        max_queries=max_seqlen_q,
    )
    # Without dropout, flash-attn's third result is empty too.
    return (out, _as_flash_attn(lse), q.new_empty(0)) if return_attn_probs else out
