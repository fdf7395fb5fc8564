"""A tensor that looks like a frozen dense weight, and holds GGUF blocks.

Products and look-ups read the blocks. Any other reader gets a dequantized copy for that one call.
A write, or a wish for a gradient, turns the very object into an ordinary dense tensor, so that
every module and optimizer that holds it goes on with the same weight.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter, functional
from torch.utils._pytree import tree_leaves, tree_map_only

from opkiln.gguf import gguf_dequantize, gguf_embedding

aten = torch.ops.aten
_gguf_linear = torch.ops.opkiln.gguf_linear.default  # Generation is bound by the host.
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_ORDERS = ("row_order", "column_order")


class Form(NamedTuple):
    """How a weight's inner tensors make its values. Those are, by name:

    blocks, scale         uint8 [..., rows, bytes_per_row], and any float32 factor for each row
    up_blocks, up_scale   for experts' gate and up: the same for the second half of the rows
    row_order             if given, the place in `blocks` of each of the weight's rows
    column_order          if given, the weight's column that each of the blocks' columns is
    """

    types: tuple[int, ...]
    columns: int
    is_transposed: bool = False
    """As gpt-oss's experts are: [experts, columns, rows], with gate and up in turn."""


class _FrozenError(RuntimeError):
    def __init__(self) -> None:
        super().__init__(
            "opkiln: a packed weight cannot be written through a view; make it dense first,"
            " with weight.unpack_() or model.dequantize()"
        )


class GgufTensor(Tensor):
    form: Form
    blocks: Tensor
    scale: Tensor | None = None
    up_blocks: Tensor | None = None
    up_scale: Tensor | None = None
    row_order: Tensor | None = None
    column_order: Tensor | None = None
    _names: tuple[str, ...]
    _owner: "GgufTensor | None" = None  # of which this is the `.data` or a detached alias
    _is_parameter = False

    @staticmethod
    def __new__(cls: Any, form: Form, dtype: torch.dtype, inner: dict[str, Tensor]) -> Any:
        *experts, rows, _ = inner["blocks"].shape
        matrix = (rows * len(form.types), form.columns)
        shape = (*experts, *(matrix[::-1] if form.is_transposed else matrix))
        with torch.inference_mode(False):  # A view of a normal tensor must be one too.
            return Tensor._make_wrapper_subclass(
                cls, shape, dtype=dtype, device=inner["blocks"].device
            )

    def __init__(self, form: Form, dtype: torch.dtype, inner: dict[str, Tensor]) -> None:
        self.form, self._names = form, tuple(inner)
        vars(self).update(inner)

    @property
    def _is_param(self) -> bool:
        return self._is_parameter

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        """`Parameter(tensor)` marks a detached alias so, which then stands alone."""
        self._is_parameter, self._owner = value, None

    def inner_tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self._names}

    def mapped(
        self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None
    ) -> "GgufTensor":
        inner = {name: change(tensor) for name, tensor in self.inner_tensors().items()}
        return GgufTensor(self.form, dtype or self.dtype, inner)

    def along_rows(self, change: Callable[[Tensor], Tensor]) -> "GgufTensor":
        """With a change to the first dimension."""
        inner = self.in_order().inner_tensors()
        inner |= {name: change(tensor) for name, tensor in inner.items() if name not in _ORDERS}
        return GgufTensor(self.form, self.dtype, inner)

    def in_order(self) -> "GgufTensor":
        """With no `row_order`. Whole rows move, so no block is unpacked."""
        inner = self.inner_tensors()
        if (order := inner.pop("row_order", None)) is None:
            return self
        inner |= {name: tensor[order] for name, tensor in inner.items() if name not in _ORDERS}
        return GgufTensor(self.form, self.dtype, inner)

    def parts(self) -> list[tuple[Tensor, int, Tensor | None]]:
        """The blocks, type and scale of the one matrix, or of gate and up."""
        first = self.blocks, self.form.types[0], self.scale
        return (
            [first]
            if self.up_blocks is None
            else [first, (self.up_blocks, self.form.types[1], self.up_scale)]
        )

    def lasting_blocks(self) -> Tensor:
        """A copy, if FSDP has gathered them only for the call."""
        return self.blocks.clone() if hasattr(self.blocks, "is_gathered") else self.blocks

    def dequantize(self) -> Tensor:
        """A dense copy."""
        direct = self.dtype if self.dtype in _FLOATS else torch.float32
        parts = [
            gguf_dequantize(blocks, type, direct)
            if scale is None
            else gguf_dequantize(blocks, type, torch.float32) * scale[..., None]
            for blocks, type, scale in self.parts()
        ]
        values = parts[0]
        if len(parts) > 1:
            values = torch.stack(parts, 2 if self.form.is_transposed else 1).flatten(1, 2)
        if self.row_order is not None:
            values = values[self.row_order]
        if self.column_order is not None:
            values = values[:, self.column_order.argsort()]
        return (values.mT if self.form.is_transposed else values).to(self.dtype).contiguous()

    def unpack_(self) -> Tensor:
        """Turns this object, and any weight whose `.data` it is, into a dense tensor."""
        if self._base is not None:
            raise _FrozenError
        with torch.inference_mode(False):
            owner = self._owner
            if isinstance(owner, GgufTensor):
                owner.unpack_()
            self._become(self.dequantize() if owner is None else owner.detach())
        return self

    def _become(self, values: Tensor) -> None:
        other = values.detach()
        if isinstance(self, Parameter):
            other = Parameter(other, requires_grad=False)
        other.requires_grad_(self.requires_grad)
        # torch.utils.swap_tensors would refuse while a view or an autograd graph holds the weight.
        # Those go on with the packed values, which `other` now has.
        self.__class__, other.__class__ = other.__class__, self.__class__  # type: ignore[assignment]
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__
        torch._C._swap_tensor_impl(self, other)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"GgufTensor(shape={list(self.shape)}, types={list(self.form.types)},"
            f" dtype={self.dtype}, device='{self.device}')"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _restored, (tuple(self.form), self.dtype, self.inner_tensors(), self._is_parameter)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GgufTensor":
        return _restored(
            self.form, self.dtype, self.mapped(Tensor.clone).inner_tensors(), self._is_parameter
        )

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Form, torch.dtype]]:
        return list(self._names), (self.form, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, *_: Any) -> "GgufTensor":
        return GgufTensor(context[0], context[1], inner)

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[list[Tensor], list[str]]:
        """The last shard may be a view of the start of its padded buffer."""
        names = [name for name in self._names if name not in _ORDERS]
        rows = self.blocks.untyped_storage().nbytes() // self.blocks.stride(0)
        shards = [getattr(self, name) for name in names]
        return [one.as_strided((rows, *one.shape[1:]), one.stride(), 0) for one in shards], names

    def fsdp_post_all_gather(
        self,
        gathered: tuple[Tensor, ...],
        names: list[str],
        dtype: torch.dtype,
        *,
        out: Tensor | None = None,
    ) -> tuple["GgufTensor", tuple[Tensor, ...]] | None:
        if out is not None:  # It has the same buffers still.
            return None
        gathered[0].is_gathered = True  # type: ignore[attr-defined]
        return GgufTensor(
            self.form, dtype, self.inner_tensors() | dict(zip(names, gathered, strict=True))
        ), gathered

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is functional.linear:
                return _linear(*args, **kwargs)
            if func is functional.embedding:
                return _embedding(*args, **kwargs)
            if func in _FUNCTIONS:
                return _FUNCTIONS[func](*args, **kwargs)
            try:
                return func(*args, **kwargs)
            except _FrozenError:
                target = kwargs.get("out", tree_leaves((args, kwargs))[0])
                if not isinstance(target, GgufTensor):
                    raise
            target.unpack_()
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _OPERATORS and isinstance(args[0], GgufTensor):
            result = _OPERATORS[func](*args, **kwargs)
            if result is not None:
                return result
        return _on_dense_values(func, args, kwargs)


def _restored(
    form: Any, dtype: torch.dtype, inner: dict[str, Tensor], is_parameter: bool
) -> GgufTensor:
    tensor = GgufTensor(Form(*form), dtype, inner)
    tensor._is_param = is_parameter
    return tensor


torch.serialization.add_safe_globals([_restored])


class _View(Tensor):
    """A view that has no packed form, such as the transpose. A write to a copy would be lost."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, like: Tensor, device: torch.device, values: Callable[[], Tensor]) -> Any:
        with torch.inference_mode(False):
            return Tensor._make_wrapper_subclass(
                cls,
                like.shape,
                like.stride(),
                like.storage_offset(),
                dtype=like.dtype,
                device=device,
            )

    def __init__(self, like: Tensor, device: torch.device, values: Callable[[], Tensor]) -> None:
        self._like, self._compute = like, values

    def dequantize(self) -> Tensor:
        return self._compute()

    def numpy(self, *, force: bool = False) -> Any:
        return self._compute().numpy(force=force)

    def tolist(self) -> Any:
        return self._compute().tolist()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _on_dense_values(func, args, kwargs or {})


def _dense(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, GgufTensor | _View) else tensor.detach()


def _on_dense_values(func: Any, args: Any, kwargs: Any) -> Any:
    kinds = (GgufTensor, _View)
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # in inference mode
        return result
    for place, argument in enumerate(func._schema.arguments):
        given = args[place] if place < len(args) else kwargs.get(argument.name)
        if argument.is_write and any(isinstance(each, kinds) for each in tree_leaves(given)):
            raise _FrozenError
    if not func.is_view or torch.compiler.is_compiling():
        args, kwargs = tree_map_only(kinds, _dense, (args, kwargs))
        return func(*args, **kwargs)

    source, *rest = args
    like = (
        source._like
        if isinstance(source, _View)
        else torch.empty(source.shape, dtype=source.dtype, device="meta")
    )
    shapes = func(like, *rest, **kwargs)

    def view(place: int, like: Tensor) -> _View:
        return _View(
            like,
            source.device,
            lambda: tree_leaves(func(_dense(source), *rest, **kwargs))[place],
        )

    return (
        view(0, shapes)
        if isinstance(shapes, Tensor)
        else [view(*each) for each in enumerate(shapes)]
    )


def is_frozen_and_packed(weight: Tensor) -> bool:
    return isinstance(weight, GgufTensor) and not weight.requires_grad


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    if type(weight) is not GgufTensor or weight.requires_grad or type(input) is GgufTensor:
        return functional.linear(input, weight, bias)
    if weight.column_order is not None:
        input = input.index_select(-1, weight.column_order)
    bias = None if bias is None else bias.to(input.dtype)
    if weight.row_order is None:
        return _gguf_linear(input, weight.blocks, weight.form.types[0], bias, weight.scale)
    output = _gguf_linear(input, weight.blocks, weight.form.types[0], None, weight.scale)
    output = output.index_select(-1, weight.row_order)
    return output if bias is None else output + bias.to(output.dtype)


def _embedding(
    input: Tensor,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    *rest: Any,
    **options: Any,
) -> Tensor:
    if (
        is_frozen_and_packed(weight)
        and len(weight._names) == 1
        and max_norm is None
        and weight.dtype in _FLOATS
    ):
        return gguf_embedding(input, weight.blocks, weight.form.types[0], weight.dtype)
    return functional.embedding(input, weight, padding_idx, max_norm, *rest, **options)


def _set_requires_grad(tensor: GgufTensor, requires_grad: bool = True) -> Tensor:
    if requires_grad and isinstance(tensor, Parameter):
        tensor.unpack_()
    return tensor.requires_grad_(requires_grad)


def _assign_requires_grad(tensor: GgufTensor, requires_grad: bool) -> None:
    """torch never releases what a setter returns."""
    _set_requires_grad(tensor, requires_grad)


def _set_data(tensor: GgufTensor, values: Tensor) -> None:
    tensor._become(values.dequantize() if isinstance(values, _View) else values)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    Tensor.requires_grad_: _set_requires_grad,
    Tensor.requires_grad.__set__: _assign_requires_grad,  # type: ignore[attr-defined]
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.numpy: lambda tensor, **options: tensor.dequantize().numpy(**options),
    Tensor.tolist: lambda tensor: tensor.dequantize().tolist(),
}

# The operators whose results stay packed. Each gives None for arguments with which it cannot.


def _detach(tensor: GgufTensor) -> Tensor:
    alias = GgufTensor(tensor.form, tensor.dtype, tensor.inner_tensors())
    alias._owner = tensor
    return alias


def _to_copy(
    tensor: GgufTensor, dtype: torch.dtype | None = None, device: Any = None, **options: Any
) -> Tensor | None:
    if dtype is not None and not dtype.is_floating_point:
        return None
    return tensor.mapped(
        lambda inner: inner.to(device, non_blocking=options.get("non_blocking", False)), dtype
    )


def _slice(
    tensor: GgufTensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor | None:
    return (
        tensor.along_rows(lambda inner: inner[start:end:step])
        if dim == 0 and tensor.row_order is None
        else None
    )


def _split(tensor: GgufTensor, size: int, dim: int = 0) -> list[Tensor | None] | None:
    if dim != 0 or tensor.row_order is not None:
        return None
    return [_slice(tensor, 0, first, first + size) for first in range(0, len(tensor), size)]


def _view(tensor: GgufTensor, size: list[int]) -> Tensor | None:
    return _slice(tensor) if tuple(size) == tensor.shape else None


def _as_strided(
    tensor: GgufTensor, size: list[int], stride: list[int], offset: int | None = None
) -> Tensor | None:
    is_start = (
        tuple(size[1:]) == tensor.shape[1:] and tuple(stride) == tensor.stride() and not offset
    )
    return _slice(tensor, end=size[0]) if is_start else None


def _new_zeros(tensor: GgufTensor, size: list[int], **options: Any) -> Tensor:
    """FSDP makes a shard so. Blocks of zero bytes are zeros in every type."""
    dtype, device = options.get("dtype") or tensor.dtype, options.get("device") or tensor.device
    if (tuple(size[1:]), dtype, device) != (tensor.shape[1:], tensor.dtype, tensor.device):
        return torch.zeros(size, dtype=dtype, device=device)
    return tensor.along_rows(lambda inner: inner.new_zeros(size[0], *inner.shape[1:]))


def _copy_(tensor: GgufTensor, source: Tensor, non_blocking: bool = False) -> Tensor | None:
    if isinstance(source, GgufTensor):
        source = source.in_order()
        ours, theirs = tensor.inner_tensors(), source.inner_tensors()
        order = ours.pop("row_order", None)
        if (source.form, source.shape, theirs.keys()) == (tensor.form, tensor.shape, ours.keys()):
            for name, inner in ours.items():
                rows = slice(None) if order is None or name in _ORDERS else order
                inner[rows] = theirs[name].to(inner.device)
            return tensor
    # DDP copies each weight over itself as it starts, and PEFT an embedding that it has saved.
    same = source.shape == tensor.shape and torch.equal(source.to(tensor), tensor)
    return tensor if same else None


_OPERATORS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _detach,
    aten.alias.default: _detach,
    aten._to_copy.default: _to_copy,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.view.default: _view,
    aten.as_strided.default: _as_strided,
    aten.new_zeros.default: _new_zeros,
    aten.copy_.default: _copy_,
}
