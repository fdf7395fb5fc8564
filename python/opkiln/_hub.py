"""Finds the file that a name such as `org/repo:Q4_K_M` means, on the Hugging Face Hub."""

import os
import re
from contextlib import suppress
from pathlib import Path

from opkiln._native import GgufError

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*):([\w./-]+)")
_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")


def local_path(name: str | os.PathLike[str]) -> Path:
    """A path stays as it is. A hub name's file is downloaded, or found in the hub's cache."""
    path = Path(name).expanduser()
    match = _NAME.fullmatch(os.fspath(name))
    if not match or path.exists():
        return path
    import huggingface_hub as hub

    repo, tag = match.groups()
    try:
        parts = _choose(_files_of(repo), repo, tag)
        first, *_ = (Path(hub.hf_hub_download(repo, part)) for part in parts)
        return first
    except GgufError:
        raise
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        raise OSError(f"cannot fetch {name}: {' '.join(str(error).split())}") from error


def _files_of(repo: str) -> list[str]:
    import huggingface_hub as hub

    try:
        return hub.list_repo_files(repo)
    except Exception:  # With no network, what was downloaded before still opens.
        with suppress(hub.errors.CacheNotFound):
            for cached in hub.scan_cache_dir().repos:
                if cached.repo_id == repo and (main := cached.refs.get("main")):
                    return [str(f.file_path.relative_to(main.snapshot_path)) for f in main.files]
        raise


def _choose(files: list[str], repo: str, tag: str) -> list[str]:
    """The parts of the model whose name ends in the tag. X-Q4_K_M wins over X-UD-Q4_K_M."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.endswith(".gguf") and "mmproj" not in file.lower():
            models.setdefault(_PART.sub("", file), []).append(file)
    ending = re.compile(rf"(^|[-._/]){re.escape(tag.removesuffix('.gguf'))}\.gguf$", re.IGNORECASE)
    found = sorted(filter(ending.search, models), key=len)
    if not found:
        raise GgufError(
            f"{repo} has no file for {tag}; it has {', '.join(models) or 'no GGUF file'}"
        )
    if not all(set(_words(found[0])) < set(_words(other)) for other in found[1:]):
        raise GgufError(f"{repo} has several files for {tag}; name one of {', '.join(found)}")
    # A repository may hold a model both whole and in parts.
    return [found[0]] if found[0] in files else models[found[0]]


def _words(name: str) -> list[str]:
    return re.split(r"[-./]", name.lower())
