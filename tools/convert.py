"""Writes a Llama, Qwen2 or Qwen3 model of transformers as GGUF, for the demo and the tests.

It follows the conventions of llama.cpp's converter, which is the one to use for other models.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import torch

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Type = gguf.GGMLQuantizationType


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def start(path: Path, config: Any, architecture: str | None = None) -> gguf.GGUFWriter:
    """A writer that has the header for a configuration of transformers."""
    writer = gguf.GGUFWriter(path, architecture or config.model_type)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if head_dim := getattr(config, "head_dim", None):
        writer.add_key_length(head_dim)
        writer.add_value_length(head_dim)
        rotated = config.rope_parameters.get("partial_rotary_factor", 1)
        writer.add_rope_dimension_count(int(head_dim * rotated))
    return writer


def _add_weights(writer: gguf.GGUFWriter, model: Any, type_of: Callable[[str], Type]) -> None:
    config = model.config
    frequencies = model.model.rotary_emb.inv_freq
    pairs, rope = len(frequencies), config.rope_parameters
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        writer.add_rope_scaling_yarn_beta_fast(rope.get("beta_fast", 32.0))
    elif rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** (-torch.arange(pairs) / pairs)
        writer.add_tensor("rope_freqs.weight", (plain / frequencies).numpy())

    architecture = gguf.MODEL_ARCH[config.model_type.upper()]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for source, parameter in model.named_parameters():
        name = names.get_name(source, try_suffixes=(".weight", ".bias"))
        assert name is not None, f"GGUF has no name for {source}"
        values = parameter.detach().float()
        if config.model_type == "llama" and source.split(".")[-2] in ("q_proj", "k_proj"):
            values = values.unflatten(0, (-1, 2, pairs)).transpose(1, 2).flatten(0, 2)
        type = type_of(name) if values.dim() == 2 else Type.F32
        writer.add_tensor(name, gguf.quants.quantize(values.numpy(), type), raw_dtype=type)


def _add_smollm_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any) -> None:
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    controls, kinds = tokenizer.added_tokens_decoder, gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [kinds.CONTROL if i in controls else kinds.NORMAL for i in range(len(tokens))]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_unk_token_id(tokenizer.unk_token_id)
    writer.add_pad_token_id(tokenizer.pad_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


def convert(model: Any, path: Path, type_of: Callable[[str], Type], tokenizer: Any = None) -> None:
    """`type_of` gives the ggml type for each matrix's name."""
    partial = path.with_name(f"{path.name}.partial")
    writer = start(partial, model.config)
    if tokenizer is not None:
        _add_smollm_tokenizer(writer, tokenizer)
    _add_weights(writer, model, type_of)
    finish(writer)
    partial.replace(path)


def convert_pretrained(name: str, path: Path, type: Type) -> None:
    """For the SmolLM2 family, whose tokenizer this knows how to describe."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name)
    convert(model, path, lambda _: type, AutoTokenizer.from_pretrained(name))
