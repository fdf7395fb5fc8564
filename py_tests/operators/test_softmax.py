"""Softmax at each width where the launch changes, and on special values."""

import pytest
import torch

import opkiln
from py_tests.table import OPERATORS
from py_tests.table.row import FLOATS, Make, assert_same
from py_tests.table.softmax import backward_arguments, check_forward, forward_arguments

INF = float("inf")


def check_both(make, shape, dim=-1):
    for name, arguments in (
        ("softmax_forward", forward_arguments(make, shape, dim)),
        ("softmax_backward", backward_arguments(make, shape, dim)),
    ):
        row = OPERATORS[name]
        row.check(row.run(arguments), **arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_zeros_of_every_width(dtype, device):
    zeros = torch.zeros(2 * 4096, device=device, dtype=dtype)
    widths = torch.arange(1, 4097, device=device)
    results = [opkiln.softmax_forward(zeros[: 2 * w].view(2, w)).flatten() for w in range(1, 4097)]
    expected = (1 / widths.double()).repeat_interleave(2 * widths)
    torch.testing.assert_close(
        torch.cat(results).double(), expected, rtol=torch.finfo(dtype).eps, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("rows", [3, 280])
def test_rows_around_each_power_of_two(rows, dtype, device):
    for power in range(2, 21 if rows == 3 else 15):
        for width in (2**power, 2**power + 1, 3 * 2**power // 2 - 1):
            check_both(Make(device, dtype), (rows, width))


@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((9, 45), 1),
        ((2, 1501), 1),
        ((2, 20001), 1),
        ((1, 1000003), 1),
        ((3, 2, 1001), 1),
        ((2, 3000, 24), 1),
        ((5000, 3), 0),
    ],
)
def test_each_kind_of_launch(shape, dim, dtype, device):
    check_both(Make(device, dtype), shape, dim)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [3, 70, 5000, 70000, 1100000])
@pytest.mark.parametrize("dim", [0, 1])
def test_special_values(dim, width, dtype, device):
    x = Make(device, dtype).normal(7, width)
    x[0] = -INF
    x[1, :-1] = -INF
    x[2, width // 2] = INF
    x[3, -1] = torch.nan
    x[4] = torch.finfo(dtype).min
    x[5, 1::2] = torch.finfo(dtype).max
    x = x if dim == 1 else x.T.contiguous()
    result = opkiln.softmax_forward(x, dim)
    check_forward(result, x, dim)
    lines = result if dim == 1 else result.T
    assert lines[[0, 2, 3]].isnan().all()
    assert lines[1, -1] == 1


def test_channels_last_stays(device):
    x = Make(device).normal(2, 8, 3, 5).contiguous(memory_format=torch.channels_last)
    for dim in range(4):
        result = opkiln.softmax_forward(x, dim)
        assert result.stride() == x.stride()
        check_forward(result, x, dim)


def test_threads_do_not_change_the_bits():
    x, threads = torch.randn(3, 100000), torch.get_num_threads()
    try:
        results = []
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append([opkiln.softmax_forward(x), opkiln.softmax_forward(x.view(-1, 30), 0)])
    finally:
        torch.set_num_threads(threads)
    assert_same(*results)


def test_autocast_gives_torchs_dtype(device):
    x = Make(device, torch.bfloat16).normal(4, 9)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(opkiln.softmax_forward(x), x.softmax(-1))
