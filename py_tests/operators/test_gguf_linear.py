"""gguf_linear on both sides of each switch between its kernels, and what it keeps in memory."""

import gc
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opkiln
from py_tests.support.gguf_reference import (
    QUANTIZED,
    TYPES,
    NewerType,
    Type,
    assert_product,
    block_values,
    each_type,
    random_weight,
    values_of,
)
from py_tests.support.layouts import inside_poison
from py_tests.table.gguf import check_gated, check_linear
from py_tests.table.row import FLOATS, Make, assert_same

each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def check(type, data, rows, dtype, has_bias=True):
    weight = values_of(data, type)
    x = torch.randn(rows, weight.shape[1], device=data.device).to(dtype)
    bias = torch.randn(len(data), device=data.device).to(dtype) if has_bias else None
    result = opkiln.gguf_linear(x, data, type, bias)
    assert_product(result, x, weight, bias)
    assert_same(opkiln.gguf_linear(x, data, type, bias), result)


@each_dtype
@each_type
def test_each_side_of_each_switch_in_rows(type, dtype, device):
    data = random_weight(type, 264, 2304).to(device)
    switches = (
        (1, 2, 8, 16, 32, 64, 96, 128, 192, 256, 512, 3072)
        if device == "cuda"
        else (1, 3, 10, 40, 48, 128, 256)
    )
    for rows in switches:
        check(type, data, rows, dtype)
        check(type, data, rows + 1, dtype, has_bias=False)
    if device == "cuda":  # Too deep for several passes of the kernel for few rows.
        data = random_weight(type, 264, 4352, device)
        for rows in (2, 9, 17, 33, 65, 97):
            check(type, data, rows, dtype)


@pytest.mark.cuda
@each_dtype
@pytest.mark.parametrize(
    "type",
    [Type.Q4_K, Type.Q6_K, Type.Q8_0, Type.Q2_K, Type.IQ1_S, Type.F32],
    ids=lambda type: type.name,
)
@pytest.mark.parametrize(
    ("outputs", "columns"),
    [
        pytest.param(4400, 4096, id="warp-groups"),
        pytest.param(4400, 4352, id="uneven-phases"),
        pytest.param(4400, 2560, id="ten-warps"),
        pytest.param(130, 14336, id="split-depth"),
        pytest.param(70001, 512, id="several-waves"),
        pytest.param(17000, 1792, id="unsplit-tiles"),
        pytest.param(19000, 2816, id="whole-rows"),
    ],
)
def test_each_way_of_sharing_out_the_weight(outputs, columns, type, dtype):
    data = random_weight(type, outputs, columns, "cuda")
    for rows in (1, 7, 12, 16, 20, 40, 50, 70, 120, 700):
        check(type, data, rows, dtype)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@each_type
def test_each_height_of_tile(type, dtype):
    """The weight fills the card, so the plan takes the one tile that just holds x."""
    data = random_weight(type, 16000, 256, "cuda")
    for rows in (32, 48, 64, 96, 128):
        check(type, data, rows, dtype)


@pytest.mark.parametrize(
    ("type", "outputs", "columns"),
    [
        pytest.param(Type.Q4_K, 63, 512, id="too-narrow"),
        pytest.param(Type.Q6_K, 64, 256, id="one-stretch"),
        pytest.param(Type.Q5_0, 1567, 288, id="several-blocks"),
        pytest.param(Type.F16, 77, 261, id="ragged-stretch"),
        pytest.param(Type.F32, 65, 3, id="less-than-a-vector"),
    ],
)
def test_edges_of_the_cpu_gemm(type, outputs, columns):
    """Rows of x share its vectors, and a NaN must stay in its own."""
    data = random_weight(type, outputs, columns)
    for rows in (41, 57, 128, 130, 301):
        x = inside_poison(torch.randn(rows, columns), 4, 4 + -columns % 4)
        residual = torch.randn(rows, outputs)
        result = opkiln.gguf_linear(x, data, type, residual=residual)
        assert_product(result, x, values_of(data, type), residual)
        x[rows - 2, -1] = torch.nan
        result[rows - 2] = torch.nan
        assert_same(opkiln.gguf_linear(x, data, type, residual=residual), result)


@pytest.mark.parametrize("columns", [256, 4096])
@pytest.mark.parametrize("rows", [11, 41, 300])
def test_sums_that_do_not_cancel_are_about_as_exact_as_dense_on_the_cpu(rows, columns):
    data, x = random_weight(Type.Q4_K, 512, columns), torch.rand(rows, columns)
    weight = values_of(data, Type.Q4_K).float()
    exact = x.double() @ weight.double().T
    error = (opkiln.gguf_linear(x, data, Type.Q4_K) - exact).norm()
    assert error <= 2 * (x @ weight.T - exact).norm()


def check_backward(type, data, rows, dtype):
    grad = torch.randn(rows, len(data), device=data.device).to(dtype)
    result = opkiln.gguf_linear_backward(grad, data, type)
    assert_product(result, grad, values_of(data, type).T)
    assert_same(opkiln.gguf_linear_backward(grad, data, type), result)


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize("type", [Type.Q4_K, Type.IQ2_XS], ids=lambda type: type.name)
def test_small_backward_with_k_whole_and_split(type):
    for outputs in (8, 1096):
        check_backward(type, random_weight(type, outputs, 512, "cuda"), 19, torch.bfloat16)


@pytest.mark.cuda
@pytest.mark.sanitize
def test_backward_with_a_whole_tile_of_rows_and_a_short_one():
    check_backward(Type.Q4_K, random_weight(Type.Q4_K, 3080, 4096, "cuda"), 199, torch.bfloat16)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@each_type
def test_backward_on_each_side_of_each_switch(type, dtype):
    data = inside_poison(random_weight(type, 1096, 768, "cuda"), 0, 16)
    for rows in (1, 16, 17, 32, 33, 64, 65):
        check_backward(type, data, rows, dtype)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("type", "outputs", "columns", "offset"),
    [
        pytest.param(Type.Q4_K, 14336, 3584, 0, id="large"),
        pytest.param(Type.Q6_K, 5120, 17408, 0, id="parts-of-columns"),
        pytest.param(Type.Q6_K, 136, 40960, 0, id="several-waves"),
        pytest.param(Type.MXFP4, 2880, 2848, 3, id="short-last-tile"),
        pytest.param(Type.Q8_0, 8, 32, 1, id="odd-address"),
    ],
)
def test_backward_makes_no_dense_weight(type, outputs, columns, offset):
    data = inside_poison(random_weight(type, outputs, columns, "cuda"), offset, 0)
    for rows in (3, 32, 65, 96, 128, 129, 256, 300):
        check_backward(type, data, rows, torch.bfloat16)
    grad = torch.randn(32, outputs, device="cuda").bfloat16()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        opkiln.gguf_linear_backward(grad, data, type)
    assert not {"aten::mm", "aten::addmm"} & {event.name for event in profile.events()}


@given(st.data())
def test_any_shape(device, choices):
    type = choices.draw(st.sampled_from(TYPES))
    blocks = choices.draw(st.integers(1, 6000 // block_values(type)))
    data = random_weight(type, choices.draw(st.integers(1, 300)), blocks * block_values(type))
    offset, gap = (choices.draw(st.sampled_from([0, 0, 1, 2, 4, 8, 16])) for _ in range(2))
    view = inside_poison(data.to(device), offset, gap)
    check(type, view, choices.draw(st.integers(1, 70)), choices.draw(st.sampled_from(FLOATS)))


@each_dtype
def test_long_rows_that_start_at_any_byte(dtype, device):
    """MXFP4's blocks have 17 bytes. These rows have whole K tiles, and 89 blocks."""
    for columns, offset, gap in ((4096, 0, 0), (4096, 15, 1), (4096, 3, 7), (2848, 0, 0)):
        data = random_weight(Type.MXFP4, 2210, columns, device)
        for rows in (1, 5, 16, 70):
            check(Type.MXFP4, inside_poison(data, offset, gap), rows, dtype)


@pytest.mark.cuda
@pytest.mark.parametrize("type", [Type.MXFP4, Type.NVFP4], ids=lambda type: type.name)
def test_the_gemm_has_fp4_values_exactly_at_every_finite_scale(type):
    data = random_weight(type, 4096, 64)
    scales = [0, 17] if type == Type.MXFP4 else [0, 1, 2, 3]
    data[:, scales] = torch.randint(253, (4096, len(scales)), dtype=torch.uint8)
    x = torch.eye(64, device="cuda").bfloat16()
    result = opkiln.gguf_linear(x, data.cuda(), type)
    assert torch.equal(result.float().cpu(), values_of(data, type).T)


@each_dtype
@pytest.mark.parametrize(
    "type", [Type.NVFP4, NewerType.F8_E4M3, Type.BF16], ids=lambda type: type.name
)
def test_a_scale_on_each_route(type, dtype, device):
    for rows, outputs, columns in (
        (1, 38, 256),
        (13, 4302, 512),
        (40, 258, 8192),
        (70, 17002, 256),
        (3100, 66, 256),
    ):
        make = Make(device, dtype)
        arguments = {
            "x": make.normal(rows, columns),
            "data": random_weight(type, outputs, columns, device),
            "type": type,
            "bias": make.normal(outputs),
            "scale": Make(device).normal(outputs),
        }
        check_linear(opkiln.gguf_linear(**arguments), **arguments)
        check_gated(opkiln.gguf_gated_linear(**arguments), **arguments)


@pytest.mark.parametrize("rows", [1, 40, 3100])
def test_a_scale_comes_before_float16_overflows(rows, device):
    data = torch.full((8, 36), 0x77, dtype=torch.uint8, device=device)  # 240 * 6 everywhere
    x, scale = torch.ones(rows, 64, device=device).half(), torch.full((8,), 2.0**-14, device=device)
    assert (opkiln.gguf_linear(x, data, Type.NVFP4, scale=scale) == 5.625).all()


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize("type", [Type.Q4_K, Type.Q6_K, Type.IQ2_XS], ids=lambda type: type.name)
def test_rings_wrap_around(type):
    data = random_weight(type, 24, 17 * 1024, "cuda")
    for rows in (2, 3, 40):
        check(type, data, rows, torch.bfloat16)


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize("type", [Type.Q4_K, Type.Q8_0], ids=lambda type: type.name)
def test_split_tiles_meet_each_epilogue(type):
    """Where there are clusters, these sums never leave shared memory."""
    make = Make("cuda", torch.bfloat16)
    for rows, outputs, columns in ((17, 134, 768), (70, 6, 4352)):
        x, data = make.normal(rows, columns), random_weight(type, outputs, columns, "cuda")
        whole, row = make.normal(rows, outputs), make.normal(outputs)
        check_linear(opkiln.gguf_linear(x, data, type, whole), x, data, type, whole)
        check_gated(opkiln.gguf_gated_linear(x, data, type, row), x, data, type, row)


def test_a_residual_has_a_gradient(device):
    data = random_weight(Type.Q4_K, 6, 256).to(device)
    x, bias, residual = (
        torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True)
        for shape in ((2, 256), (6,), (2, 6))
    )
    for added in (bias, None):
        torch.autograd.gradcheck(
            lambda x, bias, residual: opkiln.gguf_linear(x, data, 12, bias, residual=residual),
            (x, added, residual),
            fast_mode=True,
        )


@each_dtype
@each_type
def test_error_is_within_twice_a_dense_layers(type, dtype, device):
    data = random_weight(type, 512, 4096).to(device)
    weight = values_of(data, type)
    # On CUDA, one row of float32 takes the kernel of eight. docs/gguf.md compares it with cuBLAS.
    each_kernel = (8, 64) if (device, dtype) == ("cuda", torch.float32) else (1, 8, 64)
    for rows, draw in itertools.product(each_kernel, (torch.randn, torch.rand)):
        x = draw(rows, 4096, device=device).to(dtype)
        exact = x.double() @ weight.double().T
        dense = x @ weight.to(dtype).T
        assert (opkiln.gguf_linear(x, data, type) - exact).norm() <= 2 * (dense - exact).norm()


@pytest.mark.parametrize("type", QUANTIZED, ids=lambda type: type.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_activations_keep_their_whole_range(type, dtype, device):
    data = random_weight(type, 40, 512).to(device)
    scales = torch.tensor([2.0**-90, 2.0**-30, 1, 2.0**30, 2.0**100], device=device)
    x = (torch.randn(5, 512, device=device) * scales[:, None]).to(dtype)
    for rows in (x, *x.split(1)):
        assert_product(opkiln.gguf_linear(rows, data, type), rows, values_of(data, type))


@each_dtype
@pytest.mark.parametrize("rows", [1, 16, 64, 4000])
def test_large_activations_do_not_overflow(rows, dtype, device):
    # Every code is 3, and 3 * 2^-10 - 2 * 2^-10 is each weight.
    factors = torch.tensor([2.0**-10, 2.0**-9]).half().view(torch.uint8)
    block = torch.tensor([*factors, *[1] * 8, *[0x11] * 4, *[0x33] * 128], dtype=torch.uint8)
    x = torch.full((rows, 256), 4096, dtype=dtype, device=device)
    assert (opkiln.gguf_linear(x, block.repeat(5, 1).to(device), Type.Q4_K) == 1024).all()


@each_dtype
@pytest.mark.parametrize("rows", [3, 16, 50])
@pytest.mark.parametrize("type", [Type.Q4_K, Type.Q5_0], ids=lambda type: type.name)
def test_nan_and_inf_stay_in_their_own_row_and_column(type, rows, dtype, device):
    columns = 9 * block_values(type)
    data = random_weight(type, 21, columns).to(device)
    x = torch.randn(rows, columns, device=device).to(dtype)
    clean = opkiln.gguf_linear(x, data, type)
    data[7, :2] = 0xFF
    x[0, 5], x[2, 0] = torch.nan, torch.inf
    spoiled = torch.zeros_like(clean, dtype=torch.bool)
    spoiled[:, 7] = spoiled[0] = spoiled[2] = True
    result = opkiln.gguf_linear(x, data, type)
    assert torch.equal(~result.isfinite(), spoiled)
    assert torch.equal(result[~spoiled], clean[~spoiled])


@pytest.mark.cuda
def test_a_chain_sees_each_earlier_kernels_writes():
    """Kernels start before their predecessors end, which may be writing x or the weight."""
    weights = [random_weight(Type.Q4_K, 2048, 2048, "cuda") for _ in range(6)]
    data = torch.empty_like(weights[0])

    def chain(x):
        for weight in weights:
            x = opkiln.gguf_linear(opkiln.gguf_linear(x, weight, 12), data.copy_(weight), 12) / 4
        return x

    for rows in (1, 16, 64):
        x = torch.randn(rows, 2048, device="cuda").bfloat16()
        expected = x
        for weight in weights:
            for _ in range(2):
                expected = opkiln.gguf_linear(expected, weight, 12)
                torch.cuda.synchronize()
            expected = expected / 4
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = chain(x)
        for _ in range(20):
            graph.replay()
            assert_same(result, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("type", [Type.Q4_K, Type.F32], ids=lambda type: type.name)
def test_autocast(type, dtype, device):
    data = random_weight(type, 20, 256).to(device)
    data = data.view(torch.float32) if type == Type.F32 else data
    x = torch.randn(3, 256, device=device, requires_grad=True)
    bias = torch.randn(20, device=device, requires_grad=True)
    with torch.autocast(device, dtype):
        result = opkiln.gguf_linear(x, data, type, bias)
    cast = opkiln.gguf_linear(x.to(dtype), data, type, bias.to(dtype))
    assert_same(result, cast)
    assert_same(*(torch.autograd.grad(y.sum(), (x, bias)) for y in (result, cast)))


def test_a_weight_that_wants_a_gradient_is_refused():
    with pytest.raises(RuntimeError, match="data has no gradient"):
        opkiln.gguf_linear(torch.ones(2, 8), torch.ones(3, 8, requires_grad=True), Type.F32)


@each_dtype
@pytest.mark.parametrize("offset", [0, 1], ids=["in-place", "odd-address"])
def test_a_weight_of_many_parts(offset, dtype, device):
    """Forward and backward. On the GPU, the room for the parts stays within 256 MB."""
    tile = random_weight(Type.Q8_0, 500, 2048).to(device)
    copies, rows = (140, 3100) if device == "cuda" else (5, 40)
    data = inside_poison(tile.repeat(copies, 1), offset, 0)
    weight = values_of(tile, Type.Q8_0).repeat(copies, 1)
    x = torch.randn(rows, 2048, device=device).to(dtype)
    bias = torch.randn(len(data), device=device).to(dtype)
    grad = torch.randn(rows, len(data), device=device).to(dtype)
    for call, expected in (
        (lambda: opkiln.gguf_linear(x, data, Type.Q8_0, bias), (x, weight, bias)),
        (lambda: opkiln.gguf_linear(x[:3], data, Type.Q8_0, bias), (x[:3], weight, bias)),
        (lambda: opkiln.gguf_linear_backward(grad, data, Type.Q8_0), (grad, weight.T)),
    ):
        if device == "cuda":
            call()  # cuBLAS keeps a workspace from its first call on.
            torch.cuda.reset_peak_memory_stats()
        result = call()
        if device == "cuda":
            assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 256e6
        assert_product(result[::97], expected[0][::97], *expected[1:])
        del result


def test_few_rows_on_the_cpu_make_no_dense_weight():
    data, x = random_weight(Type.Q4_K, 1024, 1024), torch.randn(4, 1024)
    with torch.profiler.profile(profile_memory=True) as profile:
        result = opkiln.gguf_linear(x, data, Type.Q4_K)
    assert max(event.cpu_memory_usage for event in profile.events()) == result.nbytes


def test_training_through_a_stack_keeps_no_dense_weight(device):
    layers = [
        opkiln.nn.GgufLinear(random_weight(Type.Q4_K, 1024, 1024), Type.Q4_K, torch.zeros(1024))
        for _ in range(6)
    ]
    model = torch.nn.Sequential(*(part for layer in layers for part in (layer, torch.nn.Tanh())))
    model.to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    x = torch.randn(80, 1024, device=device)
    saved, losses = [], []

    def note(tensor):
        saved.append((tensor.data_ptr(), tensor.numel()))
        return tensor

    for _ in range(12):
        gc.collect()
        before = torch.cuda.memory_allocated() if device == "cuda" else 0
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = (model(x) - 0.5).square().mean()
        if device == "cuda":
            assert torch.cuda.memory_allocated() - before < 4 * 1024 * 1024
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    # The first layer's input needs no gradient, so that layer saves nothing.
    large = {address for address, size in saved if size > x.numel()}
    assert large == {layer.weight.data_ptr() for layer in layers[1:]}
    assert losses[-1] < 0.7 * losses[0]
