"""Looks for shapes of real models that take longer than their neighbours and their bytes predict.

A series is one operator in one shape, at every number of rows from 1 to 70. Each is reported by its
worst case, as a row whose one peer is the prediction.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import opkiln
from benchmarks.case import copies_for
from benchmarks.report import PREDICTED, Row
from py_tests.support.gguf_reference import Type, random_weight

ROWS = range(1, 71)
MAX_CALLS = 24
METHOD = f"best of 3 replays of a CUDA graph of up to {MAX_CALLS} calls on inputs in turn"
KEYS = 1024
VOCABULARIES = (32000, 49152, 65536, 100352, 128256, 151936, 201088, 262144)

# With what llama.cpp takes where a row is not whole blocks of 256.
COMMON_TYPES = {
    Type.Q4_K: Type.Q5_0,
    Type.Q5_K: Type.Q5_1,
    Type.Q6_K: Type.Q8_0,
    Type.Q8_0: Type.Q8_0,
    Type.IQ4_XS: Type.IQ4_NL,
    Type.MXFP4: Type.MXFP4,
}


class Model(NamedTuple):
    width: int
    hidden: int
    heads: int
    kv_heads: int
    dim: int
    vocabulary: int
    experts: tuple[int, int, int] | None = None
    """How many there are, how many a token takes, and their width."""


MODELS = {
    "Llama 3 8B": Model(4096, 14336, 32, 8, 128, 128256),
    "Llama 3 70B": Model(8192, 28672, 64, 8, 128, 128256),
    "Qwen2.5 7B": Model(3584, 18944, 28, 4, 128, 152064),
    "Qwen3 4B": Model(2560, 9728, 32, 8, 128, 151936),
    "Qwen3-0.6B": Model(1024, 3072, 16, 8, 128, 151936),
    "Qwen 3.5 27B": Model(5120, 17408, 24, 4, 256, 248320),
    "Qwen3-30B-A3B": Model(2048, 0, 32, 4, 128, 151936, (128, 8, 768)),
    "Qwen 3.5 35B-A3B": Model(2048, 512, 16, 2, 256, 248320, (256, 8, 512)),
    "gpt-oss-20b": Model(2880, 0, 64, 8, 64, 201088, (32, 4, 2880)),
    "Gemma 4 26B-A4B": Model(2816, 2112, 16, 8, 256, 262144, (128, 8, 704)),
    "Phi-3 mini": Model(3072, 8192, 32, 32, 96, 32064),
    "Mistral Small 3": Model(5120, 32768, 32, 8, 128, 131072),
    "SmolLM2 1.7B": Model(2048, 8192, 32, 32, 64, 49152),
    "SmolLM2 135M": Model(576, 1536, 9, 3, 64, 49152),
}


class Series(NamedTuple):
    name: str
    times: list[float]
    sizes: list[float]
    """The bytes that each call must read."""


def graph_microseconds(calls: list[Callable[[], object]]) -> float:
    graph = torch.cuda.CUDAGraph()
    calls[0]()
    graph.capture_begin(_pool_keeper().pool())
    for call in calls:
        call()
    graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
    graph.replay()
    for mark in marks:
        mark.record()
        if mark is not marks[-1]:
            graph.replay()
    marks[-1].synchronize()
    return min(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) * 1000 / len(calls)


@functools.cache
def _pool_keeper() -> torch.cuda.CUDAGraph:
    """Thousands of graphs share this one's memory, which spares each a trip to the driver."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    torch.zeros(1, device="cuda")
    graph.capture_end()
    return graph


def _calls_for(size: int) -> int:
    return max(2, min(MAX_CALLS, 2 * copies_for(size)))


def _product(name: str, type: Type, outputs: int, columns: int) -> Series:
    weight = random_weight(type, outputs, columns, "cuda")
    weights = [weight.clone() for _ in range(_calls_for(weight.nbytes))]
    x = torch.randn(ROWS[-1], columns, device="cuda", dtype=torch.bfloat16)
    times = [
        graph_microseconds(
            [functools.partial(opkiln.gguf_linear, x[:rows], one, type) for one in weights]
        )
        for rows in ROWS
    ]
    sizes = [weight.nbytes + 2.0 * rows * (outputs + columns) for rows in ROWS]
    return Series(f"{name}, {type.name} {outputs} x {columns}", times, sizes)


def _fitting(type: Type, columns: int) -> Type:
    return type if columns % 256 == 0 else COMMON_TYPES[type]


def _products(type: Type) -> Iterator[Series]:
    for name, model in MODELS.items():
        queries, keys = model.heads * model.dim, model.kv_heads * model.dim
        shapes = [(queries + 2 * keys, model.width), (model.width, queries)]
        if model.hidden:
            shapes += [(2 * model.hidden, model.width), (model.width, model.hidden)]
        if type == Type.Q6_K:
            shapes += [(keys, model.width), (model.vocabulary, model.width)]
        for outputs, columns in dict.fromkeys(shapes):
            yield _product(name, _fitting(type, columns), outputs, columns)


def _experts(name: str, type: Type, width: int, count: int, top_k: int, hidden: int) -> Series:
    shapes = (hidden, width), (hidden, width), (width, hidden)
    types = [_fitting(type, columns) for _, columns in shapes]
    data = [
        random_weight(own, count * outputs, columns, "cuda").view(count, outputs, -1)
        for own, (outputs, columns) in zip(types, shapes, strict=True)
    ]
    x = torch.randn(ROWS[-1], width, device="cuda", dtype=torch.bfloat16)
    turns = [
        opkiln.moe_route(torch.randn(ROWS[-1], count, device="cuda"), top_k)
        for _ in range(MAX_CALLS)
    ]
    layer = functools.partial(opkiln.gguf_experts, data=data, types=list(map(int, types)))
    expert_bytes = sum(each.nbytes for each in data) / count
    sizes = [expert_bytes * count * (1 - (1 - top_k / count) ** rows) for rows in ROWS]
    times = [
        graph_microseconds(
            [
                functools.partial(layer, x[:rows], ids[:rows], weights[:rows])
                for weights, ids in turns[: _calls_for(int(size))]
            ]
        )
        for rows, size in zip(ROWS, sizes, strict=True)
    ]
    return Series(f"{name}, {types[0].name}", times, sizes)


def _mixtures(type: Type) -> Iterator[Series]:
    for name, model in MODELS.items():
        if model.experts:
            yield _experts(name, type, model.width, *model.experts)


def _in_turn(call: Callable[[Tensor], object], inputs: Tensor, rows: int) -> float:
    parts = inputs.split(rows)[: min(len(inputs) // rows, _calls_for(inputs[:rows].nbytes))]
    return graph_microseconds([functools.partial(call, part) for part in parts])


def _samplers(**settings: float) -> Iterator[Series]:
    tensors = {name: torch.tensor([value], device="cuda") for name, value in settings.items()}
    draw = functools.partial(opkiln.sample, **tensors, generator=None)
    for vocabulary in VOCABULARIES:
        logits = 2 * torch.randn(8 * ROWS[-1], vocabulary, device="cuda")
        times = [_in_turn(draw, logits, rows) for rows in ROWS]
        yield Series(
            f"vocabulary {vocabulary:,}", times, [4.0 * rows * vocabulary for rows in ROWS]
        )


def _attention(name: str, model: Model) -> Series:
    pages = torch.randperm(4 * ROWS[-1] * KEYS // 16, device="cuda").view(-1, KEYS // 16)
    shape = (pages.numel(), 16, model.kv_heads, model.dim)
    k, v = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    q = k.new_ones(ROWS[-1], 1, model.heads, model.dim)
    lengths = pages.new_full((ROWS[-1],), KEYS)

    def attend(table: Tensor) -> object:
        return opkiln.flash_attention_paged(q[: len(table)], k, v, table, lengths[: len(table)])

    sizes = [2.0 * rows * k.nbytes / len(pages) for rows in ROWS]
    return Series(name, [_in_turn(attend, pages, rows) for rows in ROWS], sizes)


def _predictions(group: list[Series]) -> tuple[Tensor, Tensor]:
    """For each case, by its series' next smaller and all larger cases, and by the other series."""
    times = torch.tensor([series.times for series in group])
    sizes = torch.tensor([series.sizes for series in group])
    by_rows = times.flip(1).cummin(1).values.flip(1)
    by_rows[:, 1:] = torch.minimum(by_rows[:, 1:], times[:, :-1] * sizes[:, 1:] / sizes[:, :-1])
    # For each number of rows, the line through times and bytes with the least relative error.
    terms = torch.stack([torch.ones_like(sizes.T), sizes.T / 1e6], dim=2)
    line = torch.linalg.lstsq(terms / times.T[..., None], terms[..., :1]).solution
    return by_rows, (terms @ line)[..., 0].T


def groups() -> Iterator[tuple[str, list[Series]]]:
    with torch.cuda.stream(torch.cuda.Stream()):
        for type in COMMON_TYPES:
            yield f"gguf_linear, {type.name}", list(_products(type))
            yield f"gguf_experts, {type.name}", list(_mixtures(type))
        yield "sample, top-k 50 and top-p 0.9", list(_samplers(top_k=50, top_p=0.9))
        yield "sample, top-p 0.9", list(_samplers(top_p=0.9))
        yield f"decode attention, {KEYS:,} keys", [_attention(*item) for item in MODELS.items()]


def rows(device: str) -> Iterator[Row]:
    if device != "cuda":
        return
    for table, group in groups():
        for series, predicted in zip(group, torch.minimum(*_predictions(group)), strict=True):
            worst = int((torch.tensor(series.times) / predicted).argmax())
            times = {"opkiln": series.times[worst], PREDICTED: float(predicted[worst])}
            times = {name: round(time, 2) for name, time in times.items()}
            yield Row(
                table, f"{series.name}, at {ROWS[worst]}", int(series.sizes[worst]), 0, times, {}
            )
