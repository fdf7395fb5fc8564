"""What a row of the operator table holds."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import opkiln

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
    name: str  # with the overload, if any, after a dot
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
    # For operands that take only some of support/layouts.py's layouts, the names of those.
    layouts: dict = field(default_factory=dict)
    # Operands whose gradient ends in torch's own operators, which Inductor rounds differently.
    finished_by_torch: tuple = ()

    @property
    def base_name(self):
        return self.name.partition(".")[0]

    @property
    def op(self):
        overload = self.name.partition(".")[2] or "default"
        return getattr(getattr(torch.ops.opkiln, self.base_name), overload)

    @property
    def function(self):
        return getattr(opkiln, self.name.replace(".", "_"))

    @property
    def written(self):
        return [argument.name for argument in self.op._schema.arguments if argument.is_write]

    def takes(self, name, layout):
        return name not in self.layouts or layout.__name__ in self.layouts[name]

    def samples(self, make):
        sizes = ((1, 1), (3, 7), (0, 5), (4, 0), (5, 4099), (2, 32768))
        return [*(self.sample(make, *size) for size in sizes), *self.variants(make)]

    def run(self, arguments, function=None):
        """Calls the operator, or a stand-in, from the same random state every time.

        An in-place operator gets copies to write to, and those come first in its result.
        """
        if self.is_random:
            torch.manual_seed(1)
        copies = {name: tree_map_only(torch.Tensor, twin, arguments[name]) for name in self.written}
        result = (function or self.op)(**arguments | copies)
        return (*copies.values(), *filter(torch.is_tensor, [result])) if copies else result


def twin(tensor):
    """A copy with the same strides and offset."""
    storage = tensor.new_empty(tensor.untyped_storage().nbytes() // tensor.itemsize)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(tensor)


class WithLists(dict):
    """Arguments in which a tensor of a list can be read and replaced as, say, "params_0"."""

    def __missing__(self, key):
        name, _, place = key.rpartition("_")
        return self[name][int(place)]

    def __or__(self, changes):
        merged = WithLists(self)
        for key, value in changes.items():
            name, _, place = key.rpartition("_")
            if place.isdigit():
                merged[name] = list(merged[name])
                merged[name][int(place)] = value
            else:
                merged[key] = value
        return merged


def tensors_of(arguments):
    flat = {}
    for name, value in arguments.items():
        is_list = isinstance(value, list)
        flat |= {f"{name}_{i}": item for i, item in enumerate(value)} if is_list else {name: value}
    return {name: value for name, value in flat.items() if isinstance(value, torch.Tensor)}


def first_of(result):
    return tree_leaves(result)[0]


def floats_of(arguments):
    """All but the scales of packed weights, which are frozen."""
    return {
        name: t
        for name, t in tensors_of(arguments).items()
        if t.is_floating_point() and name != "scale" and not name.startswith("scales_")
    }


def assert_same(actual, expected):
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
