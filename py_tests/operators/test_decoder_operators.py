"""RMS norm, RoPE and the fused products, on both sides of each switch between kernels."""

import itertools

import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import opkiln
from py_tests.support.gguf_reference import TYPES, Type, random_weight
from py_tests.table import OPERATORS
from py_tests.table.gguf import GATES, check_gated, check_linear, check_normed
from py_tests.table.rms_norm import check_norm
from py_tests.table.rope import check_rope
from py_tests.table.row import FLOATS, Make, assert_same


@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["rms_norm", "rms_norm_residual", "rms_norm_backward"])
def test_norm_of_each_width(name, dtype, device):
    row = OPERATORS[name]
    for width in (2, 8, 63, 64, 65, 512, 520, 576, 2049, 16384, 16392, 50000):
        arguments = row.sample(Make(device, dtype), 3, width)
        row.check(row.run(arguments), **arguments)


@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize("width", [8, 264, 4096])
def test_two_branches_end_in_one_norm(width, device):
    row, make = OPERATORS["rms_norm_add"], Make(device, torch.bfloat16)
    arguments = row.sample(make, 3, width) | {
        "other": make.normal(3, width) * 300,
        "input_weight": make.normal(width),
        "other_weight": make.as_dtype(torch.float32).normal(width),
    }
    row.check(row.run(arguments), **arguments)


def test_norm_of_float16_does_not_overflow_or_divide_by_zero(device):
    x = torch.tensor([[60000.0], [0.0], [6e-8]], device=device).half().repeat(1, 4096)
    result = opkiln.rms_norm(x)
    check_norm(result, x)
    assert result[:2, 0].tolist() == [1, 0]


@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_keeps_its_accuracy_at_far_positions(interleaved, device):
    x = Make(device).normal(4, 40, 128)
    positions = torch.tensor([0, 131071, 10**6 + 1, 2**24 + 1], device=device)
    frequencies = 5e5 ** -(torch.arange(64, device=device) / 64)
    result = opkiln.rope(x, positions, frequencies, interleaved)
    check_rope(result, x, positions, frequencies, interleaved)
    assert_same(result[0], x[0])


def test_split_pairs_are_those_of_transformers(device):
    x, frequencies = Make(device).normal(2, 9, 3, 16), Make(device).uniform(8)
    positions = torch.arange(9, device=device).expand(2, 9)
    angles = (positions[..., None] * frequencies).repeat(1, 1, 2)
    expected, _ = apply_rotary_pos_emb(x, x, angles.cos(), angles.sin(), unsqueeze_dim=2)
    torch.testing.assert_close(opkiln.rope(x, positions, frequencies), expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_silu_reaches_its_limits(dtype, device):
    gate = torch.tensor([-torch.inf, -6e4, 6e4, torch.inf, torch.nan], device=device, dtype=dtype)
    ones = torch.ones_like(gate)
    assert_same(opkiln.silu_mul(gate, ones), gate.relu())
    assert_same(opkiln.silu_backward(ones, gate), gate.new_tensor([0, 0, 1, 1, torch.nan]))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("type", TYPES, ids=lambda type: type.name)
def test_gated_product_of_every_type(type, dtype, device):
    data = random_weight(type, 302, 768, device)
    for rows in (1, 2, 3, 16, 17, 200):
        x = Make(device, dtype).normal(rows, 768)
        check_gated(opkiln.gguf_gated_linear(x, data, type), x, data, type)


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("rows", "outputs", "columns"),
    [(9, 4300, 512), (40, 258, 8192), (600, 4354, 256), (20, 17000, 3072), (3100, 66, 256)],
)
def test_gated_product_on_each_route(rows, outputs, columns):
    x, data = (
        Make("cuda", torch.bfloat16).normal(rows, columns),
        random_weight(Type.Q4_K, outputs, columns, "cuda"),
    )
    bias = Make("cuda", torch.bfloat16).normal(outputs, scale=5)
    for options in [(), *((bias, activation) for activation in GATES)]:
        arguments = (x, data, Type.Q4_K, *options)
        check_gated(opkiln.gguf_gated_linear(*arguments), *arguments)


@pytest.mark.parametrize("rows", [1, 7, 40, 4000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", GATES)
def test_gates_at_their_limits(activation, dtype, rows, device):
    """With x of zeros, the bias is what the gate sees."""
    values = torch.tensor([-1e30, -300, -7.5, -1, 0, 0.5, 7, 7.5, 300, 1e30, torch.inf, torch.nan])
    gate, up = torch.cartesian_prod(values, torch.tensor([-8, 0.5, 8, torch.nan])).to(dtype).T
    bias = torch.stack([gate, up], dim=1).flatten().to(device)
    x, data = bias.new_zeros(rows, 256), random_weight(Type.Q4_K, len(bias), 256, device)
    result = opkiln.gguf_gated_linear(x, data, Type.Q4_K, bias, activation)
    of_gate, of_up, _ = GATES[activation]
    expected = (of_gate(gate.double()) * of_up(up.double())).to(device, dtype)
    torch.testing.assert_close(result, expected.expand_as(result), equal_nan=True)


@pytest.mark.parametrize("activation", GATES)
def test_gates_have_the_gradient_of_their_formula(activation, device):
    make, data = Make(device, torch.float64), random_weight(Type.Q8_0, 60, 64, device)
    x, bias = make.normal(5, 64).requires_grad_(), make.normal(60, scale=6).requires_grad_()
    result = opkiln.gguf_gated_linear(x, data, Type.Q8_0, bias, activation)
    both = opkiln.gguf_linear(x, data, Type.Q8_0, bias)
    of_gate, of_up, _ = GATES[activation]
    expected = of_gate(both[:, 0::2]) * of_up(both[:, 1::2])
    torch.testing.assert_close(
        *((y, *torch.autograd.grad(y.square().sum(), (x, bias))) for y in (result, expected))
    )


@pytest.mark.parametrize("type", TYPES, ids=lambda type: type.name)
def test_normed_product_of_every_type(type, device):
    make, data = Make(device, torch.bfloat16), random_weight(type, 302, 768, device)
    for rows, gated in itertools.product((1, 2, 3, 8, 11, 16, 17), (False, True)):
        # Rows of very different sizes show a scale that went to the wrong row.
        x = make.normal(rows, 768) * 7 ** torch.arange(rows, device=device)[:, None].to(make.dtype)
        weight = (Make(device) if gated else make).normal(768)
        arguments = (x, weight, 1e-5, [data], [type], [], gated)
        check_normed(opkiln.gguf_normed_linear(*arguments), *arguments)


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize("rows", [1, 2, 7, 16, 21])
@pytest.mark.parametrize(("outputs", "columns"), [(50, 576), (4300, 512), (70, 8480)])
def test_normed_product_in_clusters_and_phases(rows, outputs, columns):
    make, data = Make("cuda", torch.bfloat16), random_weight(Type.Q4_0, outputs, columns, "cuda")
    x, bias = make.normal(rows, columns, scale=30), make.normal(outputs)
    arguments = (x, make.normal(columns), 1e-5, [data], [Type.Q4_0], [bias])
    check_normed(opkiln.gguf_normed_linear(*arguments), *arguments)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("rows", "outputs", "columns"),
    [
        (1, 37, 256),
        (13, 4301, 512),
        (7, 300, 8448),
        (40, 259, 8192),
        (70, 17001, 256),
        (20, 17001, 3072),
        (3100, 65, 256),
    ],
)
def test_a_bias_for_each_row_on_each_route(rows, outputs, columns, dtype, device):
    make, data = Make(device, dtype), random_weight(Type.Q4_K, outputs, columns, device)
    arguments = (make.normal(rows, columns), data, Type.Q4_K, make.normal(rows, outputs))
    check_linear(opkiln.gguf_linear(*arguments), *arguments)


def _check_parts(types, outputs, columns, device, counts=(1, 5, 16, 17, 300)):
    make = Make(device, torch.bfloat16)
    data = [random_weight(*part, columns, device) for part in zip(types, outputs, strict=True)]
    for rows in counts:
        norm = (
            make.normal(rows, columns),
            Make(device).normal(columns) if rows % 2 else make.normal(columns),
            1e-5,
        )
        arguments = (*norm, data, types, [make.normal(count) for count in outputs])
        check_normed(opkiln.gguf_normed_linear(*arguments), *arguments)


@pytest.mark.parametrize("first", TYPES, ids=lambda type: type.name)
def test_any_types_side_by_side(first, device):
    """Each type comes in each of the four places."""
    types = [TYPES[(TYPES.index(first) + step) % len(TYPES)] for step in (0, 9, 13, 25)]
    _check_parts(types, [131, 50, 7, 40], 3328, device, counts=(1, 2, 5, 8, 15, 16, 17))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("outputs", "columns"),
    [((5120, 1024, 16), 4096), ((3, 40000, 1), 256), ((9216, 1024, 7), 8192), ((20, 20, 20), 3328)],
)
def test_parts_share_the_card(outputs, columns):
    _check_parts([Type.Q4_K, Type.Q6_K, Type.Q5_K], outputs, columns, "cuda")
    _check_parts([Type.IQ3_S, Type.MXFP4, Type.F32], outputs, columns, "cuda", counts=(1, 5, 16))


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.racecheck
def test_parts_in_one_launch():
    _check_parts([Type.Q4_K, Type.IQ1_M, Type.F16], [70, 24, 9], 3328, "cuda", counts=(2, 3, 9))
