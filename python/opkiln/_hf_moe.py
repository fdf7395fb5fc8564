"""Experts that stay packed, in the place of transformers' own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opkiln.gguf_file import GgufError, GgufFile
from opkiln.llm import Architecture
from opkiln.moe import gguf_experts
from opkiln.nn.gguf import PackedWeight


class _Matrices(PackedWeight):
    """One of gate, up and down, for every expert."""

    bias: Tensor | None
    scale_bits: Tensor | None

    def __init__(self, file: GgufFile, name: str, rows: slice, like: Tensor) -> None:
        data, type = file.packed(f"{name}.weight")
        super().__init__(data[:, rows].to(like.device), type)
        bias, scale = (f"{name}.{part}" for part in ("bias", "scale"))
        self.register_buffer("bias", file.dense(bias)[:, rows].to(like) if bias in file else None)
        # As integers, which no cast of the model rounds.
        bits = file.dense(scale, device=like.device).view(torch.int32) if scale in file else None
        self.register_buffer("scale_bits", bits)

    def biases(self, x: Tensor) -> Tensor:
        return x.new_zeros(self.shape[:2]) if self.bias is None else self.bias.to(x.dtype)

    def scales(self) -> Tensor:
        if self.scale_bits is None:
            return self.weight.new_ones(self.shape[:2], dtype=torch.float32)
        return self.scale_bits.view(torch.float32)[:, None].expand(self.shape[:2])


class PackedExperts(torch.nn.Module):
    def __init__(self, file: GgufFile, shape: Architecture, block: str, like: Tensor) -> None:
        super().__init__()
        self.activation = "clamped_swiglu" if shape.name == "gpt-oss" else "silu"
        parts = [("gate", slice(None)), ("up", slice(None)), ("down", slice(None))]
        if f"{block}.ffn_gate_up_exps.weight" in file:
            half = shape.expert_hidden
            parts[:2] = ("gate_up", slice(half)), ("gate_up", slice(half, None))
        self.gate, self.up, self.down = (
            _Matrices(file, f"{block}.ffn_{name}_exps", rows, like) for name, rows in parts
        )

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        parts = (self.gate, self.up, self.down)
        has_bias = any(part.bias is not None for part in parts)
        has_scale = any(part.scale_bits is not None for part in parts)
        return gguf_experts(
            x,
            ids,
            weights.float(),
            [part.weight for part in parts],
            [part.ggml_type for part in parts],
            [part.biases(x) for part in parts] if has_bias else None,
            self.activation,
            [part.scales() for part in parts] if has_scale else None,
        )


def config_options(file: GgufFile, shape: Architecture) -> dict[str, Any]:
    options = {"num_experts_per_tok": shape.experts_per_token}
    if shape.name in ("llama", "gpt-oss"):
        return options | {
            "num_local_experts": shape.experts,
            "intermediate_size": shape.expert_hidden,
        }
    options |= {"num_experts": shape.experts, "moe_intermediate_size": shape.expert_hidden}
    if shape.name == "qwen3moe":
        return options | {"norm_topk_prob": True}
    return options | {"shared_expert_intermediate_size": file.shape("blk.0.ffn_up_shexp.weight")[0]}


def fill_mlp(
    mlp: Any,
    file: GgufFile,
    shape: Architecture,
    block: str,
    linear: Callable[[str], torch.nn.Module],
    like: Tensor,
) -> None:
    def parameter(name: str) -> torch.nn.Parameter:
        return torch.nn.Parameter(file.dense(f"{block}.{name}").to(like))

    router = mlp.router if shape.name == "gpt-oss" else mlp.gate
    router.weight = parameter("ffn_gate_inp.weight")
    if hasattr(router, "bias") != (f"{block}.ffn_gate_inp.bias" in file):
        raise GgufError(
            f"{file.path}: transformers' router differs from that of {block} in its bias"
        )
    if hasattr(router, "bias"):
        router.bias = parameter("ffn_gate_inp.bias")
    mlp.experts = PackedExperts(file, shape, block, like)
    if hasattr(mlp, "shared_expert"):
        for name in ("gate", "up", "down"):
            setattr(mlp.shared_expert, f"{name}_proj", linear(f"{block}.ffn_{name}_shexp"))
        gate = parameter("ffn_gate_inp_shexp.weight")
        mlp.shared_expert_gate.weight = torch.nn.Parameter(gate.detach().view(1, -1))
