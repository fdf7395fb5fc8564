"""A whole model: a generated 8B file on a GPU, and SmolLM2 beside llama.cpp on the CPU."""

import json
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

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


def _gpu_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        write_model(path, "cuda")
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        decoder, file_bytes = llm.Decoder(path, "cuda"), path.stat().st_size
    page_bytes = sum(cache.nbytes for cache in decoder.new_caches(pages=1))

    def row(label: str, batch: int, length: int, count: int, tokens: int, stated: int) -> Row:
        ours = microseconds(decoder, requests_for(decoder, batch, length, count))
        cache_bytes = batch * -(-(length + count - 1) // PAGE_SIZE) * page_bytes
        beyond = torch.cuda.max_memory_reserved() - file_bytes - cache_bytes
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        table = "Llama 3 8B's shape, Q4_K_M: tokens per second"
        return Row(
            table, label, beyond, 0, {"opkiln": ours}, {"llama.cpp": tokens * 1e6 / stated}, tokens
        )

    for batch, stated in STATED_DECODE.items():
        yield row(f"decode, batch {batch}", batch, CONTEXT, 1 + STEPS, batch, stated)
    yield row("prompt of 2,048", 1, 2048, 1, 2048, STATED_PROMPT)


def _cpu_rows() -> Iterator[Row]:
    if shutil.which("llama-bench") is None:
        print("The decoder is timed on the CPU only with llama.cpp's programs on PATH.")
        return
    from py_tests.real_gguf import real_model

    decoder = llm.Decoder(real_model())
    for label, length, count, tokens, options in (
        ("decode, batch 1", CONTEXT, 1 + STEPS, 1, f"-p 0 -d {CONTEXT} -n {STEPS}"),
        (f"prompt of {CONTEXT}", CONTEXT, 1, CONTEXT, f"-p {CONTEXT} -n 0"),
    ):
        options += f" -r {ROUNDS} -t {torch.get_num_threads()} -o json"
        output = subprocess.check_output(
            ["llama-bench", "-m", real_model(), *options.split()], stderr=subprocess.DEVNULL
        )
        times = {
            "opkiln": microseconds(decoder, requests_for(decoder, 1, length, count)),
            "llama.cpp": round(
                tokens * 1e6 / statistics.median(json.loads(output)[0]["samples_ts"]), 1
            ),
        }
        yield Row("SmolLM2-135M, Q4_K_M: tokens per second", label, 0, 0, times, {}, tokens)


def rows(device: str) -> Iterator[Row]:
    return _gpu_rows() if device == "cuda" else _cpu_rows()
