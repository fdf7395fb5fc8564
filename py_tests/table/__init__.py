"""One row for each operator. The generic tests and the benchmarks' checks are driven by it."""

import pytest

from py_tests.table import (
    attention,
    batch_norm,
    cross_entropy,
    elementwise,
    gguf,
    linear_attention,
    lora,
    matmul,
    moe,
    optim,
    pooling,
    rms_norm,
    rope,
    sampling,
    softmax,
)

_MODULES = (
    attention,
    batch_norm,
    cross_entropy,
    elementwise,
    gguf,
    linear_attention,
    lora,
    matmul,
    moe,
    optim,
    pooling,
    rms_norm,
    rope,
    sampling,
    softmax,
)
FAMILIES = {module.__name__.rpartition(".")[2]: module.ROWS for module in _MODULES}
OPERATORS = {row.name: row for rows in FAMILIES.values() for row in rows}


def each_operator(keep=lambda row: True):
    rows = [pytest.param(row, id=row.name) for row in OPERATORS.values() if keep(row)]
    return pytest.mark.parametrize("row", rows)


def each_operator_and_dtype():
    return pytest.mark.parametrize(
        ("row", "dtype"),
        [
            pytest.param(row, dtype, id=f"{row.name}-{str(dtype).removeprefix('torch.')}")
            for row in OPERATORS.values()
            for dtype in row.dtypes
        ],
    )
