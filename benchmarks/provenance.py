"""Where and on what a result was measured."""

import datetime
import re
from pathlib import Path

import torch

import opkiln
from opkiln._info import cuda_path, gpu_count

RESULTS = Path(__file__).resolve().parent / "results"


def has_gpu() -> bool:
    return gpu_count() > 0 and cuda_path() is not None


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
