"""A GGUF file with Llama 3 8B's shape and vocabulary, Q4_K_M's types and random weights."""

from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import gguf
import torch
from torch import Tensor

from py_tests.support.gguf_reference import random_weight
from py_tests.support.real_vocabularies import add_tokenizer, header_of, llama_3_vocabulary
from tools.convert import Type, start

LLAMA_3_8B = SimpleNamespace(
    model_type="llama",
    num_hidden_layers=32,
    max_position_embeddings=131072,
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    rms_norm_eps=1e-5,
    vocab_size=128256,
    rope_parameters={"rope_theta": 500000.0},
)


def _tensors(config: SimpleNamespace) -> Iterator[tuple[str, Type, tuple[int, ...]]]:
    width, hidden, layers = config.hidden_size, config.intermediate_size, config.num_hidden_layers
    keys = width // config.num_attention_heads * config.num_key_value_heads
    yield "token_embd", Type.Q4_K, (config.vocab_size, width)
    for index in range(layers):
        # Q4_K_M spends more bits on the first and last eighth, and on every third layer between.
        is_outer = not layers // 8 <= index < 7 * layers // 8
        finer = Type.Q6_K if is_outer or (index - layers // 8) % 3 == 2 else Type.Q4_K
        for name, type, shape in (
            ("attn_norm", Type.F32, (width,)),
            ("attn_q", Type.Q4_K, (width, width)),
            ("attn_k", Type.Q4_K, (keys, width)),
            ("attn_v", finer, (keys, width)),
            ("attn_output", Type.Q4_K, (width, width)),
            ("ffn_norm", Type.F32, (width,)),
            ("ffn_gate", Type.Q4_K, (hidden, width)),
            ("ffn_up", Type.Q4_K, (hidden, width)),
            ("ffn_down", finer, (width, hidden)),
        ):
            yield f"blk.{index}.{name}", type, shape
    yield "output_norm", Type.F32, (width,)
    yield "output", Type.Q6_K, (config.vocab_size, width)


def _values(type: Type, shape: tuple[int, ...], device: str) -> Tensor:
    if len(shape) == 1:
        # With larger norms the layers amplify rounding, until no check can tell it from a fault.
        return torch.full(shape, 0.125)
    return random_weight(type, *shape, device).cpu()


def write_model(path: Path, device: str, config: SimpleNamespace = LLAMA_3_8B) -> None:
    """One tensor at a time, drawn on `device`."""
    writer = start(path, config)
    add_tokenizer(writer, header_of(llama_3_vocabulary()))
    for name, type, shape in _tensors(config):
        values, size = gguf.GGML_QUANT_SIZES[type]
        count = torch.Size(shape).numel() // values * size
        writer.add_tensor_info(f"{name}.weight", shape, torch.empty(0).numpy().dtype, count, type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, type, shape in _tensors(config):
        writer.write_tensor_data(_values(type, shape, device).numpy())
    writer.close()
