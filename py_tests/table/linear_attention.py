"""The gated delta net's operators, with their recurrences in float64 as the reference."""

import itertools

import torch

from py_tests.support.recurrence_reference import assert_near, convolution, delta_rule
from py_tests.table.row import Operator, assert_same

# A float32 sum of a head's products, and as many roundings of the state as it remembers.
FLOAT32_TOLERANCE = 16 * 2**-23


def _indices(make, lengths, is_ragged):
    """A pool of three slots for each sequence, and the shape of the tokens."""
    slots = torch.randperm(3 * len(lengths) + 1)[: len(lengths)].to(make.device)
    if not is_ragged:
        return {"slots": slots}, (len(lengths), lengths[0] if lengths else 5)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)]).to(make.device)
    return {"slots": slots, "cu_seqlens": offsets}, (sum(lengths),)


def with_moves(arguments, lengths):
    """Sequences start from zeros or other slots, and most leave a checkpoint."""
    device, count = arguments["slots"].device, len(lengths)
    slots, initial, kept = torch.randperm(3 * count).view(3, count)
    initial[::3] = -1
    kept[1::4] = -1
    after = (torch.rand(count) * torch.tensor(lengths)).long() + 1
    moves = {"slots": slots, "initial_slots": initial, "checkpoints": torch.stack([kept, after], 1)}
    return arguments | {name: each.to(device) for name, each in moves.items()}


def conv_arguments(make, lengths, channels, width=4, is_ragged=False):
    indices, tokens = _indices(make, lengths, is_ragged)
    state = make.as_dtype(torch.float32).normal(3 * len(lengths) + 1, width - 1, channels)
    weight = make.normal(channels, width)
    return {"state": state, "x": make.normal(*tokens, channels), "weight": weight, **indices}


def check_conv(result, **arguments):
    (pool, exact), dtype = convolution(**arguments), arguments["x"].dtype
    assert_same(result[0], pool.float())
    assert result[1].dtype == dtype
    rounding = torch.finfo(dtype).eps / 2 + FLOAT32_TOLERANCE
    torch.testing.assert_close(
        result[1].double(), exact, rtol=rounding, atol=4 * FLOAT32_TOLERANCE, equal_nan=True
    )


def _conv_variants(make):
    lengths = [1, 0, 2, 3, 4, 37, 1, 16]
    for width, channels in ((2, 8), (3, 7), (4, 516)):
        ragged = conv_arguments(make, lengths, channels, width, is_ragged=True)
        yield ragged | {"bias": make.normal(channels), "activation": "none"}
        yield with_moves(ragged, lengths) | {"weight": ragged["weight"].float()}
        yield with_moves(conv_arguments(make, [1] * 5, channels, width), [1] * 5)
    yield conv_arguments(make, [], 8, is_ragged=True) | {"x": make.normal(3, 8)}


def _invalid_indices(make):
    yield {"slots": make.normal(4)}, "slots must be int32 or int64"
    yield {"slots": make.integers(5)}, r"slots must be \[batch\], which is \[4\] here"
    yield {"initial_slots": make.integers(3)}, r"initial_slots must be \[batch\]"
    yield {"checkpoints": make.integers(4)}, r"checkpoints must be \[batch, 2\]"
    yield {"cu_seqlens": make.integers(5)}, r"must be \[tokens, .*\] with cu_seqlens"


def _invalid_conv(make):
    yield from _invalid_indices(make)
    state = make.normal(13, 3, 6)
    yield {"x": make.normal(4, 9, 6).double()}, "x must be .*float32, but is float64"
    yield {"weight": make.normal(6, 5)}, "the width must be from 2 to 4"
    yield {"weight": make.normal(7, 4)}, r"weight must be \[channels, width\], which is \[6, 4\]"
    yield {"bias": make.normal(6).half()}, "bias must have the dtype of x"
    yield {"state": state.half()}, "state must be float32, but is float16"
    yield {"state": state[:, 1:]}, r"state must be \[slots, width - 1, channels\]"
    yield {"state": make.normal(13, 6, 3).mT}, "state is never copied"
    yield {"state": state[:1].expand_as(state)}, "state .*elements"
    yield {"activation": "relu"}, 'activation must be "silu" or "none"'


def delta_arguments(make, lengths, heads=(1, 2), dims=(16, 8), is_ragged=False):
    indices, tokens = _indices(make, lengths, is_ragged)
    wide = make.as_dtype(torch.float32)
    return {
        "state": wide.normal(3 * len(lengths) + 1, heads[1], dims[1], dims[0], scale=0.3),
        "q": make.normal(*tokens, heads[0], dims[0]),
        "k": make.normal(*tokens, heads[0], dims[0], scale=0.8 * dims[0] ** -0.5),
        "v": make.normal(*tokens, heads[1], dims[1]),
        "g": wide.uniform(*tokens, heads[1], low=-0.3, high=0),
        "beta": make.uniform(*tokens, heads[1]),
        **indices,
    }


def as_in_qwen(make, arguments):
    """With the gates and norms inside."""
    wide, v = make.as_dtype(torch.float32), arguments["v"]
    return arguments | {
        "k": make.normal(*arguments["k"].shape, scale=3),
        "g": make.normal(*v.shape[:-1]),
        "beta": make.normal(*v.shape[:-1], scale=2),
        "tiled": True,
        "l2_norm": True,
        "a": -wide.normal(v.shape[-2], scale=2).exp() / 8,
        "dt_bias": wide.normal(v.shape[-2]),
        "z": make.normal(*v.shape),
        "norm_weight": make.normal(v.shape[-1]),
    }


def check_delta(result, **arguments):
    """Chunks round their operands to a 16-bit dtype. A step rounds only its result."""
    (pool, exact), q = delta_rule(**arguments), arguments["q"]
    assert result[1].dtype == q.dtype
    rounding = max(torch.finfo(q.dtype).eps, FLOAT32_TOLERANCE)
    has_chunks = q.is_cuda and q.shape[-3] > 8
    assert_near(result[0], pool, 2, rounding if has_chunks else FLOAT32_TOLERANCE)
    # Over all of a token's heads, since a norm magnifies the error of a head that is nearly zero.
    assert_near(result[1], exact, 2, 2 * rounding if has_chunks else rounding)
    untouched = (pool == arguments["state"]).flatten(1).all(1)
    assert_same(result[0][untouched], arguments["state"][untouched])


def _delta_variants(make):
    lengths = [1, 0, 8, 9, 70, 2, 32, 33]
    for heads, dims in (((2, 6), (128, 128)), ((1, 5), (24, 72)), ((2, 2), (136, 256))):
        ragged = delta_arguments(make, lengths, heads, dims, is_ragged=True)
        yield ragged | {"scale": 0.5}
        yield with_moves(as_in_qwen(make, ragged), lengths)
        yield with_moves(as_in_qwen(make, delta_arguments(make, [1] * 5, heads, dims)), [1] * 5)
    yield delta_arguments(make, [70], (2, 4), (128, 128)) | {"tiled": True}
    yield delta_arguments(make, [3, 3], (1, 0))


def _invalid_delta(make):
    yield from _invalid_indices(make)
    state, odd = make.normal(13, 2, 8, 16), make.normal(4, 6, 1, 12)
    yield {"q": odd, "k": odd}, "the head size must be a multiple of 8 up to 256, but q has"
    yield {"v": make.normal(4, 6, 2, 264)}, "the head size must be .* but v has"
    yield {"k": make.normal(4, 6, 2, 16)}, "k must have the shape of q"
    yield {"v": make.normal(4, 5, 2, 8)}, "v must have the tokens of q"
    yield dict.fromkeys("qk", make.normal(4, 6, 3, 16)), "v's heads must be a multiple of q's"
    yield {"g": make.normal(4, 6, 1)}, r"g must be v's tokens and heads, which is \[4, 6, 2\]"
    yield {"beta": make.normal(4, 6, 2).half()}, "beta must have the dtype of q"
    yield {"a": make.normal(2)}, "a and dt_bias must come together"
    yield {"a": make.normal(2), "dt_bias": make.normal(3)}, r"dt_bias must be \[value_heads\]"
    yield {"norm_weight": make.normal(8)}, "z and norm_weight must come together"
    yield {"z": odd, "norm_weight": make.normal(8)}, "z must have the shape of v"
    yield {"state": state.mT}, r"state must be \[slots, value_heads, value_dim, key_dim\]"
    yield {"state": state.bfloat16()}, "state must be float32"
    yield {"state": make.normal(13, 2, 8, 20)[..., :16]}, "each head's matrix must be contiguous"
    yield {"state": make.normal(state.numel() + 1)[1:].view_as(state)}, "a multiple of 16 bytes"
    yield {"scale": float("nan")}, "scale must be finite"
    yield {"epsilon": -1.0}, "epsilon must be finite and at least 0"


_DISTINCT = {"slots": ("misaligned", "padded", "spread")}

ROWS = [
    Operator(
        "causal_conv1d",
        lambda make, batch, channels: conv_arguments(make, [9] * batch, channels),
        check_conv,
        _invalid_conv,
        _conv_variants,
        layouts=_DISTINCT | {"state": ("misaligned", "padded")},
    ),
    Operator(
        "gated_delta_rule",
        lambda make, batch, length: delta_arguments(make, [length % 70] * batch),
        check_delta,
        _invalid_delta,
        _delta_variants,
        layouts=_DISTINCT | {"state": ()},
    ),
]
