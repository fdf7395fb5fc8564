"""Runs programs as their users would."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(*command, device="cpu", check=True):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    finished = subprocess.run(
        command, cwd=ROOT, env=os.environ | hidden, capture_output=True, text=True
    )
    assert not check or finished.returncode == 0, finished.stderr
    return finished


def tokens_after(label, output):
    return [int(token) for token in re.search(f"^{label}: (.*)", output, re.MULTILINE)[1].split()]
