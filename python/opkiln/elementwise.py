"""Elementwise operators. All but SiLU can be differentiated twice."""

import torch
from torch import Tensor


def vector_add(a: Tensor, b: Tensor) -> Tensor:
    """a + b, broadcast and promoted as torch does."""
    return torch.ops.opkiln.vector_add(a, b)


def vector_mul(a: Tensor, b: Tensor) -> Tensor:
    """a * b, broadcast and promoted as torch does."""
    return torch.ops.opkiln.vector_mul(a, b)


def relu_forward(input: Tensor) -> Tensor:
    """max(input, 0). NaN passes through."""
    return torch.ops.opkiln.relu_forward(input)


def relu_backward(grad_output: Tensor, input: Tensor) -> Tensor:
    """0 where input <= 0, and grad_output elsewhere."""
    return torch.ops.opkiln.relu_backward(grad_output, input)


def sigmoid_forward(input: Tensor) -> Tensor:
    """1 / (1 + exp(-input))."""
    return torch.ops.opkiln.sigmoid_forward(input)


def sigmoid_backward(grad_output: Tensor, output: Tensor) -> Tensor:
    """grad_output * output * (1 - output), where output is sigmoid_forward's result."""
    return torch.ops.opkiln.sigmoid_backward(grad_output, output)


def gelu_forward(input: Tensor, approximate: str = "none") -> Tensor:
    """GELU: exact with "none", or by its "tanh" approximation."""
    return torch.ops.opkiln.gelu_forward(input, approximate)


def gelu_backward(grad_output: Tensor, input: Tensor, approximate: str = "none") -> Tensor:
    """grad_output times GELU's derivative at input."""
    return torch.ops.opkiln.gelu_backward(grad_output, input, approximate)


def gelu_double_backward(grad_output: Tensor, input: Tensor, approximate: str = "none") -> Tensor:
    """grad_output times GELU's second derivative at input. It has no derivative of its own."""
    return torch.ops.opkiln.gelu_double_backward(grad_output, input, approximate)


def silu_mul(gate: Tensor, up: Tensor) -> Tensor:
    """gate * sigmoid(gate) * up, for tensors of one shape and dtype."""
    return torch.ops.opkiln.silu_mul(gate, up)


def silu_backward(grad_output: Tensor, input: Tensor) -> Tensor:
    """grad_output times SiLU's derivative at input."""
    return torch.ops.opkiln.silu_backward(grad_output, input)
