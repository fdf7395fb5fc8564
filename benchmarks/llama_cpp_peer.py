"""llama.cpp as a peer, if `llama-batched-bench` is on PATH with its libraries beside it."""

import ctypes
import functools
import itertools
import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

PROGRAM = shutil.which("llama-batched-bench")
_F32 = 0


class Sizes(NamedTuple):
    """Decoding `steps` tokens after the prompts, or with no steps reading them."""

    batch: int
    length: int
    steps: int


def _runs(path: Path, cases: Sequence[Sizes], flash: str, optimizer: str) -> list[dict[str, Any]]:
    """Every batch with every length. The small batches are quick, so they run again."""
    batches = {case.batch: 1 + (case.batch <= 8) + (case.batch == 1) for case in cases}
    lengths, steps = sorted({case.length for case in cases}), max(case.steps for case in cases)
    options = (
        f"-c {max(batches) * (lengths[-1] + steps + 256)} -npp {','.join(map(str, lengths))}"
        f" -npl {','.join(str(batch) for batch, count in batches.items() for _ in range(count))}"
        f" -ntg {steps} -t {torch.get_num_threads()} -fa {flash} -ngl 999 -b 2048 -ub 2048"
    )
    output = subprocess.check_output(
        [str(PROGRAM), "-m", path, *options.split(), "--output-format", "jsonl"],
        stderr=subprocess.DEVNULL,
        text=True,
        env=os.environ | {"GGML_CUDA_GRAPH_OPT": optimizer},
    )
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def model(path: Path, cases: Sequence[Sizes]) -> list[dict[str, float]]:
    """For each case, the microseconds of a step or of the prompt in its best run."""
    if not PROGRAM:
        return [{} for _ in cases]
    # Neither its flash attention on the CPU nor its graph optimizer, which serves one sequence on a
    # GPU, is always a gain.
    if torch.cuda.is_available():
        runs = _runs(path, [case for case in cases if case.steps], "on", "0")
        runs += _runs(path, [case for case in cases if case.batch == 1], "on", "1")
    else:
        runs = _runs(path, cases, "on", "0") + _runs(path, cases, "off", "0")

    def seconds(case: Sizes) -> float:
        own = (run for run in runs if (run["pl"], run["pp"]) == case[:2])
        return float(min(run["t_tg"] / run["tg"] if case.steps else run["t_pp"] for run in own))

    return [{"llama.cpp": round(seconds(case) * 1e6, 1)} for case in cases]


class _Settings(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("allocates_no_data", c_bool))


@functools.cache
def _library() -> ctypes.CDLL:
    assert PROGRAM
    return ctypes.CDLL(str(Path(PROGRAM).resolve().with_name("libggml.so")))


@functools.cache
def _ggml() -> tuple[Callable[..., c_void_p], c_void_p]:
    """A way to call ggml's functions, which all return a pointer or nothing of use, and its GPU."""

    def call(name: str, *arguments: object) -> c_void_p:
        function = getattr(_library(), f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    return call, call("backend_init_best")


def dequantizer(type: int, shape: tuple[int, int]) -> dict[str, Callable[..., object]]:
    """The kernel with which ggml expands a weight to float16 for cuBLAS."""
    if not PROGRAM:
        return {}
    find = _library()["_Z21ggml_get_to_fp16_cuda9ggml_type"]  # It has only its C++ name.
    find.restype = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64, c_void_p)
    launch = find(c_int(type))

    def dequantize(data: Tensor, **_: object) -> Tensor:
        out = data.new_empty(shape, dtype=torch.half)
        launch(
            data.data_ptr(), out.data_ptr(), out.numel(), torch.cuda.current_stream().cuda_stream
        )
        return out

    return {"llama.cpp": dequantize}


def product(x: Tensor, weights: list[Tensor], type: int) -> dict[str, Callable[[], float]]:
    """Times ggml's own graph of products with each weight in turn. x becomes float32."""
    if not PROGRAM:
        return {}
    call, backend = _ggml()
    rows, columns = x.shape
    count = max(len(weights), min(128, 4096 // rows))
    context = call("init", _Settings(4 << 20, None, True))

    def matrix(type: int, length: int) -> c_void_p:
        return call("new_tensor_2d", context, c_int(type), c_int64(columns), c_int64(length))

    factor, packed = matrix(_F32, rows), [matrix(type, len(weight)) for weight in weights]
    graph = call("new_graph", context)
    for weight in itertools.islice(itertools.cycle(packed), count):
        call("build_forward_expand", graph, call("mul_mat", context, weight, factor))
    call("backend_alloc_ctx_tensors", context, backend)
    for tensor, values in zip([factor, *packed], [x.float(), *weights], strict=True):
        host = values.cpu()
        call(
            "backend_tensor_set",
            tensor,
            c_void_p(host.data_ptr()),
            c_size_t(0),
            c_size_t(host.nbytes),
        )

    def microseconds_per_call() -> float:
        start = time.perf_counter()
        call("backend_graph_compute", backend, graph)
        return (time.perf_counter() - start) * 1e6 / count

    for _ in range(3):  # It captures a CUDA graph once it has seen the same one twice.
        microseconds_per_call()
    return {"llama.cpp": microseconds_per_call}
