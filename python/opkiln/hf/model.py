"""A model of transformers on a GGUF file's packed weights."""

import os
from typing import Any

import torch
import transformers
from tqdm import tqdm

from opkiln.gguf_file import Device, GgufFile
from opkiln.hf import experts
from opkiln.hf.compiled import unwrap_for_generate
from opkiln.hf.config import config_of
from opkiln.hf.delta_net import segment_delta_rule
from opkiln.hf.layers import fuse_layers
from opkiln.hf.lora import fuse_future_adapters
from opkiln.hf.loss import fuse_loss
from opkiln.hf.rope import fuse_rope
from opkiln.hf.saving import DenseSaver
from opkiln.hf.weights import Weights
from opkiln.llm import Architecture, Decoder
from opkiln.llm.decoder import default_dtype


@torch.inference_mode(False)
def from_gguf(
    path: str | os.PathLike[str] | Decoder,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    shows_progress: bool = False,
) -> Any:
    """A model of transformers, frozen, with the file's weights left packed.

    It is on the CPU unless `device` says otherwise. Activations are bfloat16 on a GPU and float32
    on the CPU, unless `dtype` does. For a decoder it shares the packed weights, and has its device
    and dtype.
    """
    decoder = path if isinstance(path, Decoder) else None
    file = GgufFile(path.shape.path if isinstance(path, Decoder) else path)
    if decoder is not None:
        device, dtype = device or decoder.device, dtype or decoder.dtype
    like = torch.empty(0, dtype=dtype or default_dtype(device or "cpu"), device=device or "cpu")
    if decoder is not None and like.device != decoder.device:
        raise ValueError(
            f"the decoder is on {decoder.device}, so it has no weights to share on {device}"
        )
    shape = Architecture(file)
    config = config_of(file, shape)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)

    weights = Weights(model, file, shape, like, decoder)
    modules = list(model.named_modules())
    with tqdm(modules, "Loading", unit="module", leave=False, disable=not shows_progress) as bar:
        for name, module in bar:
            weights.fill(module, name)
    weights.check_all_read()
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.get_input_embeddings().weight
    _make_buffers(model.model, like.device)
    fuse_layers(model, shape)
    fuse_rope(model.model)
    segment_delta_rule(model.model)
    fuse_future_adapters(model.model)
    fuse_loss(model)
    unwrap_for_generate(model)
    model.generation_config = _generation_config(config, file, shape)
    if shape.experts:
        model.config._experts_implementation = experts.IMPLEMENTATION
    model.hf_quantizer = DenseSaver()
    # Of the marks by which prepare_model_for_kbit_training knows a quantized model, and so turns
    # checkpointing on, this is the one that changes nothing else.
    model.hqq_quantized = True
    model.config.dtype = like.dtype
    # PEFT would ask the hub about a relative path that could be the name of a repository.
    model.config.name_or_path = model.name_or_path = os.path.join(os.curdir, file.path)
    return model.eval()


def _make_buffers(body: Any, device: torch.device) -> None:
    """Those that no state dict has."""
    body.rotary_emb = type(body.rotary_emb)(body.config).to(device)
    for module in body.children():
        if hasattr(module, "embed_scale"):
            module.embed_scale = torch.tensor(module.scalar_embed_scale, device=device)


class _GenerationConfig(transformers.GenerationConfig):  # type: ignore[misc]
    """Without transformers' top-k of 50. As a setting, another would count as a wish to sample."""

    __slots__ = ("default_top_k",)  # A slot is not saved.

    def _get_default_generation_params(self) -> dict[str, Any]:
        defaults = transformers.GenerationConfig._get_default_generation_params()
        return defaults | {"top_k": getattr(self, "default_top_k", None)}


def _generation_config(config: Any, file: GgufFile, shape: Architecture) -> Any:
    result = _GenerationConfig(
        bos_token_id=config.bos_token_id,
        pad_token_id=config.pad_token_id,
        # transformers pads with the first end token if there is no other to pad with.
        eos_token_id=sorted(
            shape.end_tokens, key=lambda token: (token != config.eos_token_id, token)
        )
        or None,
        suppress_tokens=sorted(shape.suppressed_tokens) or None,
    )
    result.default_top_k = max(file.metadata("general.sampling.top_k", 0), 0) or None
    return result
