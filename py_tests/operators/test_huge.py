"""Offsets past 2^32 elements. These need up to 35 GB of GPU memory."""

import fcntl

import pytest
import torch

import opkiln
from py_tests.support.attention_reference import check_attention, paged_batch
from py_tests.support.gguf_reference import Type, assert_product, random_weight, values_of
from py_tests.table.batch_norm import check_forward
from py_tests.table.row import assert_same

pytestmark = [pytest.mark.cuda, pytest.mark.xdist_group("huge")]


@pytest.fixture(autouse=True)
def _room():
    if torch.cuda.get_device_properties().total_memory < 44 * 2**30:
        pytest.skip("needs a 48 GB card")
    with open(__file__) as lock:  # gpu-check tests both paths at once.
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


@pytest.mark.parametrize("skip", [0, 1], ids=["dense", "misaligned"])
def test_elementwise(skip):
    x = torch.randn(2**32 + 8 + skip, device="cuda", dtype=torch.float16)[skip:]
    result = opkiln.vector_mul(x, x)
    for start in (0, 2**31 - 4096, 2**32 - 4096):
        part = x[start : start + 8192]
        assert_same(result[start : start + 8192], part * part)


def test_sampling():
    logits = torch.randn(2**15 + 3, 2**17, device="cuda", dtype=torch.bfloat16)
    seed = torch.arange(len(logits), device="cuda")
    tokens, _ = opkiln.sample_seeded(logits, seed, top_k=40)
    assert_same(tokens[-8:], opkiln.sample_seeded(logits[-8:].clone(), seed[-8:], top_k=40)[0])
    filtered = opkiln.filter_logits(logits, top_k=40)
    assert_same(filtered[-8:], opkiln.filter_logits(logits[-8:].clone(), top_k=40))


def _many_rows(x):
    """Each family's results, which have a row for each row of x."""
    rows, weight = x[:, 3].long(), random_weight(Type.F16, 2, 8, "cuda")
    x, cache = x[:, :3], x[:, None, None].expand(-1, 1, 2, 4).reshape(-1, 1, 1, 8)
    order = torch.arange(len(x), device="cuda")
    yield from opkiln.sample_seeded(x, rows)
    yield opkiln.sample_tokens_seeded(x, rows, top_p=0.8)
    yield opkiln.filter_logits(x, top_k=2)
    yield opkiln.softmax_forward(x)
    yield opkiln.rms_norm(x)
    yield opkiln.rope(x[:, None, :2], rows, torch.ones(1, device="cuda"))
    yield opkiln.gelu_forward(x)
    yield opkiln.batched_matmul(x[:, None], x[:, :, None])
    yield opkiln.matmul(x, torch.eye(3, device="cuda"))
    yield opkiln.gguf_embedding(rows % 2, weight, Type.F16, torch.float32)
    yield opkiln.gguf_linear(cache.flatten(1), weight, Type.F16)
    yield opkiln.max_pool2d_forward(cache, 1, 2, 1, 2, 0, 0)[0]
    written = torch.empty_like(cache), torch.empty_like(cache)
    opkiln.kv_cache_write(*written, cache[:, 0], cache[:, 0], order)
    yield from opkiln.flash_attention_paged(cache, *written, order[:, None], torch.ones_like(order))


def test_more_rows_than_a_float32_counts():
    x = torch.randn(2**25 + 3, 4, device="cuda") * torch.tensor([1, 1, 1, 1000], device="cuda")
    some = torch.arange(0, len(x), 4099, device="cuda").add(len(x) - 1).remainder(len(x))
    torch.manual_seed(1)
    expected = list(_many_rows(x[some]))
    torch.manual_seed(1)
    for ours, theirs in zip(_many_rows(x), expected, strict=True):
        torch.testing.assert_close(ours[some], theirs)


def test_matmul_with_a_huge_result():
    a, b = (
        torch.randint(-9, 9, shape, device="cuda").float() for shape in ((66000, 256), (256, 65537))
    )
    assert_same(opkiln.matmul(a, b)[-300:], a[-300:] @ b)


@pytest.mark.parametrize("columns", [3, 512])
def test_matmul_with_a_huge_factor(columns):
    a = torch.empty(2**19 + 40, 2**13, device="cuda").random_(-9, 9)
    b = torch.randint(-9, 9, (2**13, columns), device="cuda").float()
    assert_same(opkiln.matmul(a, b)[-300:], a[-300:] @ b)


def test_gguf_expansion():
    tile = random_weight(Type.Q4_K, 257, 256, "cuda")
    data = tile.repeat(2**24 // 257 + 1, 1)[: 2**24 + 1]
    result = opkiln.gguf_dequantize(data, Type.Q4_K, torch.float16)
    assert result.numel() == 2**32 + 256
    for rows in (slice(2**23 - 9, 2**23 + 9), slice(-300, None)):
        assert_same(result[rows], values_of(data[rows], Type.Q4_K).half())
    del result
    ids = torch.arange(len(data), device="cuda")
    result = opkiln.gguf_embedding(ids, data, Type.Q4_K, torch.float16)
    assert_same(result[-300:], values_of(data[-300:], Type.Q4_K).half())


def test_gguf_split_form():
    packed = torch.randint(256, (2**27 + 8, 16), dtype=torch.uint8, device="cuda")
    factors = torch.randn(2, len(packed), device="cuda", dtype=torch.float16)
    expected = opkiln.dequant_gguf_q4k(packed[-99:], *factors[:, -99:])
    assert_same(opkiln.dequant_gguf_q4k(packed, *factors)[-99:], expected)


@pytest.mark.parametrize(("rows", "columns"), [(1, 4096), (16, 4096), (40, 4096), (3072, 256)])
def test_gguf_linear(rows, columns):
    """The weight has over 2^32 bytes, or the result over 2^32 elements."""
    tile = random_weight(Type.Q8_0, 1001, columns, "cuda")
    x = torch.randn(rows, columns, device="cuda").bfloat16()
    result = opkiln.gguf_linear(x, tile.repeat(1400, 1), Type.Q8_0)
    assert_product(result[:, -1001:], x, values_of(tile, Type.Q8_0))


def test_pages_past_the_offset():
    small = paged_batch([1, 90], [700, 300], "cuda", heads=(8, 8), dim=128)
    pages, skipped = len(small["k_cache"]), 2**32 // (16 * 8 * 128)
    caches = [small["q"].new_empty(skipped + pages, 16, 8, 128) for _ in range(2)]
    new = [small[name].flatten(0, 1) for name in ("k_cache", "v_cache")]
    opkiln.kv_cache_write(*caches, *new, torch.arange(16 * pages, device="cuda") + 16 * skipped)
    far = {"k_cache": caches[0], "v_cache": caches[1], "page_table": small["page_table"] + skipped}
    assert_same(opkiln.flash_attention_paged(**small | far), opkiln.flash_attention_paged(**small))


def test_attention_with_a_huge_result():
    small = paged_batch(64, [9], "cuda", heads=(2, 1), dim=256)
    q = torch.empty(1, 2**23 + 64, 2, 256, device="cuda", dtype=torch.float16)
    q[:, -64:] = small["q"]
    out, lse = opkiln.flash_attention_paged(**small | {"q": q})
    check_attention((out[:, -64:], lse[:, -64:]), **small)


def test_adam():
    state = [torch.rand(2**32 + 8, device="cuda", dtype=torch.bfloat16) for _ in range(4)]
    tails = [tensor[-5000:].clone() for tensor in state]
    for tensors in (state, tails):
        opkiln.adamw_update(*tensors, 0.1, 0.9, 0.99, 1e-8, 0.1, 3)
    assert_same([tensor[-5000:] for tensor in state], tails)


@pytest.mark.parametrize("dim", [1, 2])
def test_softmax(dim):
    x = torch.randn(2**14 + 1, 512, 512, device="cuda", dtype=torch.float16)
    torch.testing.assert_close(opkiln.softmax_forward(x, dim)[-2:], x[-2:].softmax(dim))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["NCHW", "channels-last"])
def test_batch_norm_and_pooling(order):
    x = torch.randn(2**14 + 1, 64, 64, 64, device="cuda", dtype=torch.float16).permute(order)
    x[-1] += 1000
    gamma, beta = torch.randn(2, 64, device="cuda")
    out, mean, var = opkiln.batch_norm_train(x, gamma, beta)
    torch.testing.assert_close(mean, torch.full_like(mean, 1000 / len(x)), rtol=0, atol=1e-3)
    check_forward(out[-2:], x[-2:], gamma, beta, mean, var)
    del out
    window = (3, 3, 2, 2, 1, 1)
    pooled, tails = (opkiln.max_pool2d_forward(images, *window) for images in (x, x[-2:]))
    assert_same([tensor[-2:] for tensor in pooled], tails)
    spread, tail = (opkiln.max_pool2d_backward(*pair, 64, 64, *window) for pair in (pooled, tails))
    assert_same(spread[-2:], tail)


def test_rms_norm_and_rope():
    x = torch.randn(2**20 + 2, 32, 128, device="cuda", dtype=torch.float16)
    normed, _ = opkiln.rms_norm_residual(x, x)
    assert_same(normed[-4:], opkiln.rms_norm_residual(x[-4:], x[-4:])[0])
    del normed, _
    positions, frequencies = torch.arange(len(x), device="cuda"), torch.rand(64, device="cuda")
    assert_same(
        opkiln.rope(x, positions, frequencies)[-4:],
        opkiln.rope(x[-4:], positions[-4:], frequencies),
    )
