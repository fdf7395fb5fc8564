"""The elementwise operators beside ATen."""

from collections.abc import Iterator

import torch

from benchmarks.case import Case, bytes_of, copies_for, name_of
from py_tests.table.elementwise import REFERENCES

CALLS: tuple[tuple[str, tuple[str, ...], dict[str, str]], ...] = (
    ("relu_forward", ("input",), {}),
    ("sigmoid_forward", ("input",), {}),
    ("gelu_forward", ("input",), {}),
    ("gelu_forward", ("input",), {"approximate": "tanh"}),
    ("vector_add", ("a", "b"), {}),
    ("vector_mul", ("a", "b"), {}),
    ("relu_backward", ("grad_output", "input"), {}),
    ("sigmoid_backward", ("grad_output", "output"), {}),
    ("gelu_backward", ("grad_output", "input"), {}),
    ("gelu_backward", ("grad_output", "input"), {"approximate": "tanh"}),
)


def cases(device: str) -> Iterator[Case]:
    power = 26 if device == "cuda" else 22
    table = f"2^{power} values"
    for dtype in (torch.float32, torch.bfloat16):
        copies = copies_for(2**power * dtype.itemsize) if device == "cuda" else 1
        data = torch.randn(copies, 2, 2**power // 4096, 4096, device=device, dtype=dtype)
        size = bytes_of(data[0, 0])
        for operator, operands, options in CALLS:
            label = ", ".join([operator, *options.values(), name_of(dtype)])
            inputs = [dict(zip(operands, pair, strict=False)) | options for pair in data]
            peers = {"ATen": REFERENCES[operator]}
            yield Case(table, label, operator, inputs, peers, size * (len(operands) + 1))

        inputs = [{"a": a, "b": b[0]} for a, b in data]
        peers = {"ATen": REFERENCES["vector_add"]}
        label = f"vector_add of a bias row, {name_of(dtype)}"
        yield Case(table, label, "vector_add", inputs, peers, 2 * size)
