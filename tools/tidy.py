"""Runs clang-tidy once on each host source of the given build folders."""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# clang cannot read GCC's precompiled header, and does not know all of its warnings.
GCC_ONLY = re.compile(r"-Winvalid-pch|-include \S*cmake_pch\S*|-Wno-maybe-uninitialized")
# Kernels join comparisons with & and | where a branch would cost more.
BRANCHLESS = "-Wno-bitwise-instead-of-logical"


def main(folders: list[str]) -> int:
    commands = {}
    for folder in folders:
        for entry in json.loads(Path(folder, "compile_commands.json").read_text()):
            if entry["file"].endswith(".cpp"):
                commands[entry["file"]] = entry | {"command": GCC_ONLY.sub("", entry["command"])}

    with tempfile.TemporaryDirectory() as database:
        Path(database, "compile_commands.json").write_text(json.dumps(list(commands.values())))

        def passes(source: str) -> bool:
            command = ["clang-tidy", "--quiet", f"--extra-arg={BRANCHLESS}", "-p", database, source]
            run = subprocess.run(command, capture_output=True, text=True)
            print(run.stdout + run.stderr if run.returncode else f"tidy: {os.path.relpath(source)}")
            return run.returncode == 0

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return 0 if all(list(pool.map(passes, commands))) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
