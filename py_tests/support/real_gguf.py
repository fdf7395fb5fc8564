"""SmolLM2-135M-Instruct as llama.cpp's own quantizer writes it, made once and kept in build/.

A few rows of each type, and a copy cut down to 3 layers and 4,096 tokens, are kept in .cache/,
for a GPU machine that has no network.
"""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import torch

from tools.convert import DEMO_MODEL, convert_pretrained, finish

ROOT = Path(__file__).resolve().parents[2]
MODEL = ROOT / "build" / "models" / "SmolLM2-135M-Instruct-Q4_K_M.gguf"
SLICES = ROOT / ".cache" / "gguf_slices.pt"
CUT = ROOT / ".cache" / "SmolLM2-cut.gguf"


def real_model():
    MODEL.parent.mkdir(parents=True, exist_ok=True)
    with open(__file__) as lock:  # Several workers may ask at once.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not MODEL.exists():
            if shutil.which("llama-quantize") is None:
                pytest.skip("needs llama.cpp's llama-quantize on PATH")
            source, partial = MODEL.with_suffix(".f16"), MODEL.with_suffix(".partial")
            convert_pretrained(DEMO_MODEL, source, gguf.GGMLQuantizationType.F16)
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


def cut_model():
    if not CUT.exists():
        reader = gguf.GGUFReader(real_model())
        CUT.parent.mkdir(exist_ok=True)
        partial = CUT.with_suffix(f".{os.getpid()}")
        writer = gguf.GGUFWriter(partial, "llama")
        for key, field in reader.fields.items():
            if key.startswith("llama.") and key != "llama.block_count":
                writer.add_key_value(key, field.contents(), field.types[0])
        writer.add_block_count(3)
        for tensor in reader.tensors:
            if not tensor.name.startswith("blk.") or int(tensor.name.split(".")[1]) < 3:
                writer.add_tensor(tensor.name, tensor.data[:4096], raw_dtype=tensor.tensor_type)
        finish(writer)
        partial.replace(CUT)
    return CUT
