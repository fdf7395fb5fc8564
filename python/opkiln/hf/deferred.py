"""A tensor whose values are computed when they are first read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class DeferredTensor(Tensor):
    """Every operator but a cast reads it. Autograd sees an ordinary tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any,
        shape: Any,
        dtype: torch.dtype,
        device: torch.device,
        compute: Callable[[], Tensor],
    ) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def __init__(
        self, shape: Any, dtype: torch.dtype, device: torch.device, compute: Callable[[], Tensor]
    ) -> None:
        self._compute = compute
        self._result: Tensor | None = None

    def _read(self) -> Tensor:
        if self._result is None:
            with torch.inference_mode(self.is_inference()):
                self._result = self._compute()
        return self._result

    def numpy(self, *, force: bool = False) -> Any:
        return self[...].numpy(force=force)

    def tolist(self) -> Any:
        return self._read().tolist()

    def data_ptr(self) -> int:
        return self._read().data_ptr()

    def untyped_storage(self) -> Any:
        return self._read().untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self[...].__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self[...].__deepcopy__(memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self[...])

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        source, kwargs = args[0], kwargs or {}
        # accelerate casts every result of a model to float32.
        if (
            func is torch.ops.aten._to_copy.default
            and list(kwargs) == ["dtype"]
            and source._result is None
        ):
            compute, dtype = source._compute, kwargs["dtype"]
            return cls(source.shape, dtype, source.device, lambda: compute().to(dtype))
        args, kwargs = tree_map_only(cls, cls._read, (args, kwargs))
        return func(*args, **kwargs)
