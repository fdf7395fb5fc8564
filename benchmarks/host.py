"""What an eager call from Python costs the host, beside the nearest function of torch."""

import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch.nn import functional

import opkiln
from benchmarks.report import Row
from py_tests.support.gguf_reference import Type, random_weight

ROUNDS, CALLS = 31, 50
METHOD = f"median of {ROUNDS} rounds of {CALLS} calls on small tensors, not waiting for the GPU"
Call = Callable[[], object]


def _pairs(device: str) -> dict[str, tuple[Call, Call]]:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

    x, dense, weight, bias = normal(4, 256), normal(256, 256), normal(256), normal(256)
    wide, square, tracked = x.float(), dense.float(), x.clone().requires_grad_()
    packed, type = random_weight(Type.Q4_K, 256, 256, device), int(Type.Q4_K)
    probs, ids = wide.softmax(1), torch.arange(4, device=device)
    top_p = torch.tensor([0.9], device=device)
    image, mean, variance = normal(2, 256, 4, 4), normal(256), normal(256).abs()
    q, cache, new = normal(4, 1, 4, 64), normal(4, 16, 4, 64), normal(4, 4, 64)
    other, heads, keys = cache.clone(), q.transpose(1, 2), cache.transpose(1, 2)
    table, lengths = ids[:, None], torch.full_like(ids, 16)
    slots = [tensor.flatten(0, 1) for tensor in (cache, other)]
    parameters = [normal(64).requires_grad_() for _ in range(16)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    return {
        "relu_forward, torch.relu": (lambda: opkiln.relu_forward(x), lambda: torch.relu(x)),
        "the same with a gradient": (
            lambda: opkiln.relu_forward(tracked),
            lambda: torch.relu(tracked),
        ),
        "vector_add, torch.add": (lambda: opkiln.vector_add(x, x), lambda: torch.add(x, x)),
        "gelu_forward, gelu": (lambda: opkiln.gelu_forward(x), lambda: functional.gelu(x)),
        "softmax_forward, softmax": (
            lambda: opkiln.softmax_forward(x, 1),
            lambda: functional.softmax(x, 1),
        ),
        "rms_norm, rms_norm": (
            lambda: opkiln.rms_norm(x, weight),
            lambda: functional.rms_norm(x, [256], weight),
        ),
        "batch_norm_forward, batch_norm": (
            lambda: opkiln.batch_norm_forward(image, weight, bias, mean, variance, 1e-5),
            lambda: functional.batch_norm(image, mean, variance, weight, bias),
        ),
        "max_pool2d_forward, max_pool2d": (
            lambda: opkiln.max_pool2d_forward(image, 2, 2, 2, 2, 0, 0),
            lambda: functional.max_pool2d(image, 2, return_indices=True),
        ),
        "matmul, torch.matmul": (
            lambda: opkiln.matmul(wide, square),
            lambda: torch.matmul(wide, square),
        ),
        "gguf_linear, linear": (
            lambda: opkiln.gguf_linear(x, packed, type),
            lambda: functional.linear(x, dense),
        ),
        "gguf_embedding, embedding": (
            lambda: opkiln.gguf_embedding(ids, packed, type, torch.bfloat16),
            lambda: functional.embedding(ids, dense),
        ),
        "flash_attention_paged, scaled_dot_product_attention": (
            lambda: opkiln.flash_attention_paged(q, cache, other, table, lengths),
            lambda: functional.scaled_dot_product_attention(heads, keys, keys),
        ),
        "kv_cache_write, two of index_copy_": (
            lambda: opkiln.kv_cache_write(cache, other, new, new, ids),
            lambda: [tensor.index_copy_(0, ids, new) for tensor in slots],
        ),
        "top_p_sampling_from_probs, torch.multinomial": (
            lambda: opkiln.top_p_sampling_from_probs(probs, top_p),
            lambda: torch.multinomial(probs, 1),
        ),
        "sample with three numbers, torch.multinomial": (
            lambda: opkiln.sample(wide, 0.8, 50, 0.9),
            lambda: torch.multinomial(probs, 1),
        ),
        "AdamW on 16 tensors, torch's fused one": (
            opkiln.optim.AdamW(parameters).step,
            torch.optim.AdamW(parameters, fused=True).step,
        ),
    }


def _microseconds(call: Call) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) * 1e6 / CALLS


def rows(device: str) -> Iterator[Row]:
    if device != "cuda":
        return
    for label, pair in _pairs(device).items():
        rounds = [[_microseconds(call) for call in pair] for _ in range(ROUNDS)]
        ours, theirs = (round(statistics.median(times), 2) for times in zip(*rounds, strict=True))
        yield Row("Host time of an eager call", label, 0, 0, {"opkiln": ours, "torch": theirs}, {})
