"""Max pooling of [batch, channels, height, width], with or without the batch."""

import torch
from torch import Tensor


def max_pool2d_forward(
    input: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
) -> tuple[Tensor, Tensor]:
    """The maxima, and where each lies as an int32 h * width + w."""
    return torch.ops.opkiln.max_pool2d_forward(
        input, kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w
    )


def max_pool2d_backward(
    grad_output: Tensor,
    indices: Tensor,
    height: int,
    width: int,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
) -> Tensor:
    """The gradient of an input of that height and width. It is the same on every run."""
    return torch.ops.opkiln.max_pool2d_backward(
        grad_output, indices, height, width, kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w
    )
