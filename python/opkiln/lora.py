"""LoRA updates beside a frozen layer, for inference."""

import torch
from torch import Tensor


def lora_add(
    y: Tensor,
    x: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    ids: Tensor | None = None,
    norm_weight: Tensor | None = None,
    epsilon: float = 1e-6,
    gated: bool = False,
) -> Tensor:
    """y + x @ a[i].T @ b[i].T, where i is each token's entry in `ids`, and -1 adds nothing."""
    return torch.ops.opkiln.lora_add(y, x, a, b, ids, norm_weight, epsilon, gated)
