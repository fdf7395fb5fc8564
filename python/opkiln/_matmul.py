"""Matrix products. They are differentiable, and cast under autocast as torch's own are."""

import torch
from torch import Tensor


def matmul(a: Tensor, b: Tensor, use_tiled: bool = True) -> Tensor:
    """[m, k] by [k, n]. Without use_tiled, CUDA runs the plain one-thread-per-output kernel."""
    return torch.ops.opkiln.matmul(a, b, use_tiled)


def batched_matmul(a: Tensor, b: Tensor) -> Tensor:
    """[batch, m, k] by [batch, k, n]."""
    return torch.ops.opkiln.batched_matmul(a, b)
