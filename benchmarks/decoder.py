"""A whole model: a generated 8B file on a GPU and SmolLM2 on the CPU, beside llama.cpp."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import llama_cpp_peer
from benchmarks.report import Row
from benchmarks.synthetic import write_model
from opkiln import llm
from opkiln.llm.decoder import PAGE_SIZE

ROUNDS = 3
METHOD = f"median of {ROUNDS} runs of wall-clock time after one more, from token ids to token ids"
CONTEXT, STEPS = 512, 128
# llama.cpp's tokens per second on an H100, by batch size.
STATED_DECODE = {1: 260, 8: 763, 64: 3889}
STATED_PROMPT = 10480


def requests_for(decoder: llm.Decoder, batch: int, length: int, count: int) -> list[llm.Request]:
    prompts = torch.randint(decoder.shape.vocabulary, (batch, length)).tolist()
    return [llm.Request(prompt, count, 0.8, top_k=50, top_p=0.95) for prompt in prompts]


def microseconds(decoder: llm.Decoder, requests: list[llm.Request]) -> float:
    """For each step after the first token, or until that token if it is the only one."""
    rounds = []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        times = [time.perf_counter() for _ in llm.stream(decoder, requests)]
        rounds.append((times[-1] - times[0]) / (len(times) - 1) if times[1:] else times[0] - start)
    return round(statistics.median(rounds[1:]) * 1e6, 1)


def _gpu_rows(path: Path) -> Iterator[Row]:
    write_model(path, "cuda")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    decoder = llm.Decoder(path, "cuda")
    page_bytes = sum(cache.nbytes for cache in decoder.new_caches(pages=1))

    def row(label: str, batch: int, length: int, count: int, tokens: int, stated: int) -> Row:
        times = {"opkiln": microseconds(decoder, requests_for(decoder, batch, length, count))}
        cache_bytes = batch * -(-(length + count - 1) // PAGE_SIZE) * page_bytes
        beyond = torch.cuda.max_memory_reserved() - path.stat().st_size - cache_bytes
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        times |= llama_cpp_peer.model(path, batch, length, count - 1, ROUNDS)
        table = "Llama 3 8B's shape, Q4_K_M: tokens per second"
        return Row(
            table, label, beyond, 0, times, {llama_cpp_peer.STATED: tokens * 1e6 / stated}, tokens
        )

    for batch, stated in STATED_DECODE.items():
        yield row(f"decode, batch {batch}", batch, CONTEXT, 1 + STEPS, batch, stated)
    yield row("prompt of 2,048", 1, 2048, 1, 2048, STATED_PROMPT)


def _cpu_rows() -> Iterator[Row]:
    if not llama_cpp_peer.PROGRAM:
        print("The decoder is timed on the CPU only with llama.cpp's programs on PATH.")
        return
    from py_tests.real_gguf import real_model

    decoder = llm.Decoder(real_model())
    for label, count, tokens in (
        ("decode, batch 1", 1 + STEPS, 1),
        (f"prompt of {CONTEXT}", 1, CONTEXT),
    ):
        times = {"opkiln": microseconds(decoder, requests_for(decoder, 1, CONTEXT, count))}
        times |= llama_cpp_peer.model(real_model(), 1, CONTEXT, count - 1, ROUNDS)
        yield Row("SmolLM2-135M, Q4_K_M: tokens per second", label, 0, 0, times, {}, tokens)


def rows(device: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from _gpu_rows(Path(folder) / "model.gguf") if device == "cuda" else _cpu_rows()
