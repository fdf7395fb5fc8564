"""Softmax, batch norm, max pooling and AdamW, beside ATen and torch.compile."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.case import Case, bytes_of, copies_for, name_of
from py_tests.table import batch_norm, optim, pooling, softmax

aten = torch.ops.aten
DTYPES = (torch.float32, torch.bfloat16)
LAYOUTS = {"NCHW": False, "channels-last": True}
WINDOW = ([3, 3], [2, 2], [1, 1], [1, 1], False)
Peer = Callable[..., object]


@dataclass(frozen=True)
class MakeInPlace:
    """The tests' Make, but drawing on the device, which is far quicker for large tensors."""

    device: str
    dtype: torch.dtype

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype).normal_(std=scale)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype).uniform_(low, high)

    def as_dtype(self, dtype: torch.dtype) -> "MakeInPlace":
        return MakeInPlace(self.device, dtype)


def _rotation(first: dict[str, Any]) -> list[dict[str, Any]]:
    tensors = {name: value for name, value in first.items() if isinstance(value, Tensor)}
    is_cuda = next(iter(tensors.values())).is_cuda
    copies = copies_for(bytes_of(*tensors.values())) if is_cuda else 1
    return [first, *(first | {k: t.clone() for k, t in tensors.items()} for _ in range(copies - 1))]


def _with_compiled(peer: Peer, device: str) -> dict[str, Peer]:
    if device != "cuda":
        return {"ATen": peer}
    torch.compiler.reset()
    return {"ATen": peer, "torch.compile": torch.compile(peer, dynamic=False, fullgraph=True)}


def _softmax_cases(make: MakeInPlace, is_backward: bool) -> Iterator[Case]:
    def forward(input: Tensor, dim: int) -> Tensor:
        return input.softmax(dim)

    def backward(grad_output: Tensor, output: Tensor, dim: int) -> Tensor:
        return aten._softmax_backward_data(grad_output, output, dim, output.dtype)

    power = 26 if make.device == "cuda" else 22
    operator = "softmax_backward" if is_backward else "softmax_forward"
    arguments = softmax.backward_arguments if is_backward else softmax.forward_arguments
    widths = (
        (1024, 4096, 32768, 131072)
        if is_backward
        else (64, 1024, 4096, 32768, 50257, 131072, 2 ** (power - 2))
    )
    shapes: dict[str, tuple[tuple[int, ...], int]] = {
        f"width {width:,}": ((2**power // width, width), -1) for width in widths
    }
    shapes["1,024 along the middle"] = ((2**power // 2**18, 1024, 256), 1)
    for label, (shape, dim) in shapes.items():
        yield Case(
            f"{operator}, 2^{power} values",
            f"{label}, {name_of(make.dtype)}",
            operator,
            _rotation(arguments(make, shape, dim)),
            _with_compiled(backward if is_backward else forward, make.device),
            (2 + is_backward) * torch.Size(shape).numel() * make.dtype.itemsize,
        )


def _infer(
    input: Tensor, gamma: Tensor, beta: Tensor, running_mean: Tensor, running_var: Tensor
) -> Tensor:
    return functional.batch_norm(input, running_mean, running_var, gamma, beta)


def _train(input: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return functional.batch_norm(input, None, None, gamma, beta, training=True)


def _norm_backward(is_training: bool) -> Peer:
    def peer(grad_output: Tensor, input: Tensor, gamma: Tensor, mean: Tensor, var: Tensor) -> Any:
        # In training `var` stands in for the inverse deviation, which takes the same time.
        return aten.native_batch_norm_backward(
            grad_output, input, gamma, mean, var, mean, var, is_training, 1e-5, [True] * 3
        )

    return peer


def _norm_cases(make: MakeInPlace) -> Iterator[Case]:
    shape = (64 if make.device == "cuda" else 8, 256, 56, 56)
    peers: dict[str, Peer] = {
        "batch_norm_forward": _infer,
        "batch_norm_train": _train,
        "batch_norm_backward": _norm_backward(is_training=False),
        "batch_norm_train_backward": _norm_backward(is_training=True),
    }
    for operator, peer in peers.items():
        for layout, is_last in LAYOUTS.items():
            arguments = batch_norm.arguments_for(operator, make, shape, is_last, torch.float32)
            yield Case(
                f"Batch norm of {' x '.join(map(str, shape))}",
                f"{operator}, {layout}, {name_of(make.dtype)}",
                operator,
                _rotation(arguments),
                _with_compiled(peer, make.device),
                (2 + ("grad_output" in arguments)) * bytes_of(arguments["input"]),
            )


def _pool(input: Tensor, **_: int) -> Any:
    return aten.max_pool2d_with_indices(input, *WINDOW)


def _unpool(input: Tensor, wide_indices: Tensor, grad_output: Tensor, **_: Any) -> Tensor:
    return aten.max_pool2d_with_indices_backward(grad_output, input, *WINDOW, wide_indices)


def _pool_cases(make: MakeInPlace) -> Iterator[Case]:
    shape = (64 if make.device == "cuda" else 8, 64, 112, 112)
    table = f"Max pooling of {' x '.join(map(str, shape))}: 3 x 3, stride 2, padding 1"
    for layout, is_last in LAYOUTS.items():
        forward = pooling.forward_arguments(make, shape, (3, 3, 2, 2, 1, 1), is_last)
        backward = pooling.backward_arguments(make, shape, (3, 3, 2, 2, 1, 1), is_last)
        size = bytes_of(forward["input"], backward["grad_output"], backward["indices"])
        unpool = partial(_unpool, forward["input"], backward["indices"].long())
        calls: tuple[tuple[str, dict[str, Any], Peer], ...] = (
            ("max_pool2d_forward", forward, _pool),
            ("max_pool2d_backward", backward, unpool),
        )
        for operator, arguments, peer in calls:
            label = f"{operator}, {layout}, {name_of(make.dtype)}"
            yield Case(
                table,
                label,
                operator,
                _rotation(arguments),
                _with_compiled(peer, make.device),
                size,
            )


def _adam_case(make: MakeInPlace) -> Case:
    def fused(params: Any, grads: Any, m: Any, v: Any, steps: Any, lr: Tensor, **rest: Any) -> None:
        torch._foreach_add_(steps, 1)
        torch._fused_adamw_(
            params,
            grads,
            m,
            v,
            [],
            steps,
            lr=lr,
            beta1=rest["beta1"],
            beta2=rest["beta2"],
            weight_decay=rest["weight_decay"],
            eps=rest["epsilon"],
            amsgrad=False,
            maximize=False,
        )

    block = [(768,)] * 6 + [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768)]
    shapes = (
        [(50257, 768), (1024, 768), *block * 12, (768,), (768,)] if make.device == "cuda" else block
    )
    arguments = optim.many_arguments(make, [optim.state_for(make, shape) for shape in shapes])
    return Case(
        f"AdamW on {len(shapes)} tensors of GPT-2, with moments of the same type",
        name_of(make.dtype),
        "adam_update_many",
        [arguments | {"decoupled": True}],
        {"ATen, fused": fused},
        7 * bytes_of(*arguments["params"]),
    )


def cases(device: str) -> Iterator[Case]:
    makes = [MakeInPlace(device, dtype) for dtype in DTYPES]
    for is_backward in (False, True):
        for make in makes:
            yield from _softmax_cases(make, is_backward)
    for family in (_norm_cases, _pool_cases):
        for make in makes:
            yield from family(make)
    yield from map(_adam_case, makes)
