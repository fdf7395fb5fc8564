"""Paged decode attention on transformers' static cache.

With a mask, `sdpa` repeats the whole cache for each head of a group, and gives each head to one
block. Here each key is a page, and the page table lists those that the mask allows.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from opkiln.attention import flash_attention_paged

IMPLEMENTATION = "opkiln_decode"
_SDPA = AttentionInterface()["sdpa"]
# For each mask of a step and number of heads in the cache: a page table, and the lengths.
Tables = list[tuple[Tensor, int, Tensor, Tensor]]


def _table_for(mask: Tensor, heads: int, tables: Tables) -> tuple[Tensor, Tensor]:
    """Each head of the cache is a sequence of its own."""
    for known, known_heads, table, lengths in tables:
        if known is mask and known_heads == heads:
            return table, lengths
    allowed = mask.flatten(1).repeat_interleave(heads, 0)
    firsts = torch.arange(0, allowed.numel(), allowed.shape[1], device=mask.device)
    table = allowed.byte().argsort(stable=True, descending=True) + firsts[:, None]
    lengths = allowed.sum(1)
    tables.append((mask, heads, table, lengths))
    return table, lengths


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    page_tables: Tables | None = None,
    **options: Any,
) -> Any:
    batch, heads, size, dim = key.shape
    if (
        page_tables is None
        or attention_mask is None
        or (attention_mask.shape, attention_mask.dtype) != ((batch, 1, 1, size), torch.bool)
        or (query.shape[2], query.dtype) != (1, key.dtype)
        or dim % 8 != 0
        or options.get("dropout")
    ):
        return _SDPA(module, query, key, value, attention_mask, **options)
    out, _ = flash_attention_paged(
        query.reshape(batch * heads, 1, -1, dim),
        key.reshape(-1, 1, 1, dim),
        value.reshape(-1, 1, 1, dim),
        *_table_for(attention_mask, heads, page_tables),
        scale=options.get("scaling"),
    )
    return out.view(batch, 1, -1, dim), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
