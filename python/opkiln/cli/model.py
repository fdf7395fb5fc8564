"""The options that name a model, and what they open."""

import argparse
import io
import json
import sys
import time
from typing import Any

import torch

from opkiln import _info, llm
from opkiln.gguf_file import GgufError, GgufFile
from opkiln.llm.tokenizer import check_tokenizer_fits


def report(*words: object) -> None:
    print(*words, file=sys.stderr, flush=True)


def report_error(error: BaseException) -> None:
    report(f"opkiln: {str(error).splitlines()[0].removeprefix('opkiln ')}")


def acceptance(engine: llm.Engine, before: Any) -> str:
    """A clause on the drafts since the engine had those stats, if there were any."""
    drafted = engine.stats.drafted_tokens - before.drafted_tokens
    accepted = engine.stats.accepted_tokens - before.accepted_tokens
    return (
        f"; {accepted} of {drafted} drafts accepted ({accepted / drafted:.0%})" if drafted else ""
    )


def as_text(data: bytes, name: str) -> str:
    """With or without a byte-order mark, and with any line ends."""
    encoding = json.detect_encoding(data)
    try:
        return io.StringIO(data.decode(encoding), newline=None).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise ValueError(f"{name}, line {line}: it is not UTF-8 text") from None


def check_is_text(text: str, name: str) -> None:
    if any("\ud800" <= letter <= "\udfff" for letter in text):
        raise ValueError(f"{name} is not valid text in this terminal's encoding")


def add_options(command: argparse.ArgumentParser, needs_model: bool = True) -> None:
    command.add_argument(
        "model",
        metavar="MODEL",
        nargs=None if needs_model else "?",
        help="a GGUF file, or org/repo:Q4_K_M",
    )
    command.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    command.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        help="of activations and the cache (default: bfloat16 on a GPU, float32 on the CPU)",
    )


def add_cache_option(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--cache-dtype", choices=("float8",), help="keeps keys and values in 8 bits"
    )


def cache_dtype(options: argparse.Namespace) -> torch.dtype | None:
    return torch.float8_e4m3fn if options.cache_dtype else None


def add_engine_options(command: argparse.ArgumentParser) -> None:
    add_cache_option(command)
    command.add_argument("--system", help="a system prompt")
    command.add_argument("--adapter", help="a LoRA: a folder that PEFT saved, or a GGUF adapter")
    command.add_argument("--tokenizer", help="a hub name or a folder, in place of the file's own")
    command.add_argument(
        "--draft",
        default="auto",
        help="for speculative decoding: ngram, none, or the file of a smaller model or an MTP head"
        " (default: the model's own head, if it has one)",
    )
    command.add_argument(
        "--draft-tokens", type=int, metavar="N", help="drafts in a step (default: as many as pay)"
    )
    command.add_argument(
        "--memory",
        type=float,
        metavar="GB",
        help="for the cache (default: what is needed and free)",
    )


def chosen_device(options: argparse.Namespace) -> str:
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
    return device


def open_file(options: argparse.Namespace) -> tuple[GgufFile, str]:
    """The model's file, and the device for it."""
    device = chosen_device(options)
    report(f"Reading {options.model}")
    return GgufFile(options.model), device


def load_decoder(options: argparse.Namespace, file: GgufFile, device: str) -> llm.Decoder:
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


class Model:
    """Its weights are loaded last, so that a mistake in a prompt shows at once."""

    def __init__(self, options: argparse.Namespace) -> None:
        check_is_text(options.system or "", "the system prompt")
        if options.memory is not None and not 0 < options.memory < 1e6:
            raise ValueError(f"--memory must be a positive number of GB, but is {options.memory:g}")
        self._options = options
        self.file, self.device = open_file(options)
        self.shape = llm.Architecture(self.file)
        self.tokenizer = _tokenizer(options.tokenizer, self.file)

    def with_system(self, messages: list[Any]) -> list[Any]:
        first = messages[0] if messages and isinstance(messages[0], dict) else {}
        if self._options.system is None or first.get("role") == "system":
            return messages
        return [{"role": "system", "content": self._options.system}, *messages]

    def prompt_of(self, text: str, is_raw: bool) -> Any:
        """A chat of one message if it can be one, and otherwise the text."""
        if self.tokenizer.chat_template and not is_raw:
            return self.with_system([{"role": "user", "content": text}])
        if self._options.system is not None:
            raise ValueError("--system needs the model's chat template, and no --raw")
        return text

    def load(self) -> tuple[llm.Engine, llm.Adapter | None]:
        options = self._options
        decoder = load_decoder(options, self.file, self.device)
        self.device = str(decoder.device)
        memory = options.memory and int(options.memory * 1e9)
        adapter = llm.Adapter(decoder, options.adapter) if options.adapter else None
        engine = llm.Engine(
            decoder,
            tokenizer=self.tokenizer,
            memory=memory,
            cache_dtype=cache_dtype(options),
            draft=None if options.draft == "none" else options.draft,
            draft_tokens=options.draft_tokens,
        )
        return engine, adapter

    def reply(self, engine: llm.Engine, request: llm.Request, lead: str = "") -> llm.Result:
        """Streams `lead` and the request's text, and reports the speed."""
        result, before = llm.Result(0, 0, engine.encode(request)), engine.stats
        times, number = [time.perf_counter()], engine.add(request)
        try:
            print(lead, end="", flush=True)
            while engine.busy:
                for output in engine.step():
                    times.append(time.perf_counter())
                    # Reasoning goes to standard error, and its last line ends before the answer.
                    ends_reasoning = result.reasoning and output.text and not result.text
                    print(
                        output.reasoning,
                        end="\n" * bool(ends_reasoning),
                        file=sys.stderr,
                        flush=True,
                    )
                    result.extend(output)
                    print(output.text, end="", flush=True)
        finally:
            engine.cancel(number)
            print(flush=True)
        if result.error:
            raise ValueError(result.error)

        if getattr(self._options, "ids", False):
            report("prompt:", *result.prompt)
            report("tokens:", *result.tokens)
        count, reused = len(result.tokens), engine.stats.reused_tokens - before.reused_tokens
        kept = f", after {reused} kept" if reused else ""
        rate = f", {(count - 1) / (times[-1] - times[1]):.1f} tokens/s" if count > 1 else ""
        report(
            f"{len(result.prompt) - reused} tokens read in {times[1] - times[0]:.2f} s{kept};"
            f" {count} generated on {self.device}{rate}{acceptance(engine, before)}"
        )
        return result
