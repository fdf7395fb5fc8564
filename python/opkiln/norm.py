"""RMS norm and batch norm.

Batch norm takes [batch, channels, ...], and one value for each channel in its other tensors. Those
may be float32 beside 16-bit input.
"""

import torch
from torch import Tensor


def rms_norm(input: Tensor, weight: Tensor | None = None, epsilon: float = 1e-6) -> Tensor:
    """input / sqrt(mean(input^2) + epsilon) * weight, over the last dimension."""
    return torch.ops.opkiln.rms_norm(input, weight, epsilon)


def rms_norm_residual(
    input: Tensor, residual: Tensor, weight: Tensor | None = None, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """The norm of input + residual, and that sum."""
    return torch.ops.opkiln.rms_norm_residual(input, residual, weight, epsilon)


def rms_norm_add(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    epsilon: float = 1e-6,
    scale: Tensor | None = None,
    other: Tensor | None = None,
    input_weight: Tensor | None = None,
    other_weight: Tensor | None = None,
) -> Tensor:
    """(residual + the norm of input) * scale, which ends a branch in Gemma. For inference.

    With `other`, the sum of its norm and input's, each with its own weight, takes input's place.
    """
    return torch.ops.opkiln.rms_norm_add(
        input, residual, weight, epsilon, scale, other, input_weight, other_weight
    )


def rms_norm_backward(
    grad_output: Tensor, input: Tensor, weight: Tensor | None = None, epsilon: float = 1e-6
) -> Tensor:
    """The gradient of rms_norm's input."""
    return torch.ops.opkiln.rms_norm_backward(grad_output, input, weight, epsilon)


def batch_norm_forward(
    input: Tensor,
    gamma: Tensor,
    beta: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    epsilon: float = 1e-5,
) -> Tensor:
    """(input - running_mean) / sqrt(running_var + epsilon) * gamma + beta."""
    return torch.ops.opkiln.batch_norm_forward(
        input, gamma, beta, running_mean, running_var, epsilon
    )


def batch_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    gamma: Tensor,
    mean: Tensor,
    var: Tensor,
    epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of batch_norm_forward's input, gamma and beta."""
    return torch.ops.opkiln.batch_norm_backward(grad_output, input, gamma, mean, var, epsilon)


def batch_norm_train(
    input: Tensor, gamma: Tensor, beta: Tensor, epsilon: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalizes by the batch's own mean and biased variance, and returns those too."""
    return torch.ops.opkiln.batch_norm_train(input, gamma, beta, epsilon)


def batch_norm_train_backward(
    grad_output: Tensor,
    input: Tensor,
    gamma: Tensor,
    mean: Tensor,
    var: Tensor,
    epsilon: float = 1e-5,
    grad_mean: Tensor | None = None,
    grad_var: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of batch_norm_train's input, gamma and beta. mean and var are its results."""
    return torch.ops.opkiln.batch_norm_train_backward(
        grad_output, input, gamma, mean, var, epsilon, grad_mean, grad_var
    )
