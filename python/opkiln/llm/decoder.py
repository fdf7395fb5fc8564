"""The network: tokens and a paged cache in, logits out."""

import itertools
import os
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from opkiln.attention import flash_attention_paged
from opkiln.elementwise import silu_mul
from opkiln.gguf import gguf_linear, gguf_normed_linear
from opkiln.gguf_file import Device, GgufFile
from opkiln.llm.architecture import Architecture
from opkiln.nn import GgufLinear
from opkiln.norm import rms_norm
from opkiln.rotary import rope_kv_cache_write

PAGE_SIZE = 16


class Batch(NamedTuple):
    """Where a call's tokens stand. They are [batch, length], or [tokens] with `cu_seqlens_q`."""

    positions: Tensor
    slots: Tensor
    page_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor | None = None


def _added(layer: GgufLinear, x: Tensor, stream: Tensor) -> Tensor:
    bias = stream if layer.bias is None else stream + layer.bias
    return gguf_linear(x, layer.weight, layer.ggml_type, bias)


class Projections(torch.nn.Module):
    """Linear layers of one normalized input. Neighbours of one type become one product."""

    def __init__(self, layers: list[GgufLinear]) -> None:
        super().__init__()
        self.products = torch.nn.ModuleList()
        self.widths = [one.out_features for one in layers]
        for (type, has_bias), run in itertools.groupby(
            layers, lambda one: (one.ggml_type, one.bias is not None)
        ):
            same = list(run)
            biases: list[Tensor] = [one.bias for one in same if one.bias is not None]
            data = torch.cat([one.weight for one in same])
            self.products.append(GgufLinear(data, type, torch.cat(biases) if has_bias else None))

    def forward(self, x: Tensor, norm: Tensor, epsilon: float) -> list[Tensor]:
        products = [one for one in self.products if isinstance(one, GgufLinear)]
        data, types = [one.weight for one in products], [one.ggml_type for one in products]
        biases: list[Tensor] | None = None
        if any(one.bias is not None for one in products):
            biases = [
                x.new_zeros(one.out_features) if one.bias is None else one.bias for one in products
            ]
        return list(
            gguf_normed_linear(x, norm, epsilon, data, types, biases).split(self.widths, -1)
        )


class Gate(torch.nn.Module):
    """silu(gate(x)) * up(x) of a normalized x, as one product if the two layers allow."""

    def __init__(self, gate: GgufLinear, up: GgufLinear) -> None:
        super().__init__()
        self.is_fused = gate.ggml_type == up.ggml_type and gate.bias is None and up.bias is None
        if self.is_fused:
            rows = torch.stack([gate.weight, up.weight], dim=1).flatten(0, 1).clone()
            self.both = GgufLinear(rows, gate.ggml_type)
        else:
            self.gate, self.up = gate, up

    def forward(self, x: Tensor, norm: Tensor, epsilon: float) -> Tensor:
        if self.is_fused:
            both = self.both
            return gguf_normed_linear(x, norm, epsilon, [both.weight], [both.ggml_type], gated=True)
        x = rms_norm(x, norm, epsilon)
        return silu_mul(self.gate(x), self.up(x))


class Layer(torch.nn.Module):
    attn_norm: Tensor
    attn_q_norm: Tensor
    attn_k_norm: Tensor
    ffn_norm: Tensor

    def __init__(
        self, file: GgufFile, index: int, shape: Architecture, dtype: torch.dtype, device: Device
    ) -> None:
        super().__init__()
        self.shape = shape

        def linear(name: str) -> GgufLinear:
            return file.linear(f"blk.{index}.{name}", device).to(dtype)

        self.qkv = Projections([linear(f"attn_{letter}") for letter in "qkv"])
        self.output = linear("attn_output")
        self.gate = Gate(linear("ffn_gate"), linear("ffn_up"))
        self.down = linear("ffn_down")
        for name in ("attn_norm", "attn_q_norm", "attn_k_norm", "ffn_norm"):
            if f"blk.{index}.{name}.weight" in file:
                weight = file.dense(f"blk.{index}.{name}.weight", device=device)
                # Files hold these in float32, though most were trained in bfloat16. Only in x's own
                # dtype can a norm go inside its product.
                is_exact = torch.equal(weight.to(dtype).float(), weight)
                self.register_buffer(name, weight.to(dtype) if is_exact else weight)

    def forward(
        self, stream: Tensor, batch: Batch, frequencies: Tensor, caches: list[Tensor]
    ) -> Tensor:
        shape = self.shape
        parts = self.qkv(stream, self.attn_norm, shape.epsilon)
        q, k, v = (part.unflatten(-1, (-1, shape.head_dim)) for part in parts)
        if shape.has_head_norms:
            q = rms_norm(q, self.attn_q_norm, shape.epsilon)
            k = rms_norm(k, self.attn_k_norm, shape.epsilon)
        keys, values = caches
        q = rope_kv_cache_write(
            keys, values, q, k, v, batch.slots, batch.positions, frequencies, shape.is_interleaved
        )
        x, _ = flash_attention_paged(
            q, keys, values, batch.page_table, batch.seq_lens, batch.cu_seqlens_q
        )
        stream = _added(self.output, x.flatten(-2), stream)
        return _added(self.down, self.gate(stream, self.ffn_norm, shape.epsilon), stream)


class Decoder(torch.nn.Module):
    """A GGUF model, for inference. Activations are bfloat16 on a GPU and float32 on the CPU, unless
    `dtype` says otherwise. Load it on the device and in the dtype where it is to run.
    """

    frequencies: Tensor
    output_norm: Tensor

    def __init__(
        self,
        path: str | os.PathLike[str] | GgufFile,
        device: Device = "cpu",
        dtype: torch.dtype | None = None,
        shows_progress: bool = False,
    ) -> None:
        super().__init__()
        file = path if isinstance(path, GgufFile) else GgufFile(path)
        self.shape = shape = Architecture(file)
        self.dtype = dtype or default_dtype(device)
        indices = tqdm(
            range(shape.layers), "Loading", unit="layer", leave=False, disable=not shows_progress
        )
        with indices:
            self.layers = torch.nn.ModuleList(
                Layer(file, i, shape, self.dtype, device) for i in indices
            )
        self.embedding = file.embedding("token_embd", self.dtype, device)
        if shape.head_name == "token_embd":
            self.head = GgufLinear(self.embedding.weight, self.embedding.ggml_type)
            self.head.weight = self.embedding.weight  # One tensor, which an export stores once.
        else:
            self.head = file.linear(shape.head_name, device)
        self.register_buffer("output_norm", file.dense("output_norm.weight", device=device))
        self.register_buffer("frequencies", shape.frequencies.to(device))
        self.requires_grad_(False)

    @property
    def device(self) -> torch.device:
        return self.frequencies.device

    def new_caches(self, pages: int) -> list[Tensor]:
        """K and V for each layer in turn. Compiled code would copy a view to write to it."""
        sizes = (pages, PAGE_SIZE, self.shape.kv_heads, self.shape.head_dim)
        return [
            torch.empty(sizes, dtype=self.dtype, device=self.device)
            for _ in range(2 * self.shape.layers)
        ]

    def states(self, tokens: Tensor, batch: Batch, caches: list[Tensor]) -> Tensor:
        """Adds the tokens to the caches, and returns what `head` turns into each one's logits."""
        stream = self.embedding(tokens)
        for index, layer in enumerate(self.layers):
            stream = layer(stream, batch, self.frequencies, caches[2 * index : 2 * index + 2])
        return rms_norm(stream, self.output_norm, self.shape.epsilon)

    def forward(
        self, tokens: Tensor, starts: Tensor, page_table: Tensor, caches: list[Tensor]
    ) -> Tensor:
        """The logits that follow each row of `tokens`. `starts` counts those cached before."""
        length = tokens.shape[1]
        positions = starts[:, None] + torch.arange(length, device=tokens.device)
        slots = page_table.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE
        batch = Batch(positions, slots, page_table, starts + length)
        return self.head(self.states(tokens, batch, caches)[:, -1])


def default_dtype(device: Device) -> torch.dtype:
    return torch.float32 if torch.device(device).type == "cpu" else torch.bfloat16
