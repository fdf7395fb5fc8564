"""Builds the CPU kernels with ASan and UBSan, and tests them on each instruction set here."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

BUILD = Path("build/sanitized").resolve()
TIERS = ("DEFAULT", "AVX2", "AVX512")
# What calls kernels directly. Compilers and whole models would add time and no coverage.
TESTS = ["py_tests", "-m", "not cuda and not whole_program", "-p", "no:cacheprovider"]


def build() -> None:
    options = ["-DOPKILN_CUDA=OFF", "-DOPKILN_SANITIZE=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    subprocess.run(["cmake", "-S", ".", "-B", BUILD, "-G", "Ninja", *options], check=True)
    subprocess.run(["cmake", "--build", BUILD, "--parallel", str(os.cpu_count())], check=True)
    shutil.copytree(
        "python/opkiln", BUILD / "opkiln", ignore=shutil.ignore_patterns("lib"), dirs_exist_ok=True
    )
    subprocess.run(
        ["cmake", "--install", BUILD, "--prefix", BUILD / "opkiln"],
        check=True,
        stdout=subprocess.DEVNULL,
    )


def main(arguments: list[str]) -> int:
    build()
    # Python links neither runtime. ASan must come first, and needs the other to follow exceptions.
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0",
        "PYTHONPATH": str(BUILD),
    }
    failed = []
    for tier in TIERS[: TIERS.index(torch.backends.cpu.get_cpu_capability()) + 1]:
        print(f"Testing the {tier} kernels", flush=True)
        # Reports go to the real standard error, which pytest would otherwise lose in a crash.
        command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", *TESTS, *arguments]
        if subprocess.run(
            command, env=environment | {"ATEN_CPU_CAPABILITY": tier.lower()}
        ).returncode:
            failed.append(tier)
    print(f"Failed on {', '.join(failed)}." if failed else "All passed.")
    return len(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
