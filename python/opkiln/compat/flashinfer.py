"""FlashInfer's sampling functions. docs/operators.md lists the differences."""

from typing import TypeVar

import torch
from torch import Generator, Tensor

from opkiln.sampling import sample_seeded, sample_tokens_seeded

Integer = Tensor | int
Number = Tensor | float
Samples = Tensor | tuple[Tensor, Tensor]
_Setting = TypeVar("_Setting", bound=Number | None)

# Odd, so that the rows of one seed get different ones. It is 2^64 over the golden ratio, signed.
_ROW_STEP = 0x9E3779B97F4A7C15 - 2**64


def _signed(value: Integer) -> Integer:
    if isinstance(value, Tensor):
        return value.view(torch.int64) if value.dtype == torch.uint64 else value
    return (value + 2**63) % 2**64 - 2**63


def _joint_top_p(
    scores: Tensor, from_probs: bool, top_k: Integer, top_p: Number, order: str
) -> Number:
    """opkiln's top-p is of the mass that top-k keeps. A joint one is of the whole row's mass."""
    if order == "top_k_first":
        return top_p
    if order != "joint":
        raise ValueError(f'filter_apply_order must be "top_k_first" or "joint", but is {order!r}')
    # Any one token's probabilities, within the top k and within the row, give the masses' ratio.
    seeds = torch.zeros(len(scores), dtype=torch.int64, device=scores.device)
    token, in_top_k = sample_seeded(scores, seeds, top_k=top_k, from_probs=from_probs)
    values = scores.float()
    drawn = values.gather(1, token[:, None])[:, 0]
    in_row = drawn / values.sum(1) if from_probs else (drawn - values.logsumexp(1)).exp()
    return top_p * in_top_k.exp() / in_row


def _of_rows(name: str, setting: _Setting, rows: int, indices: Tensor) -> _Setting:
    """A tensor of settings belongs to the rows of the scores, and so goes through `indices` too."""
    if not isinstance(setting, Tensor) or setting.numel() == 1:
        return setting
    if setting.shape != (rows,):
        raise ValueError(
            f"opkiln.compat: with indices, {name} must have one value for each of the {rows} rows"
            f" that they choose from, but has shape {list(setting.shape)}"
        )
    return setting[indices]  # type: ignore[return-value]


def _draw(
    scores: Tensor,
    from_probs: bool,
    indices: Tensor | None,
    generator: Generator | None,
    check_nan: bool,
    seed: Integer | None,
    offset: Integer | None,
    return_valid: bool = False,
    top_k: Integer | None = None,
    top_p: Number | None = None,
    min_p: Number | None = None,
    order: str = "top_k_first",
) -> tuple[Tensor, Tensor | None]:
    if check_nan and scores.isnan().any():
        raise ValueError(f"the {'probs' if from_probs else 'logits'} contain NaN")
    if indices is not None:
        top_k = _of_rows("top_k", top_k, len(scores), indices)
        top_p = _of_rows("top_p", top_p, len(scores), indices)
        min_p = _of_rows("min_p", min_p, len(scores), indices)
        scores = scores[indices]
    if top_k is not None and top_p is not None:
        top_p = _joint_top_p(scores, from_probs, top_k, top_p, order)
    if seed is None or offset is None:  # FlashInfer, too, ignores one without the other.
        steps = None
        seeds = torch.randint(
            2**63 - 1, scores.shape[:1], generator=generator, device=scores.device
        )
    else:
        seeds = torch.arange(len(scores), device=scores.device) * _ROW_STEP + _signed(seed)
        steps = _signed(offset)

    dtype = torch.int32 if indices is None else indices.dtype
    if not return_valid:
        return sample_tokens_seeded(scores, seeds, steps, None, top_k, top_p, min_p, from_probs).to(
            dtype
        ), None
    tokens, logprobs = sample_seeded(scores, seeds, steps, None, top_k, top_p, min_p, from_probs)
    return tokens.to(dtype), ~logprobs.isnan()


def _samples(tokens: Tensor, valid: Tensor | None) -> Samples:
    return tokens if valid is None else (tokens, valid)


def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Integer | None = None,
    offset: Integer | None = None,
) -> Tensor:
    """One token from each row of logits."""
    return _draw(logits, False, indices, generator, check_nan, seed, offset)[0]


def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Integer | None = None,
    offset: Integer | None = None,
    return_valid: bool = False,
) -> Samples:
    """One token from each row of probabilities."""
    return _samples(*_draw(probs, True, indices, generator, check_nan, seed, offset, return_valid))


def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: Integer,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Integer | None = None,
    offset: Integer | None = None,
    return_valid: bool = False,
) -> Samples:
    """One of each row's top_k likeliest tokens."""
    return _samples(
        *_draw(probs, True, indices, generator, check_nan, seed, offset, return_valid, top_k=top_k)
    )


def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: Number,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Integer | None = None,
    offset: Integer | None = None,
    return_valid: bool = False,
) -> Samples:
    """One of the fewest likeliest tokens that reach top_p."""
    return _samples(
        *_draw(probs, True, indices, generator, check_nan, seed, offset, return_valid, top_p=top_p)
    )


def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: Number,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Integer | None = None,
    offset: Integer | None = None,
    return_valid: bool = False,
) -> Samples:
    """One of the tokens that are at least min_p times as likely as the likeliest."""
    return _samples(
        *_draw(probs, True, indices, generator, check_nan, seed, offset, return_valid, min_p=min_p)
    )


def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Integer,
    top_p: Number,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Integer | None = None,
    offset: Integer | None = None,
) -> Tensor:
    """Both filters: top-p of what top-k keeps, or with "joint" of the whole row."""
    return _draw(
        logits,
        False,
        indices,
        generator,
        check_nan,
        seed,
        offset,
        top_k=top_k,
        top_p=top_p,
        order=filter_apply_order,
    )[0]


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: Integer,
    top_p: Number,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Integer | None = None,
    offset: Integer | None = None,
    return_valid: bool = False,
) -> Samples:
    """Both filters: top-p of what top-k keeps, or with "joint" of the whole row."""
    return _samples(
        *_draw(
            probs,
            True,
            indices,
            generator,
            check_nan,
            seed,
            offset,
            return_valid,
            top_k=top_k,
            top_p=top_p,
            order=filter_apply_order,
        )
    )
