"""A request's settings, from the options, then the model's file, then our defaults."""

import argparse
import math
from typing import Any, NamedTuple

from opkiln.gguf_file import GgufFile


class _Setting(NamedTuple):
    default: float
    meaning: str
    key: str | None = None
    """Of `general.sampling` in a file."""


_SETTINGS = {
    "temperature": _Setting(0.8, "0 is greedy", "temp"),
    "top_k": _Setting(50, "0 is off", "top_k"),
    "top_p": _Setting(0.95, "1 is off", "top_p"),
    "min_p": _Setting(0.0, "0 is off", "min_p"),
    "repetition_penalty": _Setting(1.0, "1 is off", "penalty_repeat"),
    "presence_penalty": _Setting(0.0, "0 is off"),
    "frequency_penalty": _Setting(0.0, "0 is off"),
}
# The engine's sampler gives each number a meaning, but one out of range is a user's mistake.
_RANGES = {
    "top_p": (0, 1, "a share from 0 to 1"),
    "min_p": (0, 1, "a share from 0 to 1"),
    "temperature": (0, 1e30, "0 or more"),
    "repetition_penalty": (1e-6, 1e6, "positive"),
    "max_tokens": (1, math.inf, "at least 1"),
}


def _flag(name: str) -> str:
    return "--tokens" if name == "max_tokens" else f"--{name.replace('_', '-')}"


def add_options(command: argparse.ArgumentParser, max_tokens: int | None) -> None:
    command.add_argument(
        "--tokens",
        dest="max_tokens",
        type=int,
        default=max_tokens or 2**30,
        help=f"the most to generate (default: {max_tokens or 'as the context allows'})",
    )
    for name, (default, meaning, key) in _SETTINGS.items():
        source = "the file's, or " if key else ""
        command.add_argument(
            _flag(name), type=type(default), help=f"{meaning} (default: {source}{default})"
        )
    command.add_argument("--stop", action="append", metavar="TEXT", help="ends a reply before it")
    command.add_argument("--seed", type=int, help="repeats a run")


def check_range(name: str, value: Any, label: str) -> None:
    if name in _RANGES and isinstance(value, int | float):
        low, high, rule = _RANGES[name]
        if not low <= value <= high:
            raise ValueError(f"{label} must be {rule}, but is {value:g}")


def check_options(options: argparse.Namespace) -> None:
    for name in _RANGES:
        check_range(name, getattr(options, name), _flag(name))


def resolve(options: argparse.Namespace, file: GgufFile) -> dict[str, Any]:
    """As the fields of a Request."""
    values = {name: getattr(options, name) for name in ("max_tokens", "seed", "stop")}
    for name, (default, _, key) in _SETTINGS.items():
        values[name] = getattr(options, name)
        if values[name] is None:
            label = f"general.sampling.{key}"
            stated = file.metadata(label, default) if key else default
            if not isinstance(stated, int | float):
                raise ValueError(f"{file.path} must have a number for {label}; pass {_flag(name)}")
            check_range(name, stated, f"{label} of {file.path}")
            values[name] = type(default)(stated)
    return values
