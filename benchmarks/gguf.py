"""Packed weights beside the same weight held dense, and beside llama.cpp."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import gguf
import torch
from torch import Tensor

import opkiln
from benchmarks import llama_cpp_peer
from benchmarks.case import Case, copies_for, name_of
from benchmarks.report import GRID
from py_tests.support.gguf_reference import QUANTIZED, TYPES, NewerType, Type, random_weight
from py_tests.table.gguf import GATES

Shape = tuple[int, int]
UP, DOWN, SQUARE = (14336, 4096), (4096, 14336), (4096, 4096)
EVERY_TYPE_ROWS = (1, 8, 16, 64, 256, 2048)
# These are also timed beside llama.cpp, if it is there. The numbers are rows of x.
HEADLINE_LINEAR = {
    (Type.Q4_K, UP): (1, 4, 8, 16, 64, 256, 2048),
    (Type.Q4_K, DOWN): (1,),
    (Type.Q4_K, SQUARE): (1,),
    (Type.Q4_K, (18944, 3584)): (1, 5, 40),
    (Type.Q4_K, (5120, 2048)): (1,),
    (Type.Q4_K, (2048, 4096)): (1,),
    (Type.Q6_K, UP): (1,),
    (Type.Q8_0, UP): (1,),
}
HEADLINE_DEQUANTIZE = (Type.Q4_K, Type.Q6_K, Type.Q8_0)


class Weights:
    """Copies of one random weight, enough to keep it out of the GPU's cache."""

    def __init__(self, type: Type, shape: Shape, device: str) -> None:
        self.type, self.shape, self.device = type, shape, device
        self.name = f"{type.name}, {shape[0]} x {shape[1]}"
        self.packed = self._copies(random_weight(type, *shape, device))

    def _copies(self, tensor: Tensor) -> list[Tensor]:
        count = max(2, copies_for(tensor.nbytes)) if self.device == "cuda" else 1
        return [tensor, *(tensor.clone() for _ in range(count - 1))]

    def _dense(self, dtype: torch.dtype) -> Iterator[Tensor]:
        return itertools.cycle(
            self._copies(opkiln.gguf_dequantize(self.packed[0], self.type, dtype))
        )

    def _inputs(self, **others: object) -> list[dict[str, Any]]:
        return [{"data": data, "type": int(self.type), **others} for data in self.packed]

    def linear(
        self,
        table: str,
        label: str,
        rows: int,
        dtype: torch.dtype = torch.bfloat16,
        with_llama_cpp: bool = False,
    ) -> Case:
        x = torch.randn(rows, self.shape[1], device=self.device).to(dtype)
        dense = self._dense(dtype)
        peers = {"dense": lambda x, data, type: x @ next(dense).T}
        size = self.packed[0].nbytes + rows * sum(self.shape) * dtype.itemsize
        timers = llama_cpp_peer.product(x, self.packed, self.type) if with_llama_cpp else {}
        return Case(
            table, label, "gguf_linear", self._inputs(x=x), dict(peers), size, timers=timers
        )

    def gated(self, table: str, activation: str, rows: int) -> Case:
        x = torch.randn(rows, self.shape[1], device=self.device).bfloat16()
        inputs = self._inputs(x=x, activation=activation)
        return Case(table, f"{activation}: {_rows(rows)}", "gguf_gated_linear", inputs, {})

    def backward(self, table: str, label: str, rows: int) -> Case:
        grad = torch.randn(rows, self.shape[0], device=self.device).bfloat16()
        dense = self._dense(grad.dtype)
        peers = {"dense": lambda grad_output, data, type: grad_output @ next(dense)}
        flops = 2 * rows * self.shape[0] * self.shape[1]
        return Case(
            table,
            label,
            "gguf_linear_backward",
            self._inputs(grad_output=grad),
            dict(peers),
            flops=flops,
        )

    def dequantize(self, table: str, dtype: torch.dtype, with_llama_cpp: bool = False) -> Case:
        peers: dict[str, Callable[..., object]] = {}
        if self.device == "cuda":
            dense = self._dense(dtype)
            peers["copying the result"] = lambda data, type, dtype: next(dense).clone()
        elif not isinstance(self.type, NewerType):
            peers["gguf package"] = lambda data, type, dtype: gguf.dequantize(
                data.numpy(), self.type
            )
        if with_llama_cpp:
            peers |= llama_cpp_peer.dequantizer(self.type, self.shape)
        size = self.packed[0].nbytes + self.shape[0] * self.shape[1] * dtype.itemsize
        return Case(
            table, self.type.name, "gguf_dequantize", self._inputs(dtype=dtype), peers, size
        )


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count} rows"


def _gpu_cases() -> Iterator[Case]:
    for (type, shape), counts in HEADLINE_LINEAR.items():
        weights = Weights(type, shape, "cuda")
        for rows in counts:
            label = f"{weights.name}, {_rows(rows)}"
            yield weights.linear("gguf_linear, bfloat16", label, rows, with_llama_cpp=True)
    for type in HEADLINE_DEQUANTIZE:
        weights = Weights(type, UP, "cuda")
        yield weights.dequantize("gguf_dequantize to float16", torch.half, with_llama_cpp=True)

    table = f"{GRID}every type, 14336 x 4096, bfloat16"
    for type in TYPES:
        weights = Weights(type, UP, "cuda")
        yield from (weights.linear(table, f"{type.name}: {_rows(n)}", n) for n in EVERY_TYPE_ROWS)
        case = weights.dequantize(table, torch.bfloat16)
        yield dataclasses.replace(case, label=f"{type.name}: dequantize", peers={})

    table = f"{GRID}Q4_K in other shapes and dtypes"
    for shape, dtype in (
        *(
            (shape, torch.bfloat16)
            for shape in (UP, DOWN, SQUARE, (1024, 4096), (9728, 2560), (128256, 4096))
        ),
        (UP, torch.float16),
        (UP, torch.float32),
    ):
        weights = Weights(Type.Q4_K, shape, "cuda")
        name = f"{shape[0]} x {shape[1]}, {name_of(dtype)}"
        for rows in (1, 2, 8, 16, 17, 64, 128, 512):
            yield weights.linear(table, f"{name}: {_rows(rows)}", rows, dtype)

    weights = Weights(Type.Q4_K, (2 * UP[0], UP[1]), "cuda")
    for activation, rows in itertools.product(GATES, (1, 16, 64, 2048)):
        yield weights.gated(f"{GRID}gguf_gated_linear, {weights.name}, bfloat16", activation, rows)


def _cpu_cases() -> Iterator[Case]:
    quantized = [Weights(type, SQUARE, "cpu") for type in QUANTIZED]
    for weights in quantized:
        yield weights.dequantize("gguf_dequantize to float32, 4096 x 4096", torch.float32)
    table = "gguf_linear, float32, 14336 x 4096"
    for type in QUANTIZED:
        weights = Weights(type, UP, "cpu")
        for rows in (1, 3, 4, 8, 10, 11, 40, 41, 256) if type == Type.Q4_K else (1,):
            yield weights.linear(table, f"{type.name}, {_rows(rows)}", rows, torch.float32)


def cases(device: str) -> Iterator[Case]:
    return _gpu_cases() if device == "cuda" else _cpu_cases()


def backward_cases(device: str) -> Iterator[Case]:
    for shape in (UP, DOWN) if device == "cuda" else ():
        weights = Weights(Type.Q4_K, shape, device)
        for rows in (16, 128, 256, 2048):
            label = f"{weights.name}, {_rows(rows)}"
            yield weights.backward("gguf_linear_backward, bfloat16", label, rows)
