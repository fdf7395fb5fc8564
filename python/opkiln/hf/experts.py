"""The forward of transformers' experts, on weights that stay packed."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from opkiln.hf.tensor import is_frozen_and_packed
from opkiln.moe import gguf_experts

IMPLEMENTATION = "opkiln"
_ACTIVATIONS = {"gpt_oss": "clamped_swiglu", "gemma4_text": "gelu_tanh"}


def _forward(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    both, down = experts.gate_up_proj, experts.down_proj
    # PEFT adds a LoRA on experts to their weights, which are then dense for the call.
    if not (is_frozen_and_packed(both) and is_frozen_and_packed(down)):
        return ALL_EXPERTS_FUNCTIONS["grouped_mm"](experts, x, ids, weights)
    data, types, scales = zip(*both.parts(), *down.parts(), strict=True)
    biases = factors = None
    if experts.has_bias:
        in_turn = experts.gate_up_proj_bias
        biases = [
            bias.to(x.dtype)
            for bias in (in_turn[:, 0::2], in_turn[:, 1::2], experts.down_proj_bias)
        ]
    if any(scale is not None for scale in scales):
        factors = [
            blocks.new_ones(blocks.shape[:2], dtype=torch.float32) if scale is None else scale
            for blocks, scale in zip(data, scales, strict=True)
        ]
    activation = _ACTIVATIONS.get(experts.config.model_type, "silu")
    return gguf_experts(
        x, ids, weights.float(), list(data), list(types), biases, activation, factors
    )


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _forward)
