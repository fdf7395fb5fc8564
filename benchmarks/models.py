"""Seven models' shapes beside llama.cpp: whole on a GPU, and their first layers on the CPU."""

import dataclasses
import gc
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import llama_cpp_peer, synthetic, synthetic_experts, whole_model
from benchmarks.llama_cpp_peer import Sizes
from benchmarks.report import Row
from benchmarks.synthetic import four_types, generated, write_model
from benchmarks.synthetic_experts import write_experts
from benchmarks.whole_model import CONTEXT, STEPS, Subject
from opkiln import llm

METHOD = whole_model.METHOD
GPU_SIZES = (*(Sizes(batch, CONTEXT, STEPS) for batch in (1, 8, 64)), Sizes(1, 2048, 0))
CPU_SIZES = (Sizes(1, 16, 16), Sizes(1, 128, 0))


class Model(NamedTuple):
    write: Callable[..., None]
    config: SimpleNamespace
    stated: tuple[int, ...] = ()
    """llama.cpp's tokens per second at GPU_SIZES on an H100, for a run without it."""
    cpu_layers: int = 4


MODELS = {
    "Llama 3 8B": Model(write_model, synthetic.LLAMA_3_8B, (262, 1866, 3923, 10376)),
    "Qwen3-0.6B": Model(write_model, synthetic.QWEN_3_06B, (741, 3273, 7882, 57290), 28),
    "Qwen 3.5 27B": Model(write_model, synthetic.QWEN_35_27B, (81, 592, 1133, 2893)),
    "Qwen3-30B-A3B": Model(write_experts, synthetic_experts.QWEN_3_30B, (287, 947, 2538, 12923)),
    "Qwen 3.5 35B-A3B": Model(
        write_experts, synthetic_experts.QWEN_35_35B, (255, 1075, 2218, 11121)
    ),
    "gpt-oss-20b": Model(write_experts, synthetic_experts.GPT_OSS_20B, (326, 872, 2411, 13565)),
    "Gemma 4 26B-A4B": Model(
        write_experts, synthetic_experts.GEMMA_4_26B, (237, 899, 2400, 12246), 6
    ),
    "Qwen 3.5 27B in four types": Model(
        partial(write_model, mix=four_types), synthetic.QWEN_35_27B, cpu_layers=0
    ),
}


class _Choices(TorchDispatchMode):
    """Notes each layer's ids."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: list[torch.Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.opkiln.gguf_experts.default:
            self.ids.append(args[1])
        return func(*args, **kwargs or {})


@torch.no_grad()
def _experts_touched(subject: Subject, batch: int) -> float:
    """In a layer, on average, by the newest token of sequences that the engine has continued."""
    results = llm.Engine(subject.decoder).run(subject.requests(batch, 64, 16))
    tokens = torch.tensor([[*each.prompt, *each.tokens] for each in results])
    model = subject.reference(subject.decoder.dtype)
    with _Choices() as choices:
        model(tokens.to(model.device), logits_to_keep=1, use_cache=False)
    newest = (ids.unflatten(0, (batch, -1))[:, -1] for ids in choices.ids)
    return round(statistics.mean(len(ids.unique()) for ids in newest), 1)


def _gpu_rows() -> Iterator[Row]:
    touched = []
    for name, (write, config, stated, _) in MODELS.items():
        with generated(name, write, "cuda", config) as path:
            table = f"{name}, {path.stat().st_size / 1e9:.1f} GB: tokens per second"
            gc.collect()
            torch.cuda.empty_cache()  # Weights in left-over blocks would seem to take all of those.
            subject = Subject(path, "cuda")
            yield from subject.rows(table, GPU_SIZES, stated)
            for batch in (8, 64) if write is write_experts else ():
                count, all = _experts_touched(subject, batch), config.num_experts
                even = all * (1 - (1 - config.num_experts_per_tok / all) ** batch)
                label = f"{name}, batch {batch} ({even:.0f} if even)"
                table = "Experts that a step touches in a layer"
                touched.append(Row(table, label, 0, 0, {"opkiln": count}, {}))
            del subject
    yield from touched


def _cpu_rows() -> Iterator[Row]:
    for name, (write, config, _, layers) in MODELS.items():
        if layers and llama_cpp_peer.PROGRAM:
            name += f", {layers} layers"
            shallow = SimpleNamespace(**vars(config) | {"num_hidden_layers": layers})
            if hasattr(config, "layer_types"):
                shallow.layer_types = config.layer_types[:layers]
            with generated(name, write, "cpu", shallow) as path:
                for row in Subject(path, "cpu").rows(
                    "Shallow models: tokens per second", CPU_SIZES
                ):
                    yield dataclasses.replace(row, label=f"{name}, {row.label}")


def rows(device: str) -> Iterator[Row]:
    return _gpu_rows() if device == "cuda" else _cpu_rows()
