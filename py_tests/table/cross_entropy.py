"""The loss of a packed head, beside torch's on float64 logits."""

import torch

from py_tests.support.gguf_reference import Type, product_and_bound, random_weight, values_of
from py_tests.table.row import FLOATS, Operator


def exact_losses(logits, labels, ignore_index=-100, softcap=0.0):
    if softcap:
        logits = softcap * (logits / softcap).tanh()
    is_class = (labels >= 0) & (labels < logits.shape[-1])
    losses = -logits.log_softmax(-1).gather(-1, (labels * is_class).long()[..., None])[..., 0]
    return losses.masked_fill(~is_class, torch.nan).masked_fill(labels == ignore_index, 0)


def weight_for(x, data, type):
    """CUDA rounds it, as a dense layer would have it."""
    return values_of(data, type).to(x.dtype if x.is_cuda else torch.float32)


def check_loss(result, x, data, type, labels, **options):
    wide = torch.promote_types(x.dtype, torch.float32)
    assert (result.dtype, result.shape) == (wide, labels.shape)
    logits, bound = product_and_bound(x, weight_for(x, data, type), dtype=wide)
    exact = exact_losses(logits, labels, **options)
    slack = 2 * bound.amax(-1) + 8 * torch.finfo(wide).eps * (1 + logits.abs().amax(-1) + exact)
    assert torch.equal(result.isnan(), exact.isnan())
    assert (((result - exact).abs() <= slack) | (result == exact) | exact.isnan()).all()


def loss_arguments(make, leading, classes, columns=64, type=Type.Q5_0):
    data = random_weight(type, classes, columns)
    size = values_of(data, type).square().mean().sqrt().item()
    x = make.normal(*leading, columns, scale=0.3 / size)
    return {
        "x": x,
        "data": data.to(make.device).clone(),
        "type": int(type),
        "labels": make.integers(*leading, high=classes),
    }


def _variants(make):
    yield loss_arguments(make, (2, 30), 100, 256, Type.Q6_K) | {"softcap": 2.0}
    yield loss_arguments(make, (), 5)
    yield loss_arguments(make, (9,), 3) | {"ignore_index": 1}


def _invalid(make):
    yield {"x": make.normal(2, 4, 32)}, "x must end in the 64 values of a Q5_0 row"
    yield {"labels": make.integers(5)}, "labels must have the leading dimensions of x"
    yield {"labels": make.normal(4)}, "labels must be int32 or int64"
    yield {"data": make.integers(0, 44).byte()}, r"data must have from 1 to 2\^25 rows, but has 0"
    yield {"softcap": -1.0}, "softcap must be finite and not negative"


ROWS = [
    Operator(
        "gguf_cross_entropy",
        lambda make, tokens, classes: loss_arguments(make, (2, tokens), classes + 2),
        check_loss,
        _invalid,
        _variants,
        dtypes=(*FLOATS, torch.float64),
        derivatives=1,
        finished_by_torch=("x",),
    )
]
