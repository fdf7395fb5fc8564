"""Times every operator's test sample at a usual size, and with either size ten times as large."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.cliffs import graph_microseconds
from benchmarks.report import PREDICTED, Row
from py_tests.table import OPERATORS
from py_tests.table.row import Make

METHOD = "best of 3 replays of a CUDA graph of 3 calls"
# Too large for L2, which would flatter it.
USUAL = (2048, 16384)
# These samples have further dimensions.
SMALLER = {
    "max_pool2d": (256, 1024),
    "rope": (2048, 1024),
    "flash_attention": (256, 16384),
    "gguf_dequantize": (2048, 8192),
    "dequant_gguf": (256, 2048),
    "batch": (512, 8192),
}


class _OnDevice(Make):  # type: ignore[misc]
    """Drawing this many values on the CPU would take minutes."""

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, device=self.device)).to(self.dtype)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(low, high).to(self.dtype)

    def integers(self, *shape: int, low: int = 0, high: int = 2**62) -> Tensor:
        return torch.randint(low, high, shape, device=self.device)

    def as_dtype(self, dtype: torch.dtype) -> "_OnDevice":
        return _OnDevice(self.device, dtype)


def rows(device: str) -> Iterator[Row]:
    if device != "cuda":
        return
    stream = torch.cuda.Stream()
    for row in OPERATORS.values():
        name = row.name
        height, width = next(
            (size for start, size in SMALLER.items() if name.startswith(start)), USUAL
        )
        times = {}
        with torch.cuda.stream(stream):
            for size in ((height, width), (10 * height, width), (height, 10 * width)):
                arguments = row.sample(_OnDevice(device, row.dtypes[:3][-1]), *size)
                times[size] = graph_microseconds([functools.partial(row.op, **arguments)] * 3)
        usual, worst = times[height, width], max(times, key=times.__getitem__)
        outcome = {"opkiln": round(times[worst], 2), PREDICTED: round(10 * usual, 2)}
        yield Row("every operator", f"{name}, {worst[0]:,} x {worst[1]:,}", 0, 0, outcome, {})
