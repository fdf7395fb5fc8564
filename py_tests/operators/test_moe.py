"""Hard inputs for routing and experts."""

import mmap

import pytest
import torch

import opkiln
from py_tests.support.gguf_reference import Type, each_type, random_weight, values_of
from py_tests.table.moe import (
    check_expert_backward,
    check_expert_linear,
    check_experts,
    check_route,
    linear_arguments,
    mlp_arguments,
    random_experts,
)
from py_tests.table.row import Make, assert_same

CPU = Make("cpu")


@pytest.mark.parametrize("renormalize", [False, True])
def test_ties_go_to_the_lower_index(renormalize, device):
    logits = torch.randint(3, (200, 64)).float().to(device)
    logits[0], logits[1, 2:], logits[2, 5] = 0, -torch.inf, 1e30
    result = opkiln.moe_route(logits, 8, renormalize)
    check_route(result, logits, 8, renormalize)
    assert result[1][0].tolist() == list(range(8))


def test_logits_that_differ_in_their_last_bits(device):
    logits = 1 + torch.randint(2000, (300, 256), device=device) * 2.0**-23
    logits[::2] *= -1
    logits[0, :9] = torch.tensor([-0.0, 0, -0.0] * 3)
    check_route(opkiln.moe_route(logits, 8), logits, 8)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_spoils_its_own_weights_alone(bad, device):
    logits = torch.randn(3, 40, device=device)
    logits[1, 30] = bad
    weights, ids = opkiln.moe_route(logits, 4)
    assert weights.isnan().tolist() == [[False] * 4, [True] * 4, [False] * 4]
    assert len(set(ids[1].tolist()) & set(range(40))) == 4


@each_type
def test_every_type_with_few_and_many_tokens_for_an_expert(type, device):
    make = Make(device)
    counts = torch.tensor([1, 0, 3, 9, 51])
    ids = torch.arange(5).repeat_interleave(counts)[torch.randperm(64)].view(32, 2).to(device)
    arguments = linear_arguments(make, 32, 512, 21, type) | {
        "ids": ids,
        "scale": make.uniform(5, 21),
    }
    check_expert_linear(opkiln.gguf_expert_linear(**arguments), **arguments)
    arguments["grad_output"] = make.normal(32, 2, 21)
    del arguments["x"], arguments["bias"]
    check_expert_backward(opkiln.gguf_expert_linear_backward(**arguments), **arguments)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "ids",
    [[[3, 3]] * 70, [[-1, -1]] * 2, [[0, 5], [-2, 1], [2**32, 2], [4, -1]], [[]] * 3],
    ids=["all on one", "none", "out of range", "k of 0"],
)
def test_uneven_routing(ids, device):
    make = Make(device)
    changes = {"ids": torch.tensor(ids, dtype=torch.long, device=device)}
    arguments = linear_arguments(make, len(ids), 64) | changes
    check_expert_linear(opkiln.gguf_expert_linear(**arguments), **arguments)
    arguments = mlp_arguments(make, len(ids), 64) | changes
    arguments["weights"] = make.uniform(*changes["ids"].shape)
    arguments["scales"] = [make.uniform(5, rows) for rows in (32, 32, 64)]
    check_experts(opkiln.gguf_experts(**arguments), **arguments)


def test_gradients_of_a_layer_match_a_loop_over_dense_experts(device):
    """Expert 4 gets no token, and token 0 has one expert fewer."""
    make = Make(device)
    arguments = mlp_arguments(make, 40, 64)
    data, types = arguments["data"], arguments["types"]
    biases = [make.normal(5, rows) for rows in (32, 32, 64)]
    leaves = [t.requires_grad_() for t in (arguments["x"], make.normal(40, 5), *biases)]
    shut = torch.tensor([0, 0, 0, 0, -30.0], device=device)
    weights, ids = opkiln.moe_route(leaves[1] + shut, 3)
    ids = ids.clone()
    ids[0, 1] = -1
    ours = opkiln.gguf_experts(leaves[0], ids, weights, data, types, biases)

    x, logits, *wide = (t.double() for t in leaves)
    shares, exact = (logits + shut).topk(3).values.softmax(1), 0
    for expert in range(5):
        gate, up, down = (
            values_of(d[expert], t).double() for d, t in zip(data, types, strict=True)
        )
        hidden = torch.nn.functional.silu(x @ gate.T + wide[0][expert])
        result = (hidden * (x @ up.T + wide[1][expert])) @ down.T + wide[2][expert]
        exact = exact + (shares * (ids == expert)).sum(1, keepdim=True) * result
    incoming = make.normal(40, 64)
    gradients = [torch.autograd.grad(y, leaves, incoming.to(y)) for y in (ours, exact)]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-5)


def test_backward_keeps_only_the_bytes_and_the_ids():
    arguments, saved = linear_arguments(CPU, 9, 64), []
    arguments["x"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        opkiln.gguf_expert_linear(**arguments)
    assert [t.data_ptr() for t in saved] == [arguments[k].data_ptr() for k in ("data", "ids")]


def test_experts_past_four_gigabytes_are_read_in_place():
    """Untouched pages of the mapping take no memory."""
    experts, rows, row_bytes = 2**13, 2**12, 144
    pages = mmap.mmap(-1, experts * rows * row_bytes, mmap.MAP_PRIVATE)
    data = torch.frombuffer(pages, dtype=torch.uint8).view(experts, rows, row_bytes)
    ids = torch.tensor([[0, experts - 1], [7300, 4000]])
    assert 7300 * rows * row_bytes > 2**32
    for expert in ids.flatten():
        data[expert] = random_weight(Type.Q4_K, rows, 256)
    x, grad = CPU.normal(2, 256), CPU.normal(2, 2, rows)
    check_expert_linear(opkiln.gguf_expert_linear(x, data, 12, ids), x, data, 12, ids)
    result = opkiln.gguf_expert_linear_backward(grad, data, 12, ids)
    check_expert_backward(result, grad, data, 12, ids)


def test_the_result_does_not_depend_on_the_threads():
    x, data = CPU.normal(7, 512), random_experts(CPU, 9, 301, 512, Type.Q6_K)
    ids, before, results = CPU.integers(7, 3, high=9), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append(opkiln.gguf_expert_linear(x, data, Type.Q6_K, ids))
    finally:
        torch.set_num_threads(before)
    assert_same(results[1:], results[:1] * 2)


def test_autocast_narrows_activations_alone(device):
    make = Make(device)
    arguments = mlp_arguments(make, 3, 32) | {"biases": [make.normal(5, 32)] * 3}
    linear = linear_arguments(make, 3, 32)
    with torch.autocast(device, torch.bfloat16):
        results = opkiln.gguf_experts(**arguments), opkiln.gguf_expert_linear(**linear)
    for names, given in ((("x", "residual"), arguments), (("x", "bias"), linear)):
        given.update({name: given[name].bfloat16() for name in names})
    arguments["biases"] = [bias.bfloat16() for bias in arguments["biases"]]
    assert_same(results, (opkiln.gguf_experts(**arguments), opkiln.gguf_expert_linear(**linear)))
