"""Maps a GGUF file into tensors and modules, with its weights left packed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkiln._hub import local_path
from opkiln._native import GgufError, native, reading
from opkiln.gguf import gguf_dequantize
from opkiln.nn import GgufEmbedding, GgufLinear

__all__ = ["Device", "GgufError", "GgufFile", "PackedTensor"]

Device = torch.device | str
_F32 = 0


class PackedTensor(NamedTuple):
    """The arguments that the operators take."""

    data: Tensor
    type: int


class GgufFile:
    """An open GGUF file. On the CPU its tensors are a private mapping, read as they are used.

    `path` is a file, the first part of a model, or a hub name such as "org/repo:Q4_K_M".
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path)
        with self.path.open("rb"), reading():  # Opening raises the fitting OSError.
            self._native = native("File").open(os.fsencode(self.path))
        with self._decoding("a name"):
            self._names = dict.fromkeys(self._native.names())
            self._keys: list[str] = self._native.keys()

    def __reduce__(self) -> tuple[Any, ...]:
        return GgufFile, (self.path,)

    def __iter__(self) -> Iterator[str]:
        """The tensors' names, in the file's order."""
        return iter(self._names)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def metadata(self, key: str, default: Any = None) -> Any:
        """A value of the header, such as "general.architecture"."""
        with self._decoding(key):
            value = self._native.value(key)
        return default if value is None else value

    def metadata_keys(self) -> list[str]:
        """The header's keys, in the file's order."""
        return list(self._keys)

    def shape(self, name: str) -> tuple[int, ...]:
        """The tensor's shape in values, in torch's order."""
        with reading():
            return tuple(self._native.type_and_shape(name)[1])

    def type_and_bytes(self, name: str) -> tuple[str, int]:
        """The name of the tensor's ggml type, and its size in the file."""
        with reading():
            return self._native.type_and_bytes(name)

    def packed(self, name: str, device: Device = "cpu") -> PackedTensor:
        """The tensor's bytes as uint8 [..., bytes_per_row], and its ggml type.

        One whose blocks run across its rows, as in some files of ComfyUI, comes as F32.
        """
        with reading():
            if not self._native.has_whole_rows(name):
                return PackedTensor(self._native.dense(name).view(torch.uint8).to(device), _F32)
            data, (type, _) = self._native.packed(name), self._native.type_and_shape(name)
        return PackedTensor(data.to(device), type)

    def dense(
        self, name: str, dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        """The tensor's values, as for a norm's weight."""
        return gguf_dequantize(*self.packed(name, device), dtype)

    def linear(self, name: str, device: Device = "cpu") -> GgufLinear:
        """The layer with the tensors `name`.weight and, if the file has them, .bias and .scale."""
        weight = self.packed(f"{name}.weight", device)
        bias, scale = (
            self.dense(f"{name}.{part}", device=device) if f"{name}.{part}" in self else None
            for part in ("bias", "scale")
        )
        with self._blaming(f"{name}.weight"):
            return GgufLinear(*weight, bias, scale)

    def embedding(
        self, name: str, dtype: torch.dtype | None = None, device: Device = "cpu"
    ) -> GgufEmbedding:
        """The table with the tensor `name`.weight."""
        if f"{name}.scale" in self:
            raise GgufError(f"{self.path} has {name}.scale, which an embedding does not apply")
        weight = self.packed(f"{name}.weight", device)
        with self._blaming(f"{name}.weight"):
            return GgufEmbedding(*weight, dtype)

    @contextmanager
    def _decoding(self, place: str) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError as error:
            raise GgufError(f"{self.path} has text that is not UTF-8 in {place}") from error

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            cause = str(error).removeprefix("opkiln::gguf_dequantize: ")
            raise GgufError(f"{self.path}: tensor {name!r}: {cause}") from error
