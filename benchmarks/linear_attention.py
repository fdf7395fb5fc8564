"""The gated delta net's operators at Qwen 3.5 27B's sizes, beside flash-linear-attention."""

from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.case import Case, bytes_of, copies_for
from py_tests.table.linear_attention import as_in_qwen, conv_arguments, delta_arguments
from py_tests.table.row import Make

HEADS, DIMS, CHANNELS = (16, 48), (128, 128), 10240
PEER = "flash-linear-attention"
# For (batch, length). The prompt's is from an H200.
STATED = {(1, 1): 4.0, (8, 1): 21.0, (64, 1): 147.0, (1, 2048): 191.0}


def _case(table: str, label: str, operator: str, arguments: dict[str, Any], stated: float) -> Case:
    batch = len(arguments["slots"])
    arguments["state"] = arguments["state"][:batch].clone()
    arguments["slots"] = torch.randperm(batch).to(arguments["slots"])
    tensors = {name: each for name, each in arguments.items() if torch.is_tensor(each)}
    size = bytes_of(*tensors.values(), tensors["state"], tensors["v" if "v" in tensors else "x"])
    copies = copies_for(size // 2) if arguments["state"].is_cuda else 1
    inputs = [
        arguments | {name: each.clone() for name, each in tensors.items()} for _ in range(copies)
    ]
    return Case(table, label, operator, inputs, {}, size, stated={PEER: stated} if stated else {})


def cases(device: str) -> Iterator[Case]:
    make = Make(device, torch.bfloat16 if device == "cuda" else torch.float32)
    sizes = [*STATED, (8, 256)] if device == "cuda" else [(1, 1), (8, 1), (1, 256)]
    labels = [
        f"step, batch {n}" if length == 1 else f"{n} x {length:,} tokens" for n, length in sizes
    ]
    for is_fused in (False, True):
        table = (
            "gated_delta_rule, 16 key and 48 value heads of 128"
            + is_fused * ", with gates and norms"
        )
        for (batch, length), label in zip(sizes, labels, strict=True):
            arguments = delta_arguments(make, [length] * batch, HEADS, DIMS) | {"l2_norm": True}
            stated = STATED.get((batch, length), 0) if device == "cuda" and not is_fused else 0
            arguments = as_in_qwen(make, arguments) if is_fused else arguments
            yield _case(table, label, "gated_delta_rule", arguments, stated)
    for (batch, length), label in zip(sizes, labels, strict=True):
        arguments = conv_arguments(make, [length] * batch, CHANNELS)
        arguments["weight"] = arguments["weight"].float()
        yield _case(f"causal_conv1d, {CHANNELS:,} channels", label, "causal_conv1d", arguments, 0)
