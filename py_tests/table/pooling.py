"""Max pooling and its derivative, with ATen as their reference."""

import torch
from torch.nn import functional

from py_tests.table.elementwise import assert_rounded
from py_tests.table.row import FLOATS, Operator, assert_same

WINDOW = ("kernel_h", "kernel_w", "stride_h", "stride_w", "pad_h", "pad_w")


def pooled(input, **window):
    kernel, stride, pad = ([window[key] for key in WINDOW[i : i + 2]] for i in (0, 2, 4))
    # ATen takes no empty channels, and its channels-last kernels mark a window of -inf otherwise.
    planes = input.flatten(0, -3).unsqueeze(1).contiguous()
    output, indices = functional.max_pool2d(planes, kernel, stride, pad, return_indices=True)
    shape = (*input.shape[:-2], *output.shape[-2:])
    return output.view(shape), indices.view(shape).int()


def check_forward(result, input, **window):
    assert_same(result, pooled(input, **window))


def check_backward(result, grad_output, indices, height, width, **window):
    assert (result.shape, result.dtype) == ((*indices.shape[:-2], height, width), grad_output.dtype)

    def scattered(values):
        zeros = values.new_zeros(*indices.shape[:-2], height * width)
        return zeros.scatter_add(-1, indices.flatten(-2).long(), values.flatten(-2)).view(
            result.shape
        )

    assert_rounded(result, scattered(grad_output.double()), scattered(grad_output.double().abs()))


def forward_arguments(make, shape, window, channels_last=False):
    input = make.normal(*shape)
    if channels_last:
        input = input.movedim(-3, -1).contiguous().movedim(-1, -3)
    return {"input": input} | dict(zip(WINDOW, window, strict=True))


def backward_arguments(make, shape, window, channels_last=False):
    arguments = forward_arguments(make, shape, window)
    _, indices = pooled(**arguments)
    del arguments["input"]
    tensors = {"grad_output": make.normal(*indices.shape), "indices": indices}
    if channels_last:
        tensors = {k: t.movedim(-3, -1).contiguous().movedim(-1, -3) for k, t in tensors.items()}
    return tensors | {"height": shape[-2], "width": shape[-1]} | arguments


def _row(name, arguments, check, derivatives):
    first = "input" if derivatives else "grad_output"

    def variants(make):
        yield arguments(make, (3, 1, 1), (2, 2, 1, 1, 1, 1))
        yield arguments(make, (2, 3, 9, 16), (2, 2, 2, 2, 0, 0))
        yield arguments(make, (5, 11, 7), (4, 2, 1, 3, 2, 0), channels_last=True)
        yield arguments(make, (2, 16, 7, 9), (3, 3, 2, 2, 1, 1), channels_last=True)

    def invalid(make):
        yield {first: make.integers(4, 6, 5, 8)}, f"{first} must be float16, .* but is int64"
        yield {first: make.normal(5, 8)}, rf"{first} must be \[batch, channels, height, width\]"
        yield {"stride_w": 0}, "stride_w must be from 1 to 268435456, but is 0"
        yield {"kernel_h": 2**40}, "kernel_h must be from 1 to 268435456"
        yield {"pad_h": 2}, "pad_h must be from 0 to 1, but is 2"
        yield {"kernel_w": 11}, "width must be at least 9 to hold a window, but is 8"
        if derivatives:
            yield {first: make.normal(1).expand(1, 1, 2**16, 2**15)}, r"fewer than 2\^31 places"
        else:
            yield {"indices": make.integers(4, 6, 6, 4)}, "indices must be int32, but is int64"
            yield {"height": 9}, r"grad_output must have the pooled shape \[4, 6, 5, 4\]"

    return Operator(
        name,
        lambda make, *sizes: arguments(make, (*sizes, 11, 8), (3, 3, 2, 2, 1, 1)),
        check,
        invalid,
        variants,
        (*FLOATS, torch.float64),
        derivatives,
    )


ROWS = [
    _row("max_pool2d_forward", forward_arguments, check_forward, 1),
    _row("max_pool2d_backward", backward_arguments, check_backward, 0),
]
