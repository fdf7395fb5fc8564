"""The delta rule of a model that is being tuned, where flash-linear-attention is not installed.

Its result is opkiln's, and its gradient that of transformers' own function. That one's float32
intermediates take over half a megabyte for each token of Qwen 3.5 27B, so it runs in segments.
Each layer's mixer, of either kind, is also recomputed apart from its MLP.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint
from transformers import Cache

from opkiln.hf.overrides import with_helper
from opkiln.linear_attention import gated_delta_rule

# Longer segments take more memory, and fewer launches. So do longer chunks within them.
SEGMENT_TOKENS = 256
_CHUNK_TOKENS = 128


def segment_delta_rule(body: Any) -> None:
    if not any(hasattr(layer, "linear_attn") for layer in body.layers) or find_spec("fla"):
        return
    for layer in body.layers:
        if hasattr(layer, "linear_attn"):
            layer.linear_attn.forward = partial(_mix, layer.linear_attn)
        else:
            layer.self_attn.forward = partial(_apart, layer.self_attn, layer.self_attn.forward)


def _is_tuned() -> bool:
    return not torch.compiler.is_compiling() and torch.is_grad_enabled()


def _apart(mixer: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """So that a mixer's activations and the MLP's do not exist together."""
    has_cache = any(isinstance(each, Cache) for each in (*args, *kwargs.values()))
    if has_cache or not (mixer.training and _is_tuned()):
        return forward(*args, **kwargs)
    if not args:  # A checkpoint finds the device and its random state by a positional tensor.
        args = (kwargs.pop("hidden_states"),)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _mix(mixer: Any, *args: Any, **kwargs: Any) -> Any:
    forward = type(mixer).forward
    if _is_tuned():
        forward = with_helper(forward, "torch_chunk_gated_delta_rule", _delta_rule)
    return _apart(mixer, partial(forward, mixer), *args, **kwargs)


def _delta_rule(
    original: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, **options: Any
) -> Any:
    g, beta, first = options["g"].float(), options["beta"].float(), options.get("initial_state")
    is_usual = options.get("use_qk_l2norm_in_kernel") and options.get("cu_seqlens") is None
    if not (v.requires_grad and is_usual) or first is not None or v.itemsize > 4:
        return original(q, k, v, **options)
    result, state = _DeltaRule.apply(original, q, k, v, g, beta)
    return result, state if options.get("output_final_state") else None


def _segments(inputs: Any) -> list[Any]:
    return list(zip(*(each.split(SEGMENT_TOKENS, 1) for each in inputs), strict=True))


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, original: Callable[..., Any], *inputs: Tensor) -> tuple[Tensor, Tensor]:
        (batch, _, heads, size), segments = inputs[2].shape, _segments(inputs)
        # Each segment goes from one row of states to the next.
        shape = (len(segments) + 1, batch, heads, size, inputs[1].shape[-1])
        states = inputs[2].new_zeros(shape, dtype=torch.float32)
        slots = torch.arange(len(states) * batch, device=states.device).view(-1, batch)
        rows = states.flatten(0, 1)
        results = [
            gated_delta_rule(rows, q, k, v, g, beta, slots[i + 1], None, slots[i], l2_norm=True)
            for i, (q, k, v, g, beta) in enumerate(segments)
        ]
        ctx.original = original
        ctx.save_for_backward(states.mT, *inputs)
        return torch.cat(results, 1), states[-1].mT.clone(memory_format=torch.contiguous_format)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_state: Tensor) -> tuple[Tensor | None, ...]:
        states, *inputs = ctx.saved_tensors
        options = {
            "chunk_size": _CHUNK_TOKENS,
            "output_final_state": True,
            "use_qk_l2norm_in_kernel": True,
        }
        pieces = []
        for place, (own, *segment) in reversed(list(enumerate(_segments([grad, *inputs])))):
            state, *leaves = (each.detach().requires_grad_() for each in (states[place], *segment))
            with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
                results = ctx.original(*leaves, initial_state=state, **options)
            grad_state, *piece = torch.autograd.grad(results, [state, *leaves], [own, grad_state])
            pieces.append(piece)
        return None, *(torch.cat(each[::-1], 1) for each in zip(*pieces, strict=True))
