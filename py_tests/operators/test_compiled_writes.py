"""Operators that write, under torch.compile, on tensors that do not start their storage."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_map_only

import opkiln
from opkiln.compat import flash_attn_with_kvcache
from py_tests.table import each_operator
from py_tests.table.row import Make, assert_same

pytestmark = pytest.mark.whole_program


def pooled(tensor):
    """Three layers of other values, of which the tensor is the last."""
    return torch.stack([tensor + 1, tensor + 2, tensor])


@pytest.mark.parametrize("where", ["outside", "inside", "cloned"])
@each_operator(lambda row: row.written)
def test_every_writer_on_a_layer_of_a_pool(row, where, device):
    def layers(pools):
        return tree_map_only(torch.Tensor, lambda pool: pool[2], pools)

    def call(given, others):
        written = given if where == "outside" else layers(given)
        if where == "cloned":
            written = tree_map_only(torch.Tensor, torch.clone, written)
        result = row.function(**others, **written)
        return tree_map_only(torch.Tensor, opkiln.relu_forward, (written, result))

    compiled = torch.compile(call, fullgraph=True)
    for size in ((4, 40), (5, 24)):  # The second call makes the sizes dynamic.
        others = row.sample(Make(device), *size)
        written = {name: others.pop(name) for name in row.written}
        outcomes = []
        for function in (compiled, call):
            pools = tree_map_only(torch.Tensor, pooled, written)
            result = function(layers(pools) if where == "outside" else pools, dict(others))
            outcomes.append((pools, result[0], [result[1]] if result[1] is not None else []))
        assert_same(*outcomes)


CACHES = {
    "layer inside": (lambda k, v, i: (k[i], v[i]), lambda k, v: (k[1], v[1])),
    "pool[i] passed in": (lambda k, v, i: (k[i], v[i]), lambda k, v: k.unbind()),
    "both of one buffer": (lambda k, v, i: k[i].unbind(), lambda k, v: (k, v)),
    "with gaps": (lambda k, v, i: (k[i, 0, :, :7], v[i, 1, :, 1:]), lambda k, v: (k, v)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("caches", CACHES)
def test_flash_attn_writes_the_layer_that_it_is_given(caches, mode, device):
    outside, inside = CACHES[caches]

    def step(first, second, q, new, lengths):
        views = inside(first, second)
        return flash_attn_with_kvcache(q, *views, new, -new, cache_seqlens=lengths)

    make, compiled = Make(device), torch.compile(step, fullgraph=True)
    for batch, layer in ((2, 1), (2, 2), (3, 1), (3, 0), (3, 2)):
        with mode():
            ours = [make.normal(3, 2, batch, 8, 2, 16) for _ in "kv"]
            eager = [pool.clone() for pool in ours]
            rest = make.normal(batch, 1, 4, 16), make.normal(batch, 1, 2, 16)
            rest += (make.integers(batch, high=7),)
            assert_same(
                compiled(*outside(*ours, layer), *rest), step(*outside(*eager, layer), *rest)
            )
            assert_same(ours, eager)


def test_tensors_that_overlap_are_refused_while_compiling():
    def write(buffer, new):
        opkiln.kv_cache_write(buffer[:3], buffer[1:], new, new, torch.arange(2))

    with pytest.raises(Exception, match="opkiln::kv_cache_write: v_cache must not share elements"):
        torch.compile(write, fullgraph=True)(torch.zeros(4, 2, 1, 8), torch.ones(2, 1, 8))


@pytest.mark.parametrize("dynamic", [False, True])
def test_caches_that_interleave_are_refused_while_compiling(dynamic):
    """A second call would write the first one's layer."""
    pool, new = torch.zeros(3, 4, 2, 2, 1, 8), torch.ones(2, 1, 8)
    compiled = torch.compile(opkiln.kv_cache_write, dynamic=dynamic)
    with pytest.raises(Exception, match="opkiln::kv_cache_write: k_cache shares a buffer with"):
        compiled(*pool[1].unbind(1), new, new, torch.arange(2))
    assert not pool.any()


def test_a_step_on_channels_last_parameters_is_one_graph():
    param = torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    params = [torch.nn.Parameter(param.clone()) for _ in range(2)]
    ours, eager = (opkiln.optim.AdamW([each]) for each in params)
    for each, step in zip(
        params, (torch.compile(ours.step, fullgraph=True), eager.step), strict=True
    ):
        each.grad = param.sin()
        step()
    assert_same(*params)


TRAIN = """
import sys, torch, opkiln
PARTS = {
    "slices": lambda w: w.chunk(3),
    "apart": lambda w: [part.clone() for part in w.chunk(3)],
    "reversed": lambda w: w.chunk(3)[::-1],
    "columns": lambda w: w.view(4, 24).chunk(3, dim=1),
    "other columns": lambda w: w.view(4, 24).chunk(3, dim=1)[::-1],
}
for name in sys.argv[2:]:
    results = []
    for wrap in (torch.compile, lambda step: step):
        torch.compiler.reset()
        torch.manual_seed(0)
        w = torch.randn(12, 8).to(sys.argv[1])
        params = [torch.nn.Parameter(part) for part in PARTS[name](w)]
        step = wrap(opkiln.optim.AdamW(params, lr=0.1).step)
        for _ in range(3):
            for param in params:
                param.grad = torch.randn(param.shape).to(w.device)
            step()
        results.append([w, *params])
    print(all(map(torch.equal, *results)))
"""


def test_optimizer_on_slices_of_one_buffer_with_a_cold_and_a_warm_cache(device, tmp_path):
    environment = os.environ | {
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path),
        "ATEN_CPU_CAPABILITY": "default",
    }
    names = ["slices", "columns", "apart", "reversed", "other columns"]
    for order in (names, names[::-1]):
        command = [sys.executable, "-c", TRAIN, device, *order]
        output = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert output.stdout.split() == ["True"] * len(names), output.stderr


@pytest.mark.parametrize("first", ["opkiln", "torch._inductor.lowering"])
def test_a_deep_model_that_meets_an_operator_late(first):
    program = f"""
import {first}, opkiln, sys, torch
assert {first != "opkiln"} or "torch._inductor.lowering" not in sys.modules
def model(x):
    for _ in range(300):
        x = torch.mm(x, x)
    return opkiln.softmax_forward(x)
print(torch.equal(torch.compile(model, fullgraph=True)(torch.eye(4)), model(torch.eye(4))))
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert output.stdout == "True\n", output.stderr[-2000:]
