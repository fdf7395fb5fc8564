"""A GPU with no memory to give."""

from contextlib import contextmanager

import torch


@contextmanager
def no_memory_left(but=0):
    """The allocator keeps its free blocks by stream, so a new stream has none."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + but if but else 0
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
            yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
