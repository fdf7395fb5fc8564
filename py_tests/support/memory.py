"""A GPU with no memory to give."""

from contextlib import contextmanager

import torch


@contextmanager
def no_memory_left():
    """The allocator keeps its free blocks by stream, so a new stream has none."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
            yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
