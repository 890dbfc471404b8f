"""torch tensors as operands."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from strided_einsum_kernels.native import Object

from ..ir.binding import Array
from ..ir.dtypes import LARGEST_ITEM_BYTES
from . import Dtype, Kind, Operand

NAME, xp = "torch", torch
plain_mode = partial(torch.inference_mode, False)
conjugate = torch.conj
matmul = torch.matmul
multiply = torch.mul
permute = torch.permute
broadcast = torch.Tensor.expand
reshape = torch.reshape
as_real = torch.view_as_real
strides = torch.Tensor.stride

_storage, _storage_bytes = torch.Tensor.untyped_storage, torch.UntypedStorage.nbytes
_address: Object = torch.Tensor.data_ptr
_offset: Object = torch.Tensor.storage_offset

#: torch cannot add its wide unsigned integers, but signed ones wrap alike.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
#: The names of the dtypes that NumPy lacks, such as bfloat16.
_OWN_DTYPES = {
    name for name, x in vars(torch).items() if type(x) is torch.dtype and name not in np.sctypeDict
}
_HUGE_PAGE_BYTES = 2 << 20
#: What planning assumes of an extent that depends on data.
_UNKNOWN_EXTENT = 64


def describe(array: Array) -> Operand:
    """Symbolic extents and strides are described by the values that they are traced with."""
    shape, strides = tuple(array.shape), array.stride()
    if type(array) is not torch.Tensor or type(array.numel()) is not int:
        shape, strides = tuple(map(example, shape)), tuple(map(example, strides))
    return Operand(shape, strides, Kind(array.dtype, not array.is_neg(), array.is_conj()))


def example(size: Any) -> int:
    """An extent, or the value that a symbolic one is traced with."""
    if isinstance(size, torch.SymInt):
        hint = size.node.hint
        if hint is None or hint > 1:  # a plan for 0 or 1 holds for no other extent
            return int(hint or _UNKNOWN_EXTENT)
    return int(size)


def as_dtype(spec: Any) -> Dtype:
    if isinstance(spec, torch.dtype):
        return spec
    name = spec if str(spec) in _OWN_DTYPES else np.dtype(spec).name
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise TypeError(f"torch has no dtype {name}")
    return dtype


def dtype_name(dtype: Dtype) -> str:
    return str(dtype).removeprefix("torch.")


def promote(dtypes: Sequence[Dtype], scalars: Sequence[Any] = ()) -> Dtype:
    dtype = reduce(torch.promote_types, set(dtypes))
    for value in scalars:
        dtype = torch.result_type(torch.empty(1, dtype=dtype), value)
    return dtype


def sum_dtype(dtype: Dtype) -> Dtype:
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.int64


def can_cast(source: Dtype, target: Dtype, casting: Any) -> bool:
    if casting == "unsafe" or source == target:
        return True
    if casting == "same_kind":
        return torch.can_cast(source, target)
    return casting == "safe" and torch.promote_types(source, target) == target


def scalar(value: Any, dtype: Dtype, device: str) -> Array:
    return torch.full((), value, dtype=dtype, device=device)


def empty(shape: Sequence[int], strides: Sequence[int], dtype: Dtype, device: str) -> Array:
    """A new tensor with dense `strides`."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if device == "cpu" and tensor.nbytes >= 2 * _HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        # As NumPy does: faulting in small pages costs several times the writing of them.
        start = tensor.data_ptr() & -mmap.PAGESIZE
        ctypes.pythonapi.madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE
        )
    return tensor


def view(flat: Array, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Array:
    """A part of a contiguous vector."""
    return flat.as_strided(shape, strides, offset)


def cast(array: Array, dtype: Dtype) -> Array:
    return array if array.dtype == dtype else _fitting(array, dtype).to(dtype)


def copy(array: Array, dtype: Dtype) -> Array:
    return _fitting(array, dtype).to(dtype, copy=True)


def _fitting(array: Array, dtype: Dtype) -> Array:
    """The real part for a real `dtype`, which is what the gradient of a real operand takes."""
    return array.real if array.is_complex() and dtype.is_floating_point else array


def joined(arrays: Sequence[Array], dtype: Dtype) -> Array:
    """All elements in one vector."""
    return torch.cat([x.reshape(-1) for x in arrays]).to(dtype)


def total(array: Array, axes: Sequence[int], keep: bool) -> Array:
    return array.sum(axes, keep, dtype=array.dtype)


def assign(target: Array, source: Any) -> None:
    if isinstance(source, torch.Tensor):
        target.copy_(_fitting(source, target.dtype))
    else:
        target.fill_(source)


def scale(target: Array, factor: Any) -> None:
    target.mul_(factor if type(factor) is float else scalar(factor, target.dtype, target.device))


def add_into(target: Array, source: Array, beta: Any = 1) -> Array:
    """`target = source + beta * target`. Only a floating-point target takes a `beta`."""
    source = _fitting(source, target.dtype)
    if beta != 1:
        return torch.add(source, target, alpha=beta, out=target)
    if signed := _SIGNED.get(target.dtype):
        return target.view(signed).add_(source.view(signed)).view(target.dtype)
    return target.add_(source)


def add(a: Array, b: Array) -> Array:
    if signed := _SIGNED.get(a.dtype):
        return (a.view(signed) + b.view(signed)).view(a.dtype)
    return a + b


def overlaps(out: Array, operands: Sequence[Array]) -> bool:
    """Whether `out` may share memory with an operand."""
    first, size = (own := _storage(out)).data_ptr(), _storage_bytes(own)
    for x in operands:
        if -_storage_bytes(other := _storage(x)) < other.data_ptr() - first < size:
            if -_span_bytes(x) < x.data_ptr() - out.data_ptr() < _span_bytes(out):
                return True
    return False


def _span_bytes(x: Array) -> int:
    last = sum([(extent - 1) * stride for extent, stride in zip(x.shape, x.stride())])
    return int((last + 1) * x.dtype.itemsize)


def require_storage(tensors: Object) -> None:
    """Refuse a tensor whose storage was freed under it, as sharding and offloading do.

    Its address is then no more than its offset. This compiles.
    """
    for x in tensors:
        if int(_address(x)) <= LARGEST_ITEM_BYTES * int(_offset(x)):
            _refuse_freed(tensors)


def _check_storages(tensors: Sequence[Array]) -> None:
    for position, x in enumerate(tensors):
        if x.numel() and not (x.data_ptr() and x.untyped_storage().nbytes()):
            raise RuntimeError(f"tensor {position} has no memory: its storage is empty")


_refuse_freed: Object = _check_storages


def viewer(term: Sequence[int], output: Sequence[int]) -> Callable[[Array], Array]:
    """A function giving the view of a tensor labelled `term` that is labelled `output`."""
    labels = list(term)
    diagonals = []
    for label in output:
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            diagonals.append((first, second))
            del labels[second], labels[first]
            labels.append(label)
    order = [labels.index(label) for label in output]
    is_done = bool(diagonals) and order == sorted(order)

    def view(tensor: Array) -> Array:
        for first, second in diagonals:
            tensor = tensor.diagonal(0, first, second)
        return tensor if is_done else tensor.permute(order)

    return view
