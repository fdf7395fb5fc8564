"""The engine: on a generated 8B file on a GPU, and on SmolLM2 beside llama.cpp on the CPU."""

from collections.abc import Iterator

from benchmarks import engine, llama_cpp_peer, whole_model
from benchmarks.llama_cpp_peer import Sizes
from benchmarks.report import Row
from benchmarks.synthetic import generated, write_model
from benchmarks.whole_model import CONTEXT, STEPS, Subject

METHOD = whole_model.METHOD


def _cpu_rows() -> Iterator[Row]:
    if not llama_cpp_peer.PROGRAM:
        print("The decoder is timed on the CPU only with llama.cpp's programs on PATH.")
        return
    from py_tests.support.real_gguf import real_model

    subject, table = Subject(real_model(), "cpu"), "SmolLM2-135M, Q4_K_M: tokens per second"
    yield from subject.rows(table, [Sizes(1, CONTEXT, steps) for steps in (STEPS, 0)])
    yield engine.first_token(subject)


def rows(device: str) -> Iterator[Row]:
    if device == "cuda":
        with generated("Llama 3 8B", write_model, device) as path:
            yield from engine.gpu_rows(Subject(path, device))
    else:
        yield from _cpu_rows()
