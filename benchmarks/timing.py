"""Times a case's contenders in turn, so that heat and clock changes fall on all alike."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.case import Case

ROUNDS = 9
METHOD = {
    "cuda": f"median of {ROUNDS} CUDA-graph replays, contenders in turn, inputs rotated past L2",
    "cpu": f"median of {ROUNDS} rounds of wall-clock time after as many more, contenders in turn",
}
# A replay lasts at least this long, which makes its own launch negligible.
REPLAY_MICROSECONDS = 2000
# A contender that is this slow does not go through every copy of the input.
LONGEST_REPLAY_MICROSECONDS = 20000

Timer = Callable[[], float]


def _graph_timer(
    function: Callable[..., object], inputs: list[dict[str, Any]], calls: int
) -> Timer:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in range(calls):
            function(**inputs[call % len(inputs)])
    graph.replay()

    def microseconds_per_call() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / calls

    return microseconds_per_call


def cuda_timer(function: Callable[..., object], inputs: list[dict[str, Any]]) -> Timer:
    function(**inputs[0])
    estimate = _graph_timer(function, inputs, 2)()
    every_copy = min(len(inputs), LONGEST_REPLAY_MICROSECONDS / estimate)
    return _graph_timer(function, inputs, int(max(2, every_copy, REPLAY_MICROSECONDS / estimate)))


def _cpu_timer(function: Callable[..., object], inputs: list[dict[str, Any]]) -> Timer:
    function(**inputs[0])

    def microseconds_per_call() -> float:
        calls, start = 0, time.perf_counter()
        while (elapsed := (time.perf_counter() - start) * 1e6) < LONGEST_REPLAY_MICROSECONDS:
            function(**inputs[calls % len(inputs)])
            calls += 1
        return elapsed / calls

    return microseconds_per_call


def measure(case: Case, device: str) -> dict[str, float]:
    """Returns microseconds per call for each contender."""
    timer = cuda_timer if device == "cuda" else _cpu_timer
    timers = {name: timer(function, case.inputs) for name, function in case.contenders().items()}
    # The first calls with large results can take several times as long, in page faults.
    return in_turn(timers | case.timers, warm_up=ROUNDS if device == "cpu" else 0)


def in_turn(timers: dict[str, Timer], warm_up: int = 0) -> dict[str, float]:
    rounds = [{name: run() for name, run in timers.items()} for _ in range(warm_up + ROUNDS)]
    del rounds[:warm_up]
    return {name: round(statistics.median(r[name] for r in rounds), 2) for name in timers}
