"""Runs the CUDA tests on each path of the card, and compute-sanitizer's tools on the small ones.

The operators' tests also run with the plans of each card that this one can emulate.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.provenance import RESULTS, has_gpu, provenance
from opkiln._info import cuda_path
from py_tests.support.real_logits import real_logits
from py_tests.table import FAMILIES

PYTEST = [
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "--tb=short",
    "-p",
    "no:cacheprovider",
    "--show-capture=no",
]
# Of what Python cannot reach.
SMALL_CPP_TESTS = ["build/bin/opkiln_tests", "--gtest_filter=*Cuda.Small*"]
SUMMARY = re.compile(
    r"\d+ (passed|failed).*|FAILED \S+|\[ +(PASSED|FAILED) +\].*|(ERROR|RACECHECK) SUMMARY.*"
)
TIME_LIMIT_SECONDS = 900
# Each step writes here as it runs, which shows where a slow or interrupted one stands.
LOGS = Path("build/gpu-check")
# The least shared memory and compute capability with which a card can run another's plans.
EMULATED = {"a100": (163 * 1024, 8), "rtx3090": (99 * 1024, 8), "rtx5090": (99 * 1024, 9)}
# The families whose plans depend on more of a card than PDL.
PLANNED = ["attention", "batch_norm", "gguf", "matmul", "moe", "sampling", "softmax"]


@dataclass(frozen=True)
class Step:
    name: str
    command: list[str]
    environment: dict[str, str]
    is_alone: bool = False


def pytest_for(families: list[str]) -> list[str]:
    return [*PYTEST, *(f"--family={family}" for family in families)]


def environment_for(path: str) -> dict[str, str]:
    return {
        "OPKILN_EMULATE": path if path in EMULATED else "",
        "OPKILN_PORTABLE": "1" if path == "portable" else "0",
        "OMP_NUM_THREADS": "2",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # The C++ programs may have been built on another machine.
        "LD_LIBRARY_PATH": os.pathsep.join(
            [
                str(Path("python/opkiln/lib").resolve()),
                str(Path(torch.__file__).parent / "lib"),
                *filter(None, [os.environ.get("LD_LIBRARY_PATH")]),
            ]
        ),
    }


def emulation_step(card: str, families: list[str]) -> Step:
    # A card changes only the plans, which derivatives, threads and huge tensors add nothing to.
    ignored = [f"--ignore-glob=*/test_{name}.py" for name in ("autograd", "endurance", "huge")]
    selection = ["py_tests/operators", *ignored, "-m", "cuda and not whole_program"]
    command = [*pytest_for(families), *selection, "-n", "2"]
    return Step(f"{card}: pytest", command, environment_for(card))


def steps_for(path: str, pytest: list[str], workers: int) -> list[Step]:
    environment = environment_for(path)
    parallel = ["-n", str(workers), "--dist", "loadgroup", "--durations=5"]
    steps = [
        Step(
            f"{path}: pytest",
            [*pytest, "py_tests", "-m", "cuda and not alone", *parallel],
            environment,
        ),
        Step(
            f"{path}: long runs",
            [*pytest, "py_tests/operators/test_endurance.py", "-m", "alone"],
            environment,
            True,
        ),
        Step(f"{path}: C++", ["build/bin/opkiln_tests", "--gtest_filter=*Cuda*"], environment),
    ]
    # The caching allocator would hide a read past a tensor's end.
    uncached = environment | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    common = ["--error-exitcode", "1", "--show-backtrace", "no", "--print-limit", "10"]
    ours = ["--kernel-name", "kns=opkiln"]
    for tool, options, marker, shards in (
        ("memcheck", ours, "sanitize", -(-workers // 2)),
        ("racecheck", ours, "racecheck", 1),
        ("synccheck", ours, "racecheck", 1),
        ("initcheck", [], "racecheck", 1),  # It has to see what torch's kernels write.
    ):
        for shard in (f"{part + 1}/{shards}" for part in range(shards)):
            tests = [*pytest, "py_tests", "-m", f"cuda and {marker}", f"--shard={shard}"]
            command = ["compute-sanitizer", "--tool", tool, *common, *options, *tests]
            steps.append(Step(f"{path}: {tool} {shard}", command, uncached))
        command = ["compute-sanitizer", "--tool", tool, *common, *options, *SMALL_CPP_TESTS]
        steps.append(Step(f"{path}: {tool}, C++", command, uncached))
    return steps


def run(step: Step) -> dict[str, object]:
    start = time.monotonic()
    log = LOGS / (re.sub(r"[^\w+]+", "-", step.name) + ".log")
    LOGS.mkdir(parents=True, exist_ok=True)
    with log.open("wb") as file:
        finished = subprocess.run(
            ["timeout", str(TIME_LIMIT_SECONDS), *step.command],
            env=os.environ | step.environment,
            stdout=file,
            stderr=subprocess.STDOUT,
        )
    passed, output = finished.returncode == 0, log.read_text(errors="replace")
    seconds = round(time.monotonic() - start)
    summary = "; ".join(match[0] for match in SUMMARY.finditer(output))
    details = "" if passed else output
    print(
        f"{details}{'ok' if passed else 'FAILED'}  {step.name} ({seconds} s): {summary}", flush=True
    )
    return {"step": step.name, "passed": passed, "seconds": seconds, "summary": summary}


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev gpu-check", description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="where the record goes")
    parser.add_argument("family", nargs="*", help=f"any of {', '.join(FAMILIES)}; all by default")
    options = parser.parse_args()
    if unknown := set(options.family) - set(FAMILIES):
        parser.error(f"no family is called {', '.join(unknown)}; choose from {', '.join(FAMILIES)}")
    if not has_gpu():
        sys.exit("gpu-check needs a GPU that torch can use, and opkiln built with CUDA.")

    real_logits()  # Once here, not by every worker at the same time.
    paths = sorted({str(cuda_path()), "portable"})
    workers = max(1, min(6, (os.cpu_count() or 1) // len(paths) - 2))
    families = sorted(set(options.family))
    steps = [step for path in paths for step in steps_for(path, pytest_for(families), workers)]
    planned = [family for family in families or PLANNED if family in PLANNED]
    gpu: Any = torch.cuda.get_device_properties()  # Its stub lacks the opt-in size.
    for card, (shared_bytes, major) in EMULATED.items():
        if planned and gpu.shared_memory_per_block_optin >= shared_bytes and gpu.major >= major:
            steps.append(emulation_step(card, planned))
    with ThreadPoolExecutor(len(steps)) as pool:
        outcomes = list(pool.map(run, [step for step in steps if not step.is_alone]))
        outcomes += pool.map(run, [step for step in steps if step.is_alone])

    failures = [outcome for outcome in outcomes if not outcome["passed"]]
    for failure in failures:  # Again, since the details may have scrolled far away.
        print(f"FAILED  {failure['step']}: {failure['summary']}")
    passed = not failures
    record = provenance("cuda") | {"passed": passed, "steps": outcomes}
    options.results.mkdir(parents=True, exist_ok=True)
    name = ".".join(["gpu-check", *families, "json"])
    (options.results / name).write_text(json.dumps(record, indent=1) + "\n")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
