"""flash-attn's functions, against the meaning that its documentation gives them."""

import inspect
import itertools
import sys

import pytest
import torch
from torch.profiler import profile

from opkiln import compat
from opkiln.compat import flash_attn_varlen_func, flash_attn_with_kvcache
from py_tests.table.row import Make, assert_same

each_mask = pytest.mark.parametrize(
    "mask",
    [
        {},
        {"causal": True},
        {"window_size": (4, 0)},
        {"window_size": (3, 2)},
        {"window_size": (3, -1)},
        {"window_size": (-1, 1)},
        {"causal": True, "window_size": (0, 3), "softcap": 2.0, "softmax_scale": 0.7},
    ],
    ids=str,
)


def plain(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, softmax_scale=32**-0.5):
    """For one sequence. Returns [tokens, heads, dim] and [heads, tokens]."""
    k, v = (t.double().repeat_interleave(2, dim=1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * softmax_scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    lead = (torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]).to(q.device)
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = ((lead < -left) & (left >= 0)) | ((lead > right) & (right >= 0))
    scores = scores.masked_fill(hidden, -torch.inf)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)
    return out.float(), scores.logsumexp(-1).float()


def test_signatures():
    assert " ".join(inspect.signature(flash_attn_with_kvcache).parameters) == (
        "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad"
        " block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes"
        " num_splits return_softmax_lse"
    )
    assert " ".join(inspect.signature(flash_attn_varlen_func).parameters) == (
        "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p softmax_scale causal"
        " window_size softcap alibi_slopes deterministic return_attn_probs block_table"
    )


@each_mask
@pytest.mark.parametrize("addressing", ["rows", "cache_batch_idx", "block_table"])
def test_with_kvcache_appends_and_attends(addressing, mask, device):
    make = Make(device)
    caches = [
        make.normal(*(18, 8) if addressing == "block_table" else (6, 24), 2, 32) for _ in "kv"
    ]
    table = {
        "rows": torch.arange(3)[:, None],
        "cache_batch_idx": torch.tensor([[4], [0], [2]]),
        "block_table": torch.randperm(18)[:9].view(3, 3),
    }[addressing].to(device, torch.int32)
    where = {"rows": {}, "cache_batch_idx": {addressing: table[:, 0]}}.get(
        addressing, {addressing: table}
    )
    lengths = torch.tensor([0, 7, 22], dtype=torch.int32, device=device)
    q, k, v = make.normal(3, 2, 4, 32), make.normal(3, 2, 2, 32), make.normal(3, 2, 2, 32)
    before = [cache[table].flatten(1, 2) for cache in caches]
    out, lse = flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=lengths, return_softmax_lse=True, **where, **mask
    )
    for i, length in enumerate([0, 7, 22]):
        both = [
            torch.cat([old[i, :length], new[i]]) for old, new in zip(before, (k, v), strict=True)
        ]
        assert_same([cache[table[i]].flatten(0, 1)[: length + 2] for cache in caches], both)
        torch.testing.assert_close((out[i], lse[i]), plain(q[i], *both, **mask))
    assert lengths.tolist() == [0, 7, 22]


@pytest.mark.parametrize("length", [None, 5])
def test_with_kvcache_takes_one_length_or_none(length, device):
    make = Make(device)
    q, k, v = make.normal(2, 3, 4, 32), make.normal(2, 9, 2, 32), make.normal(2, 9, 2, 32)
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=length, num_splits=1)
    torch.testing.assert_close(out[1], plain(q[1], k[1, :length], v[1, :length])[0])


def test_a_full_cache_is_not_overrun(device):
    make = Make(device)
    caches, new = [make.normal(2, 4, 2, 32) for _ in "kv"], make.normal(2, 1, 2, 32)
    before = caches[0].clone()
    lengths = torch.tensor([4, 1], device=device)
    out = flash_attn_with_kvcache(
        make.normal(2, 1, 4, 32), *caches, new, new, cache_seqlens=lengths
    )
    before[1, 1] = new[1, 0]
    assert_same(caches[0], before)
    assert out.isnan().flatten(1).all(1).tolist() == [True, False]


def test_a_query_without_keys_has_flash_attns_lse(device):
    q, cache = Make(device).normal(1, 1, 4, 32), Make(device).normal(1, 4, 2, 32)
    _, lse = flash_attn_with_kvcache(q, cache, cache, cache_seqlens=0, return_softmax_lse=True)
    assert (lse == torch.inf).all()


@each_mask
@pytest.mark.parametrize("is_paged", [False, True], ids=["packed", "paged"])
def test_varlen(is_paged, mask, device):
    make = Make(device)
    starts = [0, 1, 1, 21, 24], [0, 30, 33, 53, 85]
    q, k, v = make.normal(24, 4, 32), make.normal(85, 2, 32), make.normal(85, 2, 32)
    stored, table = (k, v), None
    if is_paged:
        table = torch.randperm(16, device=device).view(4, 4).int()
        stored = [make.normal(16, 8, 2, 32) for _ in "kv"]
        for i, (first, end) in enumerate(itertools.pairwise(starts[1])):
            keys = torch.arange(end - first, device=device)
            for cache, packed in zip(stored, (k, v), strict=True):
                cache[table[i, keys // 8], keys % 8] = packed[first:end]
    offsets = torch.tensor(starts, dtype=torch.int32, device=device)
    out, lse, _ = flash_attn_varlen_func(
        q, *stored, *offsets, 20, 32, block_table=table, return_attn_probs=True, **mask
    )
    for i in range(4):
        rows, keys = (slice(*bounds[i : i + 2]) for bounds in starts)
        expected = plain(q[rows], k[keys], v[keys], **mask)
        torch.testing.assert_close((out[rows], lse[:, rows]), expected)


def test_standing_in_for_flash_attn_with_the_calls_of_nano_vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", compat)
    import flash_attn

    make = Make("cpu")
    q, k, v = make.normal(20, 4, 32), make.normal(3, 256, 2, 32), make.normal(3, 256, 2, 32)
    table = torch.tensor([[2, 0, -1]]).int()  # It pads a table with -1.
    expected = plain(q, *(each[[2, 0]].flatten(0, 1)[:276] for each in (k, v)), causal=True)[0]
    options = {"softmax_scale": 32**-0.5, "causal": True, "block_table": table}
    queries = {"max_seqlen_q": 20, "cu_seqlens_q": torch.tensor([0, 20]).int()}
    keys = {"max_seqlen_k": 276, "cu_seqlens_k": torch.tensor([0, 276]).int()}
    prefill = flash_attn.flash_attn_varlen_func(q, k, v, **queries, **keys, **options)
    decode = flash_attn.flash_attn_with_kvcache(
        q[-1:].unsqueeze(1), k, v, cache_seqlens=torch.tensor([276]).int(), **options
    )
    torch.testing.assert_close((prefill, decode[0]), (expected, expected[-1:]))


@pytest.mark.parametrize(
    "option",
    [
        {"rotary_cos": torch.ones(4, 8)},
        {"rotary_sin": torch.ones(4, 8)},
        {"cache_leftpad": torch.zeros(1)},
        {"alibi_slopes": torch.ones(4)},
        {"num_splits": 4},
        {"softcap": -1.0},
    ],
    ids=lambda option: next(iter(option)),
)
def test_with_kvcache_raises_before_it_writes(option):
    caches, new = [torch.zeros(1, 4, 2, 32) for _ in "kv"], torch.ones(1, 1, 2, 32)
    with pytest.raises((NotImplementedError, RuntimeError), match=next(iter(option))):
        flash_attn_with_kvcache(new, *caches, new, new, cache_seqlens=0, **option)
    assert not caches[0].any()


@pytest.mark.parametrize("option", [{"dropout_p": 0.1}, {"alibi_slopes": torch.ones(2)}], ids=str)
def test_varlen_refuses_what_it_lacks(option):
    x, offsets = torch.zeros(3, 2, 32), torch.tensor([0, 3])
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        flash_attn_varlen_func(x, x, x, offsets, offsets, 3, 3, **option)


def test_one_query_with_a_window_that_is_open_to_the_right(device):
    make = Make(device)
    q, k, v = make.normal(1, 1, 4, 32), make.normal(1, 200, 2, 32), make.normal(1, 200, 2, 32)
    out = flash_attn_with_kvcache(q, k, v, window_size=(64, -1))
    torch.testing.assert_close(out[0], plain(q[0], k[0, -65:], v[0, -65:])[0])


def test_many_short_sequences_under_a_generous_limit(device):
    make = Make(device)
    q, k, v = make.normal(16000, 4, 32), make.normal(16000, 2, 32), make.normal(16000, 2, 32)
    offsets = torch.arange(0, 16001, 4, dtype=torch.int32, device=device)
    with profile(profile_memory=True, acc_events=True) as recorded:
        out = flash_attn_varlen_func(q, k, v, offsets, offsets, 131072, 131072, causal=True)
    assert max(max(e.cpu_memory_usage, e.device_memory_usage) for e in recorded.events()) < 2**25
    for rows in (slice(0, 4), slice(8000, 8004), slice(-4, None)):
        torch.testing.assert_close(out[rows], plain(q[rows], k[rows], v[rows], causal=True)[0])


@pytest.mark.parametrize("length", [1, 40], ids=["overlapping pages", "pages of one"])
def test_varlen_gives_nan_for_keys_that_do_not_exist(length, device):
    count = 400 // length
    q, k = Make(device).normal(count, 4, 32), Make(device).normal(400, 2, 32)
    offsets = torch.arange(count + 1, device=device)
    out = flash_attn_varlen_func(q, k[:-1], k[:-1], offsets, offsets * length, 1, 40)
    assert out.isnan().flatten(1).all(1).tolist() == [False] * (count - 1) + [True]


@pytest.mark.parametrize("name", "kv")
def test_a_gradient_for_keys_or_values_alone_is_an_error(name, device):
    make = Make(device)
    q, caches = make.normal(1, 2, 4, 32), [make.normal(1, 8, 2, 32) for _ in "kv"]
    new = {each: make.normal(1, 2, 2, 32).requires_grad_(each == name) for each in "kv"}
    offsets, weight = torch.tensor([0, 2], device=device), make.normal(32).requires_grad_()
    for out in (
        flash_attn_with_kvcache(q, *caches, **new, cache_seqlens=0),
        flash_attn_with_kvcache(q, *new.values()),
        flash_attn_varlen_func(q[0], new["k"][0], new["v"][0], offsets, offsets, 2, 2),
    ):
        torch.testing.assert_close(out.view(q.shape)[0], plain(q[0], new["k"][0], new["v"][0])[0])
        with pytest.raises(RuntimeError, match="opkiln::flash_attention_paged is not implemented"):
            (out * weight).sum().backward()
