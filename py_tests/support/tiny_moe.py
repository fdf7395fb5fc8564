"""Small random mixtures of experts, with GGUF files that hold the very same weights."""

import gguf
import torch
import transformers

from py_tests.support.tiny_qwen35 import tiny_qwen35
from tools.convert import Type, finish, start

_SIZES = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "num_experts_per_tok": 3,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 150000.0,
    "factor": 32.0,
    "original_max_position_embeddings": 64,
    "truncate": False,
}
_QWEN = {"num_experts": 8, "moe_intermediate_size": 64}
# For each architecture, transformers' name and settings.
ARCHITECTURES = {
    "llama": ("mixtral", {"num_local_experts": 8}),
    "qwen3moe": ("qwen3_moe", _QWEN | {"norm_topk_prob": True}),
    "qwen35moe": ("qwen3_5_moe_text", _QWEN | {"shared_expert_intermediate_size": 32}),
    "gpt-oss": (
        "gpt_oss",
        {"num_local_experts": 8, "sliding_window": 20, "rope_parameters": _YARN},
    ),
}
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    **{f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in "qk"},
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks",
}


def _packed(values, type):
    """Also rounds `values`, which is a view of a parameter, to what the blocks hold."""
    blocks = gguf.quants.quantize(values.contiguous().numpy(), type)
    values.copy_(torch.from_numpy(gguf.quants.dequantize(blocks, type)))
    return torch.from_numpy(blocks), type


def _mlp_tensors(mlp, merges):
    for parameter in mlp.parameters():
        parameter.normal_(0, 0.1)
    experts = mlp.experts
    if hasattr(mlp, "router"):  # gpt-oss has gate and up in turn, and all transposed.
        both, biases = experts.gate_up_proj.mT, experts.gate_up_proj_bias.mul_(40)
        tensors = {"ffn_gate_inp.weight": mlp.router.weight, "ffn_gate_inp.bias": mlp.router.bias}
        for name, weight, bias in (
            ("gate", both[:, 0::2], biases[:, 0::2]),
            ("up", both[:, 1::2], biases[:, 1::2]),
            ("down", experts.down_proj.mT.mul_(0.1), experts.down_proj_bias),
        ):
            tensors[f"ffn_{name}_exps.weight"] = _packed(weight, Type.MXFP4)
            tensors[f"ffn_{name}_exps.bias"] = bias
        return tensors
    tensors = {
        "ffn_gate_inp.weight": mlp.gate.weight,
        "ffn_down_exps.weight": _packed(experts.down_proj, Type.Q8_0),
    }
    if merges:
        tensors["ffn_gate_up_exps.weight"] = _packed(experts.gate_up_proj, Type.Q5_0)
    else:
        gate, up = experts.gate_up_proj.chunk(2, 1)
        tensors["ffn_gate_exps.weight"] = _packed(gate, Type.Q5_0)
        tensors["ffn_up_exps.weight"] = _packed(up, Type.Q4_1)
    if hasattr(mlp, "shared_expert"):
        row = mlp.shared_expert_gate.weight  # Files have it with either rank.
        tensors["ffn_gate_inp_shexp.weight"] = row[0] if merges else row
        for name in ("gate", "up", "down"):
            weight = getattr(mlp.shared_expert, f"{name}_proj").weight
            tensors[f"ffn_{name}_shexp.weight"] = _packed(weight, Type.Q5_0)
    return tensors


def _add_experts(writer, model):
    config = model.config
    writer.add_expert_count(8)
    writer.add_expert_used_count(config.num_experts_per_tok)
    if hidden := getattr(config, "moe_intermediate_size", None):
        writer.add_expert_feed_forward_length(hidden)
    if hidden := getattr(config, "shared_expert_intermediate_size", None):
        writer.add_expert_shared_feed_forward_length(hidden)
    for index, layer in enumerate(model.model.layers):
        merges = index == 1 and writer.arch == "qwen35moe"
        for name, value in _mlp_tensors(layer.mlp, merges).items():
            data, type = value if isinstance(value, tuple) else (value, Type.F32)
            writer.add_tensor(f"blk.{index}.{name}", data.contiguous().numpy(), raw_dtype=type)


def tiny_moe(architecture, path, **changes):
    kind, options = ARCHITECTURES[architecture]
    if architecture == "qwen35moe":
        options = options | {"num_experts_per_tok": 3} | changes
        return tiny_qwen35(path, kind=kind, add_experts=_add_experts, **options)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | options | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    writer, names = start(path, config, architecture), dict(_NAMES)
    names["post_attention_layernorm"] = "ffn_norm"
    if architecture == "gpt-oss":
        names["post_attention_layernorm"] = "post_attention_norm"
        writer.add_sliding_window(config.sliding_window)
        writer.add_expert_feed_forward_length(config.intermediate_size)
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(_YARN["factor"])
        writer.add_rope_scaling_orig_ctx_len(_YARN["original_max_position_embeddings"])
    for source, parameter in model.named_parameters():
        if ".mlp." in source:
            continue
        suffix = ".bias" if source.endswith(".bias") else ".weight"
        parts = source.removeprefix("model.").removesuffix(suffix).split(".")
        block, parts = (f"blk.{parts[1]}.", parts[2:]) if parts[0] == "layers" else ("", parts)
        name = names[".".join(parts)]
        parameter.normal_("norm" in name, 2 if name == "attn_sinks" else 0.1)
        data, type = _packed(parameter, Type.Q8_0 if parameter.dim() == 2 else Type.F32)
        if architecture == "llama" and name in ("attn_q", "attn_k"):
            data = data.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(block + name + suffix, data.numpy(), raw_dtype=type)
    _add_experts(writer, model)
    finish(writer)
    return model
