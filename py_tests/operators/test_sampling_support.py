"""Which tokens may be drawn: cuts, ties, bad rows and hard shapes of rows."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opkiln
from py_tests.support.sampling_reference import check_draw, check_filtered, reference
from py_tests.support.sampling_rows import shaped_rows
from py_tests.table.row import FLOATS, Make, assert_same

INF, NAN = math.inf, math.nan


def drawn(row, device, draws=2000, **settings):
    rows = torch.as_tensor(row).to(device).expand(draws, -1)
    tokens, _ = opkiln.sample_seeded(rows, Make(device).integers(draws), **settings)
    return set(tokens.tolist())


def check_all(logits, **settings):
    check_filtered(opkiln.filter_logits(logits, **settings), logits, **settings)
    check_draw(logits, *opkiln.sample(logits, **settings), **settings)


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [111, 70001])
@pytest.mark.parametrize(
    ("from_probs", "where", "value"),
    [
        (True, 7, NAN),
        (True, -1, -NAN),
        (True, 0, INF),
        (True, 50, -1e-30),
        (True, slice(None), 0.0),
        (False, 7, NAN),
        (False, -1, -NAN),
        (False, 0, INF),
        (False, slice(None), -INF),
    ],
    ids=str,
)
def test_bad_row_affects_only_itself(from_probs, where, value, width, device):
    scores, seed = Make(device).uniform(3, width), Make(device).integers(3)
    settings = {"top_k": 20, "top_p": 0.9, "from_probs": from_probs}
    tokens, logprobs = opkiln.sample_seeded(scores, seed, **settings)
    tokens[1], logprobs[1], scores[1, where] = 0, NAN, value
    assert_same(opkiln.sample_seeded(scores, seed, **settings), (tokens, logprobs))
    if from_probs:
        assert opkiln.top_k_sampling_from_probs(scores, 5)[1] == 0
        assert opkiln.top_p_sampling_from_probs(scores, 0.5)[1] == 0
    else:
        assert opkiln.filter_logits(scores, top_k=5).isnan().sum(dim=1).tolist() == [0, width, 0]


@pytest.mark.parametrize("name", ["temperature", "top_p", "min_p"])
def test_nan_setting_makes_a_bad_row(name, device):
    logits = Make(device).normal(3, 111)
    setting = {name: torch.tensor([0.5, NAN, 0.5], device=device)}
    tokens, logprobs = opkiln.sample(logits, **setting)
    assert tokens[1] == 0
    assert logprobs.isnan().tolist() == [False, True, False]
    assert opkiln.filter_logits(logits, **setting).isnan().sum(dim=1).tolist() == [0, 111, 0]


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 3}, {"top_p": 1 - 2**-24}, {"temperature": 1e30}], ids=str
)
def test_zero_weight_is_never_drawn(settings, device):
    assert drawn([0.0, 1, -0.0], device, from_probs=True, **settings) == {1}
    assert drawn([0, 0.5, 0.4999, 0], device, from_probs=True, **settings) == {1, 2}
    logits = torch.full((248000,), -INF)
    logits[123456] = -5
    assert drawn(logits, device, draws=32, **settings) == {123456}


@pytest.mark.parametrize("batch", [1, 8])
def test_ties_go_to_the_lower_index(batch, device):
    probs = torch.full((batch, 4), 0.25, device=device)
    tokens = torch.cat([opkiln.top_k_sampling_from_probs(probs, 2) for _ in range(60)])
    assert set(tokens.tolist()) == {0, 1}
    assert drawn([-0.0, 0.0, -0.0, 0.0], device, top_k=2) == {0, 1}


@pytest.mark.parametrize(
    ("top_p", "support"),
    [(1e-45, {1}), (1e-8, {1}), (0.5, {1}), (0.75, {1, 2}), (0.7500001, {0, 1, 2})],
)
def test_top_p_stops_as_soon_as_it_reaches_p(top_p, support, device):
    assert drawn([0.125, 0.5, 0.25, 0.125], device, top_p=top_p, from_probs=True) == support


def test_order_of_the_filters(device):
    row = [8.0, 4, 2, 1, 1]
    assert drawn(row, device, from_probs=True, top_p=0.6) == {0, 1}
    assert drawn(row, device, from_probs=True, top_k=2, top_p=0.6) == {0}
    assert drawn(row, device, from_probs=True, min_p=0.25) == {0, 1, 2}
    assert drawn(row, device, from_probs=True, min_p=0.5, top_p=0.6) == {0, 1}
    assert drawn(row, device, from_probs=True, min_p=0.2, temperature=0.5) == {0, 1}


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.0}, {"temperature": -1.0}, {"top_p": 0.0}, {"top_p": -INF}, {"top_k": 1}],
    ids=str,
)
def test_greedy_is_the_first_largest(settings, device):
    logits = Make(device).normal(6, 50000).round()
    logits[0] = 0
    tokens, logprobs = opkiln.sample(logits, **settings)
    assert torch.equal(tokens, logits.argmax(dim=1))
    assert (logprobs == 0).all()
    check_filtered(opkiln.filter_logits(logits, **settings), logits, **settings)


@pytest.mark.parametrize(
    "settings",
    [{"top_k": k} for k in (0, -1, 3000, 2**40)]
    + [{"top_p": 1.0}, {"top_p": INF}, {"min_p": -1.0}],
    ids=str,
)
def test_settings_that_switch_a_filter_off(settings, device):
    logits, seed = Make(device).normal(40, 3000, scale=30), Make(device).integers(40)
    assert_same(opkiln.filter_logits(logits, **settings), logits)
    assert_same(opkiln.sample_seeded(logits, seed, **settings), opkiln.sample_seeded(logits, seed))


def test_extreme_settings_and_logits(device):
    assert drawn([1.0, 3, 3, 2], device, temperature=1e-44) == {1, 2}
    assert drawn([1.0, 3, 3, 2], device, min_p=7.0) == {1, 2}
    assert drawn([-50.0, -INF, 80], device, temperature=INF) == {0, 2}
    assert drawn([3e38, -3e38, 3e38], device, top_p=0.9) == {0, 2}
    assert drawn([torch.finfo().min] * 3000, device, top_p=0.0005) == {0, 1}


@pytest.mark.parametrize("width", [64, 40000])
def test_searches_end_inside_the_support(width, device):
    steps = torch.randperm(width, dtype=torch.int32)
    best = set(steps.topk(5).indices.tolist())
    adjacent = (steps + torch.tensor(1.0).view(torch.int32)).view(torch.float32)
    denormal = (steps + 1).view(torch.float32)
    for row, from_probs in (
        (adjacent, True),
        (adjacent, False),
        (denormal, True),
        (denormal, False),
    ):
        assert drawn(row, device, 200, top_k=5, from_probs=from_probs) == best
        top_p = float(4.5 * row.double().max() / row.double().sum()) if from_probs else 4.5 / width
        assert drawn(row, device, 200, top_p=top_p, from_probs=from_probs) == best

    three = torch.full((width,), -INF)
    three[[1, 30, width - 1]] = 0.0
    assert drawn(three, device, 200, top_k=10) == {1, 30, width - 1}


def test_top_k_keeps_tokens_too_light_to_be_drawn(device):
    logits = Make(device).normal(4, 30000, scale=1000)
    for k in (7, 5000):
        assert (opkiln.filter_logits(logits, 0.01, k).isfinite().sum(dim=1) == k).all()


# Each leads the search another way: few candidates, crowded bins, or ties only the index settles.
@pytest.mark.parametrize("width", [1536, 1537, 50257, 129280])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_p": 0.9},
        {"top_k": 50, "top_p": 0.8, "temperature": 0.7},
        {"top_k": 1536},
        {"top_k": 1537},
        {"top_k": 20000, "top_p": 0.99, "min_p": 1e-3},
    ],
    ids=str,
)
def test_every_shape_of_row(settings, width, device):
    check_all(shaped_rows(width, device), **settings)


@pytest.mark.racecheck
@pytest.mark.sanitize
@pytest.mark.parametrize(
    "settings",
    [{"top_k": 50}, {"top_k": 900}, {"top_k": 3000, "top_p": 0.9, "min_p": 1e-3}],
    ids=str,
)
def test_every_route_in_a_small_case(settings, device):
    check_all(shaped_rows(32001, device), **settings)


# On Hopper: the largest cluster at three blocks and at one block to a multiprocessor, then none.
@pytest.mark.parametrize("width", [262144, 800001, 1000003])
def test_very_wide_rows(width, device):
    logits = Make(device).normal(2, width, scale=2)
    check_all(logits, top_k=torch.tensor([40, 0], device=device), top_p=0.9)


@given(
    width=st.one_of(st.integers(1, 300), st.integers(300, 20000)),
    dtype=st.sampled_from(FLOATS),
    temperature=st.sampled_from([None, 0.05, 0.8, 3.0]),
    top_k=st.one_of(st.none(), st.integers(1, 200), st.integers(200, 6000)),
    top_p=st.one_of(st.none(), st.floats(0, 1, width=32)),
    min_p=st.sampled_from([None, 1e-4, 0.05, 0.9]),
    seed=st.integers(0, 1000),
)
def test_any_settings(width, dtype, temperature, top_k, top_p, min_p, seed, device):
    torch.manual_seed(seed)
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    logits = shaped_rows(width, device, dtype)
    check_all(logits, **settings)

    probs = (logits - logits.amax(dim=1, keepdim=True)).exp()
    result = opkiln.sample_seeded(
        probs, Make(device).integers(len(probs)), from_probs=True, **settings
    )
    check_draw(probs, *result, from_probs=True, **settings)


def test_cut_from_probabilities_has_no_slack(device):
    probs = Make(device).normal(64, 128256, scale=2).softmax(dim=1)
    tokens, logprobs = opkiln.sample_seeded(
        probs, Make(device).integers(64), top_p=0.9, from_probs=True
    )
    exact = reference(probs, top_p=0.9, from_probs=True)[1].gather(1, tokens[:, None])[:, 0]
    # One token more or less would move these by 5e-6.
    torch.testing.assert_close(logprobs.double(), exact, rtol=0, atol=2e-6)
