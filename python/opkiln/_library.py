"""Finds and loads libopkiln.so."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch

from opkiln import _inductor

_FOLDER = Path(__file__).resolve().parent / "lib"
_REBUILD = "rebuild opkiln from its source, with: pip install --no-build-isolation ."


@dataclass(frozen=True)
class Build:
    """What the library was built for."""

    version: str
    torch: str
    """The minor version, such as "2.11"."""
    architectures: tuple[str, ...]
    """CUDA architectures, such as "90a". Empty in a CPU-only build."""


def library_path() -> str:
    """Returns the path of libopkiln.so, for `torch.ops.load_library` or a linker."""
    return str(_FOLDER / "libopkiln.so")


def _load() -> Build:
    if not Path(library_path()).exists():
        raise ImportError(f"{library_path()} is missing. In a checkout, run ./dev build first.")
    record = json.loads((_FOLDER / "opkiln-build.json").read_text())
    build = Build(record["version"], record["torch"], tuple(record["architectures"].split()))

    # Checked first, because the loader's own complaint would be about a mangled symbol.
    if torch.__version__.split(".")[:2] != build.torch.split("."):
        raise ImportError(
            f"opkiln was built for torch {build.torch}, but torch {torch.__version__} is installed."
            f" Either run: pip install 'torch=={build.torch}.*'. Or {_REBUILD}"
        )
    if build.architectures and torch.version.cuda is None:
        raise ImportError(
            "opkiln was built with CUDA, but this torch is a CPU build."
            f" Either install a CUDA build of torch, or {_REBUILD}"
        )
    torch.ops.load_library(library_path())
    _inductor.register()
    return build


BUILD = _load()
