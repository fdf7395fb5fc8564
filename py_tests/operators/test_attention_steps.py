"""Decode steps that write the cache and attend: eager, compiled and captured."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import profile

import opkiln
from py_tests.support.attention_reference import (
    CACHE_LAYOUTS,
    check_attention,
    paged_batch,
    written,
)
from py_tests.table.row import Make, assert_same


@pytest.mark.whole_program
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("layout", [None, "P2HND", "PNH2D"])
def test_compiled_step_writes_in_place(layout, dynamic, device):
    shape, views = CACHE_LAYOUTS[layout or "2PNHD"]

    def step(buffers, qkv, slots, table, lengths):
        q, k, v = (qkv * 0.5).split([4, 2, 2], dim=2)
        if layout:
            opkiln.kv_cache_write_combined(*buffers, k, v, slots, layout)
        else:
            opkiln.kv_cache_write(*buffers, k, v, slots)
        caches = views(*buffers) if layout else buffers
        return opkiln.flash_attention_paged(q, *caches, table, lengths + 1)[0] * 2

    make = Make(device)
    whole = make.normal(*shape(4000, 16, 2, 32))
    eager = [whole] if layout else [half.clone() for half in whole]
    ours = [buffer.clone() for buffer in eager]
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    table = torch.randperm(4000, device=device)[:15].view(3, 5)
    for lengths in torch.tensor([[0, 15, 40], [1, 16, 41], [2, 17, 42]], device=device):
        slots = table.gather(1, lengths[:, None] // 16) * 16 + lengths[:, None] % 16
        inputs = make.normal(3, 1, 8, 32), slots, table, lengths.clone()
        assert_same(compiled(ours, *inputs), step(eager, *inputs))
        assert_same(ours, eager)

    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        compiled(ours, *inputs)
        largest = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    else:
        with profile(profile_memory=True, acc_events=True) as recorded:
            compiled(ours, *inputs)
        largest = max(event.cpu_memory_usage for event in recorded.events())
    assert 0 < largest < whole.nbytes / 8


@pytest.mark.parametrize("layout", CACHE_LAYOUTS)
def test_write_through_views_of_one_buffer(layout, device):
    shape, views = CACHE_LAYOUTS[layout]
    make = Make(device, torch.bfloat16)
    caches = views(make.normal(*shape(9, 5, 3, 16)))
    new, slots = make.normal(2, 20, 3, 16), torch.randperm(45, device=device)[:20]
    expected = [written(cache, values, slots) for cache, values in zip(caches, new, strict=True)]
    opkiln.kv_cache_write(*caches, *new, slots)
    assert_same(caches, expected)


def test_moving_keys_within_the_cache(device):
    caches = [Make(device).normal(300, 4, 2, 8) for _ in range(2)]
    sources = [cache.flatten(0, 1)[:-1] for cache in caches]
    slots = torch.arange(1, 1200, device=device)
    expected = [written(*pair, slots) for pair in zip(caches, sources, strict=True)]
    opkiln.kv_cache_write(*caches, *sources, slots)
    assert_same(caches, expected)


@given(st.data())
def test_caches_are_refused_exactly_if_they_share_elements(choices):
    shape = [choices.draw(st.integers(1, 3)) for _ in range(4)]
    buffer, caches, places = torch.zeros(999), [], []
    for _ in range(2):
        strides = [*(choices.draw(st.integers(0, 60)) for _ in range(3)), 1]
        view = shape, strides, choices.draw(st.integers(0, 60))
        caches.append(buffer.as_strided(*view))
        places += torch.arange(999).as_strided(*view).flatten().tolist()
    new = torch.ones(1, *shape[2:])
    if len(set(places)) == len(places):
        opkiln.kv_cache_write(*caches, new, new, torch.tensor([0]))
        assert buffer.sum() == 2 * new.numel()
    else:
        with pytest.raises(RuntimeError, match="must not share"):
            opkiln.kv_cache_write(*caches, new, new, torch.tensor([0]))
        assert not buffer.any()


def test_backward_names_the_operator(device):
    arguments = paged_batch(1, [9], device)
    arguments["q"].requires_grad_()
    with pytest.raises(RuntimeError, match="opkiln::flash_attention_paged is not implemented"):
        opkiln.flash_attention_paged(**arguments)[0].sum().backward()


@pytest.mark.cuda
@pytest.mark.parametrize("queries", [1, [1, 59]], ids=["decode", "ragged"])
def test_replay_follows_the_lengths(queries):
    arguments = paged_batch(queries, [3000, 3000], "cuda")
    arguments["seq_lens"].fill_(5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = opkiln.flash_attention_paged(**arguments)
    for lengths, offsets in itertools.product(([0, 300], [3000, 1]), ([0, 1, 2], [0, 50, 60])):
        arguments["seq_lens"].copy_(torch.tensor(lengths))
        if "cu_seqlens_q" in arguments:
            arguments["cu_seqlens_q"].copy_(torch.tensor(offsets))
        graph.replay()
        assert_same(result, opkiln.flash_attention_paged(**arguments))
        check_attention(result, **arguments)


@pytest.mark.cuda
@pytest.mark.parametrize("keys", [500, 2000, 5000])
def test_a_step_sees_what_the_kernel_before_it_wrote(keys):
    """Here that is the lengths and the table, with no other kernel in between."""
    arguments = paged_batch(1, [keys] * 4, "cuda")
    width = arguments["page_table"].shape[1]
    # Indices pass for float32, so that the cache write can store them.
    stored = [torch.zeros(1, 1, 4, width, device="cuda") for _ in range(2)]
    arguments["seq_lens"] = stored[0].view(torch.int32)[0, 0, :, 0]
    table, arguments["page_table"] = arguments["page_table"], stored[1].view(torch.int32)[0, 0]
    slot = torch.zeros(1, dtype=torch.int64, device="cuda")
    steps = [
        (Make("cuda").integers(4, width, high=keys + 1).int(), table.roll(step, 0))
        for step in range(50)
    ]

    def run(pause):
        for indices in steps:
            opkiln.kv_cache_write(*stored, *(t.view(torch.float32)[None] for t in indices), slot)
            pause()
            yield opkiln.flash_attention_paged(**arguments)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = list(run(lambda: None))
    graph.replay()
    assert_same(results, list(run(torch.cuda.synchronize)))
