"""Elementwise operators: special values, broadcasting, promotion and memory order."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opkiln
from py_tests.table import OPERATORS
from py_tests.table.elementwise import REFERENCES, assert_rounded
from py_tests.table.row import FLOATS, Make, assert_same

ACTIVATIONS = [
    ("relu_forward", {}),
    ("relu_backward", {}),
    ("sigmoid_forward", {}),
    *(
        (name, {"approximate": approximate})
        for name in ("gelu_forward", "gelu_backward", "gelu_double_backward")
        for approximate in ("none", "tanh")
    ),
]


def every_kind_of_value(dtype):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    if dtype.itemsize == 2:
        return patterns.view(dtype)
    huge = torch.tensor([1e20, -1e20, torch.finfo(dtype).max, torch.finfo(dtype).min], dtype=dtype)
    return torch.cat(
        [patterns.view(torch.bfloat16).to(dtype), huge, torch.linspace(-15, 15, 99999)]
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("name", "options"), ACTIVATIONS, ids=str)
def test_every_bit_pattern(name, options, dtype, device):
    x = every_kind_of_value(dtype).to(device)
    gradient = (torch.ones_like(x),) if "backward" in name else ()
    result = getattr(opkiln, name)(*gradient, x, **options)

    # ATen's GELU makes NaN from infinities, so its reference stops where the limits are reached.
    near = x.double().clamp(-100, 100) if "gelu" in name else x.double()
    exact = REFERENCES[name](*(g.double() for g in gradient), near, **options)
    if name == "gelu_forward":
        exact = torch.where(x > 100, x.double(), exact)
    assert_rounded(result, exact)
    assert not result[~x.isnan()].isnan().any()


def test_tails_keep_their_relative_accuracy(device):
    x = torch.linspace(-12, 0, 5000, device=device)
    wide = x.double()
    for ours, exact in (
        (opkiln.gelu_forward(x), wide * torch.special.erfc(-wide / math.sqrt(2)) / 2),
        (opkiln.sigmoid_forward(4 * x), (4 * wide).sigmoid()),
    ):
        torch.testing.assert_close(ours.double(), exact, rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ["vector_add", "vector_mul"])
def test_promotion_and_special_values_are_torchs(name, device):
    values = torch.tensor([0.0, -0.0, 1.5, -3, 1e-40, 6e4, math.inf, -math.inf, math.nan])
    for first, second in itertools.product((*FLOATS, torch.float64), repeat=2):
        a, b = values[:, None].to(device, first), values.to(device, second)
        for pair in ((a, b), (a, b[2]), (a[3, 0], b), (a, b[2].cpu()), (a[3, 0].cpu(), b)):
            assert_same(getattr(opkiln, name)(*pair), REFERENCES[name](*pair))
    mask = torch.arange(9, device=device) % 2 == 0
    assert_same(getattr(opkiln, name)(a, mask), REFERENCES[name](a, mask))


@pytest.mark.parametrize("name", REFERENCES)
def test_channels_last_is_kept(name, device):
    row = OPERATORS[name]
    arguments = {
        key: tensor.view(2, 4, 5, 3).permute(0, 3, 1, 2)
        for key, tensor in row.sample(Make(device), 2, 60).items()
    }
    assert row.op(**arguments).is_contiguous(memory_format=torch.channels_last)
    if "grad_output" in arguments:
        arguments["grad_output"] = arguments["grad_output"].contiguous()
    elif "a" in arguments:
        arguments["a"] = Make(device).normal(3, 1, 1)
    result = row.op(**arguments)
    assert result.is_contiguous(memory_format=torch.channels_last)
    row.check(result, **arguments)


@pytest.mark.sanitize
def test_more_axes_than_a_kernel_takes(device):
    a = Make(device).normal(*[3] * 10)[(slice(2),) * 10]
    b = Make(device).normal(*[2] * 10).permute(*reversed(range(10)))
    assert_same(opkiln.vector_mul(a, b), a * b)
    assert_same(opkiln.relu_forward(a), a.relu())


@st.composite
def views(draw, shape, make):
    """A tensor that broadcasts to `shape`, with any memory order, steps and offset."""
    own = [draw(st.sampled_from([size, size, 1])) for size in shape]
    own = own[draw(st.integers(0, len(own))) :] if draw(st.booleans()) else own
    strides, extent = [0] * len(own), 1
    for dim in draw(st.permutations(range(len(own)))):
        strides[dim] = extent * draw(st.sampled_from([1, 1, 1, 2, 0]))
        extent = max(extent, strides[dim] * own[dim])
    offset = draw(st.sampled_from([0, 0, 1, 8]))
    return make.normal(offset + extent).as_strided(own, strides, offset)


@given(data=st.data())
def test_any_shapes_and_strides(data, device):
    make = Make(device, data.draw(st.sampled_from([*FLOATS, torch.float64])))
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 17, 0]), max_size=3))
    shape.insert(data.draw(st.integers(0, len(shape))), data.draw(st.integers(1, 700)))
    a, b = data.draw(views(shape, make)), data.draw(views(shape, make))
    assert_same(opkiln.vector_add(a, b), a + b)
    assert_same(opkiln.vector_mul(a, b), a * b)
    assert_same(opkiln.gelu_forward(a), opkiln.gelu_forward(a.contiguous()))
