"""Softmax along any dimension."""

import torch
from torch import Tensor


def softmax_forward(input: Tensor, dim: int = -1) -> Tensor:
    """exp(input) / sum(exp(input)). A line of only -inf gives NaN."""
    return torch.ops.opkiln.softmax_forward(input, dim)


def softmax_backward(grad_output: Tensor, output: Tensor, dim: int = -1) -> Tensor:
    """The gradient of the input, where output is softmax_forward's result."""
    return torch.ops.opkiln.softmax_backward(grad_output, output, dim)
