"""Derivatives, and what happens where there is none."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils._pytree import tree_leaves

import opkiln
from py_tests.table import each_operator
from py_tests.table.row import Make, assert_same, first_of, floats_of

differentiable = each_operator(lambda row: row.derivatives > 0)


def as_function(row, arguments, select=first_of):
    names = list(floats_of(arguments))

    def function(*tensors):
        return select(row.op(**arguments | dict(zip(names, tensors, strict=True))))

    return function, [arguments[name].requires_grad_() for name in names]


@differentiable
def test_against_finite_differences(row, device):
    make = Make(device, torch.float64)
    for arguments in (row.sample(make, 3, 5), *row.variants(make)):
        function, inputs = as_function(row, arguments, select=lambda result: result)
        is_large = max(tensor.numel() for tensor in inputs) > 20
        assert gradcheck(function, inputs, fast_mode=is_large)
        if row.derivatives > 1:
            assert gradgradcheck(function, inputs, fast_mode=is_large)


@differentiable
def test_one_input_alone_gets_the_same_gradient(row, device):
    function, inputs = as_function(row, row.sample(Make(device), 6, 40))
    for wanted, expected in zip(
        inputs, torch.autograd.grad(function(*inputs).sum(), inputs), strict=True
    ):
        alone = function(*(t if t is wanted else t.detach() for t in inputs))
        assert_same(torch.autograd.grad(alone.sum(), wanted), expected)


@pytest.mark.parametrize(
    "use",
    [
        pytest.param(lambda y: y.sum(), id="sum"),
        pytest.param(
            lambda y: torch.cat([y, y.detach()], dim=-1).cumsum(-1).square().sum(), id="cat"
        ),
        pytest.param(lambda y: y.mT.contiguous().cumsum(-1).square().sum(), id="transpose"),
    ],
)
@differentiable
def test_strided_gradient(row, use, device):
    function, inputs = as_function(row, row.sample(Make(device), 6, 40))
    output = function(*inputs)
    (incoming,) = torch.autograd.grad(use(output), output)
    assert not incoming.is_contiguous()
    dense = torch.autograd.grad(output, inputs, incoming.contiguous(), retain_graph=True)
    strided = torch.autograd.grad(use(output), inputs)
    if row.ignores_layout:
        assert_same(strided, dense)
    else:
        torch.testing.assert_close(strided, dense, rtol=1e-5, atol=1e-6 * dense[0].abs().max())


@differentiable
def test_forward_mode_raises_instead_of_giving_zeros(row):
    arguments = row.sample(Make("cpu"), 3, 5)
    name, tensor = next(iter(arguments.items()))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
        row.op(**arguments | {name: forward_ad.make_dual(tensor, torch.ones_like(tensor))})


@pytest.mark.whole_program
@differentiable
def test_compiled_autograd(row, device):
    function, inputs = as_function(row, row.sample(Make(device), 6, 40))
    expected = torch.autograd.grad(function(*inputs).sum(), inputs)
    loss = function(*inputs).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_same([tensor.grad for tensor in inputs], expected)


@each_operator(lambda row: row.derivatives == 0 and not row.written)
def test_a_missing_derivative_is_never_silent(row, device):
    arguments = row.sample(Make(device), 3, 5)
    if not floats_of(arguments):  # Only an unquantized GGUF weight can ask for a gradient.
        arguments |= {"data": Make(device).normal(9, 5), "type": 0}
    next(iter(floats_of(arguments).values())).requires_grad_()
    for output in tree_leaves(row.op(**arguments)):
        with pytest.raises(RuntimeError, match=r"does not require grad|is not implemented"):
            output.sum().backward()


def test_changing_a_saved_input_is_caught(device):
    x = torch.randn(5, device=device, requires_grad=True).clone()
    y = opkiln.gelu_forward(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_gradients_return_to_each_operands_dtype_and_shape(device):
    a = torch.randn(4, 3, device=device, dtype=torch.float16, requires_grad=True)
    b = torch.randn(3, device=device, requires_grad=True)
    scale = torch.tensor(1.5, requires_grad=True)
    ours = opkiln.vector_mul(opkiln.vector_add(a, b), scale).square().sum()
    theirs = ((a + b) * scale).square().sum()
    torch.testing.assert_close(*(torch.autograd.grad(y, (a, b, scale)) for y in (ours, theirs)))
