"""A small random Qwen 3.5 of transformers, with a GGUF file that holds the very same weights."""

import gguf
import torch
import transformers

from tools.convert import Type, finish, start

SIZES = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
    "max_position_embeddings": 2000,
}
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    **{f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
}
_MERGED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def start_qwen35(path, config, architecture="qwen35"):
    """A writer that has the header for a configuration of transformers."""
    writer = start(path, config, architecture)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    recurrent = [kind == "linear_attention" for kind in config.layer_types]
    writer.add_array(f"{architecture}.attention.recurrent_layers", recurrent)
    return writer


def _as_stored(name, values, config):
    def tiled(tensor):
        heads = tensor.unflatten(
            0, (config.linear_num_key_heads, -1, len(tensor) // config.linear_num_value_heads)
        )
        return heads.transpose(0, 1).flatten(0, 2)

    keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    if name in ("attn_qkv", "ssm_conv1d"):
        return torch.cat([values[:keys], tiled(values[keys:])]).flatten(1)
    if name in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_dt.bias"):
        return tiled(values)
    if name == "ssm_a":
        return -tiled(values).exp()
    if name == "ssm_out":
        return tiled(values.T).T
    return values + (name.endswith("norm") and name != "ssm_norm")


def mixed_types(name):
    """Layer 0 has a different type for each part of its input, and ssm_out has exact values."""
    odd = {"blk.0.attn_gate": Type.Q4_0, "blk.0.ssm_beta": Type.F32, "blk.0.ssm_alpha": Type.Q8_0}
    return Type.F16 if name.endswith("ssm_out") else odd.get(name, Type.Q5_0)


def tiny_qwen35(path, merged_layers=(2,), kind="qwen3_5_text", add_experts=None, **changes):
    """`merged_layers` have the two merged tensors that newer converters write."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    tensors = {}
    for source, parameter in model.named_parameters():
        if add_experts and ".mlp." in source:
            continue
        parts = source.removeprefix("model.").removesuffix(".weight").split(".")
        block, parts = (f"blk.{parts[1]}.", parts[2:]) if parts[0] == "layers" else ("", parts)
        name = _NAMES[".".join(parts)]
        mean, std = {"ssm_norm": (1, 0.1), "ssm_a": (-2, 1), "ssm_conv1d": (0, 0.5)}.get(
            name, (0, 0.1)
        )
        parameter.normal_(mean, std)
        type = mixed_types(block + name) if parameter.dim() == 2 else Type.F32
        blocks = gguf.quants.quantize(parameter.numpy(), type)
        stored = _as_stored(name, parameter, config).contiguous().numpy()
        stored = torch.from_numpy(gguf.quants.quantize(stored, type))
        parameter.copy_(torch.from_numpy(gguf.quants.dequantize(blocks, type)))
        tensors[block + name + ".weight" * source.endswith(".weight")] = stored, type
    for layer in merged_layers:
        for merged, names in _MERGED.items():
            data, types = zip(
                *(tensors.pop(f"blk.{layer}.{name}.weight") for name in names), strict=True
            )
            tensors[f"blk.{layer}.{merged}.weight"] = torch.cat(data), types[0]

    writer = start_qwen35(path, config, "qwen35moe" if add_experts else "qwen35")
    if add_experts:
        add_experts(writer, model)
    for name, (data, type) in tensors.items():
        writer.add_tensor(name, data.numpy(), raw_dtype=type)
    finish(writer)
    return model
