"""What drafts cost on Qwen 3.5 27B's shape, and what they gain with SmolLM2's real weights."""

import inspect
import statistics
import textwrap
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.report import Row
from benchmarks.synthetic import QWEN_35_27B, generated, write_model, write_mtp_head
from benchmarks.whole_model import CONTEXT, METHOD, ROUNDS, STEPS, Subject
from opkiln import llm
from py_tests.support.real_gguf import real_model

__all__ = ["METHOD", "rows"]

PLAIN = "no drafts"
# The head drafts token 0 or 1, by the seed. A bias has the model draw the same, or half as often.
AGREEMENTS = {"some right": {0: 2e3, 2: 1e3}, "all right": {0: 2e3, 1: 1e3}}


class Run(NamedTuple):
    microseconds: float
    """From the first token to the last."""
    tokens: list[int]
    drafted: int
    accepted: int


def _run(decoder: llm.Decoder, request: llm.Request, **options: Any) -> Run:
    engine, runs = llm.Engine(decoder, **options), []
    for _ in range(1 + ROUNDS):
        before, times, tokens = engine.stats, [], []
        engine.add(request)
        while engine.busy:
            for output in engine.step():
                times.append(time.perf_counter())
                tokens.append(output.token or 0)
        drafted = engine.stats.drafted_tokens - before.drafted_tokens
        accepted = engine.stats.accepted_tokens - before.accepted_tokens
        runs.append(Run((times[-1] - times[0]) * 1e6, tokens, drafted, accepted))
    return statistics.median_low(runs[1:])


def _per_token(run: Run) -> float:
    return round(run.microseconds / (len(run.tokens) - 1), 1)


def _costs(subject: Subject, head: Path) -> Iterator[Row]:
    table = "Drafts on Qwen 3.5 27B's shape, batch 1: microseconds for a step"
    (request,) = subject.requests(1, CONTEXT, 1 + STEPS, seed=0)
    yield Row(
        table, PLAIN, 0, 0, {"opkiln": _per_token(_run(subject.decoder, request, draft=None))}, {}
    )
    hot = replace(request, temperature=1e6, top_k=2, top_p=1)
    requests = {label: replace(hot, logit_bias=bias) for label, bias in AGREEMENTS.items()}
    for label, own in ({"all wrong": request} | requests).items():
        run = _run(subject.decoder, own, draft=head, draft_tokens=3)
        if own is request:
            subject.check([request], [run.tokens])
        step = round(run.microseconds / (STEPS - run.accepted), 1)
        label = f"three MTP drafts, {label} ({run.accepted} of {run.drafted})"
        yield Row(table, label, 0, 0, {"opkiln": step}, {})
    useless = _run(subject.decoder, request, draft=head)
    label = f"default settings and useless drafts ({useless.drafted} in {STEPS} tokens)"
    yield Row(table, label, 0, 0, {"opkiln": _per_token(useless)}, {})


def _gains(device: str) -> Iterator[Row]:
    decoder = llm.Decoder(real_model(), device)
    code = inspect.getsource(textwrap.dedent) + inspect.getsource(textwrap.indent)
    for label, message in (
        (
            "editing code",
            f"Repeat this code, with `text` renamed to `source`:\n\n```python\n{code}```",
        ),
        ("a story", "Write a story about a potter."),
    ):
        request = llm.Request([{"role": "user", "content": message}], 256, temperature=0)
        ours, plain = (_run(decoder, request, draft=draft) for draft in ("ngram", None))
        if device == "cpu" and ours.tokens != plain.tokens:
            raise AssertionError("drafts have changed the tokens")
        label += f", {len(ours.tokens)} tokens ({ours.accepted} of {ours.drafted} drafts accepted)"
        times = {"opkiln": _per_token(ours), PLAIN: _per_token(plain)}
        yield Row(
            "Drafts from n-grams on SmolLM2-135M, greedy: tokens per second",
            label,
            0,
            0,
            times,
            {},
            1,
        )


def rows(device: str) -> Iterator[Row]:
    if device == "cuda":
        with (
            generated("Qwen 3.5 27B", write_model, device, QWEN_35_27B) as path,
            generated("Qwen 3.5 27B's MTP head", write_mtp_head, device) as head,
        ):
            yield from _costs(Subject(path, device), head)
    yield from _gains(device)
