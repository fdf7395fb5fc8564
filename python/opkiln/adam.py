"""Adam and AdamW, in place. The moments are float32 or of the parameters' dtype."""

import torch
from torch import Tensor


def adam_update(
    params: Tensor,
    grads: Tensor,
    m: Tensor,
    v: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    step: int,
) -> None:
    """One step, counted from 1, with the decay added to the gradient."""
    torch.ops.opkiln.adam_update(
        params, grads, m, v, lr, beta1, beta2, epsilon, weight_decay, step=step
    )


def adam_update_tensor(
    params: Tensor,
    grads: Tensor,
    m: Tensor,
    v: Tensor,
    lr: Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    step: Tensor,
) -> None:
    """adam_update for compiled code and CUDA graphs, which follow lr and step."""
    torch.ops.opkiln.adam_update(
        params, grads, m, v, lr, beta1, beta2, epsilon, weight_decay, step=step
    )


def adamw_update(
    params: Tensor,
    grads: Tensor,
    m: Tensor,
    v: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    step: int,
) -> None:
    """One step, counted from 1, with the decay applied to the parameters."""
    torch.ops.opkiln.adamw_update(
        params, grads, m, v, lr, beta1, beta2, epsilon, weight_decay, step=step
    )


def adamw_update_tensor(
    params: Tensor,
    grads: Tensor,
    m: Tensor,
    v: Tensor,
    lr: Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    step: Tensor,
) -> None:
    """adamw_update for compiled code and CUDA graphs, which follow lr and step."""
    torch.ops.opkiln.adamw_update(
        params, grads, m, v, lr, beta1, beta2, epsilon, weight_decay, step=step
    )


def adam_update_many(
    params: list[Tensor],
    grads: list[Tensor],
    m: list[Tensor],
    v: list[Tensor],
    steps: list[Tensor],
    lr: Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    decoupled: bool = False,
    maximize: bool = False,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    rounding_seed: int | None = None,
) -> None:
    """One step of Adam, or of AdamW if decoupled, for many tensors of one device.

    steps are float32 counts of the steps taken so far, which the call advances. Gradients are
    divided by grad_scale, and nothing changes unless found_inf is 0. With a rounding_seed, what is
    stored as bfloat16 is rounded stochastically.
    """
    torch.ops.opkiln.adam_update_many(
        params,
        grads,
        m,
        v,
        steps,
        lr,
        beta1,
        beta2,
        epsilon,
        weight_decay=weight_decay,
        decoupled=decoupled,
        maximize=maximize,
        grad_scale=grad_scale,
        found_inf=found_inf,
        rounding_seed=rounding_seed,
    )
