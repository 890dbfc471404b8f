"""The front end for CuPy's arrays: they run on our GPU kernels, as tensors on the same memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import cupy
import torch
from torch.utils.dlpack import from_dlpack

from ..arrays.numpy import is_number
from ..arrays.torch import as_dtype, dtype_name
from ..autograd import tensors
from ..ir.equation import Subscripts
from .cupy_streams import Lease, on_current_stream

#: Asks DLPack for no waiting: all work is in the order of CuPy's current stream.
_NO_STREAM = -1


def contract(
    subscripts: Subscripts, given: Sequence[Any], out: Any, alpha: Any, beta: Any, options: Any
) -> Any:
    """`einsum` on CuPy's current stream. Dtypes are promoted by CuPy's rule, which is NumPy's."""
    if out is not None and not isinstance(out, cupy.ndarray):
        raise TypeError(f"out must be a CuPy array, as the operands are, not {type(out).__name__}")
    arrays = [x if type(x) is cupy.ndarray or is_number(x) else cupy.asarray(x) for x in given]
    kinds = [x if is_number(x) else x.dtype for x in arrays]
    is_plain = out is None and alpha == 1 and beta == 0 and "semiring" not in options
    if options.get("dtype") is None and not (is_plain and _promotes_alike(kinds)):
        kinds += [] if out is None else [out.dtype]
        dtype = cupy.result_type(*kinds, *(() if alpha == 1 and beta == 0 else (alpha, beta)))
        if options.get("semiring") == "log":
            dtype = dtype if dtype.kind in "fc" else cupy.dtype(float)
        options["dtype"] = _torch_dtype(dtype)
        if out is None or out.dtype == dtype:
            options.setdefault("casting", "unsafe")  # torch knows fewer of the safe casts
    target = None if out is None else _forwards(out)
    operands = [x if is_number(x) else _tensor(_forwards(x)) for x in arrays]
    call = subscripts, operands, None if out is None else _tensor(target), alpha, beta, options
    device = next(x.device.id for x in arrays if not is_number(x))
    result, lease = on_current_stream(device, tensors.contract, call)
    if out is not None:
        if target is not out:
            out[...] = target
        return out
    if isinstance(result, tuple):
        return tuple([_array(x, device, lease) for x in result])
    return _array(result, device, lease)


_torch_dtype = lru_cache(as_dtype)
_cupy_dtype = lru_cache(lambda dtype: cupy.dtype(dtype_name(dtype)))


def _promotes_alike(kinds: Sequence[Any]) -> bool:
    """Whether all are one inexact dtype, which torch would keep too."""
    first = kinds[0]
    return not is_number(first) and first.kind in "fc" and all([x is first for x in kinds])


def _forwards(array: Any) -> Any:
    """A tensor cannot have negative strides, so an array with any is copied."""
    return array if min(array.strides, default=0) >= 0 else array.copy()


def _tensor(array: Any) -> torch.Tensor:
    return from_dlpack(array.__dlpack__(stream=_NO_STREAM))


def _array(result: Any, device: int, lease: Lease | None) -> Any:
    if not isinstance(result, torch.Tensor):
        return result
    item, storage = result.itemsize, result.untyped_storage()
    owner = result if lease is None else lease.holder(result)
    memory = cupy.cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), owner, device)
    start = cupy.cuda.MemoryPointer(memory, result.storage_offset() * item)
    strides = tuple([stride * item for stride in result.stride()])
    return cupy.ndarray(result.shape, _cupy_dtype(result.dtype), start, strides)
