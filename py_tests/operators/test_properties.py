"""Every operator on sizes, strides, offsets, dtypes and special values that Hypothesis picks."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from py_tests.support.layouts import LAYOUTS
from py_tests.table import each_operator
from py_tests.table.row import Make, assert_same, tensors_of

# Each operator has its own run, so each gets a share of the profile's examples.
share = settings(max_examples=settings().max_examples // 6)
# Kernels change their ways near powers of two.
near_powers = st.builds(lambda bits, step: 2**bits + step, st.integers(0, 12), st.integers(-1, 1))
sizes = st.tuples(st.integers(0, 20) | st.integers(0, 140), near_powers | st.integers(0, 700))


def draw_arguments(draw, row, device):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    return row.sample(Make(device, draw(st.sampled_from(row.dtypes))), *draw(sizes))


def draw_view(draw, row, name, tensor):
    """The same values in any order of dimensions, with gaps and an offset, among poison."""
    if name in row.layouts:
        allowed = [layout for layout in LAYOUTS[:-1] if row.takes(name, layout)]
        return draw(st.sampled_from([torch.clone, *allowed]))(tensor)
    dims = list(reversed(range(tensor.dim())))
    strides, size = [0] * tensor.dim(), 1
    for dim in draw(st.just(dims) | st.permutations(dims)):
        strides[dim] = size + draw(st.sampled_from([0, 0, 0, 1, 2, 8, 16]))
        size = strides[dim] * max(tensor.shape[dim], 1)
    offset = draw(st.sampled_from([0, 0, 1, 2, 3, 4, 8, 16]))
    poison = torch.nan if tensor.is_floating_point() else 255 if tensor.itemsize == 1 else -1
    buffer = tensor.new_full((offset + size,), poison)
    return buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)


def specials_of(dtype):
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return [limits.min, limits.max, limits.max // 2 + 1, 0, 1, max(limits.min, -1)]
    limits = torch.finfo(dtype)
    return [math.nan, math.inf, -math.inf, 0.0, -0.0, limits.max, limits.min, limits.tiny / 4]


@each_operator()
@share
@given(choices=st.data())
def test_any_size_and_layout(row, device, choices):
    arguments = draw_arguments(choices.draw, row, device)
    views = {
        name: draw_view(choices.draw, row, name, t) for name, t in tensors_of(arguments).items()
    }
    result = row.run(arguments | views)
    row.check(result, **arguments)
    assert_same(views, tensors_of(arguments))


@pytest.mark.sanitize
@each_operator()
@settings(max_examples=share.max_examples // 4)
@given(choices=st.data())
def test_special_values_leave_no_trace(row, device, choices):
    """Whatever tensors hold, a call returns its usual shapes and spoils nothing for the next.

    Each family's own tests say what such values give. Here the sanitizers watch for stray accesses.
    """
    arguments = draw_arguments(choices.draw, row, device)
    expected = row.run(arguments)
    spoiled = {name: tensor.clone() for name, tensor in tensors_of(arguments).items()}
    for name, tensor in spoiled.items():
        if name.startswith(("step", "lr")):  # On the CPU, such values are refused.
            continue
        for value in choices.draw(st.lists(st.sampled_from(specials_of(tensor.dtype)), max_size=3)):
            density = choices.draw(st.sampled_from([0.01, 0.3, 1.0]))
            tensor.masked_fill_((torch.rand(tensor.shape) < density).to(device), value)
    result = row.run(arguments | spoiled)
    assert [(t.shape, t.dtype) for t in tree_leaves(result)] == [
        (t.shape, t.dtype) for t in tree_leaves(expected)
    ]
    assert_same(row.run(arguments), expected)
