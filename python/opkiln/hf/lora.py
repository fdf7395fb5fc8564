"""A plain LoRA of PEFT on a packed layer, as one operator.

Any option but dropout, and any hook on a module inside, leaves the call to PEFT. A step is bound by
the host, so modules' dictionaries are read directly here.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Identity, Linear, Module

from opkiln.hf.overrides import autocast_dtype, is_plain
from opkiln.hf.tensor import GgufTensor

_lora_linear = torch.ops.opkiln._gguf_lora_linear.default


def fuse_future_adapters(body: Module) -> None:
    """PEFT puts its layers in after the model is made, so each call looks for new ones."""
    places = [
        (parent, name)
        for parent in body.modules()
        for name, child in parent.named_children()
        if isinstance(child, Linear)
    ]
    body.register_forward_pre_hook(partial(_fuse_adapters, places))


def _fuse_adapters(places: list[tuple[Module, str]], _body: Module, _args: Any) -> None:
    if torch.compiler.is_compiling() or (peft := sys.modules.get("peft.tuners.lora")) is None:
        return
    for parent, name in places:
        layer: Any = parent._modules.get(name)
        if type(layer) is peft.Linear and "forward" not in vars(layer):
            layer.forward = partial(_forward, layer)


def _forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = None if args or kwargs or torch.compiler.is_compiling() else _fused(layer, x)
    return type(layer).forward(layer, x, *args, **kwargs) if result is None else result


def _parameters_of(module: Any) -> Any:
    return module._parameters if type(module) is Linear and is_plain(module) else None


def _fused(layer: Any, x: Tensor) -> Tensor | None:
    """None unless the operator computes what PEFT would."""
    names, modules = layer.active_adapters, layer._modules
    if len(names) != 1 or layer.disable_adapters or layer.merged or names[0] in layer.lora_variant:
        return None
    name = names[0]
    base = _parameters_of(modules["base_layer"])
    a = _parameters_of(modules["lora_A"]._modules.get(name))
    b = _parameters_of(modules["lora_B"]._modules.get(name))
    if not (base and a and b) or b["bias"] is not None or x.dim() < 2:
        return None
    weight, bias, dtype = base["weight"], base["bias"], autocast_dtype(x)
    if (
        type(weight) is not GgufTensor
        or weight.row_order is not None
        or weight.column_order is not None
        or (bias is not None and bias.requires_grad)
        or autocast_dtype(a["weight"]) != dtype  # PEFT computes the update in the factors' own.
    ):
        return None
    x, dropout = x.to(dtype), modules["lora_dropout"]._modules[name]
    dropped = x if type(dropout) is Identity and is_plain(dropout) else dropout(x)
    return _lora_linear(
        x,
        weight.blocks,
        weight.form.types[0],
        None if bias is None else bias.to(dtype),
        weight.scale,
        a["weight"],
        b["weight"],
        layer.scaling[name],
        None if dropped is x else dropped,
    )
