"""Attention against float64, over the shapes that select each kernel and each way to share work."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from opkiln import flash_attention_paged
from py_tests.support.attention_reference import CACHE_LAYOUTS, check_attention, paged_batch
from py_tests.support.layouts import misaligned
from py_tests.table.row import FLOATS, assert_same

each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
# Decode, speculative tokens, a prompt, a chunk, nothing, and more queries than keys.
MIXED = [1, 3, 150, 40, 0, 1, 9], [700, 65, 150, 333, 20, 1, 4]


def check(arguments, **options):
    result = flash_attention_paged(**arguments, **options)
    check_attention(result, **arguments, **options)
    return result


@pytest.mark.parametrize("page", [1, 5, 16, 256])
@pytest.mark.parametrize("ratio", [1, 3, 4, 7, 32])
def test_page_sizes_and_head_ratios(page, ratio, device):
    heads = (ratio, 1) if ratio == 32 else (2 * ratio, 2)
    check(paged_batch(*MIXED, device, heads=heads, page=page))
    check(paged_batch(1, [1, 256, 257, 900], device, torch.bfloat16, heads=heads, page=page))


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize("dim", [8, 64, 72, 128, 136, 256])
def test_head_sizes(dim, dtype, device):
    check(paged_batch([1, 2, 70], [300, 65, 200], device, dtype, heads=(2, 1), dim=dim))


@pytest.mark.parametrize("layout", CACHE_LAYOUTS)
def test_cache_layouts(layout, device):
    check(paged_batch(*MIXED, device, heads=(6, 3), layout=layout))


@pytest.mark.sanitize
@each_dtype
def test_misaligned_caches(dtype, device):
    arguments = paged_batch([1, 40], [200, 90], device, dtype, dim=24)
    for name in ("k_cache", "v_cache"):
        check(arguments | {name: misaligned(arguments[name])})


def test_shared_pages(device):
    arguments = paged_batch([1, 30, 2], [200, 170, 129], device)
    arguments["page_table"][1:, :8] = arguments["page_table"][0, :8]
    check(arguments)


@each_dtype
@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"window": 1},
        {"window": 100},
        {"window": 2**40},
        {"softcap": 1.5},
        {"softcap": 1e4, "window": 37},
        {"scale": 0.0},
        {"scale": -0.3},
        {"scale": 3.0},
        {"batch_invariant": True},
    ],
    ids=str,
)
def test_options(options, dtype, device):
    check(paged_batch(*MIXED, device, dtype), **options)


@pytest.mark.parametrize("ratio", [1, 3, 4, 8, 16, 17])
def test_each_side_of_the_switch_to_prefill(ratio, device):
    most = max(1, 16 // ratio)
    for queries in (most, most + 1):
        check(paged_batch(queries, [500, 30], device, heads=(ratio, 1)))


@pytest.mark.parametrize(
    ("queries", "keys", "heads"),
    [
        pytest.param(1, [9000], (4, 1), id="many-parts"),
        pytest.param(1, [40] * 20 + [5000] + [40] * 150, (2, 2), id="one-long-among-many"),
        pytest.param(1, [130, 70], (300, 300), id="more-heads-than-blocks"),
        pytest.param(1, [700, 300], (71, 1), id="group-of-five-bands"),
        pytest.param(20, [5000], (8, 1), id="divided-chunk"),
        pytest.param([1, 30, 1], [3000, 2500, 9], (2, 1), id="both-divided"),
        pytest.param([20, 1] * 150, [25, 7] * 150, (2, 2), id="more-tiles-than-blocks"),
    ],
)
def test_each_way_of_sharing_the_work(queries, keys, heads, device):
    arguments = paged_batch(queries, keys, device, heads=heads, dim=8)
    check(arguments)
    check(arguments, window=1500)


@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize(
    ("queries", "keys", "heads", "dim", "dtype"),
    [
        (1, [700], (8, 2), 128, torch.bfloat16),
        (2, [333, 0, 1, 17], (16, 2), 256, torch.float16),
        (1, [130, 70], (19, 1), 72, torch.float32),
        (1, [90, 200] * 9, (3, 3), 8, torch.float16),
        (1, [90, 200] * 9, (7, 7), 8, torch.float16),
    ],
)
def test_few_short_sequences(queries, keys, heads, dim, dtype, device):
    """On Hopper these go to clusters of each size."""
    arguments = paged_batch(queries, keys, device, dtype, heads=heads, dim=dim)
    check(arguments)
    check(arguments, window=150)


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize(
    ("keys", "heads", "dim", "page", "dtype"),
    [
        pytest.param([1, 0, 16, 77], (2, 2), 64, 16, torch.float16, id="one-block"),
        pytest.param([200, 33], (11, 1), 128, 32, torch.bfloat16, id="wide-group"),
        pytest.param([250], (4, 2), 256, 16, torch.float16, id="four-blocks"),
        pytest.param([1100, 3], (8, 1), 64, 256, torch.bfloat16, id="two-rounds"),
        pytest.param([1000, 0, 129, *[5] * 6], (8, 8), 64, 16, torch.float16, id="eight-rounds"),
        pytest.param([500, 81, 1, 2, 3], (16, 8), 256, 16, torch.bfloat16, id="idle-warps"),
    ],
)
def test_one_query_on_brief_sequences(keys, heads, dim, page, dtype):
    arguments = paged_batch(1, keys, "cuda", dtype, heads=heads, dim=dim, page=page)
    check(arguments)
    check(arguments, window=21)
    check(arguments, window=256, scale=-0.3)


@pytest.mark.cuda
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_long_prompts(dim, dtype):
    check(paged_batch([1500, 1, 700], [1500, 9000, 2900], "cuda", dtype, heads=(16, 4), dim=dim))


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.racecheck
def test_rings_wrap_around():
    check(paged_batch([1, 20], [900, 500], "cuda", heads=(2, 1), dim=128), batch_invariant=True)
    check(paged_batch([1, 17] * 70, [130, 17] * 70, "cuda", heads=(2, 2), dim=8))


@given(st.data())
def test_any_batch(device, choices):
    draw = choices.draw
    keys = draw(st.lists(st.integers(0, 400), min_size=1, max_size=5))
    counts = st.sampled_from([0, 1, 1, 2, 5, 33, 70])
    queries = draw(counts | st.lists(counts, min_size=len(keys), max_size=len(keys)))
    kv_heads, group = draw(st.integers(1, 3)), draw(st.integers(1, 5))
    arguments = paged_batch(
        queries,
        keys,
        device,
        draw(st.sampled_from(FLOATS)),
        heads=(kv_heads * group, kv_heads),
        dim=8 * draw(st.integers(1, 32)),
        page=draw(st.integers(1, 70)),
        layout=draw(st.sampled_from(list(CACHE_LAYOUTS))),
    )
    if draw(st.booleans()):
        arguments = {k: t if t.is_floating_point() else t.long() for k, t in arguments.items()}
    window = draw(st.none() | st.integers(1, 300))
    check(arguments, window=window, causal=window is not None or draw(st.booleans()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("queries", [1, 64])
def test_error_is_within_twice_torchs(queries, dtype, device):
    arguments = paged_batch(queries, [4096], device, dtype, heads=(8, 8), dim=128, page=4096)
    page = arguments["page_table"][0, 0]
    q, k, v = (
        t.transpose(1, 2)
        for t in (
            arguments["q"],
            arguments["k_cache"][page][None],
            arguments["v_cache"][page][None],
        )
    )
    exact = scaled_dot_product_attention(q.double(), k.double(), v.double())
    ours = flash_attention_paged(**arguments, causal=False)[0].transpose(1, 2)
    plain = (q @ k.mT * 128**-0.5).softmax(-1) @ v
    assert (ours - exact).norm() <= 2 * (plain - exact).norm()


@each_dtype
@pytest.mark.parametrize("queries", [1, 50])
def test_huge_scores_pick_the_largest(queries, dtype, device):
    arguments = paged_batch(queries, [600], device, dtype, heads=(1, 1), page=600)
    arguments["q"].fill_(30000)
    k, v = (arguments[name][arguments["page_table"][0, 0]] for name in ("k_cache", "v_cache"))
    k.copy_((torch.arange(600) % 97 * 256).view(600, 1, 1))
    k[333] = 30000
    out, _ = flash_attention_paged(**arguments)
    assert_same(out, v[333].expand_as(out))


@each_dtype
@pytest.mark.parametrize("queries", [1, 4, 30])
def test_batch_invariant_bits(queries, dtype, device):
    counts = [1, queries, 60, *[1] * 40]
    batch = paged_batch(counts, [900, 4500, 60, *[70] * 40], device, dtype, dim=32)
    alone = batch | {
        "q": batch["q"][None, 1 : 1 + queries],
        "page_table": torch.nn.functional.pad(batch["page_table"][1:2], (0, 500)),
        "seq_lens": batch["seq_lens"][1:2],
        "cu_seqlens_q": None,
    }
    among = flash_attention_paged(**batch, batch_invariant=True)
    assert_same([t[None, 1 : 1 + queries] for t in among], check(alone, batch_invariant=True))


@pytest.mark.cuda
@pytest.mark.parametrize("queries", [1, [4096, 1]], ids=["decode", "prefill"])
def test_scratch_memory_is_small(queries):
    arguments = paged_batch(queries, [2**16, 2**16], "cuda", heads=(32, 8), dim=128)
    torch.cuda.reset_peak_memory_stats()
    result = flash_attention_paged(**arguments)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 25 * 2**20
    assert result[0].isfinite().all()


@each_dtype
@pytest.mark.parametrize("window", [None, 1, 100])
@pytest.mark.parametrize("lookahead", [1, 70, 2**40])
def test_lookahead(lookahead, window, dtype, device):
    check(paged_batch(*MIXED, device, dtype), window=window, lookahead=lookahead)
    check(paged_batch(3, [2, 900], device, dtype), window=window, lookahead=lookahead)


@pytest.mark.parametrize("queries", [1, [1, 70]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_output_gate(queries, dtype, device):
    arguments = paged_batch(queries, [300, 90], device, dtype, dim=256)
    q = arguments["q"]
    gate = (5 * torch.randn(*q.shape[:-1], 2, 256)).to(q)[..., 1, :]  # As it lies beside Q.
    out, lse = flash_attention_paged(**arguments)
    expected = (out.double() * gate.double().sigmoid()).to(dtype), lse
    torch.testing.assert_close(flash_attention_paged(**arguments, gate=gate), expected)


@pytest.mark.parametrize("keys", [300, 30000])
@pytest.mark.parametrize("queries", [1, [1, 70, 2], [70, 1, 2]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_sink_counts_once_however_the_keys_are_split(queries, keys, dtype, device):
    arguments = paged_batch(queries, [keys, 90, 0], device, dtype)
    sinks = torch.tensor([8.0, -1, 200, -torch.inf], device=device)
    out, lse = flash_attention_paged(**arguments)
    check_attention((out, lse), **arguments)
    total = torch.logaddexp(lse.double(), sinks.double())
    expected = (out * (lse - total).exp().nan_to_num()[..., None]).to(dtype), total.float()
    torch.testing.assert_close(flash_attention_paged(**arguments, sinks=sinks), expected)
