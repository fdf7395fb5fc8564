"""Rotary embedding, with complex multiplication in float64 as its reference."""

import torch

import opkiln
from py_tests.support.attention_reference import written
from py_tests.table.elementwise import assert_rounded
from py_tests.table.rms_norm import check_norm
from py_tests.table.row import FLOATS, Operator, assert_same


def check_rope(result, input, positions, frequencies, interleaved=False, norm=None, epsilon=1e-6):
    assert (result.shape, result.dtype) == (input.shape, input.dtype)
    x, pairs = input.detach().double(), len(frequencies)
    if norm is not None:
        x = x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * norm.double()
    members = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    angles = positions[..., None, None] * frequencies.detach().double()
    turned = torch.complex(*(x[..., member] for member in members)) * (1j * angles).exp()
    exact, magnitude = x.clone(), torch.zeros_like(x)
    for member, part in zip(members, (turned.real, turned.imag), strict=True):
        exact[..., member] = part
        # Only float64 is fine enough to notice the rounding of the angle itself.
        magnitude[..., member] = turned.abs() * (1 + angles.abs() * (input.dtype == torch.float64))
    if norm is not None:  # Its result may be rounded before the rotation, by half a unit.
        units = torch.finfo(input.dtype).eps / torch.finfo(torch.float32).eps
        magnitude = (magnitude + exact.abs()) * (1 + units / 8)
    assert_rounded(result, exact, magnitude)


def rotation(make, tokens, pairs, high=2**20):
    wide = make.as_dtype(torch.promote_types(make.dtype, torch.float32))
    return {"positions": make.integers(*tokens, high=high), "frequencies": wide.uniform(pairs)}


def _rope(make, tokens, heads):
    return {"input": make.normal(tokens, heads, 16), **rotation(make, (tokens,), 8, high=20)}


def _rope_variants(make):
    for interleaved in (False, True):
        for dim, pairs in ((2, 1), (14, 5), (6, 0), (64, 16), (512, 256)):
            arguments = {
                "input": make.normal(2, 3, 5, dim),
                **rotation(make, (2, 3), pairs, high=50),
            }
            yield arguments | {"interleaved": interleaved}
    yield {"input": make.normal(3, 8), **rotation(make, (), 4, high=9)}
    yield _rope(make, 7, 2) | {"positions": make.integers(7, low=-9, high=9).int()}


def _invalid_rotation(make, name):
    yield {"positions": make.normal(4)}, "positions must be int32 or int64"
    yield {"positions": make.integers(5)}, rf"{name} must have the shape of positions \(\[5\]\)"
    yield {"frequencies": make.normal(8).half()}, "frequencies must be float32 or float64"
    yield {"frequencies": make.normal(9)}, "frequencies must have at most 8 values"
    yield {"frequencies": make.normal(1, 8)}, r"frequencies must be \[pairs\]"
    yield {name: make.normal(4, 6, 17)}, "the head size must be even, but is 17"
    yield {name: make.normal(4, 1, 4098)}, "at most 65536 heads of at most 4096 values"


def write_arguments(make, tokens, pages, heads=(4, 2), dim=16):
    caches = {name: make.normal(pages, 4, heads[1], dim) for name in ("k_cache", "v_cache")}
    new = {name: make.normal(tokens, heads[name != "q"], dim) for name in "qkv"}
    slots = torch.randperm(tokens + 4 * pages)[:tokens] - tokens // 2
    return caches | new | {"slots": slots.to(make.device)} | rotation(make, (tokens,), dim // 2)


def check_write(
    result,
    k_cache,
    v_cache,
    q,
    k,
    v,
    slots,
    q_norm=None,
    k_norm=None,
    epsilon=1e-6,
    normalize_v=False,
    **turn,
):
    check_rope(result[2], q, norm=q_norm, epsilon=epsilon, **turn)
    stored = (slots >= 0) & (slots < k_cache.shape[0] * k_cache.shape[1])
    if normalize_v:
        given, v = v, opkiln.rms_norm(v, None, epsilon)
        v[stored] = result[1].flatten(0, 1)[slots[stored].long()]
        check_norm(v, given, epsilon=epsilon)
    assert_same(result[1], written(v_cache, v, slots))
    # These only stand in for the keys that are not stored.
    keys = opkiln.rope(k if k_norm is None else opkiln.rms_norm(k, k_norm, epsilon), **turn)
    keys[stored] = result[0].flatten(0, 1)[slots[stored].long()]
    check_rope(keys, k, norm=k_norm, epsilon=epsilon, **turn)
    assert_same(result[0], written(k_cache, keys, slots))


def _write_variants(make):
    yield write_arguments(make, 5, 9, (0, 1), dim=6)
    yield write_arguments(make, 9, 5, (32, 8), dim=128) | {"interleaved": True}
    for dim, pairs in ((16, 8), (48, 24), (256, 32), (1024, 512), (128, 64)):
        norms = {"q_norm": make.normal(dim), "k_norm": make.normal(dim), "epsilon": 0.1}
        normed = write_arguments(make, 9, 5, (5, 1), dim) | rotation(make, (9,), pairs) | norms
        yield normed | {"k_norm": norms["k_norm"].float(), "interleaved": True}
        yield normed | {"interleaved": True}
        yield normed | {
            name: make.as_dtype(torch.float32).normal(dim) for name in ("q_norm", "k_norm")
        }
        yield normed | {"normalize_v": True}
        yield normed


def _invalid_write(make):
    yield from _invalid_rotation(make, "q")
    yield {"q": make.normal(4, 4, 16).half()}, "q must have the dtype of k"
    yield {"q": make.normal(4, 4, 32)}, r"q must have the head size of k \(16\), but has 32"
    yield {"normalize_v": True}, "normalize_v needs q_norm and k_norm"
    yield {"q_norm": make.normal(16)}, "q_norm and k_norm must come together"
    yield {"q_norm": make.normal(16), "k_norm": make.normal(8)}, r"k_norm must have shape \[16\]"
    yield {"v": make.normal(5, 2, 16)}, "v must have the shape of k"
    yield dict.fromkeys(("k_cache", "v_cache"), make.normal(6, 4, 2, 16)), "must not share elements"


ROWS = [
    Operator(
        "rope",
        _rope,
        check_rope,
        lambda make: _invalid_rotation(make, "input"),
        _rope_variants,
        (*FLOATS, torch.float64),
        derivatives=2,
        finished_by_torch=("frequencies",),
        ignores_layout=False,
    ),
    Operator(
        "rope_kv_cache_write",
        write_arguments,
        check_write,
        _invalid_write,
        _write_variants,
        ignores_layout=False,
        layouts=dict.fromkeys(("k_cache", "v_cache"), ("misaligned", "padded"))
        | {"slots": ("misaligned", "padded", "spread")},
    ),
]
