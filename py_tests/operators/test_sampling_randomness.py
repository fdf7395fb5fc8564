"""How often each token is drawn, and what a draw depends on."""

import math

import pytest
import torch

import opkiln
from py_tests.support.sampling_reference import chi_square_p_value, reference
from py_tests.support.sampling_rows import SHAPES, SIGNIFICANCE, p_value, shaped_rows
from py_tests.table import each_operator
from py_tests.table.row import Make, assert_same


@pytest.mark.parametrize("shape", ["flat", "zipf", "few values"])
@pytest.mark.parametrize("width", [30, 4000])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_p": 0.6},
        {"top_k": 20, "temperature": 1.5},
        {"top_k": 3000, "top_p": 0.95, "min_p": 0.01},
        {"top_p": 0.7, "from_probs": True},
        {"temperature": 0.6, "from_probs": True},
    ],
    ids=str,
)
def test_frequencies(settings, width, shape, device):
    row = SHAPES[shape](width).to(device)
    row = row.exp() if settings.get("from_probs") else row
    assert p_value(row, 20000, **settings) > SIGNIFICANCE


@pytest.mark.parametrize(
    "bias",
    [
        pytest.param(lambda p: p**1.05, id="temperature 5% off"),
        pytest.param(lambda p: p * (p > p[p > 0].min()), id="last token lost"),
    ],
)
def test_chi_square_catches_a_biased_sampler(bias):
    probs = reference(SHAPES["zipf"](4000)[None], top_p=0.6)[1][0].exp()
    assert chi_square_p_value(probs.multinomial(100000, True), probs) > SIGNIFICANCE
    assert chi_square_p_value(bias(probs).multinomial(100000, True), probs) < SIGNIFICANCE


def test_thin_tail_has_its_true_rate(device):
    logits = torch.full((262145,), -20.5, device=device)
    logits[0] = 0
    rate = 1 - 1 / (1 + 262144 * math.exp(-20.5))
    draws = 400000 if device == "cuda" else 15000
    tokens, logprobs = opkiln.sample(logits.expand(draws, -1))
    tail = tokens != 0
    assert tail.any()
    assert abs(tail.sum() - draws * rate) < 4 * math.sqrt(draws * rate)
    assert logprobs[~tail][0].item() == pytest.approx(math.log1p(-rate), rel=1e-3)
    assert logprobs[tail][0].item() == pytest.approx(math.log1p(-rate) - 20.5, abs=1e-5)


def assert_agree_by_chance(first, second):
    assert abs((first == second).float().mean() - 1 / 16) < 4 * math.sqrt(15 / 256 / len(first))


def test_rows_calls_and_offsets_are_independent(device):
    probs = torch.ones(4096, 16, device=device)
    first, second = (opkiln.top_p_sampling_from_probs(probs, 1.0) for _ in range(2))
    assert_agree_by_chance(first, second)
    assert_agree_by_chance(first[1:], first[:-1])

    count = torch.arange(4096, device=device)
    by_seed = opkiln.sample_seeded(probs, count)[0]
    by_offset = opkiln.sample_seeded(probs, count * 0, count)[0]
    assert_agree_by_chance(by_seed, by_offset)
    assert_agree_by_chance(by_offset[1:], by_offset[:-1])
    assert_agree_by_chance(by_seed, opkiln.sample_seeded(probs, count + 2**32)[0])
    assert torch.equal(by_seed, opkiln.sample_seeded(probs, count, 0)[0])


@pytest.mark.cuda
def test_graph_replays_draw_afresh():
    probs = torch.ones(4096, 16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = opkiln.top_k_sampling_from_probs(probs, 16)
    graph.replay()
    first = tokens.clone()
    graph.replay()
    assert_agree_by_chance(first, tokens)


@each_operator(lambda row: row.is_random)
def test_explicit_generator_reproduces_and_spares_the_default(row, device):
    def draw(seed):
        return row.op(**arguments, generator=torch.Generator(device).manual_seed(seed))

    arguments = row.sample(Make(device), 100, 50)
    default = torch.get_device_module(device) if device == "cuda" else torch
    state = default.get_rng_state()
    assert_same(draw(5), draw(5))
    with pytest.raises(AssertionError):
        assert_same(draw(5), draw(6))
    assert torch.equal(default.get_rng_state(), state)


@pytest.mark.parametrize("batch", [1, 300, 1024, 1025])
def test_seeds_are_those_of_randint(batch, device):
    """A GPU kernel works them out itself, so this holds it to what a traced call draws."""
    logits = Make(device).normal(batch, 500)
    torch.manual_seed(2**40 + 3)
    drawn = [opkiln.sample(logits)[0], opkiln.top_p_sampling_from_probs(logits.exp(), 0.9)]
    following = torch.rand(9, device=device)
    torch.manual_seed(2**40 + 3)
    seeds = [torch.randint(2**62, (batch,), device=device) for _ in drawn]
    assert_same(torch.rand(9, device=device), following)
    assert_same(drawn[0], opkiln.sample_tokens_seeded(logits, seeds[0]))
    assert_same(
        drawn[1], opkiln.sample_tokens_seeded(logits.exp(), seeds[1], top_p=0.9, from_probs=True)
    )


@pytest.mark.cuda
def test_a_replay_draws_what_eager_calls_would():
    logits, graph = Make("cuda").normal(40, 500), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = [opkiln.sample(logits) for _ in range(2)]
    torch.manual_seed(7)
    eager = [opkiln.sample(logits) for _ in range(4)]
    torch.manual_seed(7)
    for expected in (eager[:2], eager[2:]):
        graph.replay()
        assert_same(replayed, expected)


@pytest.mark.cuda
def test_generator_on_another_device_is_refused():
    with pytest.raises(RuntimeError, match="opkiln::sample: generator must be on the device"):
        opkiln.sample(torch.zeros(1, 4, device="cuda"), generator=torch.Generator())


def test_one_seed_gives_one_token(device):
    logits, seed = Make(device).normal(1, 32001), Make(device).integers(1)
    for settings in ({"top_p": 0.9}, {"top_k": 500}):
        tokens = torch.cat([opkiln.sample_seeded(logits, seed, **settings)[0] for _ in range(1000)])
        assert 0 <= tokens.unique().item() < 32001


@pytest.mark.parametrize("width", [1000, 50257])
@pytest.mark.parametrize("settings", [{"top_p": 0.9}, {"top_k": 1400, "top_p": 0.99}], ids=str)
def test_a_row_does_not_depend_on_its_batch(settings, width, device):
    def draw(rows, seeds):
        return torch.stack(opkiln.sample_seeded(rows, seeds, **settings), dim=1)

    rows = shaped_rows(width, device)
    seeds = Make(device).integers(len(rows))
    expected = draw(rows, seeds)
    assert_same(draw(rows.flip(0), seeds.flip(0)), expected.flip(0))
    for i in range(len(rows)):
        assert_same(draw(rows[i : i + 1], seeds[i : i + 1]), expected[i : i + 1])

    crowd, crowd_seeds = Make(device).normal(300, width), Make(device).integers(300)
    places = torch.randperm(300)[: len(rows)]
    crowd[places], crowd_seeds[places] = rows, seeds
    assert_same(draw(crowd, crowd_seeds)[places], expected)


@pytest.mark.parametrize("from_probs", [False, True])
@pytest.mark.parametrize("top_p", [0.3, 0.9])
def test_tokens_are_the_same_without_logprobs(top_p, from_probs, device):
    rows = shaped_rows(5000, device).repeat(200, 1)
    rows = rows.softmax(dim=1) if from_probs else rows
    arguments = {"seed": Make(device).integers(len(rows)), "top_p": top_p, "from_probs": from_probs}
    assert_same(
        opkiln.sample_tokens_seeded(rows, **arguments), opkiln.sample_seeded(rows, **arguments)[0]
    )


@pytest.mark.cuda
@pytest.mark.parametrize("batch", [pytest.param(160, marks=pytest.mark.sanitize), 1100])
def test_a_large_batch_agrees_with_small_ones(batch):
    """On Hopper, many wide rows go through a second kernel, 1,024 at a time."""
    make = Make("cuda")
    rows = shaped_rows(128256, "cuda").repeat(batch // len(SHAPES), 1)
    rows[[3, -1], 5] = math.nan
    settings = {
        "seed": make.integers(batch),
        "top_k": make.integers(batch, low=-2000, high=2000),
        "top_p": make.uniform(batch, high=1.2),
    }
    parts = [
        opkiln.sample_seeded(rows[i : i + 40], **{k: v[i : i + 40] for k, v in settings.items()})
        for i in range(0, batch, 40)
    ]
    expected = [torch.cat(column) for column in zip(*parts, strict=True)]
    assert_same(opkiln.sample_seeded(rows, **settings), expected)
    assert_same(opkiln.sample_tokens_seeded(rows, **settings), expected[0])


@pytest.mark.cuda
def test_workspace_is_small_beside_the_input():
    logits = torch.randn(2000, 128256, device="cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    opkiln.sample(logits, top_p=0.9)
    assert torch.cuda.max_memory_allocated() - before < 18 * 2**20
