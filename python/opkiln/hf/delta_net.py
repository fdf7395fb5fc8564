"""Keeps the backward pass of transformers' own delta rule within a fixed size.

Its float32 intermediates take about a megabyte for each token of Qwen 3.5 27B. So it runs in
segments, each of which is computed again for its gradient. flash-linear-attention needs none.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from opkiln.hf.overrides import with_helper

# Shorter ones would save little, and each costs the host about a hundred launches.
SEGMENT_TOKENS = 256


def segment_delta_rule(body: Any) -> None:
    for layer in body.layers:
        if hasattr(layer, "linear_attn") and find_spec("fla") is None:
            layer.linear_attn.forward = partial(_mix, layer.linear_attn)


def _mix(mixer: Any, *args: Any, **kwargs: Any) -> Any:
    forward = type(mixer).forward
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        forward = with_helper(forward, "torch_chunk_gated_delta_rule", _in_segments)
    return forward(mixer, *args, **kwargs)


def _in_segments(
    original: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    def run(state: Tensor | None, *inputs: Tensor) -> Any:
        return original(*inputs, initial_state=state, output_final_state=True, **options)

    # A cache writes its next state over the one that it gave.
    state, results = None if initial_state is None else initial_state.clone(), []
    for segment in zip(
        *(each.split(SEGMENT_TOKENS, 1) for each in (q, k, v, g, beta)), strict=True
    ):
        result, state = checkpoint(
            run, state, *segment, use_reentrant=False, preserve_rng_state=False
        )
        results.append(result)
    return torch.cat(results, 1), state if output_final_state else None
