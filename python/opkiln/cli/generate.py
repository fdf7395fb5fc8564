"""`opkiln generate`."""

import argparse
import sys

from opkiln import llm
from opkiln.cli import batch, settings
from opkiln.cli.model import Model, as_text, check_is_text


def add_options(command: argparse.ArgumentParser) -> None:
    source = command.add_mutually_exclusive_group()
    source.add_argument(
        "--prompt", help="a message, or with --raw a text to go on from (default: standard input)"
    )
    source.add_argument("--batch", metavar="IN.jsonl", help="a request on each line")
    command.add_argument(
        "--output", metavar="OUT.jsonl", help="for the batch's results (default: IN.out.jsonl)"
    )
    command.add_argument("--raw", action="store_true", help="leave out the model's chat template")
    command.add_argument("--ids", action="store_true", help="also report the tokens' numbers")


def _prompt_of(options: argparse.Namespace) -> str:
    if options.prompt is not None:
        check_is_text(options.prompt, "the prompt")
        return options.prompt
    text = "" if sys.stdin.isatty() else as_text(sys.stdin.buffer.read(), "standard input")
    if not text.strip():
        raise ValueError("there is no prompt: give --prompt or --batch, or pipe one in")
    return text.removesuffix("\n")


def run(options: argparse.Namespace) -> None:
    """Stream text from a model and report its speed, or answer a file of requests."""
    settings.check_options(options)
    if options.batch is not None:
        batch.run(options)
        return
    if options.output is not None:
        raise ValueError("--output needs --batch")
    text, model = _prompt_of(options), Model(options)
    values = settings.resolve(options, model.file)
    given = model.prompt_of(text, options.raw)
    is_chat = not isinstance(given, str)
    prompt = (llm.encode_chat if is_chat else llm.encode_prompt)(model.tokenizer, given)
    engine, adapter = model.load()
    lead = "" if is_chat else model.tokenizer.decode(prompt, skip_special_tokens=True)
    model.reply(engine, llm.Request(prompt, adapter=adapter, **values), lead)
