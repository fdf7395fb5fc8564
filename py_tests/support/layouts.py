"""Views that hold a tensor's values in another layout, with poison around them."""

import torch


def _poisoned(tensor, *shape):
    return tensor.new_full(shape, torch.nan if tensor.is_floating_point() else -1)


def misaligned(tensor):
    return _poisoned(tensor, tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def spread(tensor):
    return _poisoned(tensor, *tensor.shape, 2)[..., 1].copy_(tensor)


def padded(tensor):
    return _poisoned(tensor, *tensor.shape[:-1], tensor.shape[-1] + 3)[..., 2:-1].copy_(tensor)


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def broadcast(tensor):
    return tensor[:1].expand(tensor.shape)


LAYOUTS = (misaligned, spread, padded, transposed, broadcast)


def inside_poison(data, offset, gap):
    rows, size = data.shape
    buffer = data.new_full((offset + rows * (size + gap) - gap,), 0xFF)
    return buffer.as_strided(data.shape, (size + gap, 1), offset).copy_(data)
