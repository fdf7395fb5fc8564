"""Small random models of transformers, as llama.cpp's own converter writes them."""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from py_tests.support.real_vocabularies import llama_cpp_converters

_SIZES = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 1,
}
_GEMMA_3 = {
    "num_hidden_layers": 7,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 20,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
_GEMMA_4 = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 20,
    "final_logit_softcapping": 5.0,
    "hidden_size_per_layer_input": 0,
}
_ONE_MATRIX = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 512.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.5,
}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.0, 1.1, 1.2, 1.5, 2.0],
    "long_factor": [1.0, 1.5, 3.0, 9.0, 20.0, 40.0],
}
_MULTIMODAL_ROPE = {
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [6, 5, 5]},
}
KINDS = {
    "gemma3": ("gemma3_text", _GEMMA_3),
    "gemma3-27b": (
        "gemma3_text",
        _GEMMA_3 | {"num_hidden_layers": 62, "query_pre_attn_scalar": 16},
    ),
    "gemma4": ("gemma4_text", _GEMMA_4 | _ONE_MATRIX | {"global_head_dim": 512}),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA_4
        | _ONE_MATRIX
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3}
        | {"moe_intermediate_size": 32},
    ),
    "gemma4-e2b": (
        "gemma4_text",
        _GEMMA_4
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 300}
        | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True},
    ),
    "mistral3": ("ministral3", {"head_dim": 32, "rope_parameters": _YARN}),
    "phi3": ("phi3", {"sliding_window": 20}),
    "phi3-long": (
        "phi3",
        {"original_max_position_embeddings": 64, "rope_parameters": _LONG_ROPE},
    ),
    "qwen3vl": ("qwen3", _MULTIMODAL_ROPE),
    "qwen3vlmoe": (
        "qwen3_moe",
        _MULTIMODAL_ROPE
        | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
        | {"norm_topk_prob": True},
    ),
}


def random_model(name, **changes):
    kind, options = KINDS[name]
    config = transformers.AutoConfig.for_model(
        kind, **json.loads(json.dumps(_SIZES | options | changes))
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        for key, value in model.state_dict().items():
            if value.dim() > 1:
                value.normal_(0, value.shape[-1] ** -0.5)
            else:  # Gemma 3 adds 1 to a norm's weight, and Gemma 4 does not scale its scores.
                value.normal_(1, 0.1).sub_(int(kind == "gemma3_text"))
                if kind == "gemma4_text" and "q_norm" in key:
                    value *= 2 * len(value) ** -0.5
    return model


def save(name, model, folder):
    """As the converter reads it."""
    model.save_pretrained(folder)
    vocabulary = {"model": {"vocab": [""] * model.config.vocab_size}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))  # Gemma's counts its tokens.
    config = json.loads((folder / "config.json").read_text())
    if name.startswith("qwen3vl"):  # On text, its language model is a Qwen3.
        experts = "Moe" * name.endswith("moe")
        config["architectures"] = [f"Qwen3VL{experts}ForConditionalGeneration"]
    (folder / "config.json").write_text(json.dumps(config))


def convert(*folders):
    program = Path(__file__).with_name("converter.py")
    command = [sys.executable, program, llama_cpp_converters(), *folders]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr[-3000:]


@functools.cache
def _folder():
    folder = tempfile.TemporaryDirectory()
    for name in KINDS:
        save(name, random_model(name), Path(folder.name, name))
    convert(*(Path(folder.name, name) for name in KINDS))
    return folder


def stand_in(name):
    """A model, and the path of its file."""
    return random_model(name), Path(_folder().name, f"{name}.gguf")
