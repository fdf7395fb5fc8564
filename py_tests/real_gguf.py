"""SmolLM2-135M-Instruct as llama.cpp's own quantizer writes it, made once and kept in build/.

A few rows of each type are kept in .cache/, for a GPU machine that has no network.
"""

import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
MODEL = ROOT / "build" / "SmolLM2-135M-Instruct-Q4_K_M.gguf"
SLICES = ROOT / ".cache" / "gguf_slices.pt"


def _write_float16(path):
    """Only what the quantizer reads: there is no tokenizer, and Q and K keep their row order."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.requires_grad_(False).named_parameters():
        stored = tensor.half() if tensor.dim() == 2 else tensor.float()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored.numpy())
    finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def real_model():
    if not MODEL.exists():
        if shutil.which("llama-quantize") is None:
            pytest.skip("needs llama.cpp's llama-quantize on PATH")
        source, partial = MODEL.with_suffix(".f16"), MODEL.with_suffix(".partial")
        MODEL.parent.mkdir(exist_ok=True)
        _write_float16(source)
        subprocess.run(["llama-quantize", source, partial, "Q4_K_M"], check=True)
        source.unlink()
        partial.replace(MODEL)
    return MODEL


def real_slices():
    """Maps each ggml type in the model to up to 200 rows of one of its tensors."""
    if not SLICES.exists():
        tensors = {int(t.tensor_type): t.data for t in gguf.GGUFReader(real_model()).tensors}
        slices = {
            type: torch.atleast_2d(torch.tensor(data))[:200].clone().view(torch.uint8)
            for type, data in tensors.items()
        }
        SLICES.parent.mkdir(exist_ok=True)
        partial = SLICES.with_suffix(".partial")
        torch.save(slices, partial)
        partial.replace(SLICES)
    return torch.load(SLICES)
