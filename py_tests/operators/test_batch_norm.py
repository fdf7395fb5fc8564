"""Batch norm on each kind of launch, and on statistics that are hard to compute."""

import pytest
import torch
from torch.nn import functional

import opkiln
from py_tests.table import OPERATORS
from py_tests.table.batch_norm import PER_CHANNEL, arguments_for
from py_tests.table.row import Make, assert_same

each_layout = pytest.mark.parametrize("channels_last", [False, True])


def check_all(make, shape, channels_last):
    for name in PER_CHANNEL:
        arguments = arguments_for(name, make, shape, channels_last, torch.float32)
        result = OPERATORS[name].run(arguments)
        OPERATORS[name].check(result, **arguments)
        assert_same(OPERATORS[name].run(arguments), result)


@pytest.mark.sanitize
@pytest.mark.racecheck
@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(6, 3, 7, 7), (9, 8, 30, 31), (700, 1, 3)])
def test_small_launches(shape, dtype, channels_last, device):
    check_all(Make(device, dtype), shape, channels_last)


@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "shape", [(2, 65537, 3), (40, 300, 14, 14), (9, 2, 400, 401), (3000, 520), (33, 24, 56, 56)]
)
def test_large_launches(shape, dtype, channels_last, device):
    check_all(Make(device, dtype), shape, channels_last)


@each_layout
def test_a_large_mean_does_not_swamp_the_variance(channels_last, device):
    arguments = arguments_for("batch_norm_train", Make(device), (32, 8, 40, 40), channels_last)
    arguments["input"] += 10000
    _, _, var = opkiln.batch_norm_train(**arguments)
    exact = arguments["input"].double().var((0, 2, 3), correction=0)
    torch.testing.assert_close(var.double(), exact, rtol=1e-4, atol=0)


@each_layout
def test_a_constant_channel_has_no_variance(channels_last, device):
    arguments = arguments_for("batch_norm_train", Make(device), (50, 4, 33, 31), channels_last)
    arguments["input"].fill_(1234.567)
    out, mean, var = opkiln.batch_norm_train(**arguments)
    assert var.eq(0).all()
    assert mean.eq(1234.567).all()
    assert_same(out, arguments["beta"].view(4, 1, 1).expand_as(out))


@each_layout
def test_nan_stays_in_its_channel(channels_last, device):
    arguments = arguments_for("batch_norm_train", Make(device), (4, 8, 5, 5), channels_last)
    arguments["input"][2, 3, 4, 4] = torch.nan
    out, _, _ = opkiln.batch_norm_train(**arguments)
    assert out.isnan().sum((0, 2, 3)).tolist() == [0, 0, 0, 100, 0, 0, 0, 0]


@each_layout
@pytest.mark.parametrize("training", [False, True])
def test_result_and_gradients_are_torchs(training, channels_last, device):
    arguments = arguments_for("batch_norm_forward", Make(device), (8, 16, 9, 9), channels_last)
    x, gamma, beta, mean, var = arguments.values()
    inputs = [t.requires_grad_() for t in (x, gamma, beta)]
    ours = (
        opkiln.batch_norm_train(*inputs)[0] if training else opkiln.batch_norm_forward(**arguments)
    )
    theirs = functional.batch_norm(x, mean.clone(), var.clone(), gamma, beta, training)
    assert ours.stride() == theirs.stride()
    incoming = torch.randn_like(x)
    torch.testing.assert_close(
        *((y, *torch.autograd.grad(y, inputs, incoming)) for y in (ours, theirs)),
        rtol=1e-5,
        atol=1e-4,
    )
