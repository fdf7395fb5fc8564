"""A step of LoRA through transformers and PEFT, beside the dense model and bitsandbytes."""

import gc
import math
import statistics
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.models import MODELS
from benchmarks.report import Row
from benchmarks.synthetic import generated, write_model
from opkiln import hf

ROUNDS = 3
METHOD = f"median of {ROUNDS} steps of wall-clock time after two more"
RANK = 16
RATES, PEAKS = "Tuning with LoRA: tokens per second", "Tuning with LoRA: peak GB allocated"
# Beside the 8B: each file's name, and how it is written.
LARGER = ("Qwen3-30B-A3B", "Qwen 3.5 35B-A3B", "Qwen 3.5 27B")


class Outcome(NamedTuple):
    microseconds: float
    gigabytes: float
    loss: float
    gradient: Tensor
    """Of the first step."""


def _packed(path: Path, device: str) -> Any:
    return hf.from_gguf(path, device, torch.bfloat16)


def _dense(path: Path, device: str) -> Any:
    """With transformers' own modules throughout."""
    import transformers

    packed = _packed(path, device)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(packed.config)
    model.load_state_dict(dict(packed.dequantize().named_parameters()), assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    return model.requires_grad_(False)


def _nf4_with_liger(path: Path, device: str) -> Any:
    import bitsandbytes
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    model = _dense(path, device)
    options = {"quant_type": "nf4", "compress_statistics": True}
    for parent in list(model.model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.Linear):
                sizes = child.in_features, child.out_features
                layer = bitsandbytes.nn.Linear4bit(
                    *sizes, False, torch.bfloat16, device="meta", **options
                )
                layer.weight = bitsandbytes.nn.Params4bit(
                    child.weight.data, module=layer, **options
                ).to(device)
                setattr(parent, name, layer)
    model.is_loaded_in_4bit = True
    apply_liger_kernel_to_llama(model=model)
    return model


def with_lora(base: Any) -> Any:
    """On every linear layer but the head. Experts and routers stay frozen."""
    import peft

    names = [name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = "|".join({f".*\\.{name.rpartition('.')[2]}" for name in names if name != "lm_head"})
    base.gradient_checkpointing_enable({"use_reentrant": False})
    with torch.device(base.device):
        model = peft.get_peft_model(
            base, peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=targets)
        )
    return model.train()


def time_steps(model: Any, length: int) -> Outcome:
    torch.manual_seed(0)
    factors = [each for each in model.parameters() if each.requires_grad]
    for factor in factors:
        factor.detach().normal_(std=0.002)
    optimizer = torch.optim.AdamW(factors, 1e-4, fused=True)
    tokens = torch.randint(model.config.vocab_size, (1, length), device=model.device)
    losses: list[float] = []
    times, gradient = [], torch.empty(0)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2 + ROUNDS):
        start = time.perf_counter()
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        if not losses:
            gradient = torch.cat(
                [each.grad.flatten() for each in factors[:: len(factors) // 50 | 1]]
            ).cpu()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    if not (math.isfinite(sum(losses)) and 0 < gradient.norm() < math.inf):
        raise AssertionError(f"the losses are {losses}, and the gradient's norm {gradient.norm()}")
    microseconds = round(statistics.median(times[2:]) * 1e6, 1)
    return Outcome(
        microseconds, round(torch.cuda.max_memory_allocated() / 1e9, 2), losses[0], gradient
    )


def _check(ours: Outcome, dense: Outcome) -> None:
    error = (ours.gradient - dense.gradient).norm() / dense.gradient.norm()
    if not (abs(ours.loss / dense.loss - 1) < 1e-3 and error < 0.1):
        raise AssertionError(
            f"the loss is {ours.loss} for {dense.loss}; the gradient is {error:.1%} off"
        )


def _compare(
    name: str, path: Path, device: str, loaders: dict[str, Any], lengths: list[int]
) -> Iterator[Row]:
    outcomes: dict[int, dict[str, Outcome]] = {length: {} for length in lengths}
    for contender, load in loaders.items():
        model = with_lora(load(path, device))
        for length in lengths:
            outcomes[length][contender] = time_steps(model, length)
        del model
        gc.collect()
    for length, each in outcomes.items():
        if "dense bfloat16" in each:
            _check(each["opkiln"], each["dense bfloat16"])
        label = f"{name} ({path.stat().st_size / 1e9:.1f} GB), {length:,} tokens"
        yield Row(
            RATES, label, 0, 0, {key: one.microseconds for key, one in each.items()}, {}, length
        )
        yield Row(PEAKS, label, 0, 0, {key: one.gigabytes for key, one in each.items()}, {})


def rows(device: str) -> Iterator[Row]:
    if device != "cuda":
        return
    loaders = {"opkiln": _packed, "dense bfloat16": _dense}
    if find_spec("bitsandbytes") and find_spec("liger_kernel"):
        loaders["bitsandbytes NF4 with Liger"] = _nf4_with_liger
    from transformers.models.llama import modeling_llama

    # Liger, which comes last, patches that module.
    with generated("Llama 3 8B", write_model, device) as path, patch.dict(vars(modeling_llama)):
        results = list(_compare("Llama 3 8B", path, device, loaders, [2048, 8192]))
    for name in LARGER:
        write, config, *_ = MODELS[name]
        with generated(name, write, device, config) as path:
            results += _compare(name, path, device, {"opkiln": _packed}, [2048])
    yield from sorted(results, key=lambda row: row.table == PEAKS)
