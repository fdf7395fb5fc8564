"""A model's weights as a module. The network itself is the C++ runtime's."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from tqdm import tqdm

from opkiln.gguf_file import Device, GgufFile
from opkiln.llm.architecture import Architecture
from opkiln.nn.gguf import PackedWeight

Source = str | os.PathLike[str] | GgufFile
# The engine that `generate` keeps for each decoder, and what it was made for.
idle_engines = weakref.WeakKeyDictionary[Module, tuple[object, Any]]()


class Decoder(Module):
    """A GGUF model, for inference. Activations are bfloat16 on a GPU and float32 on the CPU, unless
    `dtype` says otherwise. It is quickest in the dtype that it was loaded in.
    """

    frequencies: Tensor

    def __init__(
        self,
        path: Source,
        device: Device = "cpu",
        dtype: torch.dtype | None = None,
        shows_progress: bool = False,
    ) -> None:
        super().__init__()
        file = path if isinstance(path, GgufFile) else GgufFile(path)
        self.shape = Architecture(file)
        self.dtype = dtype or default_dtype(device)
        self._description = self.shape.description
        self._paths = [tuple(name.split(".")) for name in self.shape.weight_types]
        self._holders: list[tuple[Module, str]] = []
        like = torch.empty(0, dtype=self.dtype, device=device)
        names = tqdm(
            self.shape.weight_types.items(),
            "Loading",
            unit="tensor",
            leave=False,
            disable=not shows_progress,
        )
        # Inference tensors have no version, by which an engine notices that a weight has changed.
        with names, torch.inference_mode(False):
            for name, type in names:
                self._add(name.split("."), type, self.shape.load(file, name, like))

    def _add(self, path: list[str], type: int, weight: Tensor) -> None:
        holder: Module = self
        for depth, name in enumerate(path[:-1], 2):
            if not hasattr(holder, name):
                is_packed = type >= 0 and depth == len(path)
                holder.add_module(name, PackedWeight(weight, type) if is_packed else Module())
            holder = getattr(holder, name)
        if type < 0:
            holder.register_buffer(path[-1], weight)
        self._holders.append((holder, path[-1]))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if "head.weight" not in self.shape.weight_types:  # Format 1 has a tied head's bytes twice.
            for name in ("weight", "weight_type"):
                head, table = (
                    state.get(f"{prefix}{part}.{name}") for part in ("head", "embedding")
                )
                if head is not None and table is not None and torch.equal(head, table):
                    del state[f"{prefix}head.{name}"]
        super()._load_from_state_dict(state, prefix, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A cast changes the activations' dtype, and rounds no norm or frequency."""

        def without_rounding(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if result.dtype == tensor.dtype:
                return result
            return tensor.to(result.device, torch.promote_types(tensor.dtype, torch.float32))

        idle_engines.pop(self, None)  # It would keep the weights where they were.
        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        return super()._apply(without_rounding, recurse)

    @property
    def device(self) -> torch.device:
        return self.frequencies.device

    def _weights(self) -> list[Any]:
        return [holder._buffers[name] for holder, name in self._holders]

    def _model(self) -> Any:
        return self.shape.model_of(self._weights(), torch.empty(0, dtype=self.dtype))

    def new_caches(self, pages: int, sequences: int = 1) -> list[Tensor]:
        """K and V for each layer of attention, and then any recurrent layers' states.

        Those have a row for each of `sequences`, and `forward` goes on from a row's own.
        """
        # Each has its own memory, since compiled code would copy a view to write to it.
        paged = [
            torch.empty(pages, *sizes, dtype=self.dtype, device=self.device)
            for sizes in self.shape.cache_shapes
            for _ in "KV"
        ]
        return paged + [
            torch.empty(sequences, *sizes, dtype=torch.float32, device=self.device)
            for sizes in self.shape.state_shapes
        ]

    def forward(
        self, tokens: Tensor, starts: Tensor, page_table: Tensor, caches: list[Tensor]
    ) -> Tensor:
        """The logits that follow each row of `tokens`. `starts` counts those cached before."""
        weights = []
        for path in self._paths:  # By their names, which is how a tracer knows them.
            weight: Any = self
            for name in path:
                weight = getattr(weight, name)
            weights.append(weight)
        return torch.ops.opkiln._decoder(
            self._description, weights, caches, tokens, starts, page_table
        )


def default_dtype(device: Device) -> torch.dtype:
    return torch.float32 if torch.device(device).type == "cpu" else torch.bfloat16
