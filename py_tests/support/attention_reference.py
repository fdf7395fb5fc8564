"""Paged batches to test with, and attention on gathered pages in float64."""

import itertools

import torch

# For each cache layout: the shape of the buffer, and K and V as views of it.
CACHE_LAYOUTS = {
    "2PNHD": (lambda p, n, h, d: (2, p, n, h, d), lambda kv: kv.unbind(0)),
    "2PHND": (lambda p, n, h, d: (2, p, h, n, d), lambda kv: kv.transpose(2, 3).unbind(0)),
    "P2NHD": (lambda p, n, h, d: (p, 2, n, h, d), lambda kv: kv.unbind(1)),
    "P2HND": (lambda p, n, h, d: (p, 2, h, n, d), lambda kv: kv.transpose(2, 3).unbind(1)),
    "PNH2D": (lambda p, n, h, d: (p, n, h, 2 * d), lambda kv: kv.chunk(2, -1)),
    "PHN2D": (lambda p, n, h, d: (p, h, n, 2 * d), lambda kv: kv.transpose(1, 2).chunk(2, -1)),
}


def paged_batch(
    queries, keys, device, dtype=torch.float16, *, heads=(4, 2), dim=64, page=16, layout="2PNHD"
):
    """Arguments with shuffled pages, NaN in every unused slot and -1 in every unused entry.

    `queries` is one number for all sequences, or a list, which makes the batch ragged.
    """
    counts = torch.tensor([-(-length // page) for length in keys])
    pages = int(counts.sum()) + 2
    table = torch.full((len(keys), int(counts.max()) + 1), -1, dtype=torch.int32)
    is_used = torch.arange(table.shape[1]) < counts[:, None]
    table[is_used] = torch.randperm(pages, dtype=torch.int32)[:-2]
    sequence, key = (torch.arange(max(keys)) < torch.tensor(keys)[:, None]).nonzero().T
    places = table[sequence, key // page].long().to(device), (key % page).to(device)

    shape, views = CACHE_LAYOUTS[layout]
    buffer = torch.full(shape(pages, page, heads[1], dim), torch.nan, device=device, dtype=dtype)
    k_cache, v_cache = views(buffer)
    for cache in (k_cache, v_cache):
        cache[places] = torch.randn(len(key), heads[1], dim, device=device).to(dtype)

    is_ragged = isinstance(queries, list)
    tokens = (sum(queries),) if is_ragged else (len(keys), queries)
    arguments = {
        "q": torch.randn(*tokens, heads[0], dim, device=device).to(dtype),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "page_table": table.to(device),
        "seq_lens": torch.tensor(keys, dtype=torch.int32, device=device),
    }
    if is_ragged:
        offsets = [0, *itertools.accumulate(queries)]
        arguments["cu_seqlens_q"] = torch.tensor(offsets, dtype=torch.int32, device=device)
    return arguments


def _exact(q, k_cache, v_cache, table, lengths, later, scale, causal, window, softcap, lookahead):
    """Returns out, lse and the error that each may have. `later` more queries follow these."""
    positions = torch.arange(table.shape[1] * k_cache.shape[1], device=q.device)
    first = lengths[:, None] - later - q.shape[1]
    own = (first + torch.arange(q.shape[1], device=q.device))[..., None]
    visible = (positions < lengths[:, None, None]).expand(-1, q.shape[1], -1)
    if causal:
        visible = visible & (positions <= own + lookahead)
    if window:
        visible = visible & (positions > own - window)
    k, v = (
        cache[table.long().clamp(0, len(cache) - 1)]
        .flatten(1, 2)
        .double()
        .masked_fill(~visible.any(1)[..., None, None], 0)
        for cache in (k_cache, v_cache)
    )
    grouped = q.double().unflatten(2, (k.shape[2], -1))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = torch.einsum("bqhgd,bkhd->bqhgk", grouped, k) * scale
    terms = torch.einsum("bqhgd,bkhd->bqhgk", grouped.abs(), k.abs()) * abs(scale)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    visible = visible[:, :, None, None].expand_as(scores)
    scores = scores.masked_fill(~visible, -torch.inf)
    weights = scores.softmax(-1).masked_fill(~visible, 0)

    def mix(factors, values):
        return torch.einsum("bqhgk,bkhd->bqhgd", factors, values)

    # Scores and sums are float32. Each weight, and the result, is then rounded to q's dtype.
    stored = torch.finfo(q.dtype)
    drift = 2**-23 * (16 + 4 * (weights * terms).sum(-1, keepdim=True))
    bound = (stored.eps + drift) * mix(weights, v.abs())
    least = stored.tiny * stored.eps / 2
    bound += least * (1 + weights.amax(-1, keepdim=True) * mix(visible.double(), v.abs()))
    results = mix(weights, v), scores.logsumexp(-1), bound, drift[..., 0]
    return [result.flatten(2, 3) for result in results]


def check_attention(
    result,
    q,
    k_cache,
    v_cache,
    page_table,
    seq_lens,
    cu_seqlens_q=None,
    *,
    scale=None,
    causal=True,
    window=None,
    softcap=0.0,
    batch_invariant=False,
    max_queries=None,
    lookahead=0,
):
    out, lse = result
    assert (out.shape, out.dtype) == (q.shape, q.dtype)
    assert (lse.shape, lse.dtype) == (q.shape[:-1], torch.float32)
    if cu_seqlens_q is None:
        # Long sequences go a few at a time, to bound the memory.
        step = max(1, 2**16 // max(1, page_table.shape[1] * k_cache.shape[1]))
        pieces = zip(*(t.split(step) for t in (out, lse, q, page_table, seq_lens)), strict=True)
    else:
        offsets = cu_seqlens_q.tolist()
        pieces = [
            (*(t[None, a:b] for t in (out, lse, q)), page_table[None, i], seq_lens[None, i])
            for i, (a, b) in enumerate(itertools.pairwise(offsets))
        ]
        for padding in (slice(offsets[0]), slice(offsets[-1], None)):
            assert (out[padding] == 0).all()
            assert (lse[padding] == -torch.inf).all()

    options = scale, causal, window, softcap, lookahead
    for ours, our_lse, queries, table, lengths in pieces:
        # Rows in stretches, to bound the memory.
        for first in range(0, queries.shape[1] if queries.numel() else 0, 256):
            rows = slice(first, first + 256)
            later = max(0, queries.shape[1] - rows.stop)
            exact, exact_lse, bound, lse_bound = _exact(
                queries[:, rows], k_cache, v_cache, table, lengths, later, *options
            )
            assert ((ours[:, rows] - exact).abs() <= bound).all()
            is_close = (our_lse[:, rows] - exact_lse).abs() <= lse_bound
            assert (is_close | (our_lse[:, rows] == exact_lse)).all()


def written(cache, new, slots):
    """What a cache holds after a write."""
    flat = cache.clone(memory_format=torch.contiguous_format).flatten(0, 1)
    exists = (slots >= 0) & (slots < len(flat))
    flat[slots[exists].long()] = new[exists]
    return flat.view(cache.shape)
