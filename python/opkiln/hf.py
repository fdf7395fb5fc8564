"""For Hugging Face transformers: a model whose weights stay packed, and a logits processor."""

import os
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm import tqdm

from opkiln import _hf_moe, _hf_qwen35
from opkiln.gguf_file import Device, GgufFile
from opkiln.llm import Architecture
from opkiln.llm.decoder import default_dtype
from opkiln.nn import GgufEmbedding, GgufLinear
from opkiln.sampling import filter_logits

__all__ = ["FilterLogits", "PackedLinear", "from_gguf"]

_ATTENTION = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
}
_KINDS = {
    "gpt-oss": "gpt_oss",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
}
_NORMS = {
    "attn_norm": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
}


class PackedLinear(GgufLinear, torch.nn.Linear):  # type: ignore[misc]
    """A GgufLinear that counts as a torch.nn.Linear, which is how PEFT finds layers to adapt."""


class _TiedHead(PackedLinear):
    """A head that shares the embedding's bytes, also after both have moved to another device."""

    def __init__(self, table: GgufEmbedding, bias: Tensor | None) -> None:
        super().__init__(table.weight, table.ggml_type, bias)
        self._tables = (table,)  # In a tuple it is no submodule.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.weight = self._tables[0].weight  # The model has moved its embedding already.
        return super()._apply(fn, recurse)


class _ReorderedLinear(PackedLinear):
    """For a weight whose columns, which cannot move, lie in another order than its input's."""

    columns: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.index_select(-1, self.columns))


def _empty_model(file: GgufFile, shape: Architecture) -> Any:
    tokens = {
        f"{name}_token_id": shape.special_tokens[role]
        for name, role in (("bos", "bos"), ("eos", "eos"), ("pad", "padding"))
    }
    kind = _KINDS.get(shape.name, shape.name)
    options: dict[str, Any] = {"intermediate_size": shape.hidden}
    if kind == "llama" and (shape.experts or shape.window):
        kind = "mixtral" if shape.experts else "mistral"
    if shape.window:
        options["sliding_window"] = shape.window
    if shape.name.startswith("qwen35"):
        options |= _hf_qwen35.config_options(file, shape)
    if shape.experts:
        options |= _hf_moe.config_options(file, shape)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        max_position_embeddings=shape.context,
        rms_norm_eps=shape.epsilon,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rope_base},
        tie_word_embeddings=False,  # The bytes are shared here, where transformers does not look.
        **tokens,
        **options,
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    # transformers pads with the first end token if there is no other to pad with.
    ends = sorted(shape.end_tokens, key=lambda token: (token != tokens["eos_token_id"], token))
    model.generation_config.eos_token_id = ends or None
    model.generation_config.suppress_tokens = sorted(shape.suppressed_tokens) or None
    return model


def from_gguf(
    path: str | os.PathLike[str],
    device: Device = "cpu",
    dtype: torch.dtype | None = None,
    shows_progress: bool = False,
) -> Any:
    """A model of transformers, frozen, with the file's weights left packed.

    Activations are bfloat16 on a GPU and float32 on the CPU, unless `dtype` says otherwise.
    """
    file = GgufFile(path)
    shape = Architecture(file)
    if shape.name.startswith(("gemma", "mistral3", "phi3", "qwen3vl")):
        raise ValueError(f"{file.path}: from_gguf does not load {shape.name}")
    dtype = dtype or default_dtype(device)
    model = _empty_model(file, shape)

    like = torch.empty(0, dtype=dtype, device=device)
    frequencies = shape.load(file, "frequencies", like).float()
    is_qwen35 = shape.name.startswith("qwen35")

    def linear(
        name: str, rows: Tensor | None = None, columns: Tensor | None = None
    ) -> PackedLinear:
        layer = file.linear(name, device).to(dtype)
        parts: list[Any] = [layer.weight, layer.bias, layer.scale]
        if rows is not None:  # Whole rows move, so no block is unpacked.
            parts = [None if part is None else part[rows.to(device)] for part in parts]
        kind = PackedLinear if columns is None else _ReorderedLinear
        packed = kind(parts[0], layer.ggml_type, *parts[1:])
        if columns is not None:
            packed.register_buffer("columns", columns.to(device), persistent=False)
        return packed

    def attention_linear(block: str, name: str) -> PackedLinear:
        if name == "attn_output":
            return linear(f"{block}.{name}")
        heads = [shape.heads * (1 + is_qwen35), shape.kv_heads, shape.kv_heads]
        place = "qkv".index(name[-1])
        rows = torch.arange(heads[place] * shape.head_dim)
        is_permuted = shape.is_interleaved and name != "attn_v"
        if is_permuted:
            rows = rows.view(
                -1, shape.head_dim // 2, 2
            ).mT.flatten()  # Back to transformers' order.
        if f"{block}.attn_qkv.weight" in file:
            return linear(f"{block}.attn_qkv", sum(heads[:place]) * shape.head_dim + rows)
        return linear(f"{block}.{name}", rows if is_permuted else None)

    def fill_norm(module: torch.nn.Module, name: str) -> None:
        # Qwen 3.5 adds 1 to these, and its files hold the sum.
        module.weight = torch.nn.Parameter((file.dense(f"{name}.weight") - int(is_qwen35)).to(like))

    body = model.model
    with tqdm(
        body.layers, "Loading", unit="layer", leave=False, disable=not shows_progress
    ) as layers:
        for index, layer in enumerate(layers):
            block = f"blk.{index}"
            if hasattr(layer, "linear_attn"):
                _hf_qwen35.fill_delta_net(layer.linear_attn, file, block, linear, like)
            else:
                for stored, name in _ATTENTION.items():
                    layer.set_submodule(name, attention_linear(block, stored))
            if shape.name == "gpt-oss":
                sinks = file.dense(f"{block}.attn_sinks.weight").to(like)
                layer.self_attn.sinks = torch.nn.Parameter(sinks)
            if shape.experts:
                _hf_moe.fill_mlp(layer.mlp, file, shape, block, linear, like)
            else:
                for name in ("gate", "up", "down"):
                    setattr(layer.mlp, f"{name}_proj", linear(f"{block}.ffn_{name}"))
            for stored, name in _NORMS.items():
                if f"{block}.{stored}.weight" in file:
                    fill_norm(layer.get_submodule(name), f"{block}.{stored}")
    fill_norm(body.norm, "output_norm")
    body.embed_tokens = table = file.embedding("token_embd", dtype, device)
    if "output.weight" in file:
        model.lm_head = linear("output")
    else:
        bias = file.dense("output.bias", dtype, device) if "output.bias" in file else None
        model.lm_head = _TiedHead(table, bias)
    for name, _ in list(body.rotary_emb.named_buffers()):
        setattr(body.rotary_emb, name, frequencies.clone())
    body.rotary_emb.attention_scaling = shape.rope_scale
    model.config.dtype = dtype
    model.config.name_or_path = model.name_or_path = str(file.path)
    return model.requires_grad_(False).eval()


class FilterLogits(transformers.LogitsProcessor):  # type: ignore[misc]
    """Temperature, top-k, top-p and min-p in one kernel, with the settings of `filter_logits`.

    Give `generate` top_k=0 beside it, or transformers applies its own top-k of 50 afterwards.
    """

    def __init__(
        self,
        temperature: Tensor | float | None = None,
        top_k: Tensor | int | None = None,
        top_p: Tensor | float | None = None,
        min_p: Tensor | float | None = None,
    ) -> None:
        self.settings = (temperature, top_k, top_p, min_p)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return filter_logits(scores.detach(), *self.settings)
