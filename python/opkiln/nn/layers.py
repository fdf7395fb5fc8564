"""torch.nn's layers with another forward. Arguments, initial values and state dicts are torch's."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.utils import _pair

from opkiln._matmul import matmul
from opkiln.elementwise import gelu_forward, relu_forward, sigmoid_forward, vector_add
from opkiln.norm import batch_norm_forward, batch_norm_train
from opkiln.pooling import max_pool2d_forward
from opkiln.softmax import softmax_forward


class Linear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        out = matmul(input.unsqueeze(0).flatten(0, -2), self.weight.t())
        bias: Tensor | None = self.bias
        if bias is not None:
            out = vector_add(out, bias.to(out.dtype))  # Autocast may have lowered the product.
        shape = list(input.shape)
        shape[-1] = out.size(1)
        return out.reshape(shape)


class ReLU(torch.nn.ReLU):
    """With `inplace` it is torch's, since the operator never writes to its input."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.relu_(input) if self.inplace else relu_forward(input)


class Sigmoid(torch.nn.Sigmoid):
    def forward(self, input: Tensor) -> Tensor:
        return sigmoid_forward(input)


class GELU(torch.nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        return gelu_forward(input, self.approximate)


class Softmax(torch.nn.Softmax):
    dim: int

    def __init__(self, dim: int) -> None:
        super().__init__(dim)

    def forward(self, input: Tensor) -> Tensor:
        return softmax_forward(input, self.dim)


class MaxPool2d(torch.nn.MaxPool2d):
    """Without `dilation`, `ceil_mode` and `return_indices`."""

    def __setattr__(self, name: str, value: Any) -> None:
        """Options are taken in when set: a scripted forward could not read a number or a pair."""
        is_dilated = name == "dilation" and set(_pair(value)) != {1}
        if is_dilated or (name in ("ceil_mode", "return_indices") and value):
            raise ValueError(f"opkiln.nn.MaxPool2d does not have the option {name}")
        super().__setattr__(name, value)
        if name in ("kernel_size", "stride", "padding") and hasattr(self, "padding"):
            sizes = (self.kernel_size, self.stride or self.kernel_size, self.padding)
            self.window = tuple(_pair(size)[axis] for size in sizes for axis in (0, -1))

    def forward(self, input: Tensor) -> Tensor:
        kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w = self.window
        return max_pool2d_forward(input, kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w)[0]


class BatchNorm(_BatchNorm):
    """Batch norm of [batch, channels, ...] with any number of further dimensions."""

    def _check_input_dim(self, input: Tensor) -> None:
        """The operators take any rank."""

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        running_mean, running_var = self.running_mean, self.running_var
        gamma: Tensor | None = self.weight
        beta: Tensor | None = self.bias
        if gamma is None:
            gamma = input.new_ones(self.num_features)
        if beta is None:
            beta = torch.zeros_like(gamma)
        if running_mean is not None and running_var is not None and not self.training:
            return batch_norm_forward(input, gamma, beta, running_mean, running_var, self.eps)

        out, mean, var = batch_norm_train(input, gamma, beta, self.eps)
        count = input.numel() // input.size(1)
        if count == 1:
            raise ValueError("batch statistics need more than one value in each channel")
        if self.training and self.track_running_stats:
            self._track(mean.detach(), var.detach(), count)
        return out

    def _track(self, mean: Tensor, var: Tensor, count: int) -> None:
        batches, momentum = self.num_batches_tracked, self.momentum
        running_mean, running_var = self.running_mean, self.running_var
        if batches is not None:
            batches.add_(1)
        if running_mean is not None and running_var is not None and count > 0:
            for running, value in ((running_mean, mean), (running_var, var * count / (count - 1))):
                if momentum is not None:
                    running.add_(value - running, alpha=momentum)
                elif batches is not None:
                    running.add_((value - running) / batches)


class BatchNorm1d(torch.nn.BatchNorm1d, BatchNorm):
    pass


class BatchNorm2d(torch.nn.BatchNorm2d, BatchNorm):
    pass


class BatchNorm3d(torch.nn.BatchNorm3d, BatchNorm):
    pass
