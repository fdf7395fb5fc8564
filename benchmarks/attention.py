"""Paged attention beside FlashInfer, and beside torch's attention on dense, unpaged keys."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import flashinfer_peer
from benchmarks.case import Case, bytes_of, copies_for
from benchmarks.report import GRID

# Microseconds of FlashInfer's paged kernels, by batch and keys.
FLASHINFER_DECODE = {
    (1, 1024): 9.4,
    (1, 8192): 21.2,
    (1, 32768): 54.4,
    (16, 1024): 33.2,
    (16, 4096): 97,
    (64, 4096): 350.8,
    (256, 1024): 355.6,
}
FLASHINFER_PREFILL_TFLOPS = {(4, 2048): 421.5, (1, 8192): 510.3}


@dataclass(frozen=True)
class Batch:
    queries: list[int]
    keys: list[int]
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    page: int = 16
    dtype: torch.dtype = torch.float16
    spare_entries: int = 0
    is_ragged: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    def flops(self) -> int:
        pairs = sum(q * (2 * k - q) for q, k in zip(self.queries, self.keys, strict=True))
        return 2 * pairs * self.heads * self.dim

    def inputs(self, device: str) -> list[dict[str, Any]]:
        counts = torch.tensor([-(-length // self.page) for length in self.keys])
        table = torch.zeros(len(counts), int(counts.max()) + self.spare_entries, dtype=torch.int32)
        ids = torch.randperm(int(counts.sum()), dtype=torch.int32)
        table[torch.arange(table.shape[1]) < counts[:, None]] = ids
        shared = {"page_table": table, "seq_lens": torch.tensor(self.keys, dtype=torch.int32)}
        tokens: tuple[int, ...] = (len(self.keys), self.queries[0])
        if self.is_ragged:
            tokens = (sum(self.queries),)
            shared["cu_seqlens_q"] = torch.tensor([0, *itertools.accumulate(self.queries)]).int()
        shared = {name: tensor.to(device) for name, tensor in shared.items()}

        def draw() -> dict[str, Tensor]:
            cache = len(ids), self.page, self.kv_heads, self.dim
            shapes = {"q": (*tokens, self.heads, self.dim), "k_cache": cache, "v_cache": cache}
            return {n: torch.randn(s, device=device, dtype=self.dtype) for n, s in shapes.items()}

        copies = copies_for(bytes_of(*draw().values())) if device == "cuda" else 1
        return [draw() | shared | self.options for _ in range(copies)]

    def case(
        self,
        table: str,
        label: str,
        device: str = "cuda",
        peers: dict[str, Callable[..., object]] | None = None,
        stated: float = 0,
    ) -> Case:
        inputs = self.inputs(device)
        return Case(
            table,
            label,
            "flash_attention_paged",
            inputs,
            (peers or {}) | (flashinfer_peer.attention(**inputs[0]) if stated else {}),
            bytes_of(*(inputs[0][name] for name in ("q", "q", "k_cache", "v_cache"))),
            self.flops() if max(self.queries) > 16 else 0,
            {"FlashInfer": round(stated, 1)} if stated else {},
        )


def uniform(batch: int, queries: int, keys: int) -> Batch:
    return Batch([queries] * batch, [keys] * batch)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    queries, keys = q.shape[1], k.shape[2]
    mask = causal_lower_right(queries, keys) if 1 < queries < keys else None
    return scaled_dot_product_attention(
        q.transpose(1, 2), k, v, mask, is_causal=queries == keys, enable_gqa=True
    )


def cudnn(q: Tensor, k_cache: Tensor, v_cache: Tensor, **_: object) -> Tensor:
    """The same bytes, read as [batch, heads, keys, dim]."""
    k, v = (cache.view(len(q), cache.shape[2], -1, q.shape[-1]) for cache in (k_cache, v_cache))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return _attend(q, k, v)


def gather_and_attend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, **_: object
) -> Tensor:
    k, v = (cache[page_table].flatten(1, 2).transpose(1, 2) for cache in (k_cache, v_cache))
    return _attend(q, k, v)


VARIANTS: dict[str, dict[str, Any]] = {
    "as above": {},
    "bfloat16": {"dtype": torch.bfloat16},
    "float32": {"dtype": torch.float32},
    "pages of 1": {"page": 1},
    "pages of 256": {"page": 256},
    "head size 64": {"dim": 64},
    "head size 256": {"dim": 256},
    "28 heads on 4": {"heads": 28, "kv_heads": 4},
    "batch_invariant": {"options": {"batch_invariant": True}},
    "softcap": {"options": {"softcap": 50.0}},
    "window of 512": {"options": {"window": 512}},
    "cu_seqlens_q": {"is_ragged": True},
}


def _gpu_cases() -> Iterator[Case]:
    dense: dict[str, Callable[..., object]] = {"cuDNN, unpaged": cudnn}
    for (batch, keys), time in FLASHINFER_DECODE.items():
        yield uniform(batch, 1, keys).case("Decode", f"{batch} x {keys}", "cuda", dense, time)
    for (batch, keys), rate in FLASHINFER_PREFILL_TFLOPS.items():
        prompts = uniform(batch, keys, keys)
        time = prompts.flops() / rate / 1e6
        yield prompts.case("Causal prefill", f"{batch} x {keys}", "cuda", dense, time)

    shapes = {
        "decode, 1 x 8192": uniform(1, 1, 8192),
        "decode, 16 x 4096": uniform(16, 1, 4096),
        "prefill, 4 x 2048": uniform(4, 2048, 2048),
    }
    for (line, changes), (column, shape) in itertools.product(VARIANTS.items(), shapes.items()):
        yield replace(shape, **changes).case(f"{GRID}variations", f"{line}: {column}")

    decode = uniform(16, 1, 4096)
    for label, batch_of in {
        "decode, one of 32768 among 63 of 256": Batch([1] * 64, [256] * 20 + [32768] + [256] * 43),
        "decode, 64 x 764 (the same bytes)": uniform(64, 1, 764),
        "decode, 1 x 1024 in a table for 131072": replace(uniform(1, 1, 1024), spare_entries=8128),
        "decode, 16 x 4096, max_queries=1": replace(
            decode, is_ragged=True, options={"max_queries": 1}
        ),
        "4 tokens each, 16 x 4096": uniform(16, 4, 4096),
        "8 tokens each, 16 x 4096": uniform(16, 8, 4096),
        "8 tokens, 1 x 8192": uniform(1, 8, 8192),
        "a chunk of 128, 1 x 32768": uniform(1, 128, 32768),
        "a chunk of 512 and 15 decodes, 16 x 4096": replace(
            decode, queries=[512] + [1] * 15, is_ragged=True
        ),
    }.items():
        yield batch_of.case(f"{GRID}other batches", f"{label}: time")


def _cpu_cases() -> Iterator[Case]:
    peers: dict[str, Callable[..., object]] = {"gather and SDPA": gather_and_attend}
    for dtype, (batch, queries, keys) in itertools.product(
        (torch.float32, torch.bfloat16), ((1, 1, 1024), (1, 1, 8192), (16, 1, 1024), (1, 512, 512))
    ):
        table = f"{'Decode' if queries == 1 else 'Causal prefill'}, {dtype}".replace("torch.", "")
        shape = replace(uniform(batch, queries, keys), dtype=dtype)
        yield shape.case(table, f"{batch} x {keys}", "cpu", peers)


def cases(device: str) -> Iterator[Case]:
    return _gpu_cases() if device == "cuda" else _cpu_cases()
