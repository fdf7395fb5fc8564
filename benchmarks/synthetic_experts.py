"""Generated GGUF files with the shapes and types of four mixtures of experts.

The embedding outweighs what the layers add, so random tokens spread over the experts.
"""

from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gguf
import torch
from torch import Tensor

from benchmarks.synthetic import QWEN_35_27B, Entry, Shape, layer_shapes, q4_k_m, write_entries
from py_tests.support.gguf_reference import random_weight
from py_tests.support.tiny_qwen35 import start_qwen35
from tools.convert import Type, start

_USUAL = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "num_experts_per_tok": 8}
QWEN_3_30B = SimpleNamespace(
    **_USUAL,
    model_type="qwen3moe",
    num_hidden_layers=48,
    hidden_size=2048,
    intermediate_size=6144,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    moe_intermediate_size=768,
    vocab_size=151936,
    rope_parameters={"rope_theta": 1e6},
)
QWEN_35_35B = SimpleNamespace(
    **vars(QWEN_35_27B)
    | _USUAL
    | {
        "model_type": "qwen35moe",
        "num_hidden_layers": 40,
        "layer_types": QWEN_35_27B.layer_types[:40],
        "hidden_size": 2048,
        "intermediate_size": 512,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "moe_intermediate_size": 512,
    }
)
GPT_OSS_20B = SimpleNamespace(
    **_USUAL | {"num_experts_per_tok": 4},
    model_type="gpt-oss",
    num_hidden_layers=24,
    hidden_size=2880,
    intermediate_size=2880,
    num_attention_heads=64,
    num_key_value_heads=8,
    head_dim=64,
    num_experts=32,
    moe_intermediate_size=2880,
    vocab_size=201088,
    rope_parameters={"rope_theta": 1.5e5},
)
GEMMA_4_26B = SimpleNamespace(
    **_USUAL,
    model_type="gemma4",
    num_hidden_layers=30,
    hidden_size=2816,
    intermediate_size=2112,
    num_attention_heads=16,
    num_key_value_heads=2,
    head_dim=512,
    num_experts=128,
    moe_intermediate_size=704,
    vocab_size=262144,
    rope_parameters={"rope_theta": 1e6},
)
_GEMMA_WINDOWED = {"num_key_value_heads": 8, "head_dim": 256}
_GEMMA_NORMS = ("post_attention_norm", "post_ffw_norm")
_BRANCH_ENDS = ("attn_output", "ssm_out", "ffn_down", *_GEMMA_NORMS)


def _is_windowed(layer: int) -> bool:
    return layer % 6 < 5


def _start(path: Path, config: SimpleNamespace) -> Any:
    family = config.model_type
    writer = (start_qwen35 if family == "qwen35moe" else start)(path, config, family)
    writer.add_tokenizer_model("no_vocab")
    writer.add_expert_count(config.num_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if family == "qwen35moe":
        writer.add_expert_shared_feed_forward_length(config.intermediate_size)
    if family == "gpt-oss":
        writer.add_sliding_window(128)
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(32)
        writer.add_rope_scaling_orig_ctx_len(4096)
    if family == "gemma4":
        windowed = list(map(_is_windowed, range(config.num_hidden_layers)))
        del writer.kv_data[0]["gemma4.attention.head_count_kv"]
        heads = config.num_key_value_heads, _GEMMA_WINDOWED["num_key_value_heads"]
        writer.add_head_count_kv([heads[each] for each in windowed])
        writer.add_sliding_window(1024)
        writer.add_array("gemma4.attention.sliding_window_pattern", windowed)
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            writer.add_uint32(f"gemma4.{key}_swa", _GEMMA_WINDOWED["head_dim"])
        writer.add_float32("gemma4.rope.freq_base_swa", 1e4)
        writer.add_uint32("gemma4.embedding_length_per_layer_input", 0)
        writer.add_final_logit_softcapping(30)
    return writer


def _layer(config: SimpleNamespace, index: int) -> dict[str, Shape]:
    family, width, experts = config.model_type, config.hidden_size, config.num_experts
    if family == "gemma4" and _is_windowed(index):
        config = SimpleNamespace(**vars(config) | _GEMMA_WINDOWED)
    shapes = layer_shapes(config, index)
    mlp = {name: shapes.pop(name) for name in ("ffn_gate", "ffn_up", "ffn_down")}
    hidden = config.moe_intermediate_size
    shapes |= {"ffn_gate_inp": (experts, width), "ffn_down_exps": (experts, width, hidden)}
    if family == "gemma4":
        if not _is_windowed(index):
            del shapes["attn_v"]
        vectors = (*_GEMMA_NORMS, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        shapes |= mlp | dict.fromkeys((*vectors, "ffn_gate_inp.scale"), (width,))
        shapes |= {"ffn_down_exps.scale": (experts,), "layer_output_scale": (1,)}
        return shapes | {"ffn_gate_up_exps": (experts, 2 * hidden, width)}
    shapes |= dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (experts, hidden, width))
    if family == "qwen35moe":
        shapes |= {f"{name}_shexp": shape for name, shape in mlp.items()}
        shapes["ffn_gate_inp_shexp"] = (1, width)
    if family == "gpt-oss":
        shapes |= {f"{name}.bias": shape[:-1] for name, shape in shapes.items() if shape[1:]}
        shapes |= {"post_attention_norm": shapes.pop("ffn_norm")}
        shapes["attn_sinks"] = (config.num_attention_heads,)
    return shapes


def _type(config: SimpleNamespace, name: str, layer: int, shape: Shape) -> Type:
    if not shape[1:] or name.startswith(("ffn_gate_inp", "ssm_conv1d")) or name.endswith("bias"):
        return Type.F32
    if config.model_type == "gpt-oss":
        return Type.MXFP4 if name.endswith("exps") else Type.Q8_0
    type = q4_k_m("ffn_down" if "ffn_down" in name else name, layer, config.num_hidden_layers)
    # llama.cpp's choice for rows that are not whole blocks of 256.
    return {Type.Q4_K: Type.Q5_0, Type.Q6_K: Type.Q8_0}[type] if shape[-1] % 256 else type


def _entries(config: SimpleNamespace) -> Iterator[Entry]:
    family, table = config.model_type, (config.vocab_size, config.hidden_size)
    head = Type.Q8_0 if family == "gpt-oss" else Type.Q6_K
    yield "token_embd.weight", head if family in ("gpt-oss", "gemma4") else Type.Q4_K, table
    for index in range(config.num_hidden_layers):
        for name, shape in _layer(config, index).items():
            ending = "" if "." in name or name == "ssm_a" else ".weight"
            yield f"blk.{index}.{name}{ending}", _type(config, name, index, shape), shape
    yield "output_norm.weight", Type.F32, table[1:]
    if family == "gemma4":
        yield "rope_freqs.weight", Type.F32, (config.head_dim // 2,)
    else:
        yield "output.weight", head, table


def _centered(data: Tensor) -> Tensor:
    """Q4_K blocks whose mins cancel the mean of their quants, as in a real file.

    Otherwise most of a matrix lies in a few directions, along which the layers amplify any choice
    of expert that rounding turns, until no check can tell it from a fault.
    """
    blocks = data.view(-1, 144)
    scales = blocks[:, :2].contiguous().view(torch.half) * 1.5
    blocks[:, :4] = torch.cat([scales, 7.5 * scales], 1).view(torch.uint8)
    blocks[:, 8:12] = blocks[:, 4:8]
    blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    return data


def write_experts(path: Path, device: str, config: SimpleNamespace) -> None:
    """One tensor at a time, drawn on `device`."""
    is_gemma = config.model_type == "gemma4"
    ends = _BRANCH_ENDS if is_gemma else _BRANCH_ENDS[:3]
    constants = {"ssm_a": -0.125, "ssm_norm": 2**-2}
    if is_gemma:  # It does not scale its scores, and its head is the embedding.
        constants |= {"attn_q_norm": 2**-4, "post_ffw_norm_2": 2**-2, "output_norm": 2**-4}

    def values(name: str, type: Type, shape: Shape) -> Tensor:
        part = name.split(".")[2 if name.startswith("blk") else 0]
        gain = 0.1 if part.removesuffix("_exps").removesuffix("_shexp") in ends else 1.0
        if name.endswith("bias"):
            return torch.full(shape, 2**-10)
        if not shape[1:]:
            return torch.full(shape, constants.get(part, gain))
        # Gemma scales its embedding up.
        size = 1 if part == "token_embd" and not is_gemma else gain / shape[-1] ** 0.5
        rows = torch.Size(shape[:-1]).numel()
        data = random_weight(type, rows, shape[-1], device, factor=12 * size)
        return (_centered(data) if type == Type.Q4_K else data).cpu()

    write_entries(_start(path, config), list(_entries(config)), values)
