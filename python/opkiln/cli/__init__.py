"""Runs and exports GGUF models, with their weights kept packed."""

import argparse
import sys
from collections.abc import Callable

import torch

from opkiln import llm
from opkiln.cli import chat, generate, info, model, settings


def _export(options: argparse.Namespace) -> None:
    """Compile a model with AOTInductor, for a C++ program."""
    decoder = model.load_decoder(options, *model.open_file(options))
    model.report("Compiling, which takes a minute or more")
    llm.export(decoder, options.package)
    model.report(f"Wrote {options.package}, for {decoder.device.type}")


def _convert_adapter(options: argparse.Namespace) -> None:
    """Write a LoRA that PEFT saved as a GGUF adapter, for llama.cpp."""
    llm.convert_adapter(options.model, options.adapter, options.output)
    model.report(f"Wrote {options.output}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opkiln", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, run: Callable[..., None]) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        return command

    for name, run in (("generate", generate.run), ("chat", chat.run)):
        command = add_command(name, run)
        model.add_options(command)
        if name == "generate":
            generate.add_options(command)
        model.add_engine_options(command)
        settings.add_options(command, max_tokens=256 if name == "generate" else None)
    export = add_command("export", _export)
    model.add_options(export)
    export.add_argument("package", metavar="OUT.pt2")
    convert = add_command("convert-adapter", _convert_adapter)
    convert.add_argument("model", metavar="MODEL", help="the GGUF file that the adapter is for")
    convert.add_argument("adapter", metavar="FOLDER")
    convert.add_argument("output", metavar="OUT.gguf")
    info.add_options(add_command("info", info.run))
    return parser


def main() -> int:
    options = _parser().parse_args()
    try:
        options.run(options)
    except BrokenPipeError:  # as after `| head`
        sys.stdout = None
        return 141
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        model.report_error(error)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
