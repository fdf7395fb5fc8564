"""transformers' configuration for a GGUF file."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor

from opkiln.gguf_file import GgufFile
from opkiln.llm import Architecture

Options = dict[str, Any]

_KINDS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gpt-oss": "gpt_oss",
    "qwen3moe": "qwen3_moe",
    "qwen3vl": "qwen3",
    "qwen3vlmoe": "qwen3_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
}


class _Header:
    """A header that `Architecture` has checked."""

    def __init__(self, file: GgufFile, shape: Architecture) -> None:
        self.file, self.shape = file, shape

    def get(self, key: str, default: Any = None) -> Any:
        """As in the runtime, 0 counts as missing."""
        return self.file.metadata(f"{self.shape.name}.{key}") or default

    def by_layer(self, key: str, default: Any = None) -> list[Any]:
        value = self.get(key, default)
        return value if isinstance(value, list) else [value] * self.shape.layers


def config_of(file: GgufFile, shape: Architecture) -> Any:
    header = _Header(file, shape)
    kind = _KINDS.get(shape.name, shape.name)
    if kind in ("llama", "mistral3"):
        kind = "mixtral" if shape.experts else "mistral" if shape.window else "llama"
    options: Options = {
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.width,
        "intermediate_size": shape.hidden,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "max_position_embeddings": shape.context,
        "rms_norm_eps": shape.epsilon,
        "rope_parameters": _rope(header),
        "tie_word_embeddings": "output.weight" not in file,
        "bos_token_id": shape.special_tokens["bos"],
        "eos_token_id": shape.special_tokens["eos"],
        "pad_token_id": shape.special_tokens["padding"],
    }
    if shape.window or kind == "mixtral":
        options["sliding_window"] = shape.window
    if kind != "qwen2" and "blk.0.attn_output.bias" in file:
        options["attention_bias"] = True
    if kind == "llama" and "blk.0.ffn_down.bias" in file:
        options["mlp_bias"] = True
    if temperature := header.get("attention.temperature_scale"):
        if shape.experts:
            raise ValueError(f"{file.path}: transformers has no Mistral 3 with experts")
        kind = "ministral3"
        options["rope_parameters"] |= {
            "llama_4_scaling_beta": temperature,
            "original_max_position_embeddings": header.get("rope.scaling.original_context_length"),
        }
    if kind == "phi3":
        options["original_max_position_embeddings"] = shape.short_context or shape.context
    if shape.experts:
        options |= _experts(header, kind)
    if shape.name.startswith("qwen35"):
        options |= _delta_net(header)
    if shape.name.startswith("gemma"):
        options |= _gemma(header, options["rope_parameters"])
    return transformers.AutoConfig.for_model(kind, **options)


def _rope(header: _Header) -> Options:
    file, shape = header.file, header.shape
    dims = header.get("rope.dimension_count", shape.head_dim)
    plain: Options = {"rope_type": "default", "rope_theta": shape.rope_base}
    if dims != shape.head_dim or shape.name.startswith("qwen35"):
        plain["partial_rotary_factor"] = dims / shape.head_dim
    unscaled = shape.rope_base ** (-torch.arange(0, dims, 2, dtype=torch.float64) / dims)
    frequencies = shape.load(file, "frequencies", torch.empty(0))
    divisors = unscaled / frequencies

    if header.get("rope.scaling.type") == "yarn" and "rope_freqs.weight" not in file:
        truncates = file.metadata(
            f"{shape.name}.rope.scaling.yarn_truncate", shape.name != "gpt-oss"
        )
        return plain | {
            "rope_type": "yarn",
            "factor": float(header.get("rope.scaling.factor", 1)),
            "original_max_position_embeddings": header.get(
                "rope.scaling.original_context_length", shape.context
            ),
            "beta_fast": float(header.get("rope.scaling.yarn_beta_fast", 32)),
            "beta_slow": float(header.get("rope.scaling.yarn_beta_slow", 1)),
            "truncate": bool(truncates),
            "attention_factor": shape.rope_scale,
        }
    if (
        shape.rope_scale == 1
        and shape.short_context is None
        and (named := _named_scaling(unscaled, divisors)) is not None
    ):
        return plain | named
    # LongRoPE has a divisor for each frequency, and so can stand for any other scaling too.
    long, original = divisors, shape.short_context or shape.context
    if shape.short_context:
        long = file.dense("rope_factors_long.weight")
    return plain | {
        "rope_type": "longrope",
        "short_factor": divisors.tolist(),
        "long_factor": long.tolist(),
        "factor": shape.context / original,
        "original_max_position_embeddings": original,
        "attention_factor": shape.rope_scale,
    }


def _named_scaling(unscaled: Tensor, divisors: Tensor) -> Options | None:
    """A file has only the divisors that Llama 3's and Gemma 4's settings gave."""
    factor = round(divisors[-1].item(), 5)

    def gives(expected: Tensor | float) -> bool:
        return bool(((divisors / expected - 1).abs() < 1e-5).all())

    if gives(factor):
        return {} if factor == 1 else {"rope_type": "linear", "factor": factor}
    turning = torch.arange(len(divisors)) < (divisors < 1e20).sum()
    if gives(torch.where(turning, 1.0, 1e30)):
        return {
            "rope_type": "proportional",
            "partial_rotary_factor": turning.double().mean().item(),
        }
    for original in (2**power for power in range(1, 24)):
        kept = ((unscaled * original / (2 * math.pi) - 1) / 3).clamp(0, 1)
        if gives(1 / (kept + (1 - kept) / factor)):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": original,
            }
    return None


def _experts(header: _Header, kind: str) -> Options:
    shape = header.shape
    count, used, hidden = shape.experts, shape.experts_per_token, shape.expert_hidden
    if kind in ("mixtral", "gpt_oss"):
        return {
            "num_local_experts": count,
            "num_experts_per_tok": used,
            "intermediate_size": hidden,
        }
    options = {"num_experts": count, "moe_intermediate_size": hidden}
    if kind == "gemma4_text":
        return options | {"enable_moe_block": True, "top_k_experts": used}
    options["num_experts_per_tok"] = used
    if kind == "qwen3_moe":
        return options | {"norm_topk_prob": True}
    return options | {
        "shared_expert_intermediate_size": header.file.shape("blk.0.ffn_up_shexp.weight")[0]
    }


def _delta_net(header: _Header) -> Options:
    return {
        "layer_types": [
            "linear_attention" if f"blk.{index}.ssm_a" in header.file else "full_attention"
            for index in range(header.shape.layers)
        ],
        "linear_conv_kernel_dim": header.get("ssm.conv_kernel"),
        "linear_num_key_heads": header.get("ssm.group_count"),
        "linear_num_value_heads": header.get("ssm.time_step_rank"),
        "linear_key_head_dim": header.get("ssm.state_size"),
        "linear_value_head_dim": header.get("ssm.inner_size") // header.get("ssm.time_step_rank"),
    }


def _gemma(header: _Header, rope: Options) -> Options:
    shape, pattern = header.shape, header.get("attention.sliding_window_pattern", 6)
    if not isinstance(pattern, list):
        pattern = [(index + 1) % pattern for index in range(shape.layers)]
    is_windowed = [bool(each and shape.window) for each in pattern]
    local = {"rope_type": "default", "rope_theta": header.get("rope.freq_base_swa", 10000.0)}
    options = {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in is_windowed],
        "rope_parameters": {"full_attention": rope, "sliding_attention": local},
        "final_logit_softcapping": header.get("final_logit_softcapping"),
    }
    if shape.name == "gemma3":
        is_27b = shape.layers == 62  # See runtime/models/gemma3.cpp.
        return options | {
            "query_pre_attn_scalar": shape.width // shape.heads if is_27b else shape.head_dim
        }
    kv_heads = dict(
        zip(is_windowed, header.by_layer("attention.head_count_kv", shape.heads), strict=True)
    )
    hidden = header.by_layer("feed_forward_length")
    return options | {
        "head_dim": header.get("attention.key_length_swa"),
        "global_head_dim": shape.head_dim,
        "num_key_value_heads": kv_heads.get(True, shape.kv_heads),
        "num_global_key_value_heads": kv_heads.get(False),
        "attention_k_eq_v": not any(
            f"blk.{is_windowed.index(False)}.attn_{part}.weight" in header.file
            for part in ("v", "qkv")
        ),
        "intermediate_size": hidden[0],
        "use_double_wide_mlp": hidden[-1] != hidden[0],
        "num_kv_shared_layers": header.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": header.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": shape.vocabulary,
    }
