"""LoRA updates, with a float64 loop over the adapters as their reference."""

import torch
from torch.nn import functional

from py_tests.table.elementwise import assert_rounded
from py_tests.table.row import Operator, WithLists


def check_lora(result, y, x, a, b, ids=None, norm_weight=None, epsilon=1e-6, gated=False):
    assert (result.shape, result.dtype) == ((len(y), y.shape[1] // (1 + gated)), y.dtype)
    x, exact = x.double(), y.double().clone()
    if norm_weight is not None and x.numel() > 0:
        x = functional.rms_norm(x, x.shape[-1:], norm_weight.double(), epsilon)
    ids = torch.zeros(len(y), device=y.device) if ids is None else ids
    magnitude = exact.abs()
    for index, (down, up) in enumerate(zip(a, b, strict=True)):
        users = ids == index
        exact[users] += x[users] @ down.double().T @ up.double().T
        magnitude[users] += x[users].abs() @ down.double().abs().T @ up.double().abs().T
    exact[(ids < -1) | (ids >= len(a))] = torch.nan
    if gated:
        exact = functional.silu(exact[:, 0::2]) * exact[:, 1::2]
        magnitude = 2 * magnitude[:, 0::2] * magnitude[:, 1::2]
    assert_rounded(result, exact, magnitude)


def lora_arguments(make, tokens, columns, rows=10, ranks=(5, 2)):
    return WithLists(
        y=make.normal(tokens, rows),
        x=make.normal(tokens, columns),
        a=[make.normal(rank, columns, scale=(1 + columns) ** -0.5) for rank in ranks],
        b=[make.normal(rows, rank) for rank in ranks],
        ids=make.integers(tokens, low=-1, high=len(ranks)),
    )


def _variants(make):
    for tokens in (1, 4, 5, 19):
        yield lora_arguments(make, tokens, 2056, 515, (48,)) | {"ids": None}
        mixed = lora_arguments(make, tokens, 72, 300, (16, 0, 33, 1, 70, 4, 4, 8))
        yield mixed | {"ids": make.integers(tokens, low=-2, high=9).int()}
        for weight in (make.normal(72), make.as_dtype(torch.float32).normal(72)):
            yield mixed | {"norm_weight": weight, "epsilon": 0.1, "gated": True}
    yield lora_arguments(make, 3, 8, 0)
    yield lora_arguments(make, 3, 8, 5, (0,))
    yield lora_arguments(make, 6, 13) | {"norm_weight": make.normal(13), "gated": True}


def _invalid(make):
    yield {"y": make.integers(4, 10)}, "y must be float16, bfloat16 or float32"
    yield {"y": make.normal(2, 2, 10)}, r"y must be \[tokens, rows\]"
    yield {"x": make.normal(5, 6)}, "x must have the 4 tokens of y"
    yield {"a_1": make.normal(2, 6).half()}, r"a\[1\] must have the dtype of y"
    yield {"a_0": make.normal(5, 7)}, r"a\[0\] and b\[0\] must be \[rank, 6\] and \[10, rank\]"
    yield {"b_1": make.normal(10, 3)}, r"a\[1\] and b\[1\] must be"
    yield {"b": [make.normal(10, 5)]}, "from 1 to 8 adapters, but have 2 and 1"
    yield lora_arguments(make, 4, 6, ranks=[1] * 9), "from 1 to 8 adapters, but have 9 and 9"
    yield {"ids": make.integers(3)}, r"ids must have shape \[4\]"
    yield {"ids": make.normal(4)}, "ids must be int32 or int64"
    yield {"norm_weight": make.normal(7)}, r"norm_weight must have shape \[6\]"
    yield lora_arguments(make, 4, 6, 9) | {"gated": True}, "y must have gate and up in turn"


ROWS = [Operator("lora_add", lora_arguments, check_lora, _invalid, _variants)]
