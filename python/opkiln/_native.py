"""The C++ runtime's classes, which `runtime/bindings` defines."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class GgufError(ValueError):
    """A file or a tensor cannot be used. The message names both."""


@functools.cache
def native(name: str) -> Any:
    return getattr(torch.classes.opkiln, name)


@contextmanager
def reading() -> Iterator[None]:
    """For a call that reads a file."""
    try:
        yield
    except ValueError as error:
        raise GgufError(str(error)) from None
