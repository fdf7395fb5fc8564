"""The sampling operators."""

import torch

from py_tests.support.sampling_reference import check_draw, check_filtered
from py_tests.table.row import Operator


def _probs(make, rows, columns):
    return make.normal(rows, columns, scale=2).softmax(dim=1)


def _filters(make, rows):
    make = make.as_dtype(torch.float32)
    return {
        "temperature": make.uniform(rows, low=0.5, high=1.5),
        "top_k": make.integers(rows, low=-20, high=100),
        "top_p": make.uniform(rows, low=0.3, high=1.1),
        "min_p": make.uniform(rows, low=-0.05, high=0.05),
    }


def _from_probs(name, setting):
    def sample(make, rows, columns):
        return {"probs": _probs(make, rows, columns), setting: _filters(make, rows)[setting]}

    def check(tokens, probs, **settings):
        check_draw(probs, tokens, from_probs=True, **settings)

    def variants(make):
        yield sample(make, 6, 500) | {setting: _filters(make, 1)[setting][0]}

    return Operator(name, sample, check, _invalid("probs", setting), variants, is_random=True)


def _invalid(scores, *settings):
    def invalid(make):
        yield {scores: make.uniform(6)}, rf"{scores} must be \[batch, vocabulary\], .* shape \[6\]"
        yield {scores: make.uniform(4, 6).double()}, f"{scores} must be .*float32, but is float64"
        wide = make.uniform(1, 1).expand(4, 2**30 + 1)
        yield {scores: wide}, f"{scores} must have at most 1073741824 columns"
        for name in settings:
            is_integer = name in ("top_k", "offset", "seed")
            right, wrong = (make.integers, make.uniform)[:: 1 if is_integer else -1]
            yield {name: right(3)}, rf"{name} must have .*shape \[4\].* shape \[3\]"
            yield {name: right(4, 1)}, rf"{name} must have .*shape \[4\].* shape \[4, 1\]"
            yield {name: wrong(4)}, f"{name} must be .*, but is (float32|int64)"
        if "seed" in settings:
            yield {"seed": make.integers(1)}, r"seed must have shape \[4\], one for each row"

    return invalid


def _logits_sample(make, rows, columns):
    return {"logits": make.normal(rows, columns, scale=2), **_filters(make, rows)}


def _logits_variants(make):
    yield {"logits": make.normal(3, 5000)}
    for name, values in _filters(make, 3).items():
        narrow = values.int() if name == "top_k" else values.half()
        yield {"logits": make.normal(3, 5000, scale=2), name: narrow}


def _seeded_sample(make, rows, columns):
    return {
        "scores": make.normal(rows, columns, scale=2),
        "seed": make.integers(rows),
        "offset": make.integers(rows),
        **_filters(make, rows),
    }


def _seeded_variants(make):
    common = {"scores": _probs(make, 6, 3000), "seed": make.integers(6), "from_probs": True}
    yield common
    yield common | _filters(make, 6)
    yield common | _filters(make, 6) | {"temperature": None}


def _check_seeded(result, scores, seed, offset=None, **settings):
    check_draw(scores, *result, **settings)


FILTERS = ("temperature", "top_k", "top_p", "min_p")

ROWS = [
    _from_probs("top_k_sampling_from_probs", "top_k"),
    _from_probs("top_p_sampling_from_probs", "top_p"),
    Operator(
        "sample",
        _logits_sample,
        lambda result, logits, **settings: check_draw(logits, *result, **settings),
        _invalid("logits", *FILTERS),
        _logits_variants,
        is_random=True,
    ),
    Operator(
        "sample_seeded",
        _seeded_sample,
        _check_seeded,
        _invalid("scores", "seed", "offset", *FILTERS),
        _seeded_variants,
    ),
    Operator(
        "sample_tokens_seeded",
        _seeded_sample,
        lambda tokens, **arguments: _check_seeded((tokens,), **arguments),
        _invalid("scores", "seed", "offset", *FILTERS),
        _seeded_variants,
    ),
    Operator(
        "filter_logits",
        _logits_sample,
        check_filtered,
        _invalid("logits", *FILTERS),
        _logits_variants,
    ),
]
