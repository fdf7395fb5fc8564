"""The float8 cache and heads of more than 256 values."""

import pytest
import torch

import opkiln
from py_tests.support.attention_reference import check_attention, paged_batch

FLOAT8 = torch.float8_e4m3fn
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])


def new_cache(*shape, device="cpu"):
    return torch.full(shape, 0x7F, dtype=torch.uint8, device=device).view(FLOAT8)  # NaN


def check_float8(batch):
    device, heads = batch["q"].device, batch["k_cache"].shape[2]
    scales = {"k_scale": torch.tensor([0.01, 30.0] * (heads // 2)), "v_scale": torch.tensor(0.3)}
    scales, stored, exact = {name: scale.to(device) for name, scale in scales.items()}, {}, {}
    for name, scale in zip(("k_cache", "v_cache"), scales.values(), strict=True):
        stored[name] = (batch[name] / scale[..., None]).clamp(-448, 448).to(FLOAT8)
        exact[name] = stored[name].double() * scale[..., None]
    check_attention(opkiln.flash_attention_paged(**batch | stored, **scales), **batch | exact)


@each_dtype
@pytest.mark.parametrize("dim", [264, 512])
def test_large_heads(dim, dtype, device):
    for queries in (1, [1, 70, 3], [90, 70, 3]):
        batch = paged_batch(queries, [1900, 100, 3], device, dtype, heads=(8, 2), dim=dim)
        for options in ({}, {"window": 33}):
            check_attention(opkiln.flash_attention_paged(**batch, **options), **batch, **options)


@each_dtype
@pytest.mark.parametrize("dim", [8, 64, 72, 128, 256, 512])
def test_attention_is_that_of_the_stored_values(dim, dtype, device):
    for queries in (1, [1, 70, 3], [200, 1, 3]):
        check_float8(paged_batch(queries, [900, 100, 3], device, dtype, dim=dim))


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize("dim", [72, 128, 512])
def test_small_calls_on_each_kernel(dim):
    for queries in (1, [1, 40]):
        batch = paged_batch(queries, [150, 420], "cuda", torch.bfloat16, dim=dim)
        check_float8(batch)
        check_attention(opkiln.flash_attention_paged(**batch), **batch)


@pytest.mark.cuda
@pytest.mark.parametrize("dim", [128, 256])
def test_one_long_sequence_and_many_short_ones(dim):
    for lengths in ([20001], list(range(1, 300, 3))):
        check_float8(paged_batch(1, lengths, "cuda", torch.bfloat16, dim=dim))


@each_dtype
def test_attention_reads_every_byte_as_torch_does(dtype, device):
    values = torch.arange(256, dtype=torch.uint8, device=device).view(FLOAT8).view(1, 1, 1, 256)
    keys, index = torch.zeros_like(values), torch.zeros(1, 1, device=device).long()
    out, _ = opkiln.flash_attention_paged(keys.to(dtype), keys, values, index, index[0] + 1)
    torch.testing.assert_close(out, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [None, 0.37])
def test_a_write_rounds_every_value_once(scale, dtype, device):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).view(512, 2, 64)
    caches, given = new_cache(2, 32, 16, 2, 64, device=device), values.to(device)
    slots, factor = torch.arange(512, device=device), scale and torch.tensor(scale, device=device)
    opkiln.kv_cache_write_combined(caches, given, given, slots, "2PNHD", factor)
    for cache, divisor in zip(caches.cpu(), (scale or 1, 1), strict=True):
        held = (values.float() / torch.tensor(divisor)).clamp(-448, 448)
        expected = held.masked_fill(~values.isfinite(), torch.nan).to(FLOAT8).float()
        torch.testing.assert_close(
            cache.flatten(0, 1).float(), expected, rtol=0, atol=0, equal_nan=True
        )


@each_dtype
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("dim", [16, 20])
def test_the_rotating_writer_is_its_steps(compiles, dim, dtype, device):
    with torch.device(device):
        q, k, v = torch.randn(3, 5, 2, dim).to(dtype)
        slots, norms = torch.tensor([3, -1, 0, 8, 7]), torch.rand(2, dim)
        angles, scales = (torch.arange(5) * 100, torch.rand(8)), torch.rand(2, 2) + 0.1
    ours, expected = ([new_cache(2, 4, 2, dim, device=device) for _ in "KV"] for _ in range(2))
    write = opkiln.rope_kv_cache_write
    if compiles:
        write = torch.compile(write, fullgraph=True)
    out = write(*ours, q, k, v, slots, *angles, False, *norms, 1e-6, *scales, True)
    wide = [k.new_empty(1, 5, 2, dim) for _ in "KV"]
    rest = torch.arange(5, device=device), *angles, False, *norms, 1e-6, None, None, True
    assert torch.equal(out, opkiln.rope_kv_cache_write(*wide, q, k, v, *rest))
    opkiln.kv_cache_write(*expected, wide[0][0], wide[1][0], slots, *scales)
    for cache, same in zip(ours, expected, strict=True):
        assert torch.equal(cache.view(torch.uint8), same.view(torch.uint8))
        assert cache.float().isnan().flatten(0, 1)[:, 0, 0].tolist() == [0, 1, 1, 0, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k_scale": torch.ones(3)}, r"k_scale must have shape \[\] or \[2\]"),
        ({"v_scale": torch.ones(2).half()}, "v_scale must be float32"),
        ({"v_cache": torch.ones(1, 4, 2, 8)}, "v_cache must have the dtype of k_cache"),
    ],
)
def test_bad_arguments(change, message):
    arguments = {name: new_cache(1, 4, 2, 8) for name in ("k_cache", "v_cache")} | change
    x, index = torch.ones(1, 1, 2, 8), torch.zeros(1, 1).long()
    with pytest.raises(RuntimeError, match=message):
        opkiln.kv_cache_write(k=x, v=x, slots=index, **arguments)
    with pytest.raises(RuntimeError, match=message):
        opkiln.flash_attention_paged(x, page_table=index, seq_lens=index[0], **arguments)
