"""Ways to change what one model does, with no change to the classes that other models share."""

from collections.abc import Callable
from functools import cache
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module


def is_plain(module: Module) -> bool:
    """Whether a call of it is its class's `forward` alone, so that nothing would miss the call."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in vars(module)
    )


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The one in which a linear layer would take it."""
    device = x.device.type
    is_cast = device != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


class _Globals(dict[str, Any]):
    """A few names, over a module's that stay live."""

    def __init__(self, own: dict[str, Any], others: dict[str, Any]) -> None:
        super().__init__(own, __name__=others["__name__"])
        self._others = others

    def __missing__(self, name: str) -> Any:
        return self._others[name]


@cache
def with_helper(function: Any, name: str, helper: Callable[..., Any]) -> Any:
    """A copy of `function` that calls `helper(original, ...)` in place of its global `name`."""
    inner, names, closure = (
        getattr(function, "__wrapped__", None),
        function.__globals__,
        function.__closure__,
    )
    if inner is None:
        others = names
        names = _Globals(
            {name: lambda *args, **kwargs: helper(others[name], *args, **kwargs)}, others
        )
    elif closure:  # A decorator holds the function in one of its cells.
        replaced = CellType(with_helper(inner, name, helper))
        closure = tuple(replaced if cell.cell_contents is inner else cell for cell in closure)
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
