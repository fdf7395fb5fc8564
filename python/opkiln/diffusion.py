"""For diffusers: the linear layers of a GGUF model on `gguf_linear`."""

from typing import Any

import torch
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from torch import Tensor

from opkiln.gguf import gguf_linear

__all__ = ["use_gguf_linear"]


class _Linear(GGUFLinear):  # type: ignore[misc]
    """The weight stays diffusers' own, which its offloading and its LoRA loaders know.

    Hooks hold on to the earlier `forward`, so it is the two methods under it that change.
    """

    def forward_native(self, inputs: Tensor) -> Tensor:
        weight = self.weight
        if not isinstance(weight, GGUFParameter):  # A loader has dequantized it.
            return super().forward_native(inputs)
        bias = None if self.bias is None else self.bias.to(self.compute_dtype)
        # As a plain tensor, or the result would take the weight's class.
        return gguf_linear(
            inputs.to(self.compute_dtype), weight.as_tensor(), int(weight.quant_type), bias
        )

    forward_cuda = forward_native


def use_gguf_linear(model: Any) -> Any:
    """Changes a model or a pipeline that diffusers loaded from a GGUF file, and returns it."""
    parts = [model] if isinstance(model, torch.nn.Module) else model.components.values()
    layers = [
        layer
        for part in parts
        if isinstance(part, torch.nn.Module)
        for layer in part.modules()
        if isinstance(layer, GGUFLinear)
    ]
    if not layers:
        raise ValueError("the model has no GGUF layers; load it with a GGUFQuantizationConfig")
    for layer in layers:
        layer.__class__ = _Linear
    return model
