"""Where and on what a result was measured."""

import datetime
import os
import re
from pathlib import Path

import torch

import opkiln

RESULTS = Path(__file__).resolve().parent / "results"


def has_gpu() -> bool:
    return bool(opkiln.BUILD.architectures) and torch.cuda.is_available()


def cuda_path() -> str:
    """Which kernels this process runs: "hopper" or "portable"."""
    has_hopper = "90a" in opkiln.BUILD.architectures and torch.cuda.get_device_capability()[0] == 9
    return "hopper" if has_hopper and os.environ.get("OPKILN_PORTABLE") != "1" else "portable"


def provenance(device: str) -> dict[str, object]:
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["CPU"]
        tier = torch.backends.cpu.get_cpu_capability()
        hardware = f"{model[0]}, {torch.get_num_threads()} threads, {tier}"
    return {
        "hardware": hardware,
        "date": datetime.date.today().isoformat(),
        "commit": Path(opkiln.library_path()).with_name("commit.txt").read_text().strip(),
        "opkiln": opkiln.__version__,
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }
