"""Writes the codebooks of the IQ formats as a C++ header: python -m tools.codebooks"""

from pathlib import Path
from typing import Any

import gguf.quants

HEADER = Path(__file__).resolve().parents[1] / "kernels" / "gguf" / "formats" / "codebooks.h"
TYPES = ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
_START = """\
// The codebooks of the IQ formats, which ggml (MIT licence) defines. tools/codebooks.py writes this
// file from the gguf package.
//
// An entry has the levels of 8 values in 2 bits each, or of 4 in 4 bits each, the first lowest.
#pragma once

#include <cstdint>

namespace opkiln::kernels::gguf {
"""


def _table(name: str) -> str:
    format: Any = getattr(gguf.quants, name)
    format.init_grid()
    rows = format.grid.reshape(format.grid_shape).tolist()
    bits = 16 // format.grid_shape[1]
    entries = [
        f"0x{sum(format.grid_map.index(value) << bits * i for i, value in enumerate(row)):04x},"
        for row in rows
    ]
    lines = ("    " + " ".join(entries[i : i + 12]) + "\n" for i in range(0, len(entries), 12))
    return f"\ninline constexpr uint16_t k{name}Levels[{len(entries)}] = {{\n{''.join(lines)}}};\n"


def text() -> str:
    return _START + "".join(map(_table, TYPES)) + "\n}  // namespace opkiln::kernels::gguf\n"


if __name__ == "__main__":
    HEADER.write_text(text())
