"""What CMake decides on machines with other cards, toolkits and builds of torch."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from py_tests.support.programs import ROOT

pytestmark = pytest.mark.whole_program


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\nprintf '{text}'\n")
    path.chmod(0o755)
    return path


def fake_torch(folder, cuda):
    header = "include/torch/headeronly/version.h"
    (folder / header).parent.mkdir(parents=True)
    (folder / header).write_text('#define TORCH_VERSION "2.11.0"')
    (folder / "include/torch/csrc/api/include").mkdir(parents=True)
    (folder / "lib").mkdir()
    if cuda:
        (folder / "lib/libtorch_cuda.so").touch()
        (folder / "lib/libc10_cuda.so").write_bytes(f"\0libcudart.so.{cuda}\0".encode())
    return f"-DOPKILN_TORCH_ROOT={folder}"


@pytest.fixture
def configure(tmp_path):
    """Returns whether CMake succeeds where nvidia-smi lists `cards`, and what it says."""

    def run(cards, *options):
        script(tmp_path / "bin/nvidia-smi", cards)
        finished = subprocess.run(
            ["cmake", "-S", ROOT, "-B", tmp_path / "build", "--log-level=NOTICE", *options],
            env=os.environ | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"},
            capture_output=True,
            text=True,
        )
        return finished.returncode == 0, " ".join(finished.stderr.split())

    return run


@pytest.mark.skipif(any(Path("/dev").glob("nvidia[0-9]*")), reason="this machine has a GPU")
def test_no_gpu_gets_a_cpu_build(configure, tmp_path):
    is_done, words = configure("", fake_torch(tmp_path / "torch", 13))
    assert is_done
    assert "for the CPU only, because this machine has no GPU" in words


@pytest.mark.parametrize(
    ("cards", "cuda", "toolkit", "advice"),
    [
        ("8.9", None, "13.0", "need a CUDA build of torch"),
        ("7.5", 13, "13.0", "sm_80 or later, but this machine has sm_75"),
        ("8.9", 12, "12.4", "is CUDA 12.4 Install the CUDA toolkit 12.8"),
        ("8.9", 12, "13.0", "built for CUDA 12, and no nvcc of that major version"),
        ("12.0", 13, "12.8", "pip install 'cuda-toolkit[nvcc,nvvm,crt,cccl]==13.*'"),
    ],
)
def test_a_gpu_never_gets_a_cpu_build_unasked(cards, cuda, toolkit, advice, configure, tmp_path):
    nvcc = script(tmp_path / "cuda/bin/nvcc", f"Cuda compilation tools, release {toolkit}, V")
    options = (fake_torch(tmp_path / "torch", cuda), f"-DCMAKE_CUDA_COMPILER={nvcc}")
    is_done, words = configure(cards, *options)
    assert not is_done
    assert advice in words
    assert "-DOPKILN_CUDA=OFF" in words
    assert configure(cards, *options, "-DOPKILN_CUDA=OFF")[0]


@pytest.mark.skipif(not (shutil.which("nvcc") and torch.version.cuda), reason="needs a toolkit")
def test_the_build_is_for_the_cards_that_are_present(configure):
    is_done, words = configure(r"12.0\n7.5\n8.6\n8.6\n", f"-DOPKILN_TORCH_ROOT={torch.__path__[0]}")
    assert is_done
    assert words.endswith("for sm_86, sm_120")
