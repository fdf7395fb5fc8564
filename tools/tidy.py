"""Runs clang-tidy on the host sources of the given build folders.

Nearly all of its time goes into torch's headers, so each CMake target is checked as one
translation unit. Its files must therefore not give the same name to two things in one namespace.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CONFIGURATION = Path(__file__).resolve().parents[1] / ".clang-tidy"
# clang cannot read GCC's precompiled header, and does not know all of its warnings.
GCC_ONLY = re.compile(r"-Winvalid-pch|-include \S*cmake_pch\S*|-Wno-maybe-uninitialized")
# Kernels join comparisons with & and | where a branch would cost more.
BRANCHLESS = "-Wno-bitwise-instead-of-logical"

Unit = tuple[str, str]
"""A target's name, and the flags of some of its sources."""


def units_of(folders: list[str]) -> dict[Unit, list[str]]:
    # A source that is compiled for several instruction sets counts once, with the last of them.
    unit_of_source = {}
    for folder in folders:
        for entry in json.loads(Path(folder, "compile_commands.json").read_text()):
            found = re.search(r" (-[DI].*) -o \S*?(\w+)\.dir/", GCC_ONLY.sub("", entry["command"]))
            if found and entry["file"].endswith(".cpp"):
                unit_of_source[entry["file"]] = (found[2], found[1])
    units = defaultdict(list)
    for source, unit in unit_of_source.items():
        units[unit].append(source)
    return units


def passes(unit: Unit, sources: list[str]) -> bool:
    target, flags = unit
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as joined:
        joined.writelines(f'#include "{source}"  // NOLINT\n' for source in sources)
        joined.flush()
        command = ["clang-tidy", "--quiet", f"--config-file={CONFIGURATION}", joined.name, "--"]
        run = subprocess.run(
            [*command, *shlex.split(flags), BRANCHLESS], capture_output=True, text=True
        )
    print(run.stdout + run.stderr if run.returncode else f"tidy: {target}", flush=True)
    return run.returncode == 0


def main(folders: list[str]) -> int:
    units = units_of(folders)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return 0 if all(list(pool.map(passes, units, units.values()))) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
