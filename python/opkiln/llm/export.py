"""The decoder as an AOTInductor package, which a C++ program runs with no Python."""

import os
import tempfile
from pathlib import Path

import torch

from opkiln.llm.decoder import Decoder


def export(decoder: Decoder, path: str | os.PathLike[str]) -> None:
    """Compiles `Decoder.forward`, weights included, for any batch, length and number of pages."""
    target = Path(path).expanduser()
    if target.suffix != ".pt2" or not target.parent.is_dir():
        raise ValueError(f"{target} must end in .pt2 and lie in a folder that exists")
    caches = decoder.new_caches(pages=7, sequences=6)
    tokens, starts, page_table = (
        torch.zeros(sizes, dtype=torch.long, device=decoder.device)
        for sizes in ((2, 5), (2,), (2, 3))
    )
    dynamic = torch.export.Dim.DYNAMIC
    program = torch.export.export(
        decoder,
        (tokens, starts, page_table, caches),
        dynamic_shapes=([dynamic] * 2, [dynamic], [dynamic] * 2, [{0: dynamic} for _ in caches]),
    )
    facts = {
        name: getattr(decoder.shape, name) for name in ("kv_heads", "context", "vocabulary")
    } | {
        "layers": len(decoder.shape.cache_shapes),
        "caches": _listed(decoder.shape.cache_shapes),
        "states": _listed(decoder.shape.state_shapes),
        "page_size": caches[0].shape[1],
        "head_dim": caches[0].shape[3],
        "dtype": str(decoder.dtype).removeprefix("torch."),
    }
    for name in ("end_tokens", "suppressed_tokens"):
        facts[name] = " ".join(map(str, sorted(getattr(decoder.shape, name))))
    options = {"aot_inductor.metadata": {name: str(value) for name, value in facts.items()}}
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        partial = Path(folder) / target.name
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(partial), inductor_configs=options
        )
        partial.replace(target)


def _listed(shapes: list[list[int]]) -> str:
    return " ".join("x".join(map(str, sizes)) for sizes in shapes)
