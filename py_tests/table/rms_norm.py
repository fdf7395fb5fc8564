"""RMS norm and its derivative, with ATen in float64 as their reference."""

import torch
from torch.nn import functional

from py_tests.table.elementwise import assert_rounded
from py_tests.table.row import FLOATS, Operator, assert_same


def _exact(x, weight, epsilon):
    wide = None if weight is None else weight.detach().double()
    return functional.rms_norm(x, x.shape[-1:], wide, epsilon) if x.numel() > 0 else x


def check_norm(result, input, weight=None, epsilon=1e-6):
    assert (result.shape, result.dtype) == (input.shape, input.dtype)
    assert_rounded(result, _exact(input.detach().double(), weight, epsilon), magnitude=0)


def _check_residual(result, input, residual, **rest):
    assert_same(result[1], input + residual)
    check_norm(result[0], result[1], **rest)


def _check_add(result, input, residual, weight=None, epsilon=1e-6, scale=None, **branches):
    assert (result.shape, result.dtype) == (input.shape, input.dtype)
    factor, x = 1 if scale is None else scale.double(), input.detach().double()
    if branches:
        first = _exact(x, branches.get("input_weight"), epsilon)
        second = _exact(branches["other"].detach().double(), branches.get("other_weight"), epsilon)
        x = first + second
    normed = _exact(x, weight, epsilon) * factor
    # The two branches may cancel, and each has the error of a norm.
    magnitude = 2 * normed * (first.abs() + second.abs()) / x if branches else normed
    assert_rounded(result, normed + residual.detach().double() * factor, magnitude.abs())


def _check_backward(result, grad_output, input, weight=None, epsilon=1e-6):
    assert (result.shape, result.dtype) == (input.shape, input.dtype)
    x, g = input.detach().double().requires_grad_(), grad_output.detach().double()
    (exact,) = torch.autograd.grad(_exact(x, weight, epsilon), x, g)
    with torch.no_grad():
        scale = (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        pushed, normal = (g * (1 if weight is None else weight) * scale).abs(), (x * scale).abs()
        assert_rounded(
            result, exact, pushed + 2 * normal * (pushed * normal).mean(-1, keepdim=True)
        )


def _row(name, operands, check, derivatives):
    def sample(make, *shape):
        return {key: make.normal(*shape) for key in operands} | {"weight": make.normal(shape[-1])}

    def variants(make):
        wide = make.as_dtype(torch.promote_types(make.dtype, torch.float32))
        yield {key: make.normal(24) for key in operands} | {"epsilon": 0.5}
        yield sample(make, 1, 128) | {key: make.normal(3, 9, 128)[:, 2:7] for key in operands}
        yield sample(make, 2, 3, 4096) | {"weight": wide.normal(4096)}
        if name == "rms_norm_add":
            yield sample(make, 3, 2816) | {"scale": make.as_dtype(torch.float32).normal()}
            yield sample(make, 2, 40) | {"other": make.normal(2, 40)}
            for width in (8, 2816, 4104):
                yield sample(make, 3, width) | {
                    "scale": make.as_dtype(torch.float32).normal(),
                    "other": make.normal(3, width) * 9,
                    "input_weight": wide.normal(width),
                    "other_weight": make.normal(width),
                }

    def invalid(make):
        yield {"input": make.integers(4, 6)}, "input must be float16, .* but is int64"
        yield {"input": make.normal()}, r"input must be \[..., features\], but has shape \[\]"
        yield {"weight": make.normal(4)}, r"weight must have shape \[6\], but has \[4\]"
        yield {"weight": make.normal(6).half()}, "weight must have the dtype of input"
        yield {"epsilon": -1.0}, "epsilon must be finite and at least 0"
        if name == "rms_norm_add":
            yield {"scale": make.normal(1)}, r"scale must be \[\]"
            yield {"other": make.normal(6)}, "other must have the shape of input"
            yield {"input_weight": make.normal(6)}, "input_weight and other_weight need other"
        for other in set(operands) - {"input"}:
            yield {other: make.normal(6)}, f"{other} must have the shape of input"

    dtypes = (*FLOATS, torch.float64)
    return Operator(
        name,
        sample,
        check,
        invalid,
        variants,
        dtypes,
        derivatives,
        ignores_layout=False,
        finished_by_torch=("weight",),
    )


ROWS = [
    _row("rms_norm", ("input",), check_norm, 1),
    _row("rms_norm_residual", ("input", "residual"), _check_residual, 1),
    _row("rms_norm_add", ("input", "residual"), _check_add, 0),
    _row("rms_norm_backward", ("grad_output", "input"), _check_backward, 0),
]
