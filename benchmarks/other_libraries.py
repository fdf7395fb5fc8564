"""Packed weights under transformers' `generate`, and under a layer of diffusers."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks import timing
from benchmarks.report import Row
from benchmarks.synthetic import generated, write_model
from benchmarks.whole_model import CONTEXT, ROUNDS, STEPS, TOP_K, Subject
from opkiln import hf
from py_tests.support.gguf_reference import Type, assert_product, random_weight, values_of

METHOD = f"generate: median of {ROUNDS} runs of wall-clock time; a layer: of {timing.ROUNDS} rounds"
FLUX_MLP = (12288, 3072)


class _Clock:
    """As a criterion to stop, it is called after each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        if not self.times:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        return ids.new_zeros(len(ids), dtype=torch.bool)


def _generation(subject: Subject, label: str, **options: Any) -> Row:
    model, rounds = hf.from_gguf(subject.path, subject.decoder.device), []
    options |= {"max_new_tokens": 1 + STEPS, "eos_token_id": None, "do_sample": True}
    for _ in range(1 + ROUNDS):
        (request,), clock = subject.requests(1, CONTEXT, 1 + STEPS), _Clock()
        reply = model.generate(
            torch.tensor([request.prompt], device=model.device),
            logits_processor=[hf.FilterLogits(0.8, TOP_K, 0.95)],
            stopping_criteria=[clock],
            **options,
        )[0, CONTEXT:].tolist()
        rounds.append((time.perf_counter() - clock.times[0]) / STEPS)
    subject.check([request], [reply])
    times = {"opkiln": round(statistics.median(rounds[1:]) * 1e6, 1)}
    return Row(
        "Through transformers' generate, on Llama 3 8B's shape: tokens per second",
        label,
        0,
        0,
        times,
        {},
        1,
    )


@torch.no_grad()
def _flux_layer(device: str) -> Iterator[Row]:
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    from opkiln.diffusion import use_gguf_linear

    data = random_weight(Type.Q4_K, *FLUX_MLP, device)
    layers = {}
    for name in ("opkiln", "diffusers"):
        layers[name] = layer = GGUFLinear(*FLUX_MLP[::-1], False, torch.bfloat16, "meta")
        layer.weight = GGUFParameter(data, quant_type=Type.Q4_K)
    use_gguf_linear(layers["opkiln"])
    for tokens in (1024, 4096):
        x = torch.randn(tokens, FLUX_MLP[1], device=device).bfloat16()
        assert_product(layers["opkiln"](x)[::97], x[::97], values_of(data, Type.Q4_K))

        def timer(layer: Any, x: torch.Tensor = x) -> float:
            """Eager, since diffusers makes tensors on the host as it dequantizes."""
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(20):
                layer(x)
            torch.cuda.synchronize()
            return (time.perf_counter() - start) * 1e6 / 20

        times = timing.in_turn(
            {name: partial(timer, each) for name, each in layers.items()}, warm_up=1
        )
        yield Row(
            "Through diffusers: a layer of Flux, 12288 x 3072 in Q4_K",
            f"{tokens:,} tokens",
            0,
            0,
            times,
            {},
        )


def rows(device: str) -> Iterator[Row]:
    if device != "cuda":
        return
    with generated("Llama 3 8B", write_model, device) as path:
        subject = Subject(path, device)
        yield _generation(subject, "eager")
        yield _generation(subject, "compiled, with a static cache", cache_implementation="static")
    if find_spec("diffusers"):
        yield from _flux_layer(device)
