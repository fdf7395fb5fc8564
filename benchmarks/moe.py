"""A layer of experts, from router logits to the weighted sum, beside torch's grouped product."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import opkiln
from benchmarks import timing
from benchmarks.case import ROTATION_BYTES
from benchmarks.report import Row
from py_tests.support.gguf_reference import Type, random_weight
from py_tests.table.moe import check_expert_backward, check_experts

METHOD = timing.METHOD["cuda"]
PEER = "dense `_grouped_mm`, products alone"
TOKENS = (1, 8, 64, 2048)
# (experts, top k, width, expert width, type), with the peer's microseconds on an H100.
LAYERS = {
    (128, 8, 2048, 768, Type.Q4_K): (51, 207, 453, 638),
    (256, 8, 2048, 512, Type.Q4_K): (41, 168, 533, 660),
    (32, 4, 2880, 2880, Type.MXFP4): (106, 419, 634, 995),
}


class Layer:
    def __init__(self, experts: int, top_k: int, width: int, hidden: int, type: Type) -> None:
        self.experts, self.top_k, self.width, self.type = experts, top_k, width, int(type)
        self.data = [
            random_weight(type, experts * rows, columns, "cuda").view(experts, rows, -1)
            for rows, columns in ((hidden, width), (hidden, width), (width, hidden))
        ]
        self.bytes = sum(each.nbytes for each in self.data)
        self.name = f"{top_k} of {experts} experts of {width:,} x {hidden:,} in {type.name}"

    def inputs(self, tokens: int) -> list[dict[str, Any]]:
        """With few tokens, successive calls are steered to experts that L2 no longer holds."""
        touched = self.bytes * min(1, tokens * self.top_k / self.experts)
        sets = []
        for turn in range(max(2, int(2 * ROTATION_BYTES / touched))):
            logits = torch.randn(tokens, self.experts, device="cuda")
            if tokens == 1:
                logits[0, :: self.experts // self.top_k] += 10
            x = torch.randn(tokens, self.width, device="cuda").bfloat16()
            sets.append({"x": x, "logits": logits.roll(turn, 1)})
        return sets

    def run(self, x: Tensor, logits: Tensor, on_one: bool = False) -> Tensor:
        weights, ids = opkiln.moe_route(logits, self.top_k)
        ids = ids.zero_() if on_one else ids
        return opkiln.gguf_experts(x, ids, weights, self.data, [self.type] * 3)

    def check(self, x: Tensor, logits: Tensor) -> None:
        """The first token, since the reference takes a while for each expert."""
        weights, ids = opkiln.moe_route(logits[:1], self.top_k)
        check_experts(self.run(x, logits)[:1], x[:1], ids, weights, self.data, [self.type] * 3)


def _time(function: Callable[..., object], inputs: list[dict[str, Any]]) -> dict[str, float]:
    return timing.in_turn({"opkiln": timing.cuda_timer(function, inputs)})


def _other_rows(layer: Layer, tokens: int) -> Iterator[Row]:
    table, inputs = "Other work on those layers", layer.inputs(tokens)
    times = _time(lambda **each: layer.run(**each, on_one=True), inputs)
    yield Row(table, f"{layer.name}: {tokens:,} tokens on one expert", 0, 0, times, {})
    if tokens < 2048:
        return
    x, ids = inputs[0]["x"], opkiln.moe_route(inputs[0]["logits"], layer.top_k)[1]
    hidden = opkiln.gguf_expert_linear(x, layer.data[0], layer.type, ids)
    wide = opkiln.gguf_expert_linear(hidden, layer.data[2], layer.type, ids)
    first = opkiln.gguf_expert_linear_backward(hidden, layer.data[0], layer.type, ids)[:1]
    check_expert_backward(first, hidden[:1], layer.data[0], layer.type, ids[:1])
    for name, operator, operands in (
        ("three products apart", opkiln.gguf_expert_linear, (x, x, hidden)),
        ("their backward", opkiln.gguf_expert_linear_backward, (hidden, hidden, wide)),
    ):

        def products(operator: Any, operands: Any) -> None:
            for operand, data in zip(operands, layer.data, strict=True):
                operator(operand, data, layer.type, ids)

        times = _time(products, [{"operator": operator, "operands": operands}])
        yield Row(table, f"{layer.name}: {tokens:,} tokens, {name}", 0, 0, times, {})


def rows(device: str) -> Iterator[Row]:
    others = []
    for sizes, stated in LAYERS.items() if device == "cuda" else ():
        layer = Layer(*sizes)
        for tokens, peer in zip(TOKENS, stated, strict=True):
            inputs = layer.inputs(tokens)
            layer.check(**inputs[0])
            label = f"{tokens:,} token" + "s" * (tokens > 1)
            yield Row(f"A layer: {layer.name}", label, 0, 0, _time(layer.run, inputs), {PEER: peer})
        others += [row for tokens in TOKENS[2:] for row in _other_rows(layer, tokens)]
    yield from others
