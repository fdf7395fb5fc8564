"""For Hugging Face transformers: a model whose weights stay packed, and a logits processor."""

import os
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm import tqdm

from opkiln.gguf_file import Device, GgufFile
from opkiln.llm import Architecture
from opkiln.llm.decoder import default_dtype
from opkiln.nn import GgufEmbedding, GgufLinear
from opkiln.sampling import filter_logits

__all__ = ["FilterLogits", "PackedLinear", "from_gguf"]

_LINEARS = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_NORMS = {
    "attn_norm": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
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


def _empty_model(shape: Architecture) -> Any:
    tokens = {
        f"{name}_token_id": shape.special_tokens[role]
        for name, role in (("bos", "bos"), ("eos", "eos"), ("pad", "padding"))
    }
    window = {"sliding_window": shape.window} if shape.window else {}
    config = transformers.AutoConfig.for_model(
        "mistral" if window else shape.name,
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        max_position_embeddings=shape.context,
        rms_norm_eps=shape.epsilon,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rope_base},
        tie_word_embeddings=False,  # The bytes are shared here, where transformers does not look.
        **tokens,
        **window,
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
    """A Llama, Qwen2 or Qwen3 model of transformers, frozen, with the file's weights left packed.

    Activations are bfloat16 on a GPU and float32 on the CPU, unless `dtype` says otherwise.
    """
    file = GgufFile(path)
    shape = Architecture(file)
    dtype = dtype or default_dtype(device)
    model = _empty_model(shape)

    def stored_linear(name: str) -> GgufLinear:
        prefix, _, letter = name.rpartition("attn_")
        if letter not in ("q", "k", "v") or f"{prefix}attn_qkv.weight" not in file:
            return file.linear(name, device)
        merged = file.linear(f"{prefix}attn_qkv")
        sizes = [count * shape.head_dim for count in (shape.heads, shape.kv_heads, shape.kv_heads)]
        rows = torch.arange(sum(sizes)).split(sizes)["qkv".index(letter)]
        bias = None if merged.bias is None else merged.bias[rows]
        return GgufLinear(merged.weight[rows], merged.ggml_type, bias).to(device)

    def linear(name: str) -> PackedLinear:
        layer = stored_linear(name).to(dtype)
        weight, bias = layer.weight, layer.bias
        if shape.is_interleaved and name.endswith(("attn_q", "attn_k")):
            # Back to transformers' order. Whole rows move, so no block is unpacked.
            rows = (
                torch.arange(len(weight), device=device)
                .view(-1, shape.head_dim // 2, 2)
                .mT.flatten()
            )
            return PackedLinear(weight[rows], layer.ggml_type, None if bias is None else bias[rows])
        return PackedLinear(weight, layer.ggml_type, bias)

    def fill_norm(module: torch.nn.Module, name: str) -> None:
        module.weight = torch.nn.Parameter(file.dense(f"{name}.weight", dtype, device))

    body = model.model
    with tqdm(
        body.layers, "Loading", unit="layer", leave=False, disable=not shows_progress
    ) as layers:
        for index, layer in enumerate(layers):
            for stored, name in _LINEARS.items():
                layer.set_submodule(name, linear(f"blk.{index}.{stored}"))
            for stored, name in _NORMS.items():
                if f"blk.{index}.{stored}.weight" in file:
                    fill_norm(layer.get_submodule(name), f"blk.{index}.{stored}")
    fill_norm(body.norm, "output_norm")
    body.embed_tokens = table = file.embedding("token_embd", dtype, device)
    if "output.weight" in file:
        model.lm_head = linear("output")
    else:
        bias = file.dense("output.bias", dtype, device) if "output.bias" in file else None
        model.lm_head = _TiedHead(table, bias)
    like = torch.empty(0, dtype=dtype, device=device)
    for name, _ in list(body.rotary_emb.named_buffers()):
        setattr(body.rotary_emb, name, shape.load(file, "frequencies", like).float())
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
