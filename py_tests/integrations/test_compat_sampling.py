"""FlashInfer's sampling functions."""

import pytest
import torch

from opkiln import compat

ROW = [0.1, 0.4, 0.05, 0.25, 0.2]


@pytest.fixture
def probs(device):
    return torch.tensor(ROW, device=device).repeat(4000, 1)


@pytest.mark.parametrize(
    ("name", "arguments", "kept"),
    [
        ("sampling_from_probs", (), {0, 1, 2, 3, 4}),
        ("sampling_from_logits", (), {0, 1, 2, 3, 4}),
        ("top_k_sampling_from_probs", (2,), {1, 3}),
        ("top_p_sampling_from_probs", (0.7,), {1, 3, 4}),
        ("min_p_sampling_from_probs", (0.2,), {0, 1, 3, 4}),
        *(
            (f"top_k_top_p_sampling_from_{kind}", (top_k, top_p, None, order), kept)
            for kind in ("probs", "logits")
            for top_k, top_p, order, kept in (
                (3, 0.7, "top_k_first", {1, 3}),
                (3, 0.7, "joint", {1, 3, 4}),
                (3, 0.6, "joint", {1, 3}),
                (2, 0.9, "joint", {1, 3}),
            )
        ),
    ],
)
def test_support_frequencies_and_type(name, arguments, kept, probs):
    scores = probs.log() + 3 if name.endswith("logits") else probs
    tokens = getattr(compat, name)(scores, *arguments)
    assert (tokens.dtype, tokens.shape) == (torch.int32, (4000,))
    assert set(tokens.tolist()) == kept
    expected = torch.tensor([p if i in kept else 0 for i, p in enumerate(ROW)])
    shares = tokens.bincount(minlength=5).cpu() / 4000
    torch.testing.assert_close(shares, expected / expected.sum(), rtol=0, atol=0.035)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_indices_choose_rows_and_the_result_type(dtype, device):
    indices = torch.tensor([2, 0, 2, 1], dtype=dtype, device=device)
    top_k = torch.ones(3, dtype=torch.int32, device=device)
    tokens = compat.top_k_sampling_from_probs(torch.eye(3, device=device) + 0.1, top_k, indices)
    assert tokens.dtype == dtype
    assert torch.equal(tokens, indices)


def test_seed_offset_and_generator(probs, device):
    def draw(**options):
        return compat.top_p_sampling_from_probs(probs, 0.99, **options)

    first = draw(seed=2**64 - 1, offset=8)
    as_tensors = [torch.tensor([n], dtype=torch.uint64, device=device) for n in (2**64 - 1, 8)]
    assert torch.equal(first, draw(seed=as_tensors[0], offset=as_tensors[1]))
    for other in (first.roll(1), draw(seed=0, offset=8), draw(seed=2**64 - 1, offset=9)):
        assert 0.23 < (first == other).float().mean() < 0.32  # The squares of ROW add up to 0.275.
    assert torch.equal(*(draw(generator=torch.Generator(device).manual_seed(4)) for _ in range(2)))


def test_bad_rows_and_arguments(probs):
    probs[1], probs[2, 0] = 0, torch.nan
    _, valid = compat.min_p_sampling_from_probs(probs[:4], 0.1, return_valid=True)
    assert valid.tolist() == [True, False, False, True]
    with pytest.raises(ValueError, match="the probs contain NaN"):
        compat.sampling_from_probs(probs, check_nan=True)
    with pytest.raises(ValueError, match="filter_apply_order must be"):
        compat.top_k_top_p_sampling_from_probs(probs, 2, 0.5, filter_apply_order="top_p_first")


@pytest.mark.parametrize("alone", [{"seed": 3}, {"offset": 8}], ids=str)
def test_a_seed_or_an_offset_alone_leaves_it_to_the_generator(alone, probs, device):
    assert not torch.equal(*(compat.sampling_from_probs(probs, **alone) for _ in range(2)))
    draws = [
        compat.sampling_from_probs(probs, generator=torch.Generator(device).manual_seed(4), **given)
        for given in (alone, {})
    ]
    assert torch.equal(*draws)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("top_k", [(1, 5)]),
        ("top_p", [(0.1, 1.0)]),
        ("min_p", [(1.0, 0.0)]),
        ("top_k_top_p", [(5, 5), (0.1, 1.0)]),
    ],
)
def test_settings_belong_to_the_rows_that_indices_name(name, settings, probs, device):
    function = getattr(compat, f"{name}_sampling_from_probs")
    tensors = [torch.tensor(pair, device=device).repeat(2000) for pair in settings]
    tokens = function(probs, *tensors, torch.arange(4000, device=device).roll(1))
    assert (set(tokens[0::2].tolist()), set(tokens[1::2].tolist())) == ({0, 1, 2, 3, 4}, {1})
    with pytest.raises(ValueError, match="one value for each of the 2 rows"):
        function(probs[:2], *tensors, torch.zeros(4000, dtype=torch.long, device=device))
