"""Plain tensors and opkiln's attention for the step that `generate` compiles.

Compiled code checks and unwraps each tensor subclass in Python on every call, which for an 8B model
takes as long as the GPU needs for the token.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Linear, Module

from opkiln.gguf import gguf_linear
from opkiln.hf import attention
from opkiln.hf.overrides import is_plain
from opkiln.hf.tensor import GgufTensor


class _Unwrapped(Linear):
    """The same layer, with its weight's inner tensors as buffers."""

    def __init__(self, layer: Any) -> None:
        weight = layer.weight
        vars(self).update(vars(layer), _buffers={"blocks": weight.blocks, "scale": weight.scale})
        self.ggml_type = weight.form.types[0]

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(input.dtype)
        return gguf_linear(input, self.blocks, self.ggml_type, bias, self.scale)  # type: ignore[arg-type]


def unwrap_for_generate(model: Any) -> None:
    model.get_compiled_call = partial(_compiled_call, model)


def _can_unwrap(layer: Module) -> bool:
    weight = layer.weight if type(layer) is Linear and is_plain(layer) else None
    return type(weight) is GgufTensor and weight.row_order is None and weight.column_order is None


def _compiled_call(model: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """`generate` asks for it anew each time, so it has the weights as they are then."""
    compiled = type(model).get_compiled_call(model, *args, **kwargs)
    swaps = [
        (parent._modules, name, layer, _Unwrapped(layer))
        for parent in model.modules()
        for name, layer in parent.named_children()
        if _can_unwrap(layer)
    ]
    config, implementation = model.config, model.config._attn_implementation

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            if implementation == "sdpa":
                config._attn_implementation, kwargs["page_tables"] = attention.IMPLEMENTATION, []
            for children, name, _, unwrapped in swaps:
                children[name] = unwrapped
            return compiled(*args, **kwargs)
        finally:
            config._attn_implementation = implementation
            for children, name, layer, _ in swaps:
                children[name] = layer

    return call
