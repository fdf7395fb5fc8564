"""Random GGUF blocks, and their values according to the gguf package."""

import enum
import functools
import math

import gguf
import numpy as np
import pytest
import torch

Type = gguf.GGMLQuantizationType


class NewerType(enum.IntEnum):
    """Those that the gguf package cannot dequantize."""

    Q1_0 = 41
    Q2_0 = 42
    F8_E4M3 = 43


SIZES = gguf.GGML_QUANT_SIZES | {41: (128, 18), 42: (64, 18), 43: (1, 1)}
# Where a block has float16 fields, and the largest integer by which its scale is multiplied.
QUANTIZED = {
    Type.Q4_0: ((0,), 8),
    Type.Q4_1: ((0, 2), 15),
    Type.Q5_0: ((0,), 16),
    Type.Q5_1: ((0, 2), 31),
    Type.Q8_0: ((0,), 128),
    Type.Q2_K: ((80, 82), 45),
    Type.Q3_K: ((108,), 128),
    Type.Q4_K: ((0, 2), 945),
    Type.Q5_K: ((0, 2), 1953),
    Type.Q6_K: ((208,), 4096),
    Type.IQ1_S: ((0,), 17),
    Type.IQ1_M: ((), 17),
    Type.IQ2_XXS: ((0,), 167),
    Type.IQ2_XS: ((0,), 167),
    Type.IQ2_S: ((0,), 167),
    Type.IQ3_XXS: ((0,), 481),
    Type.IQ3_S: ((0,), 465),
    Type.IQ4_NL: ((0,), 127),
    Type.IQ4_XS: ((0,), 4064),
    Type.MXFP4: ((), 6),
    Type.NVFP4: ((), 6),
    Type.TQ1_0: ((52,), 1),
    Type.TQ2_0: ((64,), 2),
    NewerType.Q1_0: ((0,), 1),
    NewerType.Q2_0: ((0,), 2),
}
UNQUANTIZED = {
    Type.F32: torch.float32,
    Type.F16: torch.float16,
    Type.BF16: torch.bfloat16,
    NewerType.F8_E4M3: torch.float8_e4m3fn,
}
TYPES = (*QUANTIZED, *UNQUANTIZED)


def block_values(type):
    return SIZES[type][0]


def random_weight(type, rows, columns, device="cpu", factor=1):
    """Random bytes, but for scales that keep the values near a real model's, times `factor`."""
    if type in UNQUANTIZED:
        values = 0.05 * factor * torch.randn(rows, columns, device=device)
        return values.to(UNQUANTIZED[type]).view(torch.uint8)
    values, size = SIZES[type]
    blocks = torch.randint(256, (rows, columns // values, size), dtype=torch.uint8, device=device)
    fields, largest = QUANTIZED[type]

    def scales():
        drawn = torch.randn(rows, columns // values, 1, device=device) * (0.2 * factor) / largest
        return drawn.half().view(torch.uint8)

    for at in fields:
        blocks[..., at : at + 2] = scales()
    if type == Type.IQ1_M:  # Its scale is the top nibbles of four bytes.
        nibbles = torch.stack([(scale := scales()) << 4, scale & 0xF0], -1).flatten(-2)
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles
    elif type == Type.MXFP4:
        blocks[..., 0] = 119 + round(math.log2(factor)) + blocks[..., 0] % 4
    elif type == Type.NVFP4:
        blocks[..., :4] %= 24
    # As a view it would bring its base's sizes into compiled code.
    return blocks.flatten(1).clone()


def _newer_values(raw, type):
    if type == NewerType.F8_E4M3:
        return raw.view(torch.float8_e4m3fn).float()
    blocks = raw.unflatten(-1, (-1, 18))
    bits = 1 if type == NewerType.Q1_0 else 2
    quants = (blocks[..., 2:, None] >> torch.arange(0, 8, bits) & 2**bits - 1).flatten(-2)
    scales = blocks[..., :2].clone(memory_format=torch.contiguous_format).view(torch.float16)
    return (scales.float() * (quants * (2 // bits) - 1)).flatten(-2)


@functools.lru_cache(maxsize=1)
def _values(data, version, type):
    values, size = SIZES[type]
    raw = data.cpu().contiguous().view(torch.uint8)
    shape = (*raw.shape[:-1], raw.shape[-1] // size * values)
    if raw.numel() == 0:
        return torch.empty(shape, device=data.device)
    if type in list(NewerType):
        return _newer_values(raw, type).to(data.device)
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.quants.dequantize(raw.numpy(), Type(type))).to(data.device)


def values_of(data, type):
    return _values(data, data._version, int(type))


def assert_same_bits(actual, expected):
    """Zeros must have the same sign. NaNs may differ from each other."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


def product_and_bound(x, weight, bias=None, dtype=None, roundings=1):
    """x @ weight.T + bias in float64, and how far each element of a result may be from it.

    Sums may be off by 8 float32 roundings of their terms, each taken as large as the largest weight
    near it: a code and its offset may cancel. In 16 bits, each weight may be rounded once, as in a
    dense layer, and so is the result. Two `roundings` are for an exact x that the operator first
    rounds to `dtype`.
    """
    stored = torch.finfo(dtype or x.dtype)
    x, weight = x.detach().double(), weight.double()
    added = weight.new_zeros(()) if bias is None else bias.detach().double()
    exact = x @ weight.T + added
    nearby = weight.abs()
    if weight.shape[1] > 0 and weight.shape[1] % 32 == 0:
        nearby = nearby.unflatten(1, (-1, 32)).amax(-1).repeat_interleave(32, dim=1)
    bound = 8 * roundings * min(stored.eps, 2**-23) * (x.abs() @ nearby.T + added.abs())
    bound += stored.eps / 2 * exact.abs().clamp(min=stored.tiny)
    if stored.bits == 16:
        # Independent roundings, each of 0.3 eps at most in the mean square: this is over six sigma.
        squares = x.square() @ weight.abs().clamp(min=stored.tiny).square().T
        bound += 2 * stored.eps * (roundings * squares).sqrt()
    return exact, bound


def assert_product(result, x, weight, bias=None):
    assert (result.dtype, result.shape) == (x.dtype, (*x.shape[:-1], len(weight)))
    if result.numel() == 0:
        return
    exact, bound = product_and_bound(x, weight, bias)
    error = (result.double() - exact).abs()
    assert (error <= bound).all(), f"up to {(error / bound).max():.3g} times the bound"


each_type = pytest.mark.parametrize("type", TYPES, ids=lambda type: type.name)
