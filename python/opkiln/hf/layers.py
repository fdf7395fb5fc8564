"""transformers' RMS norms and gated activations on opkiln's operators."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opkiln.elementwise import silu_mul
from opkiln.hf.overrides import is_plain
from opkiln.llm import Architecture
from opkiln.norm import rms_norm

_SILU = ("SiLU", "SiLUActivation")


def adds_one_to_norms(shape: Architecture) -> bool:
    """Whether transformers adds 1 to a norm's weight. The file then holds the sum."""
    return shape.name.startswith(("gemma3", "qwen35"))


def fuse_layers(model: torch.nn.Module, shape: Architecture) -> None:
    for module in model.modules():
        kind = type(module).__name__
        if kind.endswith("RMSNorm"):
            module.forward = partial(_norm, module, shape.epsilon, adds_one_to_norms(shape))
        elif kind.endswith("RMSNormGated"):
            module.forward = partial(_gated_norm, module, shape.epsilon)
        elif kind.endswith("MLP") and hasattr(module, "down_proj"):
            module.forward = partial(_mlp, module)


def _norm(norm: Any, epsilon: float, adds_one: bool, x: Tensor) -> Tensor:
    weight = getattr(norm, "weight", None)
    if weight is not None and (adds_one or weight.dtype != x.dtype):
        weight = weight.to(torch.promote_types(x.dtype, torch.float32))
        weight = weight + 1 if adds_one else weight
    return rms_norm(x, weight, epsilon)


def _gated_norm(norm: Any, epsilon: float, x: Tensor, gate: Tensor) -> Tensor:
    return silu_mul(gate.to(x.dtype), _norm(norm, epsilon, False, x))


def _mlp(mlp: Any, x: Tensor) -> Tensor:
    is_merged = "gate_up_proj" in mlp._modules  # as Phi's is
    activation = mlp.activation_fn if is_merged else mlp.act_fn
    if type(activation).__name__ not in _SILU or not is_plain(activation):
        return type(mlp).forward(mlp, x)
    if is_merged:
        return mlp.down_proj(silu_mul(*mlp.gate_up_proj(x).chunk(2, -1)))
    return mlp.down_proj(silu_mul(mlp.gate_proj(x), mlp.up_proj(x)))
