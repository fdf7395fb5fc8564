"""transformers' RMS norms as one launch each."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opkiln.llm import Architecture
from opkiln.norm import rms_norm


def adds_one_to_norms(shape: Architecture) -> bool:
    """Whether transformers adds 1 to a norm's weight. The file then holds the sum."""
    return shape.name.startswith(("gemma3", "qwen35"))


def fuse_norms(model: torch.nn.Module, shape: Architecture) -> None:
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = partial(_forward, module, shape.epsilon, adds_one_to_norms(shape))


def _forward(norm: Any, epsilon: float, adds_one: bool, x: Tensor) -> Tensor:
    weight = getattr(norm, "weight", None)
    if weight is not None and (adds_one or weight.dtype != x.dtype):
        weight = weight.to(torch.promote_types(x.dtype, torch.float32))
        weight = weight + 1 if adds_one else weight
    return rms_norm(x, weight, epsilon)
