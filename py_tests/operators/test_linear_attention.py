"""The gated delta net's operators over long sequences, in pieces, and with bad contents."""

import itertools

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

import opkiln
from py_tests.support.recurrence_reference import assert_near, delta_inputs, delta_step
from py_tests.table import OPERATORS
from py_tests.table.linear_attention import (
    FLOAT32_TOLERANCE,
    as_in_qwen,
    conv_arguments,
    delta_arguments,
    with_moves,
)
from py_tests.table.row import FLOATS, Make, assert_same

CONV, DELTA = OPERATORS["causal_conv1d"], OPERATORS["gated_delta_rule"]
TOKENS = ("x", "q", "k", "v", "g", "beta", "z")
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
each_of_the_two = pytest.mark.parametrize("row", [CONV, DELTA], ids=lambda row: row.name)


def ragged(row, make, lengths):
    if row is CONV:
        return conv_arguments(make, lengths, 260, is_ragged=True)
    return as_in_qwen(make, delta_arguments(make, lengths, (2, 4), (128, 128), is_ragged=True))


@pytest.mark.whole_program
def test_32768_tokens_with_each_strength_of_decay(device):
    """One head for each: none, 1 - 1e-5, 1 - 1e-2, near 0, exactly 0, and any of those."""
    length, rates = 32768, torch.tensor([0, 1e-5, 1e-2, 30, torch.inf])
    g = -torch.cat([rates.expand(length, -1), rates[torch.randint(5, (length, 1))]], 1)
    # These values are exact in every dtype, so one reference serves them all.
    given = delta_arguments(Make("cpu", torch.bfloat16), [length], (1, 6), (128, 128))
    given = {name: given[name].half().bfloat16() for name in ("q", "k", "v", "beta")}
    given |= {"g": g[None], "l2_norm": True}
    state, results = torch.zeros(6, 128, 128, dtype=torch.float64), []
    for token in zip(*(each[0] for each in delta_inputs(**given)), strict=True):
        state, result = delta_step(state, *token)
        results.append(result)
    exact = torch.stack(results)

    for dtype in FLOATS:
        inputs = {name: given[name].to(device, dtype) for name in ("q", "k", "v", "beta")}
        pool, slots = (
            torch.zeros(1, 6, 128, 128, device=device),
            torch.zeros(1, device=device).int(),
        )
        out = opkiln.gated_delta_rule(
            pool, **inputs, g=g[None].to(device), slots=slots, l2_norm=True
        )
        rounding = max(torch.finfo(dtype).eps, FLOAT32_TOLERANCE)
        for head in range(6):
            assert_near(out[0, :, head].cpu(), exact[:, head], 1, 2 * rounding)
            assert_near(pool[0, head].cpu(), state[head], 2, rounding)


@each_dtype
@each_of_the_two
def test_one_piece_uneven_pieces_and_single_tokens_agree(row, dtype, device):
    arguments = ragged(row, Make(device, dtype), [150])
    row.check(row.run(arguments), **arguments)
    for cuts in ([0, 1, 40, 42, 107, 116, 150], range(151)):
        state, results = arguments["state"].clone(), []
        for first, end in itertools.pairwise(cuts):
            piece = {name: arguments[name][None, first:end] for name in TOKENS if name in arguments}
            results.append(row.op(**arguments | piece | {"state": state, "cu_seqlens": None})[0])
        row.check((state, torch.cat(results)), **arguments)


def test_the_delta_rule_is_that_of_transformers(device):
    arguments = delta_arguments(Make(device), [90, 90], (2, 6), (32, 16)) | {"l2_norm": True}
    state, out = DELTA.run(arguments)
    q, k = (arguments[name].repeat_interleave(3, 2) for name in "qk")
    theirs = torch_chunk_gated_delta_rule(
        q,
        k,
        arguments["v"],
        g=arguments["g"],
        beta=arguments["beta"],
        initial_state=arguments["state"][arguments["slots"]].mT,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    torch.testing.assert_close((out, state[arguments["slots"]].mT), tuple(theirs))


@pytest.mark.sanitize
@pytest.mark.racecheck
@each_of_the_two
def test_a_mixed_batch_with_padding_and_bad_slots(row, device):
    lengths = [1, 40, 1, 100, 12, 1, 33, 3, 20, 20]
    arguments = with_moves(ragged(row, Make(device, torch.bfloat16), lengths), lengths)
    arguments["slots"][[0, 1, 2, 4]] = torch.tensor([-1, -1, 2**32, -2], device=device)
    arguments["initial_slots"][5] = 31
    arguments["checkpoints"][8] = torch.tensor([30, 21], device=device)
    arguments["cu_seqlens"][-1] -= 5
    state, out = result = row.run(arguments)
    row.check(result, **arguments)
    status = [
        (part == 0).all() + 2 * part.isnan().all() for part in out.split([*lengths[:-1], 15, 5])
    ]
    assert status == [1, 1, 2, 0, 2, 2, 0, 0, 2, 0, 1]
    assert state.isfinite().all()


@pytest.mark.sanitize
@each_of_the_two
def test_bad_offsets_and_nan_stay_in_their_own_sequences(row, device):
    arguments = ragged(row, Make(device, torch.bfloat16), [20, 30, 1, 40, 10])
    state, clean = row.run(arguments)
    arguments["cu_seqlens"][-1] = 2**31 + 5
    for name in set(TOKENS) & set(arguments):
        arguments[name][[20, 49]] = torch.nan
    spoiled_state, out = row.run(arguments)
    assert out[[20, 49]].isnan().all()
    assert out[91:].isnan().all()
    assert_same((out[:20], out[50:91]), (clean[:20], clean[50:91]))
    slots = arguments["slots"]
    assert_same(spoiled_state[slots[[0, 2, 3]]], state[slots[[0, 2, 3]]])
    assert_same(spoiled_state[slots[4]], arguments["state"][slots[4]])


@each_of_the_two
def test_a_fresh_slot_is_never_read(row, device):
    arguments = ragged(row, Make(device, torch.float16), [1, 50])
    fresh = arguments | {"initial_slots": torch.full_like(arguments["slots"], -1)}
    state, out = row.run(fresh | {"state": arguments["state"] * torch.nan})
    zeros, expected = row.run(arguments | {"state": torch.zeros_like(state)})
    assert_same((state[arguments["slots"]], out), (zeros[arguments["slots"]], expected))


@pytest.mark.cuda
def test_more_prompts_than_the_card_has_blocks_for():
    lengths = torch.randint(1, 45, (150,)).tolist()
    make = Make("cuda", torch.bfloat16)
    arguments = delta_arguments(make, lengths, (4, 16), (32, 128), is_ragged=True)
    for each in (arguments, with_moves(as_in_qwen(make, arguments), lengths)):
        DELTA.check(DELTA.run(each), **each)


@pytest.mark.cuda
def test_a_slot_past_2_to_the_32_elements():
    arguments = delta_arguments(Make("cuda", torch.bfloat16), [1, 40], (1, 1), (128, 128), True)
    pool = torch.empty(2**18 + 7, 1, 128, 128, device="cuda")
    pool[2**18 :] = arguments["state"]
    out = DELTA.op(**arguments | {"state": pool, "slots": arguments["slots"] + 2**18})
    DELTA.check((pool[2**18 :], out), **arguments)
