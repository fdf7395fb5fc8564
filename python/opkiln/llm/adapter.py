"""LoRA adapters for the engine."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from opkiln._hub import local_path
from opkiln._native import native, reading
from opkiln.gguf_file import GgufFile
from opkiln.llm.architecture import Architecture
from opkiln.llm.decoder import Decoder, Source


class Adapter:
    """A copy of a LoRA's factors, which a `Request` can name.

    `source` is a folder that PEFT saved, a GGUF adapter of llama.cpp, a live PEFT model, or tensors
    under PEFT's names with their `config`. Make a new one after a step of training.
    """

    def __init__(
        self,
        decoder: Decoder,
        source: str | os.PathLike[str] | Mapping[str, Tensor] | Any,
        config: Any = None,
    ) -> None:
        if isinstance(source, str | os.PathLike):
            path = os.fsencode(local_path(source))
            with reading():
                self._native = native("Adapter").load(decoder._model(), path)
            return
        if not isinstance(source, Mapping):
            source, config = _of_peft_model(source)
        if config is None:
            raise TypeError("tensors need their config: a LoraConfig, or its to_dict()")
        options = config if isinstance(config, Mapping) else config.to_dict()
        text = json.dumps(options, default=lambda v: sorted(v) if isinstance(v, set) else vars(v))
        with reading():
            self._native = native("Adapter").from_peft(decoder._model(), text, dict(source))


def convert_adapter(
    model: Source, folder: str | os.PathLike[str], target: str | os.PathLike[str]
) -> None:
    """Writes a LoRA that PEFT saved for the GGUF file `model` as an adapter of llama.cpp."""
    import gguf

    file = model if isinstance(model, GgufFile) else GgufFile(model)
    shape, path = Architecture(file), Path(target).expanduser()
    if path.exists() and GgufFile(path).metadata("general.type") != "adapter":
        raise FileExistsError(f"{path} exists, and is no adapter to replace")
    tensors = shape.adapter_tensors(file, os.fsencode(Path(folder).expanduser()))
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        writer = gguf.GGUFWriter(partial := Path(scratch, path.name), shape.name)
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", 0)  # Each B has its own scale already.
        for name, tensor in tensors.items():
            writer.add_tensor(name, tensor.contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        partial.replace(path)


def _of_peft_model(model: Any) -> tuple[dict[str, Tensor], Any]:
    if not hasattr(model, "peft_config"):
        raise TypeError(f"source must be a path, a PEFT model or tensors, but is {type(model)}")
    from peft import get_peft_model_state_dict

    names = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(names) != 1:
        raise ValueError(f"the PEFT model must have one active adapter, but has {len(names)}")
    tensors = get_peft_model_state_dict(model, adapter_name=names[0], save_embedding_layers=False)
    return tensors, model.peft_config[names[0]]
