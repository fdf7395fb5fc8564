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
from opkiln import hf, llm
from opkiln.llm.decoder import PAGE_SIZE

ROUNDS = 3
METHOD = f"median of {ROUNDS} runs of wall-clock time after one more, from token ids to token ids"
CONTEXT, STEPS, SHORT_PROMPT, TOP_K = 512, 128, 32, 50
# llama.cpp's tokens per second on an H100, by batch size.
STATED_DECODE = {1: 262, 8: 1866, 64: 3923}
STATED_PROMPT = 10376


def requests_for(decoder: llm.Decoder, batch: int, length: int, count: int) -> list[llm.Request]:
    prompts = torch.randint(decoder.shape.vocabulary, (batch, length)).tolist()
    return [llm.Request(prompt, count, 0.8, TOP_K, 0.95, stop=()) for prompt in prompts]


def check(decoder: llm.Decoder, path: Path, requests: list[llm.Request]) -> None:
    """Every token must be one that top-k keeps of transformers' float32 logits, within rounding."""
    results = llm.generate(decoder, requests)
    reference = hf.from_gguf(path, decoder.device, torch.float32)
    for place in {0, len(requests) - 1}:
        tokens = torch.tensor([[*requests[place].prompt, *results[place]]], device=decoder.device)
        count = requests[place].max_tokens
        logits = reference(tokens[:, :-1], logits_to_keep=count, use_cache=False).logits[0]
        lowest = logits.topk(TOP_K).values[:, -1] - logits.std(1) / 4
        drawn = logits.gather(1, tokens[0, -count:, None])[:, 0]
        if len(results[place]) != count or not (drawn >= lowest).all():
            raise AssertionError(f"request {place} of {len(requests)} has tokens that are wrong")


def microseconds(decoder: llm.Decoder, path: Path, requests: list[llm.Request]) -> float:
    """For each step after the first token, or until that token if it is the only one."""
    check(decoder, path, requests)
    if decoder.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    rounds = []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        times = [time.perf_counter() for _ in llm.stream(decoder, requests)]
        rounds.append((times[-1] - times[0]) / (len(times) - 1) if times[1:] else times[0] - start)
    return round(statistics.median(rounds[1:]) * 1e6, 1)


def _first_token(decoder: llm.Decoder, path: Path) -> Row:
    """The request goes on, so its time includes setting up the steps that follow."""
    requests, rounds = requests_for(decoder, 1, SHORT_PROMPT, STEPS), []
    check(decoder, path, requests)
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        next(llm.stream(decoder, requests))
        rounds.append(time.perf_counter() - start)
    times = {"opkiln": round(statistics.median(rounds[1:]) * 1e6, 1)}
    table = "Microseconds to the first token, with the model loaded"
    return Row(table, f"prompt of {SHORT_PROMPT}", 0, 0, times, {})


def _gpu_rows(path: Path) -> Iterator[Row]:
    write_model(path, "cuda")
    decoder = llm.Decoder(path, "cuda")
    page_bytes = sum(cache.nbytes for cache in decoder.new_caches(pages=1))

    def row(label: str, batch: int, length: int, count: int, tokens: int, stated: int) -> Row:
        times = {"opkiln": microseconds(decoder, path, requests_for(decoder, batch, length, count))}
        cache_bytes = batch * -(-(length + count - 1) // PAGE_SIZE) * page_bytes
        beyond = torch.cuda.max_memory_reserved() - path.stat().st_size - cache_bytes
        torch.cuda.empty_cache()
        times |= llama_cpp_peer.model(path, batch, length, count - 1, ROUNDS)
        table = "Llama 3 8B's shape, Q4_K_M: tokens per second"
        return Row(
            table, label, beyond, 0, times, {llama_cpp_peer.STATED: tokens * 1e6 / stated}, tokens
        )

    for batch, stated in STATED_DECODE.items():
        yield row(f"decode, batch {batch}", batch, CONTEXT, 1 + STEPS, batch, stated)
    yield row("prompt of 2,048", 1, 2048, 1, 2048, STATED_PROMPT)
    yield _first_token(decoder, path)


def _cpu_rows() -> Iterator[Row]:
    if not llama_cpp_peer.PROGRAM:
        print("The decoder is timed on the CPU only with llama.cpp's programs on PATH.")
        return
    from py_tests.support.real_gguf import real_model

    decoder = llm.Decoder(real_model())
    for label, count, tokens in (
        ("decode, batch 1", 1 + STEPS, 1),
        (f"prompt of {CONTEXT}", 1, CONTEXT),
    ):
        times = {
            "opkiln": microseconds(decoder, real_model(), requests_for(decoder, 1, CONTEXT, count))
        }
        times |= llama_cpp_peer.model(real_model(), 1, CONTEXT, count - 1, ROUNDS)
        yield Row("SmolLM2-135M, Q4_K_M: tokens per second", label, 0, 0, times, {}, tokens)
    yield _first_token(decoder, real_model())


def rows(device: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from _gpu_rows(Path(folder) / "model.gguf") if device == "cuda" else _cpu_rows()
