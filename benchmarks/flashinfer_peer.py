"""FlashInfer's kernels as peers, if the package is installed. It compiles them on first use."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Peers = dict[str, Callable[..., object]]
IS_INSTALLED = importlib.util.find_spec("flashinfer") is not None


def sampler(operator: str) -> Peers:
    if not IS_INSTALLED:
        return {}
    import flashinfer

    function = getattr(flashinfer.sampling, operator)
    numbers: dict[int, Any] = {}

    def draw(probs: Tensor, **settings: Tensor) -> object:
        (setting,) = settings.values()
        if id(setting) not in numbers:  # The first call is outside any graph.
            numbers[id(setting)] = setting.item()
        # With a seed of its own it does not ask torch's generator, which a capture forbids.
        return function(probs, numbers[id(setting)], seed=1, offset=probs.data_ptr() % 2**30)

    return {"FlashInfer": draw}


def attention(
    q: Tensor, k_cache: Tensor, page_table: Tensor, seq_lens: Tensor, **_: object
) -> Peers:
    """For a batch of equal lengths and whole pages. Planning is not timed."""
    if not IS_INSTALLED:
        return {}
    import flashinfer

    batch, queries, heads, dim = q.shape
    _pages, page_size, kv_heads, _dim = k_cache.shape
    starts = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    pages = (
        starts * page_table.shape[1],
        page_table.flatten(),
        torch.full_like(seq_lens, page_size),
    )

    def planned(backend: str) -> Callable[..., object]:
        workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=q.device)
        sizes = (heads, kv_heads, dim, page_size)
        if queries == 1:
            wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                workspace, use_tensor_cores=True, backend=backend
            )
            wrapper.plan(*pages, *sizes, q_data_type=q.dtype)
        else:
            wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend)
            wrapper.plan(starts * queries, *pages, *sizes, causal=True, q_data_type=q.dtype)
        return lambda q, k_cache, v_cache, **_: wrapper.run(q.flatten(0, 1), (k_cache, v_cache))

    peers = {"FlashInfer": planned("fa2")}
    if queries > 1 and torch.cuda.get_device_capability()[0] == 9:
        peers["FlashInfer, Hopper"] = planned("fa3")
    return peers
