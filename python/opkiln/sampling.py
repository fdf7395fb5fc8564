"""Token sampling over rows of shape [batch, vocabulary].

A setting is a number, a tensor of one element, or a tensor with one value for each row. Filters
apply in this order: temperature, top-k, top-p (of what top-k keeps), min-p. A bad row gives token 0
and a log-probability of NaN.
"""

import torch
from torch import Generator, Tensor

# No argument is keyword-only, because TorchScript could not then compile these functions.


def _floats(setting: Tensor | float | int | None, scores: Tensor) -> Tensor | None:
    if setting is None:
        return None
    if isinstance(setting, Tensor):
        return setting
    return torch.full([1], setting, dtype=torch.float32, device=scores.device)


def _integers(setting: Tensor | int | None, scores: Tensor) -> Tensor | None:
    if setting is None:
        return None
    if isinstance(setting, Tensor):
        return setting
    # With no dtype a fraction stays one, so that the operator refuses it by name.
    return torch.full([1], setting, device=scores.device)


def top_k_sampling_from_probs(
    probs: Tensor, top_k: Tensor | int, generator: Generator | None = None
) -> Tensor:
    """Draws one token (int64) from each row's top_k largest probabilities."""
    k = _integers(top_k, probs)
    assert k is not None, "opkiln::top_k_sampling_from_probs: top_k must be given"
    return torch.ops.opkiln.top_k_sampling_from_probs(probs, k, generator=generator)


def top_p_sampling_from_probs(
    probs: Tensor, top_p: Tensor | float, generator: Generator | None = None
) -> Tensor:
    """Draws one token (int64) from the fewest largest probabilities that reach top_p of a row."""
    p = _floats(top_p, probs)
    assert p is not None, "opkiln::top_p_sampling_from_probs: top_p must be given"
    return torch.ops.opkiln.top_p_sampling_from_probs(probs, p, generator=generator)


def sample(
    logits: Tensor,
    temperature: Tensor | float | None = None,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    min_p: Tensor | float | None = None,
    generator: Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns one token (int64) for each row, and its log-probability after the filters."""
    return torch.ops.opkiln.sample(
        logits,
        _floats(temperature, logits),
        _integers(top_k, logits),
        _floats(top_p, logits),
        _floats(min_p, logits),
        generator=generator,
    )


def sample_seeded(
    scores: Tensor,
    seed: Tensor,
    offset: Tensor | int | None = None,
    temperature: Tensor | float | None = None,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    min_p: Tensor | float | None = None,
    from_probs: bool = False,
) -> tuple[Tensor, Tensor]:
    """Like `sample`, but a row's token depends only on its scores, settings, seed and offset.

    `seed` has shape [batch]. Keep a request's seed, and use the step number as its offset.
    """
    return torch.ops.opkiln.sample_seeded(
        scores,
        seed,
        _integers(offset, scores),
        _floats(temperature, scores),
        _integers(top_k, scores),
        _floats(top_p, scores),
        _floats(min_p, scores),
        from_probs=from_probs,
    )


def sample_tokens_seeded(
    scores: Tensor,
    seed: Tensor,
    offset: Tensor | int | None = None,
    temperature: Tensor | float | None = None,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    min_p: Tensor | float | None = None,
    from_probs: bool = False,
) -> Tensor:
    """The tokens of `sample_seeded`. Top-p is quicker when no log-probability is wanted."""
    return torch.ops.opkiln.sample_tokens_seeded(
        scores,
        seed,
        _integers(offset, scores),
        _floats(temperature, scores),
        _integers(top_k, scores),
        _floats(top_p, scores),
        _floats(min_p, scores),
        from_probs=from_probs,
    )


def filter_logits(
    logits: Tensor,
    temperature: Tensor | float | None = None,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    min_p: Tensor | float | None = None,
) -> Tensor:
    """Returns logits / temperature in float32, with -inf for the tokens that `sample` drops."""
    return torch.ops.opkiln.filter_logits(
        logits,
        _floats(temperature, logits),
        _integers(top_k, logits),
        _floats(top_p, logits),
        _floats(min_p, logits),
    )
