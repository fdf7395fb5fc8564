"""Softmax and its derivative, with float64 as their reference."""

import torch

from py_tests.table.elementwise import assert_rounded
from py_tests.table.row import FLOATS, Operator


def check_forward(result, input, dim=-1):
    assert (result.shape, result.dtype) == (input.shape, input.dtype)
    if input.numel() == 0:
        return
    x = input.double()
    shifted = x - x.amax(dim, keepdim=True)
    exact = shifted.exp() / shifted.exp().sum(
        dim, keepdim=True
    )  # ATen's softmax has a rougher sum.
    # The exponent is rounded before exp magnifies it. Results below the normal range may be 0.
    exponent = shifted.abs().nan_to_num(posinf=0)
    computed = torch.finfo(torch.promote_types(input.dtype, torch.float32))
    assert_rounded(result, exact, exact * (8 + exponent) + computed.tiny / computed.eps)


def check_backward(result, grad_output, output, dim=-1):
    assert (result.shape, result.dtype) == (output.shape, output.dtype)
    g, y = grad_output.double(), output.double()
    exact = y * (g - (g * y).sum(dim, keepdim=True))  # ATen's own sum is rougher in float64.
    assert_rounded(result, exact, y * (g.abs() + (g * y).abs().sum(dim, keepdim=True)))


def forward_arguments(make, shape, dim=-1):
    return {"input": make.normal(*shape, scale=3), "dim": dim}


def backward_arguments(make, shape, dim=-1):
    output = make.normal(*shape, scale=3).softmax(dim)
    return {"grad_output": make.normal(*shape), "output": output, "dim": dim}


def _row(name, arguments, check, derivatives):
    values = "input" if derivatives else "output"

    def variants(make):
        yield {k: t[0] for k, t in arguments(make, (1,)).items() if k != "dim"}
        for shape, dim in (((37, 5), 0), ((3, 70, 16), 1), ((2, 3, 4, 5), -3)):
            yield arguments(make, shape, dim)

    def invalid(make):
        yield {values: make.integers(4, 6)}, f"{values} must be float16, .* but is int64"
        yield {"dim": 2}, "dim must be from -2 to 1, but is 2"
        if values == "output":
            yield {"grad_output": make.normal(6)}, "grad_output must have the shape of output"

    return Operator(
        name,
        lambda make, *shape: arguments(make, shape),
        check,
        invalid,
        variants,
        (*FLOATS, torch.float64),
        derivatives,
        ignores_layout=False,
    )


ROWS = [
    _row("softmax_forward", forward_arguments, check_forward, 1),
    _row("softmax_backward", backward_arguments, check_backward, 0),
]
