"""Gives each tensor of a transformers model its values from a GGUF file.

The `gguf` package has most of the names. What llama.cpp's converter changed is undone here.
"""

from typing import Any

import gguf
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from opkiln.gguf_file import GgufError, GgufFile
from opkiln.hf.layers import adds_one_to_norms
from opkiln.hf.saving import keep_bytes_in_state_dict
from opkiln.hf.tensor import Form, GgufTensor
from opkiln.llm import Architecture, Decoder

# By the ends of transformers' names.
_OTHER_NAMES = {
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
    "sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.down_proj_bias": "ffn_down_exps.bias",
}
# What a file may hold as one matrix.
_MERGED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def _transposed(count: int, outer: int, inner: int, size: int = 1) -> Tensor:
    """The places of `count` rows, if each [outer, inner] pieces of `size` are read by column."""
    return torch.arange(count).view(-1, outer, inner, size).transpose(1, 2).flatten()


def _held_by(decoder: Decoder, file: GgufFile) -> dict[str, tuple[Tensor, Tensor | None]]:
    """Views of the decoder's bytes for the file's tensors, with any order to read their rows in."""
    held: dict[str, tuple[Tensor, Tensor | None]] = {}
    for weight, (names, alternates) in zip(
        decoder._weights(), decoder.shape.sources(), strict=True
    ):
        if alternates and len(names) == 1:
            held[names[0]] = weight, _transposed(len(weight), len(weight) // 2, 2)
        elif names:
            parts = (
                (weight[0::2], weight[1::2])
                if alternates
                else weight.split([file.shape(name)[0] for name in names])
            )
            held |= {name: (part, None) for name, part in zip(names, parts, strict=True)}
    return held


class Weights:
    def __init__(
        self, model: Any, file: GgufFile, shape: Architecture, like: Tensor, decoder: Decoder | None
    ) -> None:
        self.model, self.file, self.shape, self.like = model, file, shape, like
        self._held = {} if decoder is None else _held_by(decoder, file)
        architectures = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
        self._names = gguf.get_tensor_name_map(architectures[shape.name], shape.layers)
        self._unread = {name for name in file if name.endswith((".bias", ".scale"))}

    def fill(self, module: Module, path: str) -> None:
        """Its own tensors, and not its children's."""
        for name, empty in [
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        ]:
            if name in module._non_persistent_buffers_set or (
                name == "bias" and isinstance(module, torch.nn.Linear)
            ):
                continue
            values = self._values(f"{path}.{name}", empty)
            if values.shape != empty.shape:
                raise GgufError(
                    f"{self.file.path} has {list(values.shape)} for {path}.{name},"
                    f" where transformers needs {list(empty.shape)}"
                )
            setattr(
                module,
                name,
                Parameter(values, requires_grad=False) if isinstance(empty, Parameter) else values,
            )
        if isinstance(module, torch.nn.Linear):
            stored, rows = self._place(
                self._stored(f"{path}.weight").removesuffix(".weight"), module.out_features
            )
            if f"{stored}.bias" in self.file or module.bias is not None:
                has_bias = f"{stored}.bias" in self.file
                bias = (
                    self._dense(f"{stored}.bias")[rows]
                    if has_bias
                    else torch.zeros(module.out_features)
                )
                module.bias = Parameter(bias.to(self.like), requires_grad=False)
        if any(isinstance(weight, GgufTensor) for weight in module.parameters(recurse=False)):
            keep_bytes_in_state_dict(module)

    def check_all_read(self) -> None:
        for name in sorted(self._unread):
            if not name.startswith("blk.") or int(name.split(".")[1]) < self.shape.layers:
                raise GgufError(
                    f"{self.file.path} has {name}, for which transformers' model has no place"
                )

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.like.device)

    def _dense(self, name: str) -> Tensor:
        self._unread.discard(name)
        return self.file.dense(name)

    def _stored(self, path: str) -> str:
        for end, name in _OTHER_NAMES.items():
            if path.endswith(f".{end}"):
                return f"blk.{path.split('.')[2]}.{name}"
        return self._names.get_name(path, try_suffixes=(".weight", ".bias")) or path

    def _values(self, path: str, empty: Tensor) -> Tensor:
        if ".experts." in path and not path.endswith("down_proj_bias"):
            return self._experts(f"blk.{path.split('.')[2]}", path.rpartition(".")[2], empty)
        if path == "lm_head.weight" and "output.weight" not in self.file:
            return self.model.get_input_embeddings().weight
        stored = self._stored(path)
        if empty.dim() == 2 and stored.endswith(".weight"):
            return self._matrix(stored.removesuffix(".weight"), empty)
        values, kind = self._dense(stored), stored.split(".", 2)[-1].removesuffix(".weight")
        if kind in ("ssm_a", "ssm_dt.bias", "ssm_conv1d"):
            values = values[self._row_order(kind, len(values))].view(empty.shape)
        if kind == "ssm_a":
            values = values.neg().log()
        if adds_one_to_norms(self.shape) and stored.endswith("norm.weight") and kind != "ssm_norm":
            values = values - 1
        return values.to(self.like)

    def _row_order(self, kind: str, count: int) -> Tensor:
        """Where each of transformers' rows is in the file's tensor."""
        config = self.model.config
        if self.shape.is_interleaved and kind in ("attn_q", "attn_k"):
            return _transposed(count, self.shape.head_dim // 2, 2)
        if not self.shape.name.startswith("qwen35"):
            return torch.arange(count)
        # Value heads are tiled in the file, and grouped by their key head in transformers.
        keys, values = config.linear_num_key_heads, config.linear_num_value_heads
        if kind in ("ssm_a", "ssm_dt.bias", "ssm_alpha", "ssm_beta"):
            return _transposed(count, values // keys, keys)
        if kind not in ("attn_qkv", "ssm_conv1d", "attn_gate"):
            return torch.arange(count)
        first = count - values * config.linear_value_head_dim
        tiled = _transposed(count - first, values // keys, keys, config.linear_value_head_dim)
        return torch.cat([torch.arange(first), first + tiled])

    def _place(self, name: str, count: int) -> tuple[str, Tensor]:
        """The file's matrix that has the `count` rows of the one of this name, and their places."""
        block, _, kind = name.rpartition(".")
        rows = self._row_order(kind, count)
        for merged, parts in _MERGED.items():
            if kind in parts and f"{block}.{merged}.weight" in self.file:
                total = self.file.shape(f"{block}.{merged}.weight")[-2]
                # The last two parts of three are equally large.
                first = 0 if kind == parts[0] else total - count * (len(parts) - parts.index(kind))
                return f"{block}.{merged}", first + rows
        return name, rows

    def _blocks(self, name: str) -> tuple[Tensor, Tensor | None, int]:
        data, type = self.file.packed(f"{name}.weight")
        return *self._held.get(f"{name}.weight", (data, None)), type

    def _matrix(self, name: str, empty: Tensor) -> Tensor:
        stored, rows = self._place(name, len(empty))
        data, held_order, type = self._blocks(stored)
        rows = rows if held_order is None else held_order[rows]
        first = int(rows.min())
        inner = {"blocks": torch.atleast_2d(data)[first : first + len(rows)]}
        if f"{stored}.scale" in self.file and not stored.endswith("ffn_gate_inp"):
            inner["scale"] = self._dense(f"{stored}.scale").repeat(len(rows))
        if not torch.equal(rows - first, torch.arange(len(rows))):
            inner["row_order"] = rows - first
        columns = self.file.shape(f"{stored}.weight")[-1]
        if name.endswith("ssm_out"):
            inner["column_order"] = self._row_order("attn_gate", columns).argsort()
        weight = GgufTensor(Form((type,), columns), self.like.dtype, inner)
        # To reorder each result is slower, and only pays where it saves a copy.
        return (weight if self._held else weight.in_order()).mapped(self._on_device)

    def _experts(self, block: str, name: str, empty: Tensor) -> Tensor:
        if name == "gate_up_proj_bias":
            biases = [self._dense(f"{block}.ffn_{part}_exps.bias") for part in ("gate", "up")]
            return torch.stack(biases, 2).flatten(1).to(self.like)
        count = self.shape.width if name == "down_proj" else self.shape.expert_hidden
        inner, types = {}, []
        for prefix, part in (
            {"": "down"}.items() if name == "down_proj" else {"": "gate", "up_": "up"}.items()
        ):
            stored, rows = self._place(f"{block}.ffn_{part}_exps", count)
            data, _, type = self._blocks(stored)
            inner[f"{prefix}blocks"] = data.narrow(1, int(rows[0]), count)
            types.append(type)
            # Gemma's is a parameter of its router.
            if f"{stored}.scale" in self.file and (self.shape.name, part) != ("gemma4", "down"):
                inner[f"{prefix}scale"] = self._dense(f"{stored}.scale")[:, None].repeat(1, count)
        form = Form(
            tuple(types), self.file.shape(f"{stored}.weight")[-1], self.shape.name == "gpt-oss"
        )
        return GgufTensor(form, self.like.dtype, inner).mapped(self._on_device)
