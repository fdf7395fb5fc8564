"""Tells Inductor about the operators, as soon as it is imported.

When torch 2.11's Inductor meets an operator that it does not know, it formats the arguments for a
log message, and with them every node that they depend on. Deep in a model that overflows the stack.
Importing Inductor takes seconds, so this waits until something else does.
"""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

_MODULE = "torch._inductor.lowering"


def _register_fallbacks(lowering: Any) -> None:
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("opkiln::"):
            base, _, overload = name.removeprefix("opkiln::").partition(".")
            op = getattr(getattr(torch.ops.opkiln, base), overload or "default")
            tag = lowering.get_layout_constraint_tag(op, with_default=True)
            lowering.make_fallback(
                op, lowering.tag_to_layout_constraint(tag), warn=False, override_decomp=True
            )


class _AfterImport:
    """A finder that leaves the finding to the others, and adds a step to the loading."""

    def find_spec(
        self, name: str, _path: Sequence[str] | None, _target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        assert spec is not None
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            _register_fallbacks(module)

        loader.exec_module = exec_module
        return spec


def register() -> None:
    if _MODULE in sys.modules:
        _register_fallbacks(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _AfterImport())
