"""Attention on empty, unused and bad contents."""

import pytest
import torch

from opkiln import flash_attention_paged
from py_tests.support.attention_reference import check_attention, paged_batch
from py_tests.table.row import assert_same

pytestmark = pytest.mark.sanitize
each_kernel = pytest.mark.parametrize("queries", [1, 2, 40], ids=["one", "decode", "prefill"])


def assert_nan(result, index):
    assert all(tensor[index].isnan().all() for tensor in result)


def assert_empty(result, index):
    assert (result[0][index] == 0).all()
    assert (result[1][index] == -torch.inf).all()


def part(result, index):
    return [tensor[index] for tensor in result]


@each_kernel
@pytest.mark.parametrize("size", [4, 16])
def test_unused_slots_do_not_matter(size, queries, device):
    arguments = paged_batch(queries, [13], device, page=size)
    zeros = {name: arguments[name].nan_to_num(0) for name in ("k_cache", "v_cache")}
    assert_same(flash_attention_paged(**arguments), flash_attention_paged(**arguments | zeros))


@each_kernel
@pytest.mark.parametrize("size", [4, 16])
def test_what_has_left_the_window_does_not_matter(size, queries, device):
    arguments = paged_batch(queries, [300], device, page=size)
    expected = flash_attention_paged(**arguments, window=51)
    page, slot = divmod(300 - queries - 50, size)
    for name in ("k_cache", "v_cache"):
        arguments[name][arguments["page_table"][0, page], :slot] = torch.nan
    arguments["page_table"][0, :page] = -1
    assert_same(flash_attention_paged(**arguments, window=51), expected)


@each_kernel
def test_sequences_without_keys(queries, device):
    arguments = paged_batch(queries, [0, 5, 0], device)
    result = flash_attention_paged(**arguments)
    assert_empty(result, [0, 2])
    check_attention(result, **arguments)
    for name, nothing in (("page_table", arguments["page_table"][:, :0]), ("k_cache", None)):
        changes = {name: nothing}
        if nothing is None:
            changes = dict.fromkeys(("k_cache", "v_cache"), arguments["k_cache"][:0])
        result = flash_attention_paged(**arguments | changes)
        assert_empty(result, [0, 2])
        assert_nan(result, 1)


def test_padding_tokens_and_empty_segments(device):
    arguments = paged_batch([3, 0, 40, 9], [50, 7, 40, 9], device)
    arguments["cu_seqlens_q"].copy_(torch.tensor([1, 3, 3, 43, 43]))
    arguments["q"][43:] = torch.nan
    arguments["seq_lens"][1] = -5  # It has no tokens to spoil.
    result = flash_attention_paged(**arguments)
    assert_empty(result, [0, *range(43, 52)])
    check_attention(result, **arguments)
    no_batch = {name: arguments[name][:0] for name in ("page_table", "seq_lens")}
    no_batch["cu_seqlens_q"] = arguments["cu_seqlens_q"][:1] * 0
    assert_empty(flash_attention_paged(**arguments | no_batch), ...)


def test_causal_mask_aligns_bottom_right(device):
    values = torch.arange(5.0, device=device).view(1, 5, 1, 1).repeat(1, 1, 1, 8)
    table, length = torch.tensor([[0]], device=device), torch.tensor([5], device=device)
    out, lse = flash_attention_paged(values.new_zeros(1, 2, 1, 8), values, values, table, length)
    assert out[0, :, 0, 0].tolist() == pytest.approx([1.5, 2])
    assert lse.exp().flatten().tolist() == pytest.approx([4, 5])


@each_kernel
def test_sums_do_not_overflow_16_bits(queries, device):
    arguments = paged_batch(queries, [4096], device, heads=(1, 1))
    arguments["q"].zero_()
    arguments["v_cache"].fill_(1024)
    assert (flash_attention_paged(**arguments)[0] == 1024).all()


@each_kernel
@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("page_table", (1, 0), -1),
        ("page_table", (1, 43), 2**31 - 1),  # Only the last query sees this page.
        ("page_table", (1, 9), 2**32 + 1),
        ("seq_lens", 1, -1),
        ("seq_lens", 1, 45 * 16 + 1),
        ("seq_lens", 1, 2**32 + 5),
    ],
)
def test_a_bad_index_spoils_its_sequence_alone(name, index, value, queries, device):
    arguments = paged_batch(queries, [90, 43 * 16 + 1, 200], device)
    spoiled = arguments[name].to(torch.int64 if value >= 2**31 else torch.int32, copy=True)
    spoiled[index] = value
    result = flash_attention_paged(**arguments | {name: spoiled})
    assert_nan(result, 1)
    others = {key: arguments[key][::2] for key in ("q", "page_table", "seq_lens")}
    check_attention(part(result, slice(None, None, 2)), **arguments | others)


@pytest.mark.parametrize(
    ("offsets", "undefined", "sound"),
    [
        pytest.param([0, 30, 20, 60], range(20, 30), [], id="decreasing"),
        pytest.param([0, 30, 40, 61], range(40, 60), [0, 1], id="past-the-end"),
        pytest.param([-1, 30, 31, 60], range(30), [1, 2], id="negative"),
        pytest.param([0, 30, 2**40, 60], range(30, 60), [0], id="huge"),
    ],
)
def test_bad_offsets(offsets, undefined, sound, device):
    arguments = paged_batch([20, 20, 20], [1200, 1300, 1400], device, heads=(2, 1), dim=8)
    arguments["cu_seqlens_q"] = torch.tensor(offsets, device=device)
    result = flash_attention_paged(**arguments)
    assert_nan(result, list(undefined))
    assert result[1].isfinite().all(-1).sum() == 60 - len(undefined)
    for i in sound:
        tokens = None, slice(offsets[i], offsets[i + 1])
        alone = {key: arguments[key][i : i + 1] for key in ("page_table", "seq_lens")}
        alone |= {"q": arguments["q"][tokens], "cu_seqlens_q": None}
        check_attention(part(result, tokens), **arguments | alone)


def test_more_queries_than_promised(device):
    arguments = paged_batch([1, 2, 1], [40, 50, 60], device)
    result = flash_attention_paged(**arguments, max_queries=1)
    assert_nan(result, [1, 2])
    assert_same(part(result, [0, 3]), part(flash_attention_paged(**arguments), [0, 3]))
    assert_nan(flash_attention_paged(**arguments, max_queries=0), ...)


@each_kernel
def test_nan_in_a_query_stays_in_its_row(queries, device):
    arguments = paged_batch(queries, [700], device)
    arguments["q"][0, -1, 2, 5] = torch.nan
    out, lse = flash_attention_paged(**arguments)
    assert_nan((out, lse), (0, -1, 2))
    assert out.isnan().sum() == 64
    assert lse.isnan().sum() == 1
