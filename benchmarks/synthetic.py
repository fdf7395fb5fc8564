"""GGUF files with a real model's shape and types, and random weights."""

import os
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gguf
import torch
from torch import Tensor

from py_tests.support.gguf_reference import random_weight
from py_tests.support.real_vocabularies import add_tokenizer, header_of, llama_3_vocabulary
from py_tests.support.tiny_qwen35 import start_qwen35
from tools.convert import Type, start

LLAMA_3_8B = SimpleNamespace(
    model_type="llama",
    num_hidden_layers=32,
    max_position_embeddings=131072,
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    rms_norm_eps=1e-5,
    vocab_size=128256,
    rope_parameters={"rope_theta": 500000.0},
)
QWEN_3_06B = SimpleNamespace(
    model_type="qwen3",
    num_hidden_layers=28,
    max_position_embeddings=40960,
    hidden_size=1024,
    intermediate_size=3072,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    rms_norm_eps=1e-6,
    vocab_size=151936,
    rope_parameters={"rope_theta": 1e6},
    tie_word_embeddings=True,
)
QWEN_35_27B = SimpleNamespace(
    model_type="qwen35",
    num_hidden_layers=64,
    layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 16,
    max_position_embeddings=131072,
    hidden_size=5120,
    intermediate_size=17408,
    num_attention_heads=24,
    num_key_value_heads=4,
    head_dim=256,
    linear_conv_kernel_dim=4,
    linear_num_key_heads=16,
    linear_num_value_heads=48,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    rms_norm_eps=1e-6,
    vocab_size=248320,
    rope_parameters={"rope_theta": 1e7, "partial_rotary_factor": 0.25},
)

Shape = tuple[int, ...]
Entry = tuple[str, Type, Shape]
# A matrix's type, from its name, its layer and the number of layers.
Mix = Callable[[str, int, int], Type]


def q4_k_m(name: str, layer: int, layers: int) -> Type:
    """More bits go to the first and last eighth, and to every third layer between."""
    is_finer = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    return Type.Q6_K if is_finer and name in ("attn_v", "attn_qkv", "ffn_down") else Type.Q4_K


def four_types(name: str, layer: int, _layers: int) -> Type:
    """Each matrix draws its own, and the delta net's two small ones stay float32."""
    if name in ("ssm_alpha", "ssm_beta"):
        return Type.F32
    drawn = zlib.adler32(name.encode()) * (layer + 1) % 1009 % 8
    return [*[Type.Q5_K] * 3, *[Type.IQ4_XS] * 2, *[Type.Q4_K] * 2, Type.Q6_K][drawn]


def layer_shapes(config: SimpleNamespace, index: int) -> dict[str, Shape]:
    width, hidden, is_hybrid = (
        config.hidden_size,
        config.intermediate_size,
        config.model_type.startswith("qwen35"),
    )
    shapes: dict[str, Shape] = {"attn_norm": (width,)}
    if is_hybrid and config.layer_types[index] == "linear_attention":
        heads, dim = config.linear_num_value_heads, config.linear_value_head_dim
        channels = (2 * config.linear_num_key_heads + heads) * dim
        shapes |= {"attn_qkv": (channels, width), "attn_gate": (heads * dim, width)}
        shapes |= dict.fromkeys(("ssm_beta", "ssm_alpha"), (heads, width))
        shapes |= dict.fromkeys(("ssm_a", "ssm_dt.bias"), (heads,))
        shapes |= {"ssm_conv1d": (channels, 4), "ssm_norm": (dim,), "ssm_out": (width, heads * dim)}
    else:
        queries = config.num_attention_heads * config.head_dim
        shapes["attn_q"] = (queries * (1 + is_hybrid), width)
        shapes |= dict.fromkeys(
            ("attn_k", "attn_v"), (config.num_key_value_heads * config.head_dim, width)
        )
        if config.model_type not in ("llama", "gpt-oss"):
            shapes |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (config.head_dim,))
        shapes["attn_output"] = (width, queries)
    shapes["post_attention_norm" if is_hybrid else "ffn_norm"] = (width,)
    shapes |= dict.fromkeys(("ffn_gate", "ffn_up"), (hidden, width))
    return shapes | {"ffn_down": (width, hidden)}


def _tensors(config: SimpleNamespace, mix: Mix) -> Iterator[Entry]:
    table, layers = (config.vocab_size, config.hidden_size), config.num_hidden_layers
    is_tied = getattr(config, "tie_word_embeddings", False)
    yield "token_embd.weight", Type.Q6_K if is_tied else Type.Q4_K, table
    for index in range(layers):
        for name, shape in layer_shapes(config, index).items():
            type = mix(name, index, layers) if shape[1:] and name != "ssm_conv1d" else Type.F32
            yield (
                f"blk.{index}.{name}" + ".weight" * (name not in ("ssm_a", "ssm_dt.bias")),
                type,
                shape,
            )
    yield "output_norm.weight", Type.F32, table[1:]
    if not is_tied:
        yield "output.weight", Type.Q6_K, table


def _values(name: str, type: Type, shape: Shape, norm: float, device: str) -> Tensor:
    if len(shape) == 1:
        return torch.full(shape, -norm if name.endswith("ssm_a") else norm)
    return random_weight(type, *shape, device).cpu()


def write_entries(
    writer: Any, entries: list[Entry], values: Callable[[str, Type, Shape], Tensor]
) -> None:
    for name, type, shape in entries:
        block, size = gguf.GGML_QUANT_SIZES[type]
        count = torch.Size(shape).numel() // block * size
        writer.add_tensor_info(name, shape, torch.empty(0).numpy().dtype, count, type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for entry in entries:
        writer.write_tensor_data(values(*entry).numpy())
    writer.close()


def write_model(
    path: Path, device: str, config: SimpleNamespace = LLAMA_3_8B, mix: Mix = q4_k_m
) -> None:
    """One tensor at a time, drawn on `device`."""
    # With larger norms the layers amplify rounding, until no check can tell it from a fault.
    if config.model_type == "qwen35":
        writer, norm = start_qwen35(path, config), 0.12  # As in its real files, they need float32.
    else:
        writer, norm = start(path, config), 0.125
    if config.model_type == "llama":
        add_tokenizer(writer, header_of(llama_3_vocabulary()))
    else:
        writer.add_tokenizer_model("no_vocab")
    write_entries(writer, list(_tensors(config, mix)), partial(_values, norm=norm, device=device))


def write_mtp_head(path: Path, device: str, config: SimpleNamespace = QWEN_35_27B) -> None:
    """A file that has nothing else. Its output matrix has a bias that puts tokens 0 and 1 first."""
    last, width = config.num_hidden_layers, config.hidden_size
    longer = {"num_hidden_layers": last + 1, "layer_types": [*config.layer_types, "full_attention"]}
    config = SimpleNamespace(**vars(config) | longer)
    writer = start_qwen35(path, config)
    writer.add_nextn_predict_layers(1)
    entries = [entry for entry in _tensors(config, q4_k_m) if entry[0].startswith(f"blk.{last}.")]
    entries.append((f"blk.{last}.nextn.eh_proj.weight", Type.Q8_0, (width, 2 * width)))
    for name in ("enorm", "hnorm", "shared_head_norm"):
        entries.append((f"blk.{last}.nextn.{name}.weight", Type.F32, (width,)))
    output = f"blk.{last}.nextn.shared_head_head"
    entries.append((f"{output}.weight", Type.Q6_K, (config.vocab_size, width)))
    entries.append((f"{output}.bias", Type.F32, (config.vocab_size,)))

    def values(name: str, type: Type, shape: Shape) -> Tensor:
        if name.endswith(".bias"):
            return (2 - torch.arange(*shape)).clamp(min=0) * 5.0
        return _values(name, type, shape, 0.12, device)

    write_entries(writer, entries, values)


@contextmanager
def generated(name: str, write: Callable[..., None], *arguments: object) -> Iterator[Path]:
    """A file for a while. In the folder OPKILN_BENCH_FILES, if that is set, it stays for reuse."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(os.environ.get("OPKILN_BENCH_FILES", folder)) / f"{name}.gguf"
        if not path.exists():
            write(draft := path.with_suffix(".part"), *arguments)
            draft.rename(path)
        yield path
