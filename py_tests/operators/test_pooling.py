"""Max pooling over many geometries, and on special values."""

import itertools

import pytest
import torch

import opkiln
from py_tests.table import OPERATORS
from py_tests.table.pooling import backward_arguments, forward_arguments
from py_tests.table.row import FLOATS, Make, assert_same

each_layout = pytest.mark.parametrize("channels_last", [False, True])


def check_both(make, shape, window, channels_last):
    for name, arguments in (
        ("max_pool2d_forward", forward_arguments(make, shape, window, channels_last)),
        ("max_pool2d_backward", backward_arguments(make, shape, window, channels_last)),
    ):
        row = OPERATORS[name]
        row.check(row.run(arguments), **arguments)


@pytest.mark.sanitize
@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(2, 8, 11, 16), (1, 3, 6, 7)])
def test_each_small_window(shape, dtype, channels_last, device):
    for kernel, stride in itertools.product((1, 2, 3, 5), (1, 2, 3)):
        for pad in {0, kernel // 2}:
            window = (kernel, kernel, stride, stride, pad, pad)
            check_both(Make(device, dtype), shape, window, channels_last)


@each_layout
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((1, 65537, 2, 3), (2, 2, 1, 1, 1, 0)),
        ((1, 2, 3, 70001), (3, 3, 1, 2, 1, 1)),
        ((1, 2, 70001, 3), (2, 3, 2, 1, 0, 1)),
        ((3, 520, 13, 13), (13, 13, 1, 1, 0, 0)),
        ((2, 4, 3, 3), (7, 6, 100, 2, 3, 3)),
    ],
)
def test_long_sides_and_large_windows(shape, window, channels_last, device):
    check_both(Make(device, torch.float16), shape, window, channels_last)


@each_layout
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kernel", [2, 3, 4])
def test_special_windows(kernel, dtype, channels_last, device):
    window = (kernel, kernel, kernel, kernel, 0, 0)
    arguments = forward_arguments(Make(device, dtype), (3, 8, 8, 8), window, channels_last)
    x = arguments["input"]
    x[0], x[1], x[2, :, kernel + 1, kernel] = -torch.inf, 7, torch.nan
    output, indices = (t[:, :, 1, 1] for t in opkiln.max_pool2d_forward(**arguments))
    corner = kernel * 8 + kernel
    assert_same(output, x.new_tensor([[-torch.inf], [7], [torch.nan]]).expand(3, 8))
    assert indices.tolist() == [[corner] * 8, [corner] * 8, [corner + 8] * 8]


@pytest.mark.sanitize
@each_layout
@pytest.mark.parametrize("index", [-1, -(2**31), 2**31 - 1, 64, 6])
def test_an_index_outside_its_window_is_ignored(index, channels_last, device):
    arguments = backward_arguments(Make(device), (2, 8, 8, 8), (3, 3, 2, 2, 1, 1), channels_last)
    stray = arguments | {"indices": arguments["indices"].clone()}
    stray["indices"][:, :, 0, 2] = index
    result = opkiln.max_pool2d_backward(**stray)
    arguments["grad_output"][:, :, 0, 2] = 0
    assert_same(result, opkiln.max_pool2d_backward(**arguments))


@each_layout
def test_layout_is_kept_and_the_gradient_has_the_cpus_bits(channels_last, device):
    arguments = forward_arguments(Make("cpu"), (4, 8, 30, 32), (5, 5, 1, 1, 2, 2), channels_last)
    x, incoming, gradients = arguments["input"], torch.randn(4, 8, 30, 32), []
    for place in ("cpu", device):
        moved = x.to(place).requires_grad_()
        output, indices = opkiln.max_pool2d_forward(**arguments | {"input": moved})
        gradients.append(torch.autograd.grad(output, moved, incoming.to(place))[0].cpu())
        assert output.stride() == indices.stride() == gradients[-1].stride() == x.stride()
    assert_same(*gradients)
