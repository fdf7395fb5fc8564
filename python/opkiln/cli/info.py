"""`opkiln info`: the build, or what a model's file is and needs."""

import argparse
import math
from collections import Counter
from collections.abc import Iterator

import torch

from opkiln import _info, llm
from opkiln.cli import model
from opkiln.gguf_file import GgufError, GgufFile
from opkiln.llm.decoder import default_dtype

# For a chunk of a prompt, the logits and the graphs.
_STEP_BYTES = 10**9
_USUAL_CONTEXTS = (4096, 32768, 131072)


def add_options(command: argparse.ArgumentParser) -> None:
    model.add_options(command, needs_model=False)
    model.add_cache_option(command)
    command.add_argument("--context", type=int, help="tokens of a prompt and its reply together")


def run(options: argparse.Namespace) -> None:
    """Print versions and the kernels in use, or whether a model runs and in what memory."""
    for line in _info.lines() if options.model is None else _model_lines(options):
        print(line, flush=True)


def _gigabytes(count: int) -> str:
    """Rounded up, so that it is enough as a budget."""
    return f"{math.ceil(count / 1e7) / 100:.2f} GB"


def _model_lines(options: argparse.Namespace) -> Iterator[str]:
    device = model.chosen_device(options)
    file = GgufFile(options.model)
    yield f"file: {file.path}"
    yield f"family: {file.metadata('general.architecture', 'not stated')}"
    counts, sizes = Counter[str](), Counter[str]()
    for name in file:
        type, size = file.type_and_bytes(name)
        counts[type] += 1
        sizes[type] += size
    for type, size in sizes.most_common():
        yield f"type {type}: {counts[type]} tensor{'s' * (counts[type] > 1)}, {_gigabytes(size)}"
    try:
        shape = llm.Architecture(file)
    except GgufError:
        yield "runs: no"
        raise

    experts = f", {shape.experts_per_token} of {shape.experts} experts" if shape.experts else ""
    window = f", a window of {shape.window:,}" if shape.window else ""
    context = f", a context of {shape.context:,}"
    yield f"shape: {shape.layers} layers of {shape.width:,}{experts}{context}{window}"
    yield "runs: yes" + ", and drafts with its MTP head" * shape.has_mtp_head
    try:
        has_template = llm.load_tokenizer(file).chat_template
        yield f"text: yes, with {'a' if has_template else 'no'} chat template"
    except GgufError as error:
        yield f"text: only with --tokenizer, since {error}"
    yield from _memory_lines(options, shape, sizes.total(), device)


def _memory_lines(
    options: argparse.Namespace, shape: llm.Architecture, weights: int, device: str
) -> Iterator[str]:
    contexts = [*(each for each in _USUAL_CONTEXTS if each < shape.context), shape.context]
    if options.context is not None:
        if not 1 <= options.context <= shape.context:
            raise ValueError(
                f"--context must be from 1 to {shape.context:,}, but is {options.context}"
            )
        contexts = [options.context]
    dtype = getattr(torch, options.dtype) if options.dtype else default_dtype(device)
    yield (
        f"memory on {device} in {str(dtype).removeprefix('torch.')}: {_gigabytes(weights)} of"
        f" weights, about {_gigabytes(_STEP_BYTES)} for a step, and the cache"
    )
    for context in contexts:
        cache = shape.cache_bytes(context, dtype, model.cache_dtype(options))
        total = _gigabytes(weights + _STEP_BYTES + cache)
        yield f"  {context:,} tokens: {total} in all, of which {_gigabytes(cache)} of cache"
