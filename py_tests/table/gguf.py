"""The GGUF operators, with the gguf package as their reference."""

import torch
from torch.nn import functional

from py_tests.support.gguf_reference import (
    Type,
    assert_product,
    assert_same_bits,
    product_and_bound,
    random_weight,
    values_of,
)
from py_tests.table.row import FLOATS, Operator, WithLists


def _weight(make, rows, columns, type=Type.Q5_0):
    """With at least `columns` columns. Q5_0's rows are seldom aligned to more than two bytes."""
    return {"data": random_weight(type, rows, _whole(columns)).to(make.device), "type": int(type)}


def _scaled(data, type, scale=None):
    return (
        values_of(data, type) if scale is None else values_of(data, type).double() * scale[:, None]
    )


def _scale(make, rows):
    """Powers of two, so that a weight is still rounded only once."""
    return {"scale": 2.0 ** make.integers(rows, low=-3, high=3).float()}


def _invalid_scale(make):
    yield {"scale": make.normal(3)}, r"scale must have one value for each of the \d+ rows of data"
    yield {"scale": make.normal(11).half()}, "scale must be float32, but is float16"


def _whole(columns):
    return -(-columns // 32) * 32


def _bytes(make, *shape):
    return make.integers(*shape, high=256).to(torch.uint8)


def _invalid_weight(make):
    data = _bytes(make, 4, 143)
    yield {"data": data, "type": 12}, "a row of data must be whole Q4_K blocks of 144 .* 143 bytes"
    yield {"type": 99}, r"type must be one of Q4_0 \(2\), .*F8_E4M3 \(43\), but is unknown \(99\)"
    yield {"type": 15}, r"but is Q8_K \(15\)"
    yield {"type": 2**32 + 6}, "but is unknown"
    yield {"data": data.to(torch.int8)}, "data must be uint8, but is int8"
    yield {"data": data.half(), "type": 0}, "data must be uint8, but is float16"
    yield {"data": data[0, 0]}, r"data must be \[.*bytes_per_row\], but has shape \[\]"


def _invalid_dequantize(make):
    yield from _invalid_weight(make)
    yield {"dtype": torch.int32}, "dtype must be float16, bfloat16 or float32, but is int32"


def _dequantize_variants(make):
    data = _weight(make, 6, 512, Type.Q4_K)["data"]
    yield {"data": data[0], "type": 12, "dtype": make.dtype}
    yield {"data": make.as_dtype(torch.float16).normal(3, 37), "type": 1, "dtype": make.dtype}
    yield {"data": data.view(2, 3, -1), "type": 12, "dtype": make.dtype}


def _embedding(make, count, columns):
    ids = make.integers(count, high=9)
    return {"ids": ids, **_weight(make, 9, columns), "dtype": make.dtype}


def _check_embedding(result, ids, data, type, dtype):
    values = values_of(data, type)
    table = torch.cat([values, values.new_full((1, values.shape[1]), torch.nan)])
    assert_same_bits(result, table[torch.where((ids >= 0) & (ids < len(data)), ids, -1)].to(dtype))


def _invalid_embedding(make):
    yield from _invalid_dequantize(make)
    yield {"ids": make.normal(4)}, "ids must be int32 or int64, but is float32"


def _embedding_variants(make):
    arguments = _embedding(make, 6, 64)
    yield arguments | {"ids": arguments["ids"][0]}
    yield arguments | {"data": arguments["data"][:0]}
    yield arguments | {"ids": torch.arange(-2, 11, device=make.device, dtype=torch.int32)}
    yield arguments | {"ids": torch.tensor([2**32 + 1, -(2**32), 2**63 - 1], device=make.device)}
    yield arguments | {"ids": arguments["ids"].view(2, 3).int()}


def _linear(make, rows, columns):
    x = make.normal(rows, _whole(columns))
    return {"x": x, **_weight(make, 11, columns), "bias": make.normal(11)}


def check_linear(result, x, data, type, bias=None, scale=None, residual=None):
    weight = _scaled(data, type, scale)
    if bias is None or residual is None:
        assert_product(result, x, weight, residual if bias is None else bias)
        return
    added = bias.detach().double() + residual.detach()
    exact, bound = product_and_bound(x, weight, added)
    assert (result.dtype, result.shape) == (x.dtype, exact.shape)
    assert ((result - exact).abs() <= bound + torch.finfo(x.dtype).eps / 2 * added.abs()).all()


def _invalid_linear(make):
    yield from _invalid_scale(make)
    yield from _invalid_weight(make)
    yield {"x": make.normal(4, 33)}, r"x must end in the 32 values of a Q5_0 row .*\[4, 33\]"
    yield {"x": make.normal()}, r"x must be \[..., features\]"
    yield {"x": make.integers(4, 32)}, "x must be .*float64, but is int64"
    yield {"bias": make.normal(11).half()}, r"bias must have the dtype of x \(float32\)"
    yield {"bias": make.normal(1, 11)}, r"bias must have one value for each of the 11 rows"
    yield {"residual": make.normal(11)}, r"residual must have the result's shape .* \[11\]"
    yield {"residual": make.normal(4, 11).half()}, "residual must have the dtype of x"


def _linear_variants(make):
    yield _linear(make, 3, 64) | {"residual": make.normal(3, 11)}
    yield _linear(make, 3, 0) | {"residual": make.normal(3, 11)}
    yield {"x": make.normal(2, 3, 64), **_weight(make, 7, 64), "residual": make.normal(2, 3, 7)}
    yield _linear(make, 3, 64) | _scale(make, 11)
    yield {"x": make.normal(3, 64), **_weight(make, 0, 64)}
    yield {"x": make.normal(256), **_weight(make, 5, 256, Type.Q6_K), "bias": make.normal(5)}
    yield {
        "x": make.normal(5, 37),
        "data": random_weight(Type.F16, 9, 37).to(make.device),
        "type": 1,
    }
    yield {"x": make.normal(2, 35, 512), **_weight(make, 130, 512, Type.Q4_K)}
    yield {"x": make.normal(2, 3, 64), **_weight(make, 7, 64), "bias": make.normal(2, 3, 7)}


# For each activation: its function of the gate, its function of up, and the first one's top slope.
GATES = {
    "silu": (functional.silu, lambda up: up, 1.1),
    "gelu_tanh": (lambda gate: functional.gelu(gate, approximate="tanh"), lambda up: up, 1.13),
    "clamped_swiglu": (
        lambda gate: gate.clamp(max=7) * (1.702 * gate.clamp(max=7)).sigmoid(),
        lambda up: up.clamp(-7, 7) + 1,
        1.1,
    ),
}


def check_gated(result, x, data, type, bias=None, activation="silu", scale=None):
    assert (result.dtype, result.shape) == (x.dtype, (*x.shape[:-1], len(data) // 2))
    if result.numel() > 0:
        _assert_gated(result, *product_and_bound(x, _scaled(data, type, scale), bias), activation)


def gated_and_bound(gates, ups, activation, dtype):
    """From two products, each with its bound."""
    of_gate, of_up, slope = GATES[activation]
    gate, up = of_gate(gates[0]), of_up(ups[0])
    exact, stored = gate * up, torch.finfo(dtype)
    bound = slope * gates[1] * (up.abs() + ups[1]) + gate.abs() * ups[1]
    bound += (stored.eps / 2 + 4 * min(stored.eps, 2**-23)) * exact.abs().clamp(min=stored.tiny)
    return exact, bound


def _assert_gated(result, products, errors, activation):
    gates, ups = ((products[..., first::2], errors[..., first::2]) for first in (0, 1))
    exact, bound = gated_and_bound(gates, ups, activation, result.dtype)
    assert ((result.double() - exact).abs() <= bound).all()


def _invalid_gated(make):
    yield from _invalid_scale(make)
    yield from _invalid_weight(make)
    yield {"x": make.normal(4, 33)}, "x must end in the 32 values of a Q5_0 row"
    yield _weight(make, 11, 32), "data must have the rows of gate and up in turn, but has 11 rows"
    yield {"bias": make.normal(4, 12)}, "bias must have one value for each of the 12 rows of data,"
    yield {"activation": "relu"}, 'activation must be "silu", .* but is "relu"'


def _gated_variants(make):
    yield {"x": make.normal(3, 64), **_weight(make, 0, 64)}
    yield {"x": make.normal(256), **_weight(make, 38, 256, Type.Q6_K)}
    yield {"x": make.normal(2, 35, 512), **_weight(make, 130, 512, Type.Q4_K)}
    for activation, columns in zip([*GATES, "clamped_swiglu"], (64, 64, 64, 0), strict=True):
        options = {"bias": make.normal(38, scale=5), "activation": activation}
        yield {"x": make.normal(3, columns), **_weight(make, 38, columns), **options}


def _normed(make, rows, columns):
    parts = [_weight(make, 11, columns), _weight(make, 4, columns, Type.Q8_0)]
    return WithLists(
        x=make.normal(rows, _whole(columns)),
        norm_weight=make.normal(_whole(columns)),
        epsilon=0.1,
        data=[part["data"] for part in parts],
        types=[part["type"] for part in parts],
        biases=[make.normal(11), make.normal(4)],
    )


def check_normed(
    result,
    x,
    norm_weight,
    epsilon,
    data,
    types,
    biases=None,
    gated=False,
    activation="silu",
    scales=None,
):
    weight = torch.cat(list(map(_scaled, data, types, scales or [None] * len(data))))
    assert (result.dtype, result.shape) == (x.dtype, (*x.shape[:-1], len(weight) // (1 + gated)))
    if result.numel() == 0:
        return
    normed = x.detach().double()
    normed = normed * (normed.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    normed = normed * norm_weight.detach().double()
    bias = torch.cat(biases) if biases else None
    products, errors = product_and_bound(normed, weight, bias, x.dtype, roundings=2)
    if gated:
        return _assert_gated(result, products, errors, activation)
    assert ((result.double() - products).abs() <= errors).all()


def _invalid_normed(make):
    yield {"x": make.normal(4, 33)}, "x must end in the 32 values of a Q5_0 row"
    yield {"scales": [make.normal(11)]}, "any scales need one for each of the 2 parts"
    yield {"types": [6, 99]}, "type must be one of"
    yield {"types": [6]}, "one for each, but their lengths are 2, 1 and 2"
    yield {"data": [], "types": [], "biases": []}, "data needs at least one part"
    yield (
        {"biases_1": make.normal(4, 4)},
        "bias must have one value for each of the 4 rows of data,",
    )
    yield {"norm_weight": make.normal(31)}, r"norm_weight must have shape \[32\], but has \[31\]"
    yield {"norm_weight": make.normal(32).half()}, "norm_weight must have the dtype of x"
    yield {"epsilon": -1.0}, "epsilon must be finite and at least 0"
    yield {"gated": True}, "a gated product takes one part of data, but got 2"
    yield {"activation": "gelu_tanh"}, "an activation needs gated=True"
    odd = {"data": [_weight(make, 11, 32)["data"]], "types": [6], "biases": []}
    yield odd | {"gated": True}, "data must have the rows of gate and up in turn"


def _normed_variants(make):
    wide = make.as_dtype(torch.promote_types(make.dtype, torch.float32))
    yield _normed(make, 3, 64) | {"norm_weight": wide.normal(64), "biases": None}
    yield _normed(make, 3, 64) | {"biases_0": torch._neg_view(make.normal(11))}
    yield _normed(make, 3, 64) | {"data_0": _weight(make, 0, 64)["data"], "biases": []}
    yield _normed(make, 3, 64) | {"scales": [_scale(make, rows)["scale"] for rows in (11, 4)]}
    for gated in _gated_variants(make):
        x, data, type, *options = gated.values()
        part = {"data": [data], "types": [type], "biases": options[:1], "gated": True}
        part["activation"] = gated.get("activation", "silu")
        yield _normed(make, 1, x.shape[-1]) | {"x": x} | part


def _invalid_backward(make):
    yield from _invalid_scale(make)
    yield from _invalid_weight(make)
    yield {"grad_output": make.normal(4, 5)}, r"grad_output must end in the 11 rows .*\[4, 5\]"


def _backward_variants(make):
    yield {"grad_output": make.normal(3, 11), **_weight(make, 11, 64), **_scale(make, 11)}
    yield {"grad_output": make.normal(3, 0), **_weight(make, 0, 64)}
    yield {"grad_output": make.normal(2, 5, 130), **_weight(make, 130, 512, Type.Q4_K)}
    for rows in (8, 328):  # which CUDA reads packed, the second with K split
        yield {
            "grad_output": make.normal(3, rows),
            **_weight(make, rows, 288),
            **_scale(make, rows),
        }


def _split(make, *blocks):
    make = make.as_dtype(torch.float16)
    per_block = {"scales": make.normal(*blocks), "mins": make.normal(*blocks)}
    return {"packed": _bytes(make, *blocks, 16), **per_block}


def _check_split(result, packed, scales, mins, feat_len=None):
    quants = torch.cat([packed & 15, packed >> 4], dim=-1)
    values = (scales[..., None].float() * quants - mins[..., None].float()).half()
    assert_same_bits(result, values if feat_len is None else values.flatten(-2)[..., :feat_len])


def _invalid_split(*blocks):
    def invalid(make):
        good = _split(make, *blocks)
        yield good | {"packed": good["packed"][None]}, r"packed must be \[.*blocks, 16\]"
        yield good | {"packed": good["packed"][..., 1:]}, "packed must have 16 bytes for each block"
        yield good | {"packed": good["packed"].int()}, "packed must be uint8, but is int32"
        yield good | {"scales": good["scales"].float()}, "scales must be float16, but is float32"
        yield good | {"mins": good["mins"][1:]}, "mins must have one value for each block"
        if len(blocks) > 1:
            yield good | {"feat_len": -1}, "feat_len must not be negative"
            for length in (64, 97):
                yield good | {"feat_len": length}, f"last of a row's 3 blocks .* is {length}"

    return invalid


def _batched_variants(make):
    yield _split(make, 2, 3, 0) | {"feat_len": 0}
    for length in (65, 72, 96):
        yield _split(make, 2, 5, 3) | {"feat_len": length}


PRODUCTS = {"dtypes": (*FLOATS, torch.float64), "derivatives": 2, "ignores_layout": False}

ROWS = [
    Operator(
        "gguf_dequantize",
        lambda make, rows, columns: {**_weight(make, rows, columns), "dtype": make.dtype},
        lambda result, data, type, dtype: assert_same_bits(result, values_of(data, type).to(dtype)),
        _invalid_dequantize,
        _dequantize_variants,
    ),
    Operator(
        "gguf_embedding", _embedding, _check_embedding, _invalid_embedding, _embedding_variants
    ),
    Operator("gguf_linear", _linear, check_linear, _invalid_linear, _linear_variants, **PRODUCTS),
    Operator(
        "gguf_gated_linear",
        lambda make, rows, columns: {
            "x": make.normal(rows, _whole(columns)),
            **_weight(make, 12, columns),
        },
        check_gated,
        _invalid_gated,
        lambda make: [
            *_gated_variants(make),
            {"x": make.normal(3, 64), **_weight(make, 12, 64), **_scale(make, 12)},
        ],
        **PRODUCTS | {"derivatives": 1},
    ),
    Operator(
        "gguf_normed_linear",
        _normed,
        check_normed,
        _invalid_normed,
        _normed_variants,
        finished_by_torch=("norm_weight",),
        **PRODUCTS | {"derivatives": 1},
    ),
    Operator(
        "gguf_linear_backward",
        lambda make, rows, columns: {
            "grad_output": make.normal(rows, 11),
            **_weight(make, 11, columns),
        },
        lambda result, grad_output, **weight: assert_product(
            result, grad_output, _scaled(**weight).T
        ),
        _invalid_backward,
        _backward_variants,
        **PRODUCTS,
    ),
    Operator(
        "dequant_gguf_q4k",
        lambda make, rows, columns: _split(make, rows * columns),
        _check_split,
        _invalid_split(4),
        dtypes=(torch.float16,),
    ),
    Operator(
        "dequant_gguf_q4k_batched",
        lambda make, batch, seq: _split(make, batch, seq, 2) | {"feat_len": 41},
        _check_split,
        _invalid_split(4, 6, 3),
        _batched_variants,
        dtypes=(torch.float16,),
    ),
]
