"""Matrix products beside cuBLAS, over the shapes that models and their gradients produce."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.case import Case, copies_for, name_of


class Product(NamedTuple):
    m: int
    n: int
    k: int
    layout: str = "NN"
    """Whether a and b are row-major (N) or transposed (T)."""
    batch: int = 0
    """0 for plain matrices."""

    def label(self) -> str:
        size = f"{self.m} x {self.n} x {self.k}, {self.layout}"
        return f"{self.batch} of {size}" if self.batch else size


def layer(tokens: int, features_in: int, features_out: int) -> list[Product]:
    """A linear layer's output, and the gradients of its input and its weight."""
    return [
        Product(tokens, features_out, features_in, "NT"),
        Product(tokens, features_in, features_out, "NN"),
        Product(features_out, features_in, tokens, "TN"),
    ]


def squares(*sizes: int) -> list[Product]:
    return [Product(size, size, size) for size in sizes]


FLOAT32 = {
    "square": squares(512, 1024, 2048, 4096, 8192),
    "transformer layers, forward and backward": [
        *layer(2048, 4096, 14336),
        *layer(512, 4096, 4096),
        *layer(4096, 768, 3072),
        *layer(1024, 768, 50257),
        *layer(256, 576, 1536),
    ],
    "odd": [*squares(129, 777, 4095), Product(1000, 3001, 77, "TT"), Product(333, 555, 10001)],
    "skinny": [
        *(Product(rows, 4096, 4096, "NT") for rows in (1, 8, 16, 32, 64, 128)),
        Product(1, 4096, 4096),
        Product(4096, 1, 4096),
        Product(4096, 16, 4096, "NT"),
        Product(4096, 4096, 16, "NT"),
        Product(16, 4096, 4096, "TN"),
        Product(64, 64, 65536, "TN"),
        Product(65536, 64, 64),
    ],
    "tiny": squares(8, 32, 64, 128, 256),
    "batched": [
        Product(512, 512, 512, batch=64),
        Product(1024, 1024, 64, "NT", batch=32),
        Product(1024, 64, 1024, batch=32),
        Product(128, 128, 128, "NT", batch=256),
        Product(64, 64, 64, batch=1024),
        Product(16, 16, 16, batch=4096),
        Product(1, 1024, 128, "NT", batch=256),
    ],
}
SIXTEEN_BIT = {
    "aligned rows, which go to cuBLAS": squares(4096, 8192),
    "misaligned rows": [*squares(1025, 2050, 4095), *layer(1024, 768, 50257)],
}


def factor(batch: int, rows: int, columns: int, letter: str, like: Tensor) -> Tensor:
    shape = (columns, rows) if letter == "T" else (rows, columns)
    values = like.new_empty(batch, *shape) if batch else like.new_empty(shape)
    return values.normal_().mT if letter == "T" else values.normal_()


def cases(device: str) -> Iterator[Case]:
    groups = [(torch.float32, FLOAT32), (torch.bfloat16, SIXTEEN_BIT)]
    if device == "cpu":
        groups = [(torch.float32, {"square": squares(128, 1024)})]
    peers = {"cuBLAS" if device == "cuda" else "ATen": lambda a, b: a @ b}
    for dtype, tables in groups:
        like = torch.empty(0, device=device, dtype=dtype)
        for title, products in tables.items():
            for product in products:
                m, n, k, layout, batch = product
                size = max(batch, 1) * (m + n) * k * dtype.itemsize
                inputs = [
                    {
                        "a": factor(batch, m, k, layout[0], like),
                        "b": factor(batch, k, n, layout[1], like),
                    }
                    for _ in range(copies_for(size) if device == "cuda" else 1)
                ]
                operator = "batched_matmul" if batch else "matmul"
                table = f"{name_of(dtype)}, {title}"
                flops = 2 * max(batch, 1) * m * n * k
                yield Case(table, product.label(), operator, inputs, dict(peers), flops=flops)
