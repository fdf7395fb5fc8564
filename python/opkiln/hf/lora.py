"""A plain LoRA of PEFT on a packed layer, as one node of the autograd graph.

The update is added in place to the layer's result, and its gradient to the layer's. Any option but
dropout, and any hook on a module inside, leaves the call to PEFT.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import Linear, Module

from opkiln.hf.overrides import autocast_dtype, is_plain
from opkiln.hf.tensor import GgufTensor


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


def _plain_adapter(layer: Any) -> str | None:
    """The one that is active, if this file computes what PEFT would."""
    names, modules = layer.active_adapters, layer._modules
    if len(names) != 1 or layer.disable_adapters or layer.merged or names[0] in layer.lora_variant:
        return None
    name = names[0]
    base, a, b = (
        modules["base_layer"],
        *(modules[each]._modules.get(name) for each in ("lora_A", "lora_B")),
    )
    if not all(type(each) is Linear and is_plain(each) for each in (base, a, b)):
        return None
    bias = base._parameters["bias"]
    has_frozen_bias = b._parameters["bias"] is None and (bias is None or not bias.requires_grad)
    return name if has_frozen_bias and type(base._parameters["weight"]) is GgufTensor else None


def _forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    name = None if args or kwargs or torch.compiler.is_compiling() else _plain_adapter(layer)
    if name is None:
        return type(layer).forward(layer, x, *args, **kwargs)
    a, b, dtype = layer.lora_A[name].weight, layer.lora_B[name].weight, autocast_dtype(x)
    if autocast_dtype(a) != dtype:  # PEFT would compute the update in the factors' own.
        return type(layer).forward(layer, x)
    base, scaling, x = layer.base_layer, layer.scaling[name], x.to(dtype)
    dropped = layer.lora_dropout[name](x)

    with torch.no_grad():
        down, up = a.to(dtype), b.to(dtype)
        h = torch.mm(dropped.reshape(-1, x.shape[-1]), down.T)
    # The node saves its tensors before the layer's product, which a checkpoint thereby skips
    # where it is the last that it would compute again.
    node = _Lora.apply(
        x, None if dropped is x else dropped, a, b, (h, down, up, base.weight, scaling)
    )
    with torch.no_grad():
        result = base.weight.multiply(x, base.bias)
        result.view(-1, len(b)).addmm_(h, up.T, alpha=scaling)
        node.data = result
    return node


class _Lora(torch.autograd.Function):
    """Its result has the right shape, and no values yet."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dropped: Tensor | None, a: Tensor, b: Tensor, rest: Any
    ) -> Tensor:
        h, down, up, ctx.weight, ctx.scaling = rest
        ctx.has_dropout = dropped is not None
        ctx.save_for_backward(x if dropped is None else dropped, h, down, up)
        return x.new_empty_strided((*x.shape[:-1], len(b)), (0,) * x.dim())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, h, down, up = ctx.saved_tensors
        needs_x, needs_dropped, needs_a, needs_b, _ = ctx.needs_input_grad
        rows = grad.reshape(-1, len(up))
        grad_h = torch.mm(rows, up).mul_(ctx.scaling)
        grad_x = ctx.weight.multiply_backward(grad) if needs_x else None
        if grad_x is not None and not ctx.has_dropout:
            grad_x.view(-1, x.shape[-1]).addmm_(grad_h, down)
        return (
            grad_x,
            torch.mm(grad_h, down).view(x.shape) if needs_dropped else None,
            torch.mm(grad_h.T, x.reshape(-1, x.shape[-1])) if needs_a else None,
            torch.mm(rows.T, h * ctx.scaling) if needs_b else None,
            None,
        )
