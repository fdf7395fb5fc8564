"""The engine on work as it really comes: a mix of requests, a chat, an adapter, a cold start."""

import dataclasses
import math
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import opkiln
from benchmarks.report import Row
from benchmarks.whole_model import CONTEXT, ROUNDS, STEPS, Subject
from opkiln import llm

PROGRAM = Path(__file__).resolve().parents[1] / "build" / "bin" / "opkiln_engine_bench"
CPP = "opkiln from C++"
RATES = "The engine on Llama 3 8B: tokens per second"
LATENCIES = "Microseconds to the first token, with the model loaded"
Rounds = list[list[Any]]


class Timing(NamedTuple):
    first: float
    last: float
    replies: list[list[int]]


def _from_python(subject: Subject, rounds: Rounds, **options: Any) -> list[Timing]:
    engine, timings = llm.Engine(subject.decoder, **options), []
    for requests in rounds:
        time.sleep(0.02)  # The card is idle when a request comes.
        start, first = time.perf_counter(), 0.0
        replies: dict[int, list[Any]] = {engine.add(request): [] for request in requests}
        while engine.busy:
            for output in engine.step():
                first = first or time.perf_counter() - start
                replies[output.request].append(output.token)
        timings.append(Timing(first, time.perf_counter() - start, list(replies.values())))
    return timings


def _from_cpp(subject: Subject, rounds: Rounds) -> list[Timing]:
    torch.cuda.empty_cache()
    text = "".join(
        "".join(f"{r.max_tokens} {r.seed} {' '.join(map(str, r.prompt))}\n" for r in requests)
        + "\n"
        for requests in rounds
    )
    # It may have been built on another machine.
    folders = [Path(opkiln.library_path()).parent, Path(torch.__file__).parent / "lib"]
    libraries = os.pathsep.join([*map(str, folders), os.environ.get("LD_LIBRARY_PATH", "")])
    output = subprocess.check_output(
        [PROGRAM, subject.path, str(subject.decoder.device)],
        input=text,
        text=True,
        env=os.environ | {"LD_LIBRARY_PATH": libraries.rstrip(os.pathsep)},
    )
    lines, timings = map(str.split, output.splitlines()), []
    for requests in rounds:
        first, last = map(float, next(lines))
        timings.append(Timing(first, last, [list(map(int, next(lines))) for _ in requests]))
    return timings


def _from_both(subject: Subject, rounds: Rounds) -> dict[str, list[Timing]]:
    rounds = [[dataclasses.replace(r, seed=i) for i, r in enumerate(each)] for each in rounds]
    timings = {"opkiln": _from_python(subject, rounds), CPP: _from_cpp(subject, rounds)}
    for each in timings.values():
        subject.check(rounds[-1], each[-1].replies)
    return timings


def _latency(label: str, subject: Subject, rounds: Rounds) -> Row:
    times = {
        name: round(statistics.median(timing.first for timing in timings[2:]) * 1e6, 1)
        for name, timings in _from_both(subject, rounds).items()
    }
    return Row(LATENCIES, label, 0, 0, times, {})


def first_token(subject: Subject) -> Row:
    return _latency("prompt of 32", subject, [subject.requests(1, 32, 8) for _ in range(7)])


def _next_turn(subject: Subject) -> Row:
    history: list[Any] = []
    rounds = []
    for length in (8000, *[32] * 6):
        (request,) = subject.requests(1, length, 8)
        history = [*history, *request.prompt]
        rounds.append([dataclasses.replace(request, prompt=history)])
    return _latency("a chat's next turn: 32 new tokens after 8,000", subject, rounds)


def _mix(subject: Subject) -> Row:
    """One run on a new engine, so it includes growing the cache and capturing the graphs."""
    draws = torch.empty(512, 2).log_normal_(5, 1, generator=torch.Generator().manual_seed(0))
    lengths = draws.round().clamp(1, 2048).long().tolist()
    requests = [subject.requests(1, length, count)[0] for length, count in lengths]
    timings = _from_both(subject, [requests])
    times = {name: round(timing.last * 1e6, 1) for name, (timing,) in timings.items()}
    tokens = sum(count for _, count in lengths)
    return Row(RATES, "512 requests of mixed lengths", 0, 0, times, {}, tokens)


def _with_adapter(subject: Subject) -> Iterator[Row]:
    import peft

    tuned = peft.get_peft_model(
        subject.reference(), peft.LoraConfig(r=16, target_modules="all-linear")
    )
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            parameter.detach().normal_()
    adapter, engine = llm.Adapter(subject.decoder, tuned), llm.Engine(subject.decoder)
    for batch in (1, 64):
        requests = subject.requests(batch, CONTEXT, 16, adapter=adapter)
        subject.check(requests, [each.tokens for each in engine.run(requests)], tuned)
        times = {"opkiln": subject.microseconds(engine, batch, CONTEXT, STEPS, adapter=adapter)}
        yield Row(
            RATES, f"decode, batch {batch}, with an adapter of rank 16", 0, 0, times, {}, batch
        )


def _check_float8(subject: Subject, request: llm.Request) -> None:
    """On this file the cache's own rounding moves the logits by more than `Subject.check` allows.

    So decode is held against the prefill kernel, which reads the same bytes.
    """

    def run(own: llm.Request) -> llm.Result:
        return llm.Engine(subject.decoder, cache_dtype=torch.float8_e4m3fn).run([own])[0]

    drawn = run(dataclasses.replace(request, logprobs=0))
    scored = run(llm.Request([*drawn.prompt, *drawn.tokens], 0, prompt_logprobs=True))
    ours = torch.tensor(drawn.logprobs)
    error = (ours - torch.tensor(scored.prompt_logprobs[-len(ours) :])).abs().mean()
    # The top 50 stand three to four standard deviations above the other logits.
    lead = ours.mean() + math.log(subject.decoder.shape.vocabulary)
    if not error < lead / 14:
        raise AssertionError(f"float8 decode is {error:.3f} from prefill, on a lead of {lead:.3f}")


def _long_context(subject: Subject) -> Iterator[Row]:
    def row(label: str, timings: dict[str, list[Timing]]) -> Row:
        times = {
            name: round(statistics.median(t.last - t.first for t in each[1:]) / STEPS * 1e6, 1)
            for name, each in timings.items()
        }
        return Row(RATES, f"decode, batch 1, context 32,768{label}", 0, 0, times, {}, 1)

    rounds = [subject.requests(1, 32768, 1 + STEPS)] * (1 + ROUNDS)
    yield row("", _from_both(subject, rounds))
    narrow = _from_python(subject, rounds, cache_dtype=torch.float8_e4m3fn)
    _check_float8(subject, rounds[-1][0])
    yield row(", float8 cache", {"opkiln": narrow})


def _processor_microseconds(*arguments: object) -> float:
    def spent() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    rounds = []
    for _ in range(2):
        before = spent()
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
        rounds.append(spent() - before)
    return round(min(rounds) * 1e6)


def start_up(path: Path) -> Iterator[Row]:
    table = "Microseconds of processor time for a whole program"
    for label, arguments in (
        (
            "`opkiln generate`, one token",
            ("-m", "opkiln", "generate", path, "--prompt=Hi", "--tokens=1"),
        ),
        (
            "importing torch and the tokenizer class",
            ("-c", "import torch; from transformers import PreTrainedTokenizerFast"),
        ),
    ):
        yield Row(table, label, 0, 0, {"opkiln": _processor_microseconds(*arguments)}, {})


def gpu_rows(subject: Subject) -> Iterator[Row]:
    yield _mix(subject)
    yield from _with_adapter(subject)
    yield from _long_context(subject)
    yield first_token(subject)
    yield _next_turn(subject)
    yield from start_up(subject.path)
