"""What a GGUF file's header says about its model, checked against the file's tensors."""

import os
from typing import Any

import torch
from torch import Tensor

from opkiln._native import native, reading
from opkiln.gguf_file import GgufFile


class Architecture:
    """Reads no weight. It raises a GgufError for a model that cannot run."""

    name: str
    layers: int
    context: int
    vocabulary: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    rope_base: float
    rope_scale: float
    is_interleaved: bool
    """Whether the rows of Q and K are stored so that the pairs that rotate are neighbours."""
    window: int | None
    experts: int
    experts_per_token: int
    expert_hidden: int
    short_context: int | None
    """With LongRoPE, the most tokens of a sequence that takes its short factors."""

    def __init__(self, file: GgufFile) -> None:
        self.path = os.path.abspath(file.path)
        with reading():
            self._network = native("Network").of(file._native)
            self._vocabulary = native("Vocabulary").of(file._native)
        vars(self).update(self._network.config())
        self.description: str = self._network.description()
        self.cache_shapes: list[list[int]] = self._network.cache_shapes()
        self.state_shapes: list[list[int]] = self._network.state_shapes()
        self.weight_types: dict[str, int] = dict(self._network.names_and_types())
        """By their names in a state dict: the ggml type of packed bytes, and otherwise -1."""
        self._places = {name: place for place, name in enumerate(self.weight_types)}

        tokens = self._vocabulary.facts()
        self.special_tokens = {role: tokens[role] for role in ("bos", "eos", "padding")}
        self.end_tokens = set(tokens["end_tokens"])
        self.suppressed_tokens = set(tokens["suppressed_tokens"])
        self.has_text: bool = tokens["has_text"]

    @property
    def has_mtp_head(self) -> bool:
        """Whether the file has a head for multi-token prediction, which an engine drafts with."""
        return self._network.has_mtp_head()

    def __deepcopy__(self, _memo: Any) -> "Architecture":
        return self

    def cache_bytes(
        self, tokens: int, dtype: torch.dtype, cache_dtype: torch.dtype | None = None
    ) -> int:
        """The `memory` that an engine with the default `chunk` needs for one sequence."""
        likes = (torch.empty(0, dtype=each) for each in (dtype, cache_dtype or dtype))
        return self._network.cache_bytes(tokens, *likes)

    def load(self, file: GgufFile, name: str, like: Tensor) -> Tensor:
        """One of the network's weights, for activations of the dtype and device of `like`."""
        with reading():
            return self._network.load(file._native, self._places[name], like)

    def sources(self) -> list[tuple[list[str], bool]]:
        """For each weight, the file's packed tensors in it, and whether their rows alternate."""
        return self._network.sources()

    def adapter_tensors(self, file: GgufFile, folder: bytes) -> dict[str, Tensor]:
        """A LoRA that PEFT saved, under the names and in the order that llama.cpp reads."""
        with reading():
            return self._network.convert_adapter(file._native, folder)

    def model_of(self, weights: list[Tensor], like: Tensor) -> Any:
        """The runtime's model, which shares the weights."""
        return native("Model").of(
            self._network, weights, like, self._vocabulary, os.fsencode(self.path)
        )
