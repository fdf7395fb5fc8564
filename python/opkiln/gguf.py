"""Operators on the blocks of a GGUF file.

`data` is uint8 [..., rows, bytes_per_row], exactly as the file has it, and `type` is ggml's id.
A `scale` is a frozen float32 factor for each row of the weight.
"""

import torch
from torch import Tensor

_Q4_K_BYTES = 144


def gguf_dequantize(data: Tensor, type: int, dtype: torch.dtype) -> Tensor:
    """The exact values, rounded once if `dtype` has 16 bits."""
    return torch.ops.opkiln.gguf_dequantize(data, type, dtype)


def gguf_linear(
    x: Tensor,
    data: Tensor,
    type: int,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """x @ W.T + bias + residual, where the bias is a row or has the result's shape.

    It is differentiable in x, bias and residual, and casts them under autocast.
    """
    return torch.ops.opkiln.gguf_linear(x, data, type, bias, scale, residual)


def gguf_gated_linear(
    x: Tensor,
    data: Tensor,
    type: int,
    bias: Tensor | None = None,
    activation: str = "silu",
    scale: Tensor | None = None,
) -> Tensor:
    """activation(x @ gate.T) * (x @ up.T), where `data` and `bias` have gate and up in turn.

    The activation is "silu", "gelu_tanh" or "clamped_swiglu".
    """
    return torch.ops.opkiln.gguf_gated_linear(x, data, type, bias, activation, scale)


def gguf_normed_linear(
    x: Tensor,
    norm_weight: Tensor,
    epsilon: float,
    data: list[Tensor],
    types: list[int],
    biases: list[Tensor] | None = None,
    gated: bool = False,
    activation: str = "silu",
    scales: list[Tensor] | None = None,
) -> Tensor:
    """`gguf_linear` of `rms_norm(x, norm_weight, epsilon)` with each part of `data`, side by side.

    With `gated` it is `gguf_gated_linear`, and there is one part.
    """
    return torch.ops.opkiln.gguf_normed_linear(
        x, norm_weight, epsilon, data, types, biases, gated, activation, scales
    )


def gguf_linear_backward(
    grad_output: Tensor, data: Tensor, type: int, scale: Tensor | None = None
) -> Tensor:
    """grad_output @ W."""
    return torch.ops.opkiln.gguf_linear_backward(grad_output, data, type, scale)


def gguf_cross_entropy(
    x: Tensor,
    data: Tensor,
    type: int,
    labels: Tensor,
    ignore_index: int = -100,
    softcap: float = 0.0,
) -> Tensor:
    """Each token's loss for the logits x @ W.T, which never exist whole."""
    return torch.ops.opkiln.gguf_cross_entropy(x, data, type, labels, ignore_index, softcap)


def gguf_embedding(ids: Tensor, data: Tensor, type: int, dtype: torch.dtype) -> Tensor:
    """The rows that `ids` names. An id out of range gives a row of NaN."""
    return torch.ops.opkiln.gguf_embedding(ids, data, type, dtype)


def dequant_gguf_q4k(packed: Tensor, scales: Tensor, mins: Tensor) -> Tensor:
    """[blocks, 32] in float16, from the split form that `split_q4k` makes."""
    return torch.ops.opkiln.dequant_gguf_q4k(packed, scales, mins)


def dequant_gguf_q4k_batched(packed: Tensor, scales: Tensor, mins: Tensor, feat_len: int) -> Tensor:
    """[batch, seq, feat_len] in float16, from the split form with ceil(feat_len / 32) blocks."""
    return torch.ops.opkiln.dequant_gguf_q4k_batched(packed, scales, mins, feat_len)


def split_q4k(data: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Turns rows of a file's Q4_K blocks into `packed` [..., n, 16], `scales` and `mins` [..., n].

    n counts a row's groups of 32 values. Their scales and mins are multiplied out and rounded to
    float16, so the values are close to the file's, not equal to them.
    """
    if data.dtype != torch.uint8 or data.dim() == 0 or data.shape[-1] % _Q4_K_BYTES != 0:
        raise ValueError(
            f"split_q4k: data must be uint8 rows of whole {_Q4_K_BYTES}-byte blocks,"
            f" but is {data.dtype} of shape {list(data.shape)}"
        )
    blocks = data.unflatten(-1, (data.shape[-1] // _Q4_K_BYTES, _Q4_K_BYTES))
    units = blocks[..., :4].clone(memory_format=torch.contiguous_format).view(torch.float16)

    def per_group(which: int) -> Tensor:
        own = blocks[..., 4 + 4 * which : 8 + 4 * which]
        later = (blocks[..., 12:16] >> 4 * which & 15) | (own >> 6 << 4)
        multiples = torch.cat([own & 63, later], dim=-1)
        return (units[..., which, None].float() * multiples).half().flatten(-2)

    # Each 32 bytes hold two groups. A group's halves become the two nibbles of 16 bytes.
    nibbles = blocks[..., 16:].unflatten(-1, (4, 2, 16))
    quants = torch.stack([nibbles & 15, nibbles >> 4], dim=-3)
    packed = quants[..., 0, :] | quants[..., 1, :] << 4
    return packed.flatten(-4, -2), per_group(0), per_group(1)
