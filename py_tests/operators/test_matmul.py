"""Matrix products: every route, accuracy beside torch's, special values, memory and autocast."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opkiln
from py_tests.support.layouts import LAYOUTS, misaligned, padded, spread
from py_tests.table.row import FLOATS, Make, assert_same


def as_is(tensor):
    return tensor


def column_major(tensor):
    return tensor.mT.contiguous().mT


def check_exactly(batch, m, n, k, device, dtype=torch.float32, layouts=(as_is, as_is)):
    """Small integers multiply and add without rounding, so one wrong index shows."""
    a = layouts[0](torch.randint(-3, 4, (batch, m, k), device=device).to(dtype))
    b = layouts[1](torch.randint(-3, 4, (batch, k, n), device=device).to(dtype))
    assert_same(opkiln.batched_matmul(a, b), (a.double() @ b.double()).to(dtype))


# These reach every tile, and both routes with and without splits: see cpp_tests/matmul_test.cpp.
ROUTES = [
    (200, 128, 128, 40),
    (300, 61, 63, 70),
    (1, 31, 4001, 2001),
    (1, 4001, 3, 2001),
    (1, 70, 66, 50),
    (900, 15, 17, 19),
    (1, 33, 35, 30001),
    (1, 1400, 1401, 300),
    (2, 400, 520, 2001),
]


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", ROUTES, ids=str)
def test_every_route_in_every_layout(shape, device):
    for first in (as_is, column_major):
        for second in (as_is, column_major):
            check_exactly(*shape, device, layouts=(first, second))
    check_exactly(*shape, device, layouts=(misaligned, padded))
    check_exactly(*shape, device, layouts=(spread, lambda b: b[:1, :1].expand(b.shape)))


@pytest.mark.cuda
@pytest.mark.racecheck
@pytest.mark.parametrize(
    "shape", [(1, 70, 66, 200), (1, 3, 300, 900), (1, 1400, 1401, 160)], ids=str
)
def test_small_cases_of_both_kernels(shape):
    check_exactly(*shape, "cuda")


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(1, 2049, 2051, 257), (2, 1500, 2048, 333)], ids=str)
def test_16_bit_with_misaligned_rows(shape, dtype, monkeypatch):
    for flag in (
        "allow_fp16_reduced_precision_reduction",
        "allow_bf16_reduced_precision_reduction",
    ):
        monkeypatch.setattr(torch.backends.cuda.matmul, flag, False)
    for layouts in ((as_is, as_is), (column_major, column_major), (misaligned, spread)):
        check_exactly(*shape, "cuda", dtype, layouts)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1400, 1401, 20001),
        (1, 700, 701, 150001),
        (1, 100001, 512, 1000),
        (1, 512, 100001, 1000),
        (201, 512, 512, 512),
    ],
    ids=str,
)
def test_products_that_go_in_parts_stay_within_the_workspace_limit(shape):
    check_exactly(*shape, "cuda")
    batch, m, n, k = shape
    a, b = torch.ones(batch, k, m, device="cuda").mT, torch.ones(batch, k, n, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    result = opkiln.batched_matmul(a, b)
    workspace = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert workspace <= (512 + 64 + 2) * 2**20
    assert (result == k).all()


@given(data=st.data())
def test_any_shapes_and_layouts(data, device):
    sizes = st.one_of(st.integers(1, 20), st.sampled_from([32, 64, 128, 256]), st.integers(20, 400))
    shape = [data.draw(st.integers(1, 3)), *(data.draw(sizes) for _ in range(3))]
    layouts = [data.draw(st.sampled_from([as_is, column_major, *LAYOUTS])) for _ in range(2)]
    check_exactly(*shape, device, torch.float32, layouts)


def wide(shape, decades, device):
    return torch.randn(shape, device=device) * 10 ** (
        decades * (2 * torch.rand(shape, device=device) - 1)
    )


def scaled_rows(shape, device):
    return (
        torch.randn(shape, device=device)
        * torch.logspace(-30, 30, shape[0], device=device)[:, None]
    )


DATA = {
    "normal": lambda a, b, device: (torch.randn(a, device=device), torch.randn(b, device=device)),
    "positive": lambda a, b, device: (torch.rand(a, device=device), torch.rand(b, device=device)),
    "wide rows": lambda a, b, device: (wide(a, 30, device), torch.randn(b, device=device)),
    "both wide": lambda a, b, device: (wide(a, 15, device), wide(b, 15, device)),
    "rows far apart": lambda a, b, device: (scaled_rows(a, device), torch.randn(b, device=device)),
}


@pytest.mark.cuda
@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize(
    "shape",
    [
        (4096, 4096, 4096),
        (1024, 1024, 1024),
        (2048, 2048, 128),
        (512, 512, 4096),
        (256, 256, 65536),
        (2048, 2048, 65536),
        (64, 64, 65536),
        (16, 4096, 4096),
        (1, 4096, 4096),
        (129, 129, 129),
    ],
    ids=str,
)
def test_float32_error_is_at_most_twice_cublas(shape, kind):
    m, n, k = shape
    a, b = DATA[kind]((m, k), (k, n), "cuda")
    exact = a.double() @ b.double()

    def error(result):  # Row by row, or the largest rows would hide the rest.
        return ((result - exact).norm(dim=1) / exact.norm(dim=1)).square().mean().sqrt().item()

    assert error(opkiln.matmul(a, b)) <= 2 * error(a @ b)


SPECIAL_SHAPES = pytest.mark.parametrize(
    "shape", [(40, 50, 60), (1400, 1401, 300), (400, 520, 4001)], ids=str
)


@SPECIAL_SHAPES
def test_all_24_bits_survive_at_every_exponent(shape, device):
    m, n, k = shape
    bits = torch.randint(0, 0x7F800000, (m, k), dtype=torch.int32, device=device)
    bits[: m // 2] = bits[: m // 2].clamp(0x10000000, 0x7E000000)  # Tiles that need no repair.
    bits[-1, :2] = torch.tensor([1, 0x7F7FFFFF])
    a = bits.view(torch.float32)
    picks = torch.arange(n, device=device) % k
    assert_same(opkiln.matmul(a, torch.eye(k, device=device)[:, picks]), a[:, picks])


@SPECIAL_SHAPES
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_inf_and_nan_land_where_they_should(shape, dtype, device):
    m, n, k = shape
    a, b = Make(device, dtype).normal(m, k), Make(device, dtype).normal(k, n)
    a[1, 2], a[-1, -1], a[5, 0], b[7, -2], b[2, 3], a[9, 7] = (
        math.inf,
        -math.inf,
        math.nan,
        math.inf,
        0,
        0,
    )
    if dtype == torch.float32:
        b[2, 4] = 1e-44  # Times infinity, this is still infinite.
    result, exact = opkiln.matmul(a, b), a.double() @ b.double()
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(kind(result), kind(exact))
    torch.testing.assert_close(
        result,
        exact.to(dtype),
        atol=1e-3 if dtype == torch.float32 else 1,
        rtol=0.01,
        equal_nan=True,
    )


@SPECIAL_SHAPES
def test_overflow_and_denormal_results(shape, device):
    m, n, k = shape
    a, b = (torch.randint(1, 4, size, device=device).float() for size in ((m, k), (k, n)))
    assert opkiln.matmul(a * 2.0**64, b * 2.0**63).isposinf().all()
    denormal = ((a.double() @ b.double()) * 2.0**-149).float()
    assert_same(opkiln.matmul(a * 2.0**-75, b * 2.0**-74), denormal)


@pytest.mark.parametrize("use_tiled", [True, False])
def test_16_bit_sums_are_kept_in_float32(use_tiled, device):
    ones = torch.ones(2, 4096, device=device, dtype=torch.float16)
    assert (opkiln.matmul(ones, ones.mT, use_tiled) == 4096).all()


def test_weight_gradient_has_the_weights_layout(device):
    x, weight = Make(device).normal(5, 8), Make(device).normal(3, 8).requires_grad_()
    (gradient,) = torch.autograd.grad(opkiln.matmul(x, weight.T).sum(), weight)
    assert gradient.is_contiguous()
    torch.testing.assert_close(gradient, x.sum(dim=0).expand(3, 8))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_autocast_is_torchs(batch, dtype, device):
    ours = opkiln.batched_matmul if batch else opkiln.matmul
    a = Make(device).normal(*batch, 24, 16).requires_grad_()
    b = Make(device, dtype).normal(*batch, 16, 8).requires_grad_()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    with torch.autocast(device, dtype):
        expected, *results = (multiply(a, b) for multiply in (torch.matmul, ours, compiled))
        assert ours(a.double(), b.double()).dtype == torch.float64
    for result in results:
        torch.testing.assert_close(result, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.sum(), (a, b), retain_graph=True) for y in (result, expected))
        )
