"""New results. They are ordinary arrays and tensors, of which large ones live on our own heap."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from contextvars import Context
from functools import cache, partial
from math import prod
from typing import NamedTuple

import numpy as np
from strided_einsum_kernels.cpu import allocator
from strided_einsum_kernels.native import Object

from ...ir.binding import Array
from ...system import memory, workspace

#: The smallest results on the heap. To place a tensor there takes a few microseconds.
_ARRAY_BYTES, _TENSOR_BYTES = 64 << 10, 512 << 10

workspace.ON_RELEASE.append(allocator.release)
workspace.KEPT_ELSEWHERE.append(allocator.room_bytes)
allocator.keep_at_most(memory.kept_bytes() // 4)


_ndarray: Object = np.ndarray
_copied: Object = Context.copy
_run: Object = Context.run


class Maker(NamedTuple):
    """How to make the results of one dtype. From `least` elements on they are `large`."""

    item_bytes: int
    least: int
    #: NumPy's dtype, and what gives the heap's context. Or, with no `item_bytes`, two functions.
    small: Object
    large: Object


@cache
def maker(library: str, dtype: str) -> Maker:
    """For "numpy" or "torch"."""
    if library == "torch":
        return _tensor_maker(dtype)
    item = np.dtype(dtype).itemsize
    return Maker(item, _ARRAY_BYTES // item, np.dtype(dtype), allocator.numpy_context)


def new(maker: Maker, shape: Object, strides: Object) -> Object:
    """The strides are dense, and count elements. This compiles."""
    item, least, small, large = maker
    is_small = prod([int(n) for n in shape]) < least
    if not item:
        return small(shape, strides) if is_small else large(shape, strides)
    steps = tuple([int(stride) * item for stride in strides])
    if is_small:
        return _ndarray(shape, small, None, 0, steps)
    return _run(_copied(large()), _ndarray, shape, small, None, 0, steps)


def address_getter() -> Callable[[Array], int]:
    import torch

    return torch.Tensor.data_ptr


def _tensor_maker(name: str) -> Maker:
    import torch

    dtype = getattr(torch, name)
    empty = partial(torch.empty_strided, dtype=dtype, device=torch.device("cpu"))

    def large(shape: Sequence[int], strides: Sequence[int]) -> Array:
        if endow := _storage_endower():
            tensor = empty((0,), (1,))
            if endow(tensor.untyped_storage()._cdata, prod(shape) * dtype.itemsize):
                return tensor.as_strided_(shape, strides)
        return empty(shape, strides)

    return Maker(0, _TENSOR_BYTES // dtype.itemsize, empty, large)


@cache
def _storage_endower() -> Callable[[int, int], int | None] | None:
    """What gives an empty storage a block, or None if this torch's storages are unfamiliar.

    torch's own ways to wrap memory make storages that cannot be resized. So we set a storage's
    `DataPtr`, whose words are found in a sample: the data; the context and the deleter, in the C++
    library's order; the device; and after it the size.
    """
    import torch

    sample = torch.UntypedStorage(12345, device="cpu")
    words, address = (ctypes.c_size_t * 10).from_address(sample._cdata)[:], sample.data_ptr()
    for data in range(1, len(words) - 4):
        for context, deleter in (data + 1, data + 2), (data + 2, data + 1):
            if words[data] == words[context] == address and words[data + 4] == sample.nbytes():
                return allocator.endower(allocator.Owner(data, context, deleter, data + 4))
    return None
