"""Runs and exports Llama, Qwen2 and Qwen3 GGUF files, with their weights kept packed."""

import argparse
import math
import sys
import time
from typing import Any

import torch

from opkiln import _info, llm
from opkiln.gguf_file import GgufError, GgufFile
from opkiln.llm.tokenizer import check_tokenizer_fits


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opkiln", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, run: Any) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        command.add_argument("model", metavar="MODEL.gguf")
        command.add_argument(
            "--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)"
        )
        command.add_argument(
            "--dtype",
            choices=("bfloat16", "float16", "float32"),
            help="of activations and the cache (default: bfloat16 on a GPU, float32 on the CPU)",
        )
        return command

    generate = add_command("generate", _generate)
    generate.add_argument(
        "--prompt", required=True, help="a message, or with --raw a text to go on from"
    )
    generate.add_argument("--raw", action="store_true", help="leave out the model's chat template")
    for flag, default, meaning in (
        ("--tokens", 256, "the most to generate"),
        ("--temperature", 0.8, "0 is greedy"),
        ("--top-k", 50, "0 is off"),
        ("--top-p", 0.95, "1 is off"),
        ("--min-p", 0.0, "0 is off"),
    ):
        generate.add_argument(
            flag, type=type(default), default=default, help=f"{meaning} (default: {default})"
        )
    generate.add_argument("--seed", type=int, help="repeats a run")
    generate.add_argument("--tokenizer", help="a hub name or a folder, in place of the file's own")
    generate.add_argument("--ids", action="store_true", help="also report the tokens' numbers")
    add_command("export", _export).add_argument("package", metavar="OUT.pt2")
    about = _show_info.__doc__
    commands.add_parser("info", help=about, description=about).set_defaults(run=_show_info)
    return parser


def _report(*words: object) -> None:
    print(*words, file=sys.stderr, flush=True)


def _open(options: argparse.Namespace) -> tuple[GgufFile, str]:
    """The model's file, and the device for it."""
    gpus = _info.gpu_count()
    devices = ["cpu", *["cuda"][:gpus], *(f"cuda:{index}" for index in range(gpus))]
    device = options.device or ("cuda" if gpus else "cpu")
    if options.device != "cpu" and not gpus and torch.cuda.is_available():
        raise ValueError(f"{_info.CPU_BUILD}, or pass --device cpu")
    if device not in devices:
        raise ValueError(
            f"there is no device {device!r} that opkiln can use; there is {', '.join(devices)}"
        )
    if device != "cpu" and _info.cuda_path(torch.device(device).index) is None:
        raise ValueError(f"this build has no kernels for {device}; see `opkiln info`")
    _report(f"Reading {options.model}")
    return GgufFile(options.model), device


def _load(options: argparse.Namespace, file: GgufFile, device: str) -> llm.Decoder:
    dtype = options.dtype and getattr(torch, options.dtype)
    return llm.Decoder(file, device, dtype, shows_progress=True)


def _tokenizer(name: str | None, file: GgufFile) -> Any:
    if name is None:
        try:
            return llm.load_tokenizer(file)
        except GgufError as error:
            raise ValueError(f"{error}; --tokenizer can name one to use") from error
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(f"no tokenizer can be made from {name}: {error}") from error
    try:
        check_tokenizer_fits(tokenizer, file)
    except ValueError as error:
        raise ValueError(f"the tokenizer {name} is not the model's: {error}") from error
    return tokenizer


def _check_generate(options: argparse.Namespace) -> None:
    if any("\ud800" <= letter <= "\udfff" for letter in options.prompt):
        raise ValueError("the prompt is not valid text in this terminal's encoding")
    for name in ("top_p", "min_p"):
        if not 0 <= (value := getattr(options, name)) <= 1:
            raise ValueError(
                f"--{name.replace('_', '-')} must be a share from 0 to 1, but is {value:g}"
            )
    if not 0 <= options.temperature < math.inf:
        raise ValueError(f"--temperature must be 0 or more, but is {options.temperature:g}")
    if options.tokens < 1:
        raise ValueError(f"--tokens must be at least 1, but is {options.tokens}")


def _generate(options: argparse.Namespace) -> None:
    """Stream text from a model, and report its speed."""
    _check_generate(options)
    file, device = _open(options)
    shape = llm.Architecture(file)
    # The prompt comes before the weights, so that a mistake in it shows at once.
    tokenizer = _tokenizer(options.tokenizer, file)
    is_chat = bool(tokenizer.chat_template) and not options.raw
    prompt = (llm.encode_chat if is_chat else llm.encode_prompt)(tokenizer, options.prompt)
    decoder = _load(options, file, device)
    from transformers import TextStreamer

    settings = {
        name: getattr(options, name) for name in ("temperature", "top_k", "top_p", "min_p", "seed")
    }
    stop = shape.end_tokens | llm.stop_tokens(tokenizer)
    steps = llm.stream(decoder, [llm.Request(prompt, options.tokens, stop=stop, **settings)])

    streamer = TextStreamer(tokenizer, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    if not is_chat:
        streamer.put(torch.tensor(prompt))
    tokens, times = [], [time.perf_counter()]
    for step in steps:
        times.append(time.perf_counter())
        tokens.append(step[0])
        if step[0] not in stop:
            streamer.put(torch.tensor([step[0]]))
    streamer.end()

    if options.ids:
        _report("prompt:", *prompt)
        _report("tokens:", *tokens)
    rate = f", {(len(tokens) - 1) / (times[-1] - times[1]):.1f} tokens/s" if len(tokens) > 1 else ""
    _report(
        f"{len(prompt)} tokens read in {times[1] - times[0]:.2f} s;"
        f" {len(tokens)} generated on {decoder.device}{rate}"
    )


def _export(options: argparse.Namespace) -> None:
    """Compile a model with AOTInductor, for a C++ program."""
    decoder = _load(options, *_open(options))
    _report("Compiling, which takes a minute or more")
    llm.export(decoder, options.package)
    _report(f"Wrote {options.package}, for {decoder.device.type}")


def _show_info(_options: argparse.Namespace) -> None:
    """Print versions, architectures and the kernels in use."""
    print(*_info.lines(), sep="\n")


def main() -> int:
    options = _parser().parse_args()
    try:
        options.run(options)
    except BrokenPipeError:  # as after `| head`
        sys.stdout = None
        return 141
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        _report(f"opkiln: {str(error).splitlines()[0].removeprefix('opkiln ')}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
