"""Which of the library's kernels this machine runs."""

import os
import platform
from collections.abc import Iterator

import torch

from opkiln._library import BUILD, library_path

CPU_BUILD = "there is a GPU, but opkiln was built for the CPU only; build it again on this machine"


def gpu_count() -> int:
    """Of the GPUs that both torch and this build can see."""
    return torch.cuda.device_count() if BUILD.architectures else 0


def cuda_path(device: int | None = None) -> str | None:
    """The name of the kernels that a card runs, or None if the build has no code for it.

    "cluster" adds PDL, TMA and clusters to "portable", and "hopper" adds wgmma to those. A card
    that OPKILN_EMULATE names stands for itself.
    """
    major, minor = torch.cuda.get_device_capability(device)
    built = [divmod(int(name.removesuffix("a")), 10) for name in BUILD.architectures]
    # Machine code serves later cards of its own generation, and the newest has PTX for all later.
    if not any(one <= (major, minor) and (one[0] == major or one == max(built)) for one in built):
        return None
    if os.environ.get("OPKILN_PORTABLE") == "1":
        return "portable"
    if emulated := os.environ.get("OPKILN_EMULATE"):
        return emulated
    if major == 9 and "90a" in BUILD.architectures:
        return "hopper"
    return "cluster" if max(one for one in built if one <= (major, minor)) >= (9, 0) else "portable"


def lines() -> Iterator[str]:
    yield f"opkiln {BUILD.version}, built for torch {BUILD.torch}"
    yield f"library: {library_path()}"
    flavour = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPU only"
    yield f"torch {torch.__version__} ({flavour}), Python {platform.python_version()}"
    names = ", ".join(f"sm_{name}" for name in BUILD.architectures)
    yield f"architectures: {f'{names}, with PTX for later cards' if names else 'none, a CPU build'}"
    tier = torch.backends.cpu.get_cpu_capability()
    yield f"cpu: {tier} kernels, {torch.get_num_threads()} threads"
    for device in range(gpu_count()):
        card = "{}{}".format(*torch.cuda.get_device_capability(device))
        path = cuda_path(device)
        kernels = f"{path} kernels" if path else "no kernels for this card in this build"
        yield f"cuda:{device}: {torch.cuda.get_device_name(device)} (sm_{card}), {kernels}"
    if BUILD.architectures and gpu_count() == 0:
        yield "cuda: torch finds no GPU"
    if not BUILD.architectures and torch.cuda.is_available():
        yield f"cuda: {CPU_BUILD}"
