"""The matrix products, with torch in float64 as their reference."""

import torch

from py_tests.table.row import FLOATS, Operator


def check_product(result, a, b, use_tiled=True):
    """Each element is within 8 roundings of the size of its terms, and is then rounded once."""
    exact = a.double() @ b.double()
    assert (result.dtype, result.shape) == (a.dtype, exact.shape)
    stored = torch.finfo(a.dtype)
    computed = torch.finfo(torch.promote_types(a.dtype, torch.float32))
    bound = 8 * computed.eps * (a.double().abs() @ b.double().abs())
    bound += stored.eps / 2 * exact.abs().clamp(min=stored.tiny)
    if a.dtype.itemsize == 2:  # cuBLAS may round partial sums to 16 bits.
        bound = bound.maximum(2 * ((a @ b).double() - exact).abs())
    assert ((result.double() - exact).abs() <= bound).all()


def _invalid(batch):
    def invalid(make):
        a, b = make.normal(*batch, 4, 6), make.normal(*batch, 6, 9)
        yield {"a": a[0]}, r"a must be \[.*m, k\], but has shape"
        yield {"b": b[None]}, r"b must be \[.*k, n\], but has shape"
        yield (
            {"a": a, "b": b.mT},
            r"b must have as many rows as a has columns, .*9, 6\] and .*4, 6\]",
        )
        yield {"b": b.half()}, r"b must have the dtype of a \(float32\), but is float16"
        yield {"a": a.long(), "b": b.long()}, "a must be .*float64, but is int64"
        if batch:
            yield {"b": b[:1]}, r"b must have the batch size of a, .*\[1, 6, 9\]"

    return invalid


def _variants(make):
    yield {"a": make.normal(3, 5), "b": make.normal(5, 0)}
    yield {"a": make.normal(70, 130), "b": make.normal(33, 130).mT}
    yield {"a": make.normal(130, 70).mT, "b": make.normal(130, 33), "use_tiled": False}


def _batched_variants(make):
    yield {"a": make.normal(3, 0, 5), "b": make.normal(3, 5, 2)}
    yield {"a": make.normal(3, 130, 70).mT, "b": make.normal(3, 33, 130).mT}


COMMON = {"dtypes": (*FLOATS, torch.float64), "derivatives": 2, "ignores_layout": False}

ROWS = [
    Operator(
        "matmul",
        lambda make, m, k: {"a": make.normal(m, k), "b": make.normal(k, 11)},
        check_product,
        _invalid(()),
        _variants,
        **COMMON,
    ),
    Operator(
        "batched_matmul",
        lambda make, batch, k: {"a": make.normal(batch, 4, k), "b": make.normal(batch, k, 11)},
        check_product,
        _invalid((4,)),
        _batched_variants,
        **COMMON,
    ),
]
