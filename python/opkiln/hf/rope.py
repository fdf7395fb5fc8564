"""transformers' rotary embedding as one launch for Q and one for K."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opkiln.hf.overrides import with_helper
from opkiln.rotary import rope


def fuse_rope(body: Any) -> None:
    body.rotary_emb.register_forward_hook(_note_angles, with_kwargs=True)
    for layer in body.layers:
        if hasattr(layer, "self_attn"):
            layer.self_attn.forward = partial(_attend, layer.self_attn)


def _note_angles(embedding: Any, args: Any, kwargs: Any, result: tuple[Tensor, Tensor]) -> None:
    """Attention is given cosines and sines alone, so the cosines carry what they were made of."""
    if torch.compiler.is_compiling():
        return
    given = dict(zip(("x", "position_ids", "layer_type"), args, strict=False)) | kwargs
    prefix = f"{given['layer_type']}_" if given.get("layer_type") else ""
    positions, cos = given["position_ids"], result[0]
    if positions.dim() == 3 and (len(positions) == 1 or positions.stride(0) == 0):
        positions = positions[0]  # Qwen 3.5 has three axes, which for text are one.
    frequencies = getattr(embedding, f"{prefix}inv_freq")
    if (
        positions.dim() == 2
        and positions.dtype in (torch.int32, torch.int64)
        and getattr(embedding, f"{prefix}attention_scaling") == 1
    ):
        cos.angles = positions, frequencies.to(cos.device, torch.float32)  # type: ignore[attr-defined]


def _attend(attention: Any, *args: Any, **kwargs: Any) -> Any:
    forward = type(attention).forward
    if not torch.compiler.is_compiling():  # Inductor fuses the rotation itself.
        forward = with_helper(forward, "apply_rotary_pos_emb", _rotate)
    return forward(attention, *args, **kwargs)


def _rotate(original: Callable[..., Any], *tensors: Tensor, unsqueeze_dim: int = 1) -> Any:
    """For Q and K, or in Gemma 4 for one of them."""
    *heads, cos, _ = tensors
    if not hasattr(cos, "angles"):
        return original(*tensors, unsqueeze_dim=unsqueeze_dim)
    positions, frequencies = cos.angles
    results = []
    for each in heads:
        by_token = each.transpose(unsqueeze_dim, 2)
        turned = rope(by_token, positions.expand(by_token.shape[:2]), frequencies)
        results.append(turned.transpose(unsqueeze_dim, 2))
    return results if len(results) > 1 else results[0]
