"""Batch norm and its derivatives, with their formulas in float64 as the reference."""

import torch

from py_tests.table.elementwise import assert_rounded
from py_tests.table.row import FLOATS, Operator


def _rows(tensor):
    """[channels, values] in float64."""
    if tensor is None:
        return 0
    return tensor.double().unsqueeze(-1).movedim(min(1, tensor.dim() - 1), 0).flatten(1)


def _assert_types(results, input):
    assert (results[0].shape, results[0].dtype) == (input.shape, input.dtype)
    for result in results[1:]:
        assert result.shape == (input.shape[1],)
        assert result.dtype == torch.promote_types(input.dtype, torch.float32)


def _assert_close(result, exact, magnitude):
    assert_rounded(_rows(result).to(result.dtype), exact, magnitude)


def check_forward(result, input, gamma, beta, running_mean, running_var, epsilon=1e-5):
    _assert_types([result], input)
    scale = _rows(gamma) / (_rows(running_var) + epsilon).sqrt()
    _assert_close(
        result, (_rows(input) - _rows(running_mean)) * scale + _rows(beta), _rows(beta).abs()
    )


def check_train(result, input, gamma, beta, epsilon=1e-5):
    _assert_types(result, input)
    x = _rows(input)
    size, mean = x.abs().mean(1, keepdim=True), x.mean(1, keepdim=True)
    var = (x - mean).square().mean(1, keepdim=True)
    _assert_close(result[1], mean, size)
    # Partial means are rounded. A variance from the mean of squares would be off by size^2.
    _assert_close(result[2], var, var + size * var.sqrt())
    check_forward(result[0], input, gamma, beta, *result[1:], epsilon)


def _backward_checker(is_training):
    def check(result, grad_output, input, gamma, mean, var, epsilon=1e-5, **statistics):
        _assert_types(result, input)
        g, centered = _rows(grad_output), _rows(input) - _rows(mean)
        inverse = (_rows(var) + epsilon).rsqrt()
        normal, scale = centered * inverse, _rows(gamma) * inverse
        for ours, terms in zip(result[1:], (g * normal, g), strict=True):
            _assert_close(ours, terms.sum(1, keepdim=True), terms.abs().sum(1, keepdim=True))

        def terms(size):
            yield size(g * scale)
            if is_training:
                yield size(-scale) * size(g).mean(1, keepdim=True)
                yield size(-scale * normal) * size(g * normal).mean(1, keepdim=True)
                yield size(torch.ones_like(g) * _rows(statistics.get("grad_mean")) / g.shape[1])
                yield size(2 * centered * _rows(statistics.get("grad_var")) / g.shape[1])

        _assert_close(result[0], sum(terms(torch.positive)), sum(terms(torch.abs)))

    return check


# Each operator's arguments that have a value for each channel.
PER_CHANNEL = {
    "batch_norm_forward": ("gamma", "beta", "running_mean", "running_var"),
    "batch_norm_train": ("gamma", "beta"),
    "batch_norm_backward": ("gamma", "mean", "var"),
    "batch_norm_train_backward": ("gamma", "mean", "var"),
}


def arguments_for(name, make, shape, channels_last=False, parameters=None):
    def images():
        if not channels_last:
            return make.normal(*shape) + 1
        return make.normal(shape[0], *shape[2:], shape[1]).movedim(-1, 1) + 1

    each = make.as_dtype(parameters or make.dtype)
    arguments = {"grad_output": images()} if name.endswith("backward") else {}
    return (
        arguments
        | {"input": images()}
        | {key: each.uniform(shape[1], low=0.5, high=2) for key in PER_CHANNEL[name]}
    )


def _row(name, check):
    def variants(make):
        wide = torch.promote_types(make.dtype, torch.float32)
        yield arguments_for(name, make, (9, 4))
        yield arguments_for(name, make, (3, 0, 2))
        yield arguments_for(name, make, (2, 3, 2, 3, 4), parameters=wide) | {"epsilon": 0.25}
        last = arguments_for(name, make, (3, 16, 5, 7), channels_last=True, parameters=wide)
        if name == "batch_norm_train_backward":
            last |= {key: make.as_dtype(wide).normal(16) for key in ("grad_mean", "grad_var")}
        yield last

    def invalid(make):
        last = PER_CHANNEL[name][-1]
        yield {"input": make.integers(4, 5, 6)}, "input must be float16, .* but is int64"
        yield {"input": make.normal(5)}, r"input must be \[batch, channels, ...\], but has shape"
        yield {last: make.normal(0)}, rf"{last} must have shape \[5\], .* but has \[0\]"
        yield {"gamma": make.normal(5).half()}, "gamma must have the dtype of input"
        yield {"epsilon": -1.0}, "epsilon must be finite and at least 0, but is -1"
        if name.endswith("backward"):
            yield {"grad_output": make.normal(4, 5)}, "grad_output must have the shape of input"

    return Operator(
        name,
        lambda make, rows, columns: arguments_for(name, make, (rows, 5, columns)),
        check,
        invalid,
        variants,
        (*FLOATS, torch.float64),
        derivatives=0 if name.endswith("backward") else 1,
        ignores_layout=False,
        finished_by_torch=("running_mean", "running_var"),
    )


ROWS = [
    _row("batch_norm_forward", check_forward),
    _row("batch_norm_train", check_train),
    _row("batch_norm_backward", _backward_checker(is_training=False)),
    _row("batch_norm_train_backward", _backward_checker(is_training=True)),
]
