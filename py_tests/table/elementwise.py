"""The elementwise operators, with ATen in float64 as their reference."""

import torch
from torch.nn import functional

from py_tests.table.row import FLOATS, Operator, tensors_of

aten = torch.ops.aten


def gelu_curvature(grad_output, input, approximate="none"):
    with torch.enable_grad():
        x = input.detach().requires_grad_()
        slope = aten.gelu_backward(grad_output.detach(), x, approximate=approximate)
        return torch.autograd.grad(slope.sum(), x)[0]


REFERENCES = {
    "vector_add": lambda a, b: a + b,
    "vector_mul": lambda a, b: a * b,
    "relu_forward": lambda input: input.relu(),
    "relu_backward": lambda grad_output, input: aten.threshold_backward(grad_output, input, 0),
    "sigmoid_forward": lambda input: input.sigmoid(),
    "sigmoid_backward": aten.sigmoid_backward,
    "gelu_forward": lambda input, approximate="none": functional.gelu(
        input, approximate=approximate
    ),
    "gelu_backward": lambda grad_output, input, approximate="none": aten.gelu_backward(
        grad_output, input, approximate=approximate
    ),
    "gelu_double_backward": gelu_curvature,
    "silu_mul": lambda gate, up: functional.silu(gate) * up,
    "silu_backward": lambda grad_output, input: aten.silu_backward(grad_output, input),
}


def assert_rounded(result, exact, magnitude=1.0):
    """Each element is the exact value, computed in float32 (or float64) and rounded once.

    The computation may be off by 4 units of its own precision, taken of the value plus `magnitude`:
    the size of terms that can cancel.
    """
    stored = torch.finfo(result.dtype)
    computed = torch.finfo(torch.promote_types(result.dtype, torch.float32))
    bound = stored.eps / 2 * exact.abs().clamp(min=stored.tiny)
    bound += 4 * computed.eps * (exact.abs() + magnitude)
    rounded = exact.to(result.dtype)
    is_close = ((result.double() - exact).abs() <= bound) & exact.isfinite()
    is_right = is_close | (result == rounded) | (result.isnan() & exact.isnan())
    assert is_right.all(), f"{result[~is_right][:4]} should be {exact[~is_right][:4]}"


def _checker(name):
    def check(result, **arguments):
        tensors = tensors_of(arguments)
        exact = REFERENCES[name](**arguments | {key: t.double() for key, t in tensors.items()})
        assert result.shape == exact.shape
        assert result.dtype == next(iter(tensors.values())).dtype
        # ATen's tanh form of GELU cancels, even in float64: 1 - tanh^2 is scaled by about x^3.
        cancels = result.dtype == torch.float64 and arguments.get("approximate") == "tanh"
        gradient = tensors["grad_output"].double().abs() if "grad_output" in tensors else 1
        assert_rounded(result, exact, gradient * (1000 if cancels else 1))

    return check


def _row(name, *operands, derivatives=2):
    def sample(make, rows, columns):
        return {
            operand: make.uniform(rows, columns)
            if operand == "output"
            else make.normal(rows, columns, scale=3)
            for operand in operands
        }

    def variants(make):
        yield {key: tensor[0, 0] for key, tensor in sample(make, 1, 1).items()}
        if name.startswith("gelu"):
            yield sample(make, 9, 333) | {"approximate": "tanh"}
        if name.startswith("vector"):
            yield {"a": make.normal(3, 1, 40), "b": make.normal(5, 1)}
            yield {"a": make.normal(7, 64), "b": make.normal(64)}

    def invalid(make):
        first, last = operands[0], operands[-1]
        checked = first if first == "gate" else last
        yield (
            {operand: make.integers(4, 6) for operand in operands},
            f"{checked} must be float16, bfloat16, float32 or float64, but is int64",
        )
        if name.startswith("vector"):
            yield {"b": make.normal(5)}, r"b must broadcast with a, .* \[5\] and \[4, 6\]"
        if first == "gate":
            yield {"up": make.normal(6)}, "up must have the shape of gate"
        if first == "grad_output":
            yield {first: make.normal(6)}, rf"grad_output must have the shape of {last} \(\[4, 6\]"
            yield {first: make.normal(4, 6).half()}, "grad_output must have the dtype of .*float16"
        if name.startswith("gelu"):
            yield {"approximate": "fast"}, 'approximate must be "none" or "tanh", but is "fast"'

    return Operator(
        name, sample, _checker(name), invalid, variants, (*FLOATS, torch.float64), derivatives
    )


ROWS = [
    _row("vector_add", "a", "b"),
    _row("vector_mul", "a", "b"),
    _row("relu_forward", "input"),
    _row("relu_backward", "grad_output", "input"),
    _row("sigmoid_forward", "input"),
    _row("sigmoid_backward", "grad_output", "output"),
    _row("gelu_forward", "input"),
    _row("gelu_backward", "grad_output", "input", derivatives=1),
    _row("gelu_double_backward", "grad_output", "input", derivatives=0),
    _row("silu_mul", "gate", "up", derivatives=1),
    _row("silu_backward", "grad_output", "input", derivatives=0),
]
