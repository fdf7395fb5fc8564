"""A whole model: a generated 8B file on a GPU and SmolLM2 on the CPU, beside llama.cpp."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import engine, llama_cpp_peer
from benchmarks.report import Row
from benchmarks.synthetic import write_model
from benchmarks.whole_model import CONTEXT, ROUNDS, STEPS, Subject
from opkiln import llm

METHOD = f"median of {ROUNDS} runs of wall-clock time after one more, from token ids to token ids"
# llama.cpp's tokens per second on an H100, by batch size.
STATED_DECODE = {1: 262, 8: 1866, 64: 3923}
STATED_PROMPT = 10376


def _row(subject: Subject, table: str, batch: int, length: int, steps: int, stated: int) -> Row:
    """Of decoding, or with no steps of reading the prompt."""
    decoder, requests = subject.decoder, subject.requests(batch, length, 1 + steps)
    subject.check(requests, llm.generate(decoder, requests))
    beyond = 0
    if decoder.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    own = llm.Engine(decoder)
    times = {"opkiln": subject.microseconds(own, batch, length, steps)}
    if decoder.device.type == "cuda":
        beyond = (
            torch.cuda.max_memory_reserved() - subject.path.stat().st_size - own.stats.cache_bytes
        )
        own.release_memory()
        torch.cuda.empty_cache()
    times |= llama_cpp_peer.model(subject.path, batch, length, steps, ROUNDS)
    label, tokens = (
        (f"decode, batch {batch}", batch) if steps else (f"prompt of {length:,}", length)
    )
    peer = {llama_cpp_peer.STATED: tokens * 1e6 / stated} if stated else {}
    return Row(table, label, beyond, 0, times, peer, tokens)


def _gpu_rows(path: Path) -> Iterator[Row]:
    write_model(path, "cuda")
    subject, table = Subject(path, "cuda"), "Llama 3 8B's shape, Q4_K_M: tokens per second"
    for batch, stated in STATED_DECODE.items():
        yield _row(subject, table, batch, CONTEXT, STEPS, stated)
    yield _row(subject, table, 1, 2048, 0, STATED_PROMPT)
    yield from engine.gpu_rows(subject)


def _cpu_rows() -> Iterator[Row]:
    if not llama_cpp_peer.PROGRAM:
        print("The decoder is timed on the CPU only with llama.cpp's programs on PATH.")
        return
    from py_tests.support.real_gguf import real_model

    subject, table = Subject(real_model(), "cpu"), "SmolLM2-135M, Q4_K_M: tokens per second"
    for steps in (STEPS, 0):
        yield _row(subject, table, 1, CONTEXT, steps, stated=0)
    yield engine.first_token(subject)


def rows(device: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from _gpu_rows(Path(folder) / "model.gguf") if device == "cuda" else _cpu_rows()
