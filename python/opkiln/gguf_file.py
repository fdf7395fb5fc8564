"""Maps a GGUF file into tensors and modules, with its weights left packed."""

import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from opkiln.gguf import gguf_dequantize
from opkiln.nn import GgufEmbedding, GgufLinear

Device = torch.device | str
_Type = gguf.GGUFValueType


class GgufError(ValueError):
    """A file or a tensor cannot be used. The message names both."""


class PackedTensor(NamedTuple):
    """The arguments that the operators take."""

    data: Tensor
    type: int


class _Reader(gguf.GGUFReader):
    """Says what is wrong with a damaged file, where the package would fail inside NumPy, and reads
    an array as one part, where it would take seconds over a vocabulary's elements.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise ValueError(f"it is cut short: it ends at byte {len(self.data):,}, in its header")
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != _Type.ARRAY or self.byte_order == "S":
            return super()._get_field_parts(orig_offs, raw_type)
        type = _Type(int(self._get(orig_offs, np.uint32)[0]))
        count, end = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if type == _Type.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        if type == _Type.STRING:
            values, end = self._strings(end, count)
        else:
            values = self._get(end, self.gguf_scalar_to_np[type], count)
            end += values.nbytes
        return end - orig_offs, [values], [0], [_Type.ARRAY, type]

    def _strings(self, offset: int, count: int) -> tuple[Any, int]:
        """Their bytes, and where they end."""
        data, texts = self.data.data, []
        for left in range(count, 0, -1):
            if offset + 8 * left > len(data):
                self._get(offset, np.uint64, left)  # which raises
            start = offset + 8
            offset = start + struct.unpack_from("<Q", data, offset)[0]
            if offset > len(data):
                self._get(offset, np.uint8)
            texts.append(bytes(data[start:offset]))
        return texts, offset

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            *_, sizes, (type,), (offset,) = field.parts
            if type not in gguf.GGML_QUANT_SIZES:
                raise ValueError(f"tensor {field.name!r} has the unknown ggml type {type}")
            values, size = gguf.GGML_QUANT_SIZES[type]
            if len(sizes) > 0 and sizes[0] % values != 0:
                raise ValueError(f"the rows of tensor {field.name!r} are not whole blocks")
            end = int(start_offs) + int(offset) + math.prod(sizes.tolist()) // values * size
            if end > len(self.data):
                raise ValueError(
                    f"it is cut short: it has {len(self.data):,} bytes,"
                    f" and tensor {field.name!r} ends at byte {end:,}"
                )
        super()._build_tensors(start_offs, fields)


class GgufFile:
    """An open GGUF file. On the CPU its tensors are a private mapping, read as they are used."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        with self.path.open("rb") as file:
            start = file.read(4)
        if start != b"GGUF":
            raise GgufError(f"{self.path} is not a GGUF file: it starts with {start!r}")
        try:
            self._reader = _Reader(self.path, mode="c")
        except (ValueError, KeyError) as error:
            raise GgufError(f"{self.path} cannot be read: {error}") from error
        if self._reader.byte_order == "S":
            raise GgufError(f"{self.path} cannot be read: it is big-endian")
        self._tensors = {tensor.name: tensor for tensor in self._reader.tensors}

    def __iter__(self) -> Iterator[str]:
        """The tensors' names, in the file's order."""
        return iter(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def metadata(self, key: str, default: Any = None) -> Any:
        """A value of the header, such as "general.architecture"."""
        field = self._reader.get_field(key)
        if field is None:
            return default
        if field.types[1:] == [_Type.STRING]:
            return [str(text, "utf-8") for text in field.parts[-1]]
        return field.contents()

    def metadata_keys(self) -> list[str]:
        """The header's keys, in the file's order."""
        return [key for key in self._reader.fields if not key.startswith("GGUF.")]

    def _tensor(self, name: str) -> gguf.ReaderTensor:
        if name not in self:
            parts = self.metadata("split.count", 1)
            hint = f" (it is one of {parts} parts of a model)" if parts > 1 else ""
            raise GgufError(f"{self.path} has no tensor {name!r}{hint}")
        return self._tensors[name]

    def shape(self, name: str) -> tuple[int, ...]:
        """The tensor's shape in values, in torch's order."""
        return tuple(reversed(self._tensor(name).shape.tolist()))

    def packed(self, name: str, device: Device = "cpu") -> PackedTensor:
        """The tensor's bytes as uint8 [..., bytes_per_row], and its ggml type."""
        tensor = self._tensor(name)
        data, type = torch.from_numpy(tensor.data).view(torch.uint8), int(tensor.tensor_type)
        with self._blaming(name):
            gguf_dequantize(data.to("meta"), type, torch.float32)
        return PackedTensor(data.to(device), type)

    def dense(
        self, name: str, dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        """The tensor's values, as for a norm's weight."""
        return gguf_dequantize(*self.packed(name, device), dtype)

    def linear(self, name: str, device: Device = "cpu") -> GgufLinear:
        """The layer with the tensors `name`.weight and, if the file has it, `name`.bias."""
        weight = self.packed(f"{name}.weight", device)
        bias = self.dense(f"{name}.bias", device=device) if f"{name}.bias" in self else None
        with self._blaming(f"{name}.weight"):
            return GgufLinear(*weight, bias)

    def embedding(
        self, name: str, dtype: torch.dtype | None = None, device: Device = "cpu"
    ) -> GgufEmbedding:
        """The table with the tensor `name`.weight."""
        weight = self.packed(f"{name}.weight", device)
        with self._blaming(f"{name}.weight"):
            return GgufEmbedding(*weight, dtype)

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            cause = str(error).removeprefix("opkiln::gguf_dequantize: ")
            raise GgufError(f"{self.path}: tensor {name!r}: {cause}") from error
