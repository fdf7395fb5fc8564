"""`opkiln chat`."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress

from opkiln import llm
from opkiln.cli import settings
from opkiln.cli.model import Model, as_text, check_is_text, report, report_error


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        # A program may wait for each reply, so a line is taken as it comes.
        for number, line in enumerate(sys.stdin.buffer, 1):
            yield as_text(line, f"message {number}").removesuffix("\n")
        return
    with suppress(ImportError):
        import readline  # noqa: F401 (It gives input() editing and history.)
    report(
        "Ctrl-C drops a reply, /clear starts again, and Ctrl-D ends. End a line with \\ for more."
    )
    with suppress(EOFError):
        while True:
            text = input("> ")
            while text.endswith("\\"):
                text = text.removesuffix("\\") + "\n" + input("  ")
            yield text
    print()


def run(options: argparse.Namespace) -> None:
    """Talk with a model. Each turn reads only what is new."""
    settings.check_options(options)
    model = Model(options)
    values = settings.resolve(options, model.file)
    llm.encode_chat(model.tokenizer, model.with_system([{"role": "user", "content": "Hello"}]))
    engine, adapter = model.load()
    history: list[dict[str, str]] = []
    for line in _lines():
        if line.strip() == "/clear":
            history = []
        elif line.strip():
            messages = [*history, {"role": "user", "content": line}]
            try:
                check_is_text(line, "the message")
                prompt = llm.encode_chat(model.tokenizer, model.with_system(messages))
                result = model.reply(engine, llm.Request(prompt, adapter=adapter, **values))
                history = [*messages, result.message]
            except (ValueError, KeyboardInterrupt) as error:
                if not sys.stdin.isatty():
                    raise
                if isinstance(error, ValueError):
                    report_error(error)
