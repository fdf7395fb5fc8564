"""Modules whose weights stay in their GGUF blocks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opkiln.gguf import gguf_dequantize, gguf_embedding, gguf_linear


class PackedWeight(torch.nn.Module):
    """Holds the bytes in a uint8 buffer, which moves between devices but is never cast."""

    weight: Tensor
    weight_type: Tensor
    _ranks: tuple[int, ...] = (2, 3)  # a matrix, or one for each expert

    def __init__(self, data: Tensor, type: int) -> None:
        torch.nn.Module.__init__(self)  # A subclass may derive from a dense layer too.
        self.ggml_type = int(type)
        # The operator checks the type and the bytes, and knows how many values they make.
        self.shape = list(gguf_dequantize(data.to("meta"), self.ggml_type, torch.float32).shape)
        if data.dim() not in self._ranks:
            raise ValueError(
                f"data must be [rows, bytes_per_row], but has shape {list(data.shape)}"
            )
        self.register_buffer("weight", data.detach().contiguous().view(torch.uint8))
        # Some types have rows of the same length, so a state dict has to say which it holds.
        self.register_buffer("weight_type", torch.tensor(self.ggml_type, device=data.device))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        errors = rest[-1]
        weight, stored = state.get(f"{prefix}weight"), state.get(f"{prefix}weight_type")
        if weight is not None and weight.dtype != torch.uint8:
            errors.append(f"{prefix}weight must be packed uint8 blocks, but is {weight.dtype}")
        elif stored is not None and not stored.is_meta and int(stored) != self.ggml_type:
            errors.append(
                f"{prefix}weight is of ggml type {int(stored)},"
                f" but the module was made for type {self.ggml_type}"
            )
        else:
            super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        return f"shape={self.shape}, type={self.ggml_type}"


class GgufLinear(PackedWeight):
    """torch.nn.Linear with a frozen weight that stays packed. The bias is a parameter.

    `scale` is a frozen factor for the weight, or for each of its rows. It stays float32.
    """

    _ranks = (2,)

    def __init__(
        self, data: Tensor, type: int, bias: Tensor | None = None, scale: Tensor | None = None
    ) -> None:
        super().__init__(data, type)
        self.out_features, self.in_features = self.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(
                f"bias must have shape [{self.out_features}], but has {list(bias.shape)}"
            )
        self.bias = None if bias is None else torch.nn.Parameter(bias.detach().clone())
        if scale is not None:
            scale = scale.detach().float().expand(self.out_features).clone()
        self.register_buffer("scale", scale)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        scale = self._buffers["scale"]
        super()._apply(fn, recurse)
        if scale is not None and self.get_buffer("scale").dtype != scale.dtype:
            self._buffers["scale"] = scale.to(self.weight.device)
        return self

    def forward(self, x: Tensor) -> Tensor:
        # The weight has no dtype of its own, so the layer follows that of x, with a bias too.
        bias: Tensor | None = self.bias
        if bias is not None:
            bias = bias.to(x.dtype)
        scale: Tensor | None = self.scale  # type: ignore[assignment]
        return gguf_linear(x, self.weight, self.ggml_type, bias, scale)


class GgufEmbedding(PackedWeight):
    """torch.nn.Embedding with a frozen weight that stays packed.

    Results have `dtype`, which `.half()` and `.to()` change as they would a dense weight's.
    """

    like_result: Tensor
    _ranks = (2,)

    def __init__(self, data: Tensor, type: int, dtype: torch.dtype | None = None) -> None:
        super().__init__(data, type)
        self.num_embeddings, self.embedding_dim = self.shape
        like_result = torch.empty(0, dtype=dtype, device=data.device)
        self.register_buffer("like_result", like_result, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        return gguf_embedding(ids, self.weight, self.ggml_type, self.like_result.dtype)
