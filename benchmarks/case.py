"""One thing to time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from py_tests.table import OPERATORS

# Inputs take turns until they add up to this, which is five times an H100's L2.
ROTATION_BYTES = 250 * 2**20
MAX_COPIES = 512


@dataclass(frozen=True)
class Case:
    table: str
    """Cases of one table share their peers."""
    label: str
    operator: str
    inputs: list[dict[str, Any]]
    """Sets of the operator's arguments, which successive calls take in turn."""
    peers: dict[str, Callable[..., object]]
    """Each takes the same arguments."""
    bytes: int = 0
    flops: int = 0
    stated: dict[str, float] = field(default_factory=dict)
    """Microseconds on an H100 of peers that may not be installed."""
    timers: dict[str, Callable[[], float]] = field(default_factory=dict)
    """Of peers that a CUDA graph cannot hold. Each returns microseconds per call."""

    def contenders(self) -> dict[str, Callable[..., object]]:
        return {"opkiln": OPERATORS[self.operator].op, **self.peers}

    def check(self) -> None:
        row = OPERATORS[self.operator]
        row.check(row.run(self.inputs[0]), **self.inputs[0])


def copies_for(size_in_bytes: int) -> int:
    return min(MAX_COPIES, -(-ROTATION_BYTES // size_in_bytes))


def bytes_of(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
