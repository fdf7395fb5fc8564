"""Qwen 3.5 27B's shape on a GPU, in two mixes of types, beside llama.cpp."""

import gc
from collections.abc import Iterator

import torch

from benchmarks import whole_model
from benchmarks.report import Row
from benchmarks.synthetic import QWEN_35_27B, four_types, generated, q4_k_m, write_model
from benchmarks.whole_model import CONTEXT, STEPS, Subject

METHOD = whole_model.METHOD
# llama.cpp's tokens per second on an H100 in Q4_K_M, for (batch, length, steps).
STATED = {
    (1, CONTEXT, STEPS): 81,
    (8, CONTEXT, STEPS): 592,
    (64, CONTEXT, STEPS): 1133,
    (1, 2048, 0): 2893,
}
MIXES = {"Q4_K_M": q4_k_m, "a mix of Q5_K, IQ4_XS, Q4_K and Q6_K": four_types}


def rows(device: str) -> Iterator[Row]:
    for name, mix in MIXES.items() if device == "cuda" else ():
        with generated(f"Qwen 3.5 27B, {name}", write_model, device, QWEN_35_27B, mix) as path:
            size = f"{path.stat().st_size / 1e9:.1f} GB"
            table = f"Qwen 3.5 27B's shape, {name} ({size}): tokens per second"
            gc.collect()
            torch.cuda.empty_cache()  # Weights in left-over blocks would seem to take all of those.
            subject = Subject(path, device)
            for sizes, stated in STATED.items():
                yield subject.row(table, *sizes, stated if mix is q4_k_m else 0)
            del subject
