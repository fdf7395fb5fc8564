"""With labels, the loss comes from `gguf_cross_entropy`, and logits only if they are read."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import Identity, Linear, functional
from transformers.loss.loss_utils import ForCausalLMLoss

from opkiln.gguf import gguf_cross_entropy, gguf_linear
from opkiln.hf.deferred import DeferredTensor
from opkiln.hf.overrides import autocast_dtype, is_plain
from opkiln.hf.tensor import GgufTensor


class _Forward(partial[Any]):
    """`generate` and the trainers choose their arguments by the signature."""

    @property
    def __signature__(self) -> inspect.Signature:
        model = self.args[0]
        return inspect.signature(type(model).forward.__get__(model))


def fuse_loss(model: Any) -> None:
    model.forward = _Forward(_forward, model)


def _has_plain_head(model: Any) -> bool:
    head = model.lm_head
    return (
        type(head) is Linear
        and is_plain(head)
        and head.bias is None
        and type(head.weight) is GgufTensor
        and len(head.weight.inner_tensors()) == 1
        and model.loss_function is ForCausalLMLoss
    )


def _forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    forward = type(model).forward
    if kwargs.get("labels") is None or torch.compiler.is_compiling() or not _has_plain_head(model):
        return forward(model, *args, **kwargs)
    weight = model.lm_head.weight
    blocks, ggml_type = weight.lasting_blocks(), weight.form.types[0]
    softcap = getattr(model.config, "final_logit_softcapping", None) or 0.0

    # The family's own forward runs on a stand-in whose "logits" are the head's input.
    headless = object.__new__(type(model))
    vars(headless).update(
        vars(model),
        _modules=model._modules | {"lm_head": Identity()},
        _loss_function=partial(_loss, blocks, ggml_type, softcap),
    )
    if softcap:
        headless.config = copy.copy(model.config)
        headless.config.final_logit_softcapping = None
    output = forward(headless, *args, **kwargs)

    hidden = output[1]
    head = partial(_logits, blocks, ggml_type, softcap)
    logits = _DeferredLogits.apply(hidden.to(autocast_dtype(hidden)), head, len(blocks))
    if isinstance(output, tuple):
        return (output[0], logits, *output[2:])
    output.logits = logits
    return output


def _loss(
    blocks: Tensor,
    ggml_type: int,
    softcap: float,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """With the arguments of transformers' `ForCausalLMLoss`."""
    hidden = logits.flatten(0, -2).to(autocast_dtype(logits))
    if shift_labels is None:
        shift_labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.flatten().to(hidden.device)
    losses = gguf_cross_entropy(hidden, blocks, ggml_type, targets, ignore_index, softcap)
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    # With no label the loss is NaN, as torch's is, and its gradient 0.
    kept = losses.masked_fill(targets == ignore_index, 0)
    return kept.sum() / (count.to(hidden.device) if isinstance(count, Tensor) else count)


def _logits(blocks: Tensor, ggml_type: int, softcap: float, hidden: Tensor) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        logits = gguf_linear(hidden, blocks, ggml_type)
        return (logits / softcap).tanh() * softcap if softcap else logits


class _DeferredLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Callable[[Tensor], Tensor], classes: int) -> Tensor:
        ctx.save_for_backward(hidden)
        ctx.set_materialize_grads(False)
        ctx.head = head
        shape = (*hidden.shape[:-1], classes)
        return DeferredTensor(shape, hidden.dtype, hidden.device, partial(head, hidden.detach()))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        hidden = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(ctx.head(hidden), hidden, grad)[0], None, None
