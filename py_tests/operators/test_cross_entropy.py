"""The loss of a packed head on hard inputs."""

import sys

import pytest
import torch

import opkiln
from py_tests.support.gguf_reference import TYPES
from py_tests.support.programs import run
from py_tests.table.cross_entropy import check_loss, exact_losses, loss_arguments, weight_for
from py_tests.table.row import Make


def assert_gradient(losses, x, data, type, labels, **options):
    weights, wide = torch.rand_like(losses), x.detach().double().requires_grad_()
    exact = exact_losses(wide @ weight_for(x, data, type).double().T, labels, **options)
    (ours,), (theirs,) = (
        torch.autograd.grad(losses, x, weights),
        torch.autograd.grad(exact, wide, weights),
    )
    assert (ours - theirs).norm() < (1e-5 + torch.finfo(x.dtype).eps) * theirs.norm()


@pytest.mark.parametrize("type", TYPES, ids=lambda type: type.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_type(type, dtype, device):
    arguments = loss_arguments(Make(device, dtype), (70,), 301, 256, type) | {"softcap": 9.0}
    arguments["x"].requires_grad_()
    arguments["labels"][::3] = -100
    losses = opkiln.gguf_cross_entropy(**arguments)
    check_loss(losses, **arguments)
    assert_gradient(losses, **arguments)


@pytest.mark.sanitize
@pytest.mark.racecheck
def test_bad_labels_and_values_spoil_only_their_own_tokens(device):
    arguments = loss_arguments(Make(device), (7,), 50, 64)
    arguments["labels"][:4] = torch.tensor([-100, -1, 50, 2**40])
    arguments["x"][0], arguments["x"][4, 3] = torch.nan, torch.inf
    arguments["x"][5] *= 1000
    losses = opkiln.gguf_cross_entropy(**arguments | {"x": arguments["x"].requires_grad_()})
    (gradient,) = torch.autograd.grad(losses.sum(), arguments["x"])
    check_loss(losses, **arguments)
    assert losses.isnan().tolist() == gradient.isnan().any(1).tolist() == [0, 1, 1, 1, 1, 0, 0]
    assert not gradient[0].any()


def test_tokens_in_several_parts(device):
    arguments = loss_arguments(Make(device), (300,), 2**18, 32)
    x = arguments["x"].requires_grad_()
    losses = opkiln.gguf_cross_entropy(**arguments)
    (gradient,) = torch.autograd.grad(losses.sum(), x)
    border = arguments | {"x": x[250:262], "labels": arguments["labels"][250:262]}
    check_loss(losses[250:262], **border)
    (alone,) = torch.autograd.grad(opkiln.gguf_cross_entropy(**border).sum(), x)
    assert (gradient - alone)[250:262].norm() < 1e-4 * alone.norm()


@pytest.mark.whole_program
def test_four_gigabytes_of_logits_never_exist():
    program = """
import re, torch, opkiln
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
x, data = torch.randn(4096, 32, requires_grad=True), torch.zeros(2**18, 34, dtype=torch.uint8)
before = peak()
opkiln.gguf_cross_entropy(x, data, 8, torch.zeros(4096).long()).sum().backward()
print(peak() - before)
"""
    assert int(run(sys.executable, "-c", program).stdout) < 512e6


def test_a_second_derivative_is_refused():
    arguments = loss_arguments(Make("cpu"), (2,), 5)
    losses = opkiln.gguf_cross_entropy(**arguments | {"x": arguments["x"].requires_grad_()})
    with pytest.raises(RuntimeError, match="has no second derivative"):
        torch.autograd.grad(losses.sum(), arguments["x"], create_graph=True)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_real_vocabulary_in_little_memory(dtype):
    arguments = loss_arguments(Make("cuda", dtype), (1200,), 2**18, 256)
    x = arguments["x"].requires_grad_()
    opkiln.gguf_cross_entropy(**arguments)  # cuBLAS takes its workspace.
    torch.cuda.reset_peak_memory_stats()
    losses = opkiln.gguf_cross_entropy(**arguments)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 512 * 2**20
    last = arguments | {"labels": arguments["labels"][-4:]}
    check_loss(losses[-4:], **last | {"x": x[-4:]})
    last["x"] = x[-4:].detach().requires_grad_()
    assert_gradient(opkiln.gguf_cross_entropy(**last), **last)
