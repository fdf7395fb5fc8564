"""Checks each operator's result, times it beside its peers, and updates docs/performance.md."""

import argparse
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import (
    attention,
    charts,
    cliffs,
    decoder,
    elementwise,
    gguf,
    growth,
    host,
    linear_attention,
    matmul,
    models,
    moe,
    other_libraries,
    report,
    sampling,
    speculation,
    timing,
    training,
    tuning,
)
from benchmarks.provenance import RESULTS, has_gpu, provenance
from opkiln._info import cuda_path

OPERATORS = {
    "sampling": sampling.cases,
    "attention": attention.cases,
    "linear_attention": linear_attention.cases,
    "gguf": gguf.cases,
    "gguf_backward": gguf.backward_cases,
    "elementwise": elementwise.cases,
    "matmul": matmul.cases,
    "training": training.cases,
}
# These time themselves.
OTHERS = {
    "models": models,
    "decoder": decoder,
    "moe": moe,
    "speculation": speculation,
    "tuning": tuning,
    "other_libraries": other_libraries,
    "host": host,
    "cliffs": cliffs,
    "growth": growth,
}
FAMILIES = (*OPERATORS, *OTHERS)


def time_operators(family: str, device: str) -> Iterator[report.Row]:
    for case in OPERATORS[family](device):
        case.check()
        times = timing.measure(case, device)
        yield report.Row(case.table, case.label, case.bytes, case.flops, times, case.stated)


def run_family(family: str, device: str, results: Path) -> None:
    path = cuda_path() if device == "cuda" else "cpu"
    torch.manual_seed(0)
    other = OTHERS.get(family)
    rows = []
    for row in other.rows(device) if other else time_operators(family, device):
        rows.append(dataclasses.asdict(row))
        print(
            f"{row.table}: {row.label}:",
            *(f"{k} {v}" for k, v in row.microseconds.items()),
            flush=True,
        )

    if not rows:
        return
    method = other.METHOD if other else timing.METHOD[device]
    record = provenance(device) | {"method": method, "cases": rows}
    results.mkdir(parents=True, exist_ok=True)
    (results / f"{family}.{path}.json").write_text(json.dumps(record, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("family", nargs="*", help=f"any of {', '.join(FAMILIES)}; all by default")
    parser.add_argument("--cpu", action="store_true", help="time the CPU even if there is a GPU")
    parser.add_argument("--results", type=Path, help="write here instead, and leave the docs alone")
    parser.add_argument(
        "--report", action="store_true", help="time nothing, and print the recorded results"
    )
    options = parser.parse_args()
    if unknown := set(options.family) - set(FAMILIES):
        parser.error(f"no family is called {', '.join(unknown)}; choose from {', '.join(FAMILIES)}")

    if options.report:
        print(report.full_report(options.family))
    else:
        device = "cuda" if has_gpu() and not options.cpu else "cpu"
        for family in options.family or FAMILIES:
            run_family(family, device, options.results or RESULTS)
    if options.results is None:
        report.PAGE.write_text(report.page())
        charts.draw()


if __name__ == "__main__":
    main()
