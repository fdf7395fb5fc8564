"""Packed weights in state dicts, which hold their bytes, and in `save_pretrained`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.quantizers import HfQuantizer

from opkiln.hf.tensor import GgufTensor

# These go into an adapter, which must fit the dense model too.
_SAVED_BY_PEFT = (
    "embed_tokens.base_layer.",
    "lm_head.base_layer.",
    ".modules_to_save.",
    ".token_adapter.base_layer.",
)


def keep_bytes_in_state_dict(module: Module) -> None:
    """As opkiln.nn's packed modules do: `weight` is uint8, and `weight_type` has the ggml id."""
    module.register_state_dict_post_hook(_store_bytes)
    module.register_load_state_dict_pre_hook(_load_bytes)


def _keys(key: str, weight: GgufTensor) -> dict[str, str]:
    """By the names of the inner tensors. The orders are the model's own, and are not stored."""
    names = [name for name in weight.inner_tensors() if not name.endswith("_order")]
    return {name: key if name == "blocks" else f"{key}_{name}" for name in names}


def _store_bytes(module: Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    for name, weight in module.named_parameters(recurse=False):
        # PEFT takes the keys of a layer's own state dict for those of the dense layer.
        if not isinstance(weight, GgufTensor) or not prefix:
            continue
        if any(place in prefix for place in _SAVED_BY_PEFT):
            state[prefix + name] = weight.dequantize().cpu()
            continue
        inner = weight.in_order().inner_tensors()
        state |= {key: inner[part] for part, key in _keys(prefix + name, weight).items()}
        state[f"{prefix}{name}_type"] = torch.tensor(
            weight.form.types, device=weight.device
        ).squeeze()


def _load_bytes(module: Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    errors = rest[-1]
    for name, weight in module.named_parameters(recurse=False):
        key = prefix + name
        if (
            not isinstance(weight, GgufTensor)
            or key not in state
            or state[key].dtype != torch.uint8
        ):
            continue
        types = state.pop(f"{key}_type", torch.tensor(weight.form.types)).flatten().tolist()
        stored = {
            part: state.pop(each) for part, each in _keys(key, weight).items() if each in state
        }
        own = {part: each for part, each in weight.inner_tensors().items() if part != "row_order"}
        inner = own | stored
        if tuple(types) != weight.form.types:
            errors.append(
                f"{key} is of ggml type {types}, but the model's is of {list(weight.form.types)}"
            )
        elif any(inner[part].shape != each.shape for part, each in own.items()):
            errors.append(
                f"{key} has {list(inner['blocks'].shape)} bytes, not {list(weight.blocks.shape)}"
            )
        else:
            state[key] = GgufTensor(weight.form, weight.dtype, inner)


class DenseSaver(HfQuantizer):  # type: ignore[misc]
    """Makes `save_pretrained` write an ordinary model, and `model.dequantize()` unpack one."""

    is_trainable = True
    is_compileable = True

    def __init__(self) -> None:
        super().__init__(quantization_config=None)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def get_state_dict_and_metadata(
        self, model: Any, **_: Any
    ) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # Only its adapter is saved.
            return None, {}
        weights = dict(model.named_parameters(remove_duplicate=False))
        dense = {
            id(weight): weight.dequantize().cpu()
            for weight in model.parameters()
            if isinstance(weight, GgufTensor)
        }
        state = model.state_dict()
        for name, weight in weights.items():
            if isinstance(weight, GgufTensor):
                for key in (*_keys(name, weight).values(), f"{name}_type"):
                    state.pop(key, None)
                state[name] = dense[id(weight)]
        return state, {}

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for weight in model.parameters():
            if isinstance(weight, GgufTensor):
                weight.unpack_()
        return model.to(dtype)
