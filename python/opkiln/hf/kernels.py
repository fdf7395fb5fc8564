"""opkiln's operators in the slot that transformers' own GGUF loader has for kernels."""

from types import SimpleNamespace

import torch
from torch import Tensor

from opkiln.gguf import gguf_dequantize, gguf_embedding, gguf_linear
from opkiln.moe import gguf_expert_linear


def use_gguf_kernels() -> None:
    """From now on, `from_pretrained(gguf_file=...)` keeps packed what transformers can."""
    from transformers.integrations.gguf import dequant, kernels

    operators = SimpleNamespace(
        mul_mat_vec=_mul_mat_vec,
        mul_mat_id=_mul_mat_id,
        dequantize=_dequantize,
        get_rows=_get_rows,
        GEMV_TYPES=frozenset(dequant.GGML_BLOCK),
    )
    kernels._gguf_kernel = kernels.GgufKernel(operators)


def _mul_mat_vec(data: Tensor, x: Tensor, type: int, _rows: int) -> Tensor:
    return gguf_linear(x, data, type)


def _mul_mat_id(data: Tensor, x: Tensor, ids: Tensor, type: int, _rows: int) -> Tensor:
    return gguf_expert_linear(x, data, type, ids)


def _dequantize(data: Tensor, type: int, _rows: int, _columns: int, dtype: torch.dtype) -> Tensor:
    return gguf_dequantize(data, type, dtype)


def _get_rows(data: Tensor, ids: Tensor, type: int, _columns: int, dtype: torch.dtype) -> Tensor:
    return gguf_embedding(ids, data, type, dtype)
