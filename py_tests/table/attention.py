"""Paged attention and the cache write."""

import torch

from py_tests.support.attention_reference import (
    CACHE_LAYOUTS,
    check_attention,
    paged_batch,
    written,
)
from py_tests.table.row import Operator, assert_same


def _attention(make, batch, keys):
    """Sequences share pages at random."""
    pages = keys // 4 + 7
    return {
        "q": make.normal(batch, 2, 4, 8),
        "k_cache": make.normal(pages, 4, 2, 8),
        "v_cache": make.normal(pages, 4, 2, 8),
        "page_table": make.integers(batch, keys // 4 + 2, high=pages),
        "seq_lens": make.integers(batch, low=keys // 2, high=keys + 1),
    }


def _attention_variants(make):
    where = make.device, make.dtype
    yield paged_batch(0, [5, 9], *where)
    yield paged_batch(1, [300, 0, 17], *where, dim=256) | {"causal": False, "scale": -0.1}
    yield paged_batch(40, [70, 33], *where, dim=80) | {"window": 20, "softcap": 2.0}
    yield paged_batch([1, 50], [90, 400], *where) | {"window": 20, "lookahead": 7}
    yield paged_batch([1, 0, 21, 3], [150, 4, 1100, 2], *where, page=5) | {"max_queries": 30}


def _invalid_caches(make, like):
    cache = make.normal(8, 4, 2, 8)
    yield {"k_cache": cache[0]}, r"k_cache must be \[pages, page_size, kv_heads, dim\]"
    yield {"k_cache": cache, "v_cache": cache[1:]}, "v_cache must have the shape of k_cache"
    yield (
        {"k_cache": cache, "v_cache": cache.half()},
        rf"v_cache must have the dtype of {like} \(float32\), but is float16",
    )
    yield {"v_scale": make.normal(2)}, "v_scale needs a float8_e4m3fn cache"
    yield (
        {"k_cache": make.normal(8, 4, 8, 2).mT, "v_cache": cache},
        "k_cache is never copied, so its last stride must be 1",
    )


def _invalid_attention(make):
    def shaped(heads, *cache):
        q = make.normal(4, 2, heads, cache[-1])
        return {"q": q, "k_cache": make.normal(*cache), "v_cache": make.normal(*cache)}

    ragged = {"q": make.normal(8, 4, 8), "cu_seqlens_q": make.integers(5)}
    yield from _invalid_caches(make, "q")
    yield {"q": ragged["q"]}, r"q must be \[batch, q_len, heads, dim\] without cu_seqlens_q"
    yield {"cu_seqlens_q": make.integers(5)}, r"q must be \[tokens, heads, dim\] with"
    yield {"q": make.normal(4, 2, 4, 8).double()}, "q must be .*float32, but is float64"
    yield {"q": make.normal(4, 2, 4, 16)}, "k_cache must have the head size of q"
    for dim in (0, 12, 520):
        yield shaped(4, 8, 4, 2, dim), "head size must be a multiple of 8 up to 512"
    yield shaped(5, 8, 4, 2, 8), "q's heads must be a multiple of k_cache's, but they are 5 and 2"
    yield shaped(4, 8, 0, 2, 8), "page size and a number of KV heads of at least 1"
    yield shaped(4, 8, 4, 0, 8), "page size and a number of KV heads of at least 1"
    yield {"seq_lens": make.integers(3)}, r"seq_lens must be \[batch\], which begins with 4"
    yield {"seq_lens": make.normal(4)}, "seq_lens must be int32 or int64"
    yield {"page_table": make.integers(4)}, r"page_table must be \[batch, pages\]"
    yield ragged | {"cu_seqlens_q": make.integers(4)}, r"\[batch \+ 1\], which begins with 5"
    yield ragged | {"max_queries": -1}, "max_queries must not be negative"
    yield {"max_queries": 2}, "max_queries needs cu_seqlens_q"
    yield {"gate": make.normal(4, 2, 4)}, "gate must have the shape of q"
    yield {"sinks": make.normal(2)}, "sinks must have one value for each of the 4 heads"
    yield {"window": 0}, "window must be positive, but is 0"
    yield {"window": 3, "causal": False}, "window needs causal=True"
    yield {"lookahead": -1}, "lookahead must not be negative, but is -1"
    yield {"lookahead": 3, "causal": False}, "lookahead needs causal=True"
    yield {"scale": torch.nan}, "scale must be finite"
    yield {"softcap": -1.0}, "softcap must be finite and not negative"
    yield {"q": make.normal(1, 1, 4, 8).expand(4, 2**27, 4, 8)}, r"at most 2\^30, but is 2147483648"


def _new_keys(make, tokens, pages):
    """Slots are distinct, and some lie outside the cache."""
    slots = torch.randperm(tokens + 4 * pages)[:tokens] - tokens // 2
    k, v = (make.normal(tokens, 2, 8) for _ in range(2))
    return {"k": k, "v": v, "slots": slots.to(make.device)}


def _write(make, tokens, pages):
    caches = {name: make.normal(pages, 4, 2, 8) for name in ("k_cache", "v_cache")}
    return caches | _new_keys(make, tokens, pages)


def _check_write(result, k_cache, v_cache, k, v, slots):
    assert_same(result, (written(k_cache, k, slots), written(v_cache, v, slots)))


def _write_variants(make):
    caches = {name: make.normal(5, 3, 1, 7) for name in ("k_cache", "v_cache")}
    slots = torch.tensor([[14, 15, -1], [0, 2**31 - 1, 7]], dtype=torch.int32, device=make.device)
    yield caches | {"k": make.normal(2, 3, 1, 7), "v": make.normal(2, 3, 1, 7), "slots": slots}


def _invalid_sources(make):
    yield {"k": make.normal(4, 3, 8)}, r"k must have the shape of slots .*\(\[4, 2, 8\]\)"
    yield {"v": make.normal(5, 2, 8)}, "v must have the shape of k"
    yield {"v": make.normal(4, 2, 8).half()}, "v must have the dtype of k"
    yield {"slots": make.normal(4)}, "slots must be int32 or int64"


def _invalid_write(make):
    yield from _invalid_caches(make, "k")
    yield from _invalid_sources(make)
    buffer = make.normal(7, 4, 2, 8)
    yield {"k_cache": buffer[1:], "v_cache": buffer[:-1]}, "v_cache must not share elements with"
    yield {"v_cache": buffer[0].expand(6, 4, 2, 8)}, "v_cache is written, so its elements must not"


def _combined(make, tokens, pages, layout="P2NHD"):
    buffer = make.normal(*CACHE_LAYOUTS[layout][0](pages, 4, 2, 8))
    return {"kv_cache": buffer, **_new_keys(make, tokens, pages), "layout": layout}


def _check_combined(result, kv_cache, layout, **new):
    views = CACHE_LAYOUTS[layout][1]
    _check_write(views(*result), *views(kv_cache), **new)


def _invalid_combined(make):
    yield from _invalid_sources(make)
    for layout in ("NHD", "P2NDH", "p2nhd"):
        yield {"layout": layout}, f'layout must name the axes .* but is "{layout}"'
    yield {"layout": "2PNHD"}, r"kv_cache must have the layout 2PNHD, but has shape \[6, 2"
    yield {"layout": "PNH2D", "kv_cache": make.normal(6, 4, 2, 17)}, "K and V side by side"
    yield {"kv_cache": make.normal(6, 1, 4, 2, 8).expand(6, 2, 4, 2, 8)}, "must not share memory"


UNIT_STRIDE = ("misaligned", "padded")
DISTINCT = (*UNIT_STRIDE, "spread")

ROWS = [
    Operator(
        "flash_attention_paged",
        _attention,
        check_attention,
        _invalid_attention,
        _attention_variants,
        layouts=dict.fromkeys(("k_cache", "v_cache"), (*UNIT_STRIDE, "broadcast")),
    ),
    Operator(
        "kv_cache_write",
        _write,
        _check_write,
        _invalid_write,
        _write_variants,
        layouts={"k_cache": UNIT_STRIDE, "v_cache": UNIT_STRIDE, "slots": DISTINCT},
    ),
    Operator(
        "kv_cache_write.combined",
        _combined,
        _check_combined,
        _invalid_combined,
        lambda make: (_combined(make, 9, 5, layout) for layout in CACHE_LAYOUTS),
        layouts={"kv_cache": UNIT_STRIDE, "slots": DISTINCT},
    ),
]
