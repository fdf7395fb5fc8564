"""Sizes that reach each CUDA kernel for experts, and what only a GPU can get wrong."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import opkiln
from py_tests.support.gguf_reference import Type, each_type
from py_tests.table.moe import (
    check_expert_backward,
    check_expert_linear,
    check_experts,
    check_layer,
    layer_arguments,
    mlp_arguments,
    random_experts,
)
from py_tests.table.row import Make, assert_same

pytestmark = pytest.mark.cuda
BF16 = Make("cuda", torch.bfloat16)
each_16_bit = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def ids_with(counts, top_k=1):
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return ids[torch.randperm(len(ids))].view(-1, top_k).cuda()


def run_on_gpu(operator, check, arguments):
    """The reference stays on the CPU, where a sanitizer does not slow it."""
    check(
        operator(**tree_map_only(torch.Tensor, torch.Tensor.cuda, dict(arguments))).cpu(),
        **arguments,
    )


def run_mlp(make, ids, width, hidden, types, is_affine=True):
    make = Make("cpu", make.dtype)
    arguments = mlp_arguments(make, len(ids), width, hidden, types)
    arguments |= {"ids": ids.cpu(), "weights": make.uniform(*ids.shape)}
    if is_affine:
        sizes, wide = (hidden, hidden, width), make.as_dtype(torch.float32)
        arguments["biases"] = [make.normal(5, rows) for rows in sizes]
        arguments["scales"] = [wide.uniform(5, rows, low=0.1, high=0.5) for rows in sizes]
    run_on_gpu(opkiln.gguf_experts, check_experts, arguments)


@each_16_bit
@each_type
def test_every_type_on_every_kernel(type, dtype):
    make = Make("cuda", dtype)
    data = random_experts(make, 5, 80, 768, type)
    for counts in ([1, 0, 3, 9, 15], [1, 0, 3, 9, 27], [300, 0, 70, 33, 1]):
        ids = ids_with(counts, 2)
        x, grad = make.normal(len(ids), 768), make.normal(*ids.shape, 80)
        check_expert_linear(opkiln.gguf_expert_linear(x, data, type, ids), x, data, type, ids)
        result = opkiln.gguf_expert_linear_backward(grad, data, type, ids)
        check_expert_backward(result, grad, data, type, ids)
    run_mlp(make, ids_with([1, 0, 1, 0, 1], 3), 256, 256, [type] * 3)


@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize(
    ("width", "hidden", "types"),
    [
        (512, 256, (Type.Q4_K, Type.Q4_K, Type.Q6_K)),
        (352, 288, (Type.MXFP4,) * 3),
        (256, 256, (Type.IQ2_XS, Type.IQ3_S, Type.Q8_0)),
    ],
    ids=["whole K tiles", "ragged and unaligned", "gate unlike up"],
)
def test_a_layer_in_each_regime(width, hidden, types):
    for counts, top_k in (
        ([1, 0, 1, 1, 0], 3),
        ([2, 0, 9, 1, 18], 2),
        ([2, 7, 9, 0, 34], 2),
        ([0, 140, 3, 40, 67], 2),
    ):
        ids = ids_with(counts, top_k)
        run_mlp(BF16, ids, width, hidden, types, is_affine=False)
        ids[0, 0], ids[1:2, 1] = -1, 5
        run_mlp(BF16, ids, width, hidden, types)


@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize("type", [Type.Q5_0, Type.BF16], ids=lambda type: type.name)
def test_backward_with_ragged_sizes_and_a_scale(type):
    data = random_experts(BF16, 5, 328, 512 if type == Type.BF16 else 352, type)
    ids, scale = ids_with([131, 0, 64, 2, 1], 2), Make("cuda").uniform(5, 328)
    ids[0] = torch.tensor([-1, 7])
    grad = BF16.normal(*ids.shape, 328)
    result = opkiln.gguf_expert_linear_backward(grad, data, type, ids, scale)
    check_expert_backward(result, grad, data, type, ids, scale)


@pytest.mark.parametrize(
    ("width", "hidden", "type"),
    [
        (2880, 704, Type.Q8_0),
        (4608, 256, Type.Q6_K),
        (256, 14336, Type.Q4_K),
        (1024, 512, Type.F32),
    ],
)
def test_long_rows_and_many_tiles(width, hidden, type):
    for counts in ([0, 1, 0, 0, 1], [11, 5, 0, 2, 2], [11, 5, 0, 17, 1]):
        run_mlp(BF16, ids_with(counts, 2), width, hidden, [type] * 3)


def test_gate_and_up_in_one_tensor():
    for tokens in (1, 5, 200):
        arguments = mlp_arguments(BF16, tokens, 288, 256, [Type.Q5_0] * 3)
        apart = opkiln.gguf_experts(**arguments)
        arguments["data"][:2] = torch.cat(arguments["data"][:2], 1).chunk(2, 1)
        assert_same(opkiln.gguf_experts(**arguments), apart)


# On the portable path, 150 rows take the shared expert to cuBLAS, which racecheck and initcheck
# cannot follow.
@pytest.mark.sanitize
@pytest.mark.parametrize(
    "tokens", [*(pytest.param(n, marks=pytest.mark.racecheck) for n in (1, 3, 13, 27, 120)), 150]
)
def test_a_whole_layer_with_a_shared_expert(tokens):
    make = Make("cpu", torch.bfloat16)
    for hidden, type in ((256, Type.IQ3_XXS), (32, Type.Q8_0)):
        arguments = layer_arguments(make, tokens, 256, 256, [Type.IQ2_S, Type.IQ2_S, Type.Q4_K])
        shapes = (2 * hidden, 256), (256, hidden)
        arguments["shared_data"] = [random_experts(make, 1, *shape, type)[0] for shape in shapes]
        arguments["shared_types"] = [type] * 2
        run_on_gpu(opkiln.gguf_moe, check_layer, arguments)


@pytest.mark.sanitize
@pytest.mark.racecheck
def test_one_token_with_more_experts_than_a_block_has_warps():
    arguments = layer_arguments(Make("cpu", torch.bfloat16), 1, 256, 256, [Type.MXFP4] * 3, 24)
    run_on_gpu(opkiln.gguf_moe, check_layer, arguments | {"top_k": 17})


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("width", "hidden", "types", "top_k"),
    [
        pytest.param(256, 512, [Type.Q4_K] * 3, 15, marks=pytest.mark.racecheck, id="turns"),
        pytest.param(4608, 256, [Type.Q4_K, Type.Q4_K, Type.Q6_K], 8, id="tiles"),
        pytest.param(288, 3424, [Type.MXFP4] * 3, 4, id="phases"),
    ],
)
def test_each_way_of_sharing_out_one_token(width, hidden, types, top_k):
    arguments = layer_arguments(Make("cpu", torch.half), 1, width, hidden, types, top_k + 1)
    run_on_gpu(opkiln.gguf_moe, check_layer, arguments | {"top_k": top_k})


def test_a_bad_id_spoils_one_token():
    arguments = mlp_arguments(BF16, 1, 256, 256, [Type.Q4_K] * 3)
    arguments["ids"][0, 1] = 5
    assert opkiln.gguf_experts(**arguments).isnan().all()


@pytest.mark.parametrize(("experts", "top_k"), [(256, 8), (300, 10), (40, 33)])
@pytest.mark.parametrize("tokens", [1, 9, 700])
def test_many_experts(tokens, experts, top_k):
    arguments = layer_arguments(BF16, tokens, 256, 256, [Type.Q8_0] * 3, experts) | {"top_k": top_k}
    result = opkiln.gguf_moe(**arguments)
    assert_same(opkiln.gguf_moe(**arguments), result)
    last = {name: arguments[name][-3:] for name in ("x", "residual")}
    check_layer(result[-3:], **arguments | last)


@each_16_bit
@pytest.mark.parametrize("tokens", [1, 40, 12000])
def test_the_router_tells_close_logits_apart(tokens, dtype):
    """The second expert's logit is larger by 2^-17 of itself, and only that expert has a result."""
    make = Make("cuda", dtype)
    arguments = layer_arguments(make, tokens, 512, 256, [Type.Q8_0] * 3, experts=2)
    for name in ("residual", "router_bias", "shared_data", "shared_types", "shared_gate"):
        del arguments[name]
    router = torch.rand(512, device="cuda") * torch.tensor([[1], [1 + 2**-17]], device="cuda")
    arguments |= {"router": router, "top_k": 1, "x": arguments["x"].abs()}
    arguments["data"][2][0] = 0
    assert opkiln.gguf_moe(**arguments).any(1).all()


@pytest.mark.parametrize("tokens", [1, 6, 300])
def test_a_graph_follows_the_routing(tokens):
    arguments = layer_arguments(BF16, tokens, 256, 256, [Type.Q4_K] * 3)

    def chain():
        x = arguments["x"]
        for _ in range(6):
            x = opkiln.gguf_moe(**arguments | {"x": x, "residual": x})
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize()
        return x

    chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain()
    for favour in (0, 100, 0, -100):
        arguments["x"].normal_()
        arguments["router_bias"][:2] = favour
        graph.replay()
        assert_same(result, chain())


def test_experts_past_four_gigabytes():
    experts, rows = 2**13, 2**12
    data = torch.empty(experts, rows, 144, dtype=torch.uint8, device="cuda")
    chosen = torch.tensor([0, experts - 1, 7300, 4000], device="cuda")
    data[chosen] = random_experts(BF16, 4, rows, 256, Type.Q4_K)
    # Too many pairs for the GEMV come last. Most of those are skipped.
    for make, tokens in ((BF16, 2), (Make("cuda"), 2), (BF16, 2**15 + 1)):
        ids = torch.full((tokens, 2), -1, device="cuda")
        ids[-2:] = chosen.view(2, 2)
        x = make.normal(tokens, 256)
        result = opkiln.gguf_expert_linear(x, data, 12, ids)[-2:].clone()
        check_expert_linear(result, x[-2:], data, 12, ids[-2:])
        grad = opkiln.gguf_expert_linear_backward(result, data, 12, ids[-2:])
        check_expert_backward(grad, result, data, 12, ids[-2:])
