"""What a row of the operator table holds."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Make:
    """Makes tensors of one dtype on one device, with the same values on every device."""

    device: str
    dtype: torch.dtype = torch.float32

    def normal(self, *shape, scale=1.0):
        return (scale * torch.randn(shape)).to(self.device, self.dtype)

    def uniform(self, *shape, low=0.0, high=1.0):
        return (low + (high - low) * torch.rand(shape)).to(self.device, self.dtype)

    def integers(self, *shape, low=0, high=2**62):
        return torch.randint(low, high, shape).to(self.device)

    def as_dtype(self, dtype):
        return Make(self.device, dtype)


@dataclass(frozen=True)
class Operator:
    name: str
    # (make, rows, columns) -> the arguments by name, for any two sizes.
    sample: Callable
    # (result, **arguments) raises unless the result agrees with an independent reference.
    check: Callable
    # make -> pairs of (arguments to replace in a 4 x 6 sample, what the error must say).
    invalid: Callable
    # make -> further sets of arguments, for options that `sample` does not use.
    variants: Callable = lambda make: ()
    dtypes: tuple = FLOATS
    derivatives: int = 0
    is_random: bool = False
    # Whether a strided operand leaves every bit of the result as it was.
    ignores_layout: bool = True

    @property
    def op(self):
        return getattr(torch.ops.opkiln, self.name).default

    def samples(self, make):
        sizes = ((1, 1), (3, 7), (0, 5), (4, 0), (5, 4099), (2, 32768))
        return [*(self.sample(make, *size) for size in sizes), *self.variants(make)]

    def run(self, arguments, function=None):
        """Calls the operator, or a stand-in, from the same random state every time."""
        if self.is_random:
            torch.manual_seed(1)
        return (function or self.op)(**arguments)


def tensors_of(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


def floats_of(arguments):
    return {name: t for name, t in tensors_of(arguments).items() if t.is_floating_point()}


def assert_same(actual, expected):
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
