"""The gated delta net's two recurrences, for inference.

Both update rows of the float32 pool `state`. Sequence i starts from row `initial_slots[i]` (by
default `slots[i]`; -1 is zeros) and ends in row `slots[i]` (-1 is padding). With `checkpoints[i]`
of (slot, n), that slot also gets its state after n tokens. Inputs are [batch, length, ...], or
[tokens, ...] with `cu_seqlens`.
"""

import torch
from torch import Tensor


def causal_conv1d(
    state: Tensor,
    x: Tensor,
    weight: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor | None = None,
    initial_slots: Tensor | None = None,
    checkpoints: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str = "silu",
) -> Tensor:
    """A depthwise convolution with `weight` [channels, width], and then "silu" or "none".

    `state` is [slots, width - 1, channels], the last inputs.
    """
    return torch.ops.opkiln.causal_conv1d(
        state, x, weight, slots, cu_seqlens, initial_slots, checkpoints, bias, activation
    )


def gated_delta_rule(
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor | None = None,
    initial_slots: Tensor | None = None,
    checkpoints: Tensor | None = None,
    scale: float | None = None,
    tiled: bool = False,
    l2_norm: bool = False,
    a: Tensor | None = None,
    dt_bias: Tensor | None = None,
    z: Tensor | None = None,
    norm_weight: Tensor | None = None,
    epsilon: float = 1e-6,
) -> Tensor:
    """For each token and value head: S *= exp(g); S += beta * outer(v - S @ k, k); scale * S @ q.

    `state` is [slots, value_heads, value_dim, key_dim]. With `a` and `dt_bias`, g is
    a * softplus(g + dt_bias) and beta goes through a sigmoid. With `z` and `norm_weight`, each
    head's result goes through an RMS norm and is multiplied by silu(z).
    """
    return torch.ops.opkiln.gated_delta_rule(
        state,
        q,
        k,
        v,
        g,
        beta,
        slots,
        cu_seqlens,
        initial_slots,
        checkpoints,
        scale,
        tiled,
        l2_norm,
        a,
        dt_bias,
        z,
        norm_weight,
        epsilon,
    )
