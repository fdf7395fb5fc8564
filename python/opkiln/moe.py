"""Mixtures of experts on packed weights.

`data` is uint8 [experts, rows, bytes_per_row], as the file has it, and `ids` is [tokens, k].
A bias or a scale is [experts, rows].
"""

import torch
from torch import Tensor


def moe_route(logits: Tensor, top_k: int, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    """The weights and the ids of each token's likeliest experts."""
    return torch.ops.opkiln.moe_route(logits, top_k, renormalize)


def gguf_expert_linear(
    x: Tensor,
    data: Tensor,
    type: int,
    ids: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    """[tokens, k, rows], from x of [tokens, columns] or [tokens, k, columns]."""
    return torch.ops.opkiln.gguf_expert_linear(x, data, type, ids, bias, scale)


def gguf_expert_linear_backward(
    grad_output: Tensor, data: Tensor, type: int, ids: Tensor, scale: Tensor | None = None
) -> Tensor:
    """[tokens, k, columns]: grad_output times each pair's expert."""
    return torch.ops.opkiln.gguf_expert_linear_backward(grad_output, data, type, ids, scale)


def gguf_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    data: list[Tensor],
    types: list[int],
    biases: list[Tensor] | None = None,
    activation: str = "silu",
    scales: list[Tensor] | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """The weighted sum of each token's experts, which are gated MLPs, plus the residual.

    The lists have gate, up and down.
    """
    return torch.ops.opkiln.gguf_experts(
        x, ids, weights, data, types, biases, activation, scales, residual
    )


def gguf_moe(
    x: Tensor,
    norm_weight: Tensor,
    epsilon: float,
    router: Tensor,
    router_type: int,
    top_k: int,
    data: list[Tensor],
    types: list[int],
    biases: list[Tensor] | None = None,
    activation: str = "silu",
    scales: list[Tensor] | None = None,
    residual: Tensor | None = None,
    router_bias: Tensor | None = None,
    router_norm_weight: Tensor | None = None,
    shared_data: list[Tensor] | None = None,
    shared_types: list[int] | None = None,
    shared_gate: Tensor | None = None,
) -> Tensor:
    """A whole layer in few launches: the RMS norm of x, the router, moe_route and gguf_experts.

    `shared_data` has a shared expert's gate and up in turn, and its down. There is no derivative.
    """
    return torch.ops.opkiln.gguf_moe(
        x,
        norm_weight,
        epsilon,
        router,
        router_type,
        top_k,
        data,
        types,
        biases,
        activation,
        scales,
        residual,
        router_bias,
        router_norm_weight,
        shared_data,
        shared_types,
        shared_gate,
    )
