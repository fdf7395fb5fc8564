"""Qwen 3.5's gated delta net in transformers' form, which has the value heads in groups."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opkiln.gguf_file import GgufFile
from opkiln.llm import Architecture

# Makes the packed layer of a name from some of its rows, with its columns in another order.
Linear = Callable[[str, Tensor | None, Tensor | None], torch.nn.Module]


def config_options(file: GgufFile, shape: Architecture) -> dict[str, Any]:
    def setting(key: str) -> Any:
        return file.metadata(f"{shape.name}.{key}")

    rotated = setting("rope.dimension_count") or shape.head_dim
    return {
        "layer_types": [
            "linear_attention" if f"blk.{index}.ssm_a" in file else "full_attention"
            for index in range(shape.layers)
        ],
        "linear_conv_kernel_dim": setting("ssm.conv_kernel"),
        "linear_num_key_heads": setting("ssm.group_count"),
        "linear_num_value_heads": setting("ssm.time_step_rank"),
        "linear_key_head_dim": setting("ssm.state_size"),
        "linear_value_head_dim": setting("ssm.inner_size") // setting("ssm.time_step_rank"),
        "partial_rotary_factor": rotated / shape.head_dim,
    }


def fill_delta_net(net: Any, file: GgufFile, block: str, linear: Linear, like: Tensor) -> None:
    def grouped(size: int) -> Tensor:
        """Where each of transformers' rows is in the file."""
        tiled = torch.arange(net.num_v_heads * size).view(-1, net.num_k_heads, size)
        return tiled.transpose(0, 1).flatten()

    def part(name: str, rows: Tensor, merged: str, first: int) -> torch.nn.Module:
        if f"{block}.{merged}.weight" in file:
            return linear(f"{block}.{merged}", first + rows, None)
        return linear(f"{block}.{name}", rows, None)

    def parameter(values: Tensor) -> torch.nn.Parameter:
        return torch.nn.Parameter(values.to(like))

    heads, values = grouped(1), grouped(net.head_v_dim)
    channels = torch.cat([torch.arange(2 * net.key_dim), 2 * net.key_dim + values])
    net.in_proj_qkv = part("attn_qkv", channels, "attn_qkv_gate", 0)
    net.in_proj_z = part("attn_gate", values, "attn_qkv_gate", len(channels))
    net.in_proj_b = part("ssm_beta", heads, "ssm_beta_alpha", 0)
    net.in_proj_a = part("ssm_alpha", heads, "ssm_beta_alpha", len(heads))
    net.out_proj = linear(f"{block}.ssm_out", None, values.argsort())
    net.conv1d.weight = parameter(file.dense(f"{block}.ssm_conv1d.weight")[channels, None])
    net.A_log = parameter(file.dense(f"{block}.ssm_a")[heads].neg().log())
    net.dt_bias = parameter(file.dense(f"{block}.ssm_dt.bias")[heads])
    net.norm.weight = parameter(file.dense(f"{block}.ssm_norm.weight"))
