"""A whole model: a generated 8B file on a GPU and SmolLM2 on the CPU, beside llama.cpp."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import engine, llama_cpp_peer, whole_model
from benchmarks.report import Row
from benchmarks.synthetic import generated, write_model
from benchmarks.whole_model import CONTEXT, STEPS, Subject

METHOD = whole_model.METHOD
# llama.cpp's tokens per second on an H100, by batch size.
STATED_DECODE = {1: 262, 8: 1866, 64: 3923}
STATED_PROMPT = 10376


def _gpu_rows(path: Path) -> Iterator[Row]:
    subject, table = Subject(path, "cuda"), "Llama 3 8B's shape, Q4_K_M: tokens per second"
    for batch, stated in STATED_DECODE.items():
        yield subject.row(table, batch, CONTEXT, STEPS, stated)
    yield subject.row(table, 1, 2048, 0, STATED_PROMPT)
    yield from engine.gpu_rows(subject)


def _cpu_rows() -> Iterator[Row]:
    if not llama_cpp_peer.PROGRAM:
        print("The decoder is timed on the CPU only with llama.cpp's programs on PATH.")
        return
    from py_tests.support.real_gguf import real_model

    subject, table = Subject(real_model(), "cpu"), "SmolLM2-135M, Q4_K_M: tokens per second"
    for steps in (STEPS, 0):
        yield subject.row(table, 1, CONTEXT, steps, stated=0)
    yield engine.first_token(subject)


def rows(device: str) -> Iterator[Row]:
    if device == "cuda":
        with generated("Llama 3 8B", write_model, device) as path:
            yield from _gpu_rows(path)
    else:
        yield from _cpu_rows()
