"""Runs programs as their users would."""

import io
import os
import re
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

from opkiln import cli

ROOT = Path(__file__).resolve().parents[2]


def run(*command, device="cpu", check=True):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    finished = subprocess.run(
        command, cwd=ROOT, env=os.environ | hidden, capture_output=True, text=True
    )
    assert not check or finished.returncode == 0, finished.stderr
    return finished


def call_opkiln(*arguments, input=b""):
    """The command on the CPU, in this process, which saves the seconds of its imports."""
    argv = ["opkiln", *map(str, arguments), "--device=cpu"]
    with (
        mock.patch.multiple(sys, argv=argv, stdin=io.TextIOWrapper(io.BytesIO(input))),
        redirect_stdout(io.StringIO(newline=None)) as out,
        redirect_stderr(io.StringIO(newline=None)) as errors,
    ):
        return subprocess.CompletedProcess(argv, cli.main(), out.getvalue(), errors.getvalue())


def tokens_after(label, output):
    return [int(token) for token in re.search(f"^{label}: (.*)", output, re.MULTILINE)[1].split()]
