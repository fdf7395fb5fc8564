"""Four mixtures of experts on a GPU, beside llama.cpp."""

import gc
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import synthetic_experts, whole_model
from benchmarks.report import Row
from benchmarks.synthetic import generated
from benchmarks.whole_model import CONTEXT, STEPS, Subject
from opkiln import llm

METHOD = whole_model.METHOD
SIZES = ((1, CONTEXT, STEPS), (8, CONTEXT, STEPS), (64, CONTEXT, STEPS), (1, 2048, 0))
# With llama.cpp's tokens per second on an H100 at those sizes.
MODELS = {
    "Qwen3-30B-A3B": (synthetic_experts.QWEN_3_30B, (287, 947, 2538, 12923)),
    "Qwen 3.5 35B-A3B": (synthetic_experts.QWEN_35_35B, (255, 1075, 2218, 11121)),
    "gpt-oss-20b": (synthetic_experts.GPT_OSS_20B, (326, 872, 2411, 13565)),
    "Gemma 4 26B-A4B": (synthetic_experts.GEMMA_4_26B, (237, 899, 2400, 12246)),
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


def rows(device: str) -> Iterator[Row]:
    touched = []
    for name, (config, stated) in MODELS.items() if device == "cuda" else ():
        with generated(name, synthetic_experts.write_experts, device, config) as path:
            table = f"{name}'s shape ({path.stat().st_size / 1e9:.1f} GB): tokens per second"
            gc.collect()
            torch.cuda.empty_cache()  # Weights in left-over blocks would seem to take all of those.
            subject = Subject(path, device)
            for sizes, rate in zip(SIZES, stated, strict=True):
                yield subject.row(table, *sizes, rate)
            for batch in (8, 64):
                count, all = _experts_touched(subject, batch), config.num_experts
                even = all * (1 - (1 - config.num_experts_per_tok / all) ** batch)
                label = f"{name}, batch {batch} ({even:.0f} if even)"
                table = "Experts that a step touches in a layer"
                touched.append(Row(table, label, 0, 0, {"opkiln": count}, {}))
            del subject
    yield from touched
