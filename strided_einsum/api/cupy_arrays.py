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

#: Asks DLPack for no waiting: all work is on CuPy's current stream.
_NO_STREAM = -1
#: Every stream that a call has run on. torch's allocator would abort if one were destroyed.
_STREAMS: dict[int, Any] = {}


def contract(
    subscripts: Subscripts, given: Sequence[Any], out: Any, alpha: Any, beta: Any, options: Any
) -> Any:
    """`einsum` on CuPy's current stream. Dtypes are promoted by CuPy's rule, which is NumPy's."""
    if out is not None and not isinstance(out, cupy.ndarray):
        raise TypeError(f"out must be a CuPy array, as the operands are, not {type(out).__name__}")
    arrays = [x if type(x) is cupy.ndarray or is_number(x) else cupy.asarray(x) for x in given]
    if options.get("dtype") is None:
        kinds = [
            x if is_number(x) else x.dtype for x in (*arrays, out, alpha, beta) if x is not None
        ]
        dtype = cupy.result_type(*kinds[: -2 if alpha == 1 and beta == 0 else None])
        if options.get("semiring") == "log":
            dtype = dtype if dtype.kind in "fc" else cupy.dtype(float)
        options["dtype"] = _torch_dtype(dtype)
        if out is None or out.dtype == dtype:
            options.setdefault("casting", "unsafe")  # torch knows fewer of the safe casts
    target = None if out is None else _forwards(out)
    operands = [x if is_number(x) else _tensor(_forwards(x)) for x in arrays]
    call = subscripts, operands, None if out is None else _tensor(target), alpha, beta, options
    device = next(x.device.id for x in arrays if not is_number(x))
    stream = cupy.cuda.get_current_stream(device)
    if stream.ptr == torch._C._cuda_getCurrentRawStream(device):  # type: ignore[attr-defined]
        result = tensors.contract(*call)
    else:
        with torch.cuda.stream(_stream(stream, device)):
            result = tensors.contract(*call)
    if out is not None:
        if target is not out:
            out[...] = target
        return out
    return tuple(map(_array, result)) if isinstance(result, tuple) else _array(result)


_torch_dtype = lru_cache(as_dtype)
_cupy_dtype = lru_cache(lambda dtype: cupy.dtype(dtype_name(dtype)))


def _stream(stream: Any, device: int) -> Any:
    if not stream.ptr:
        return torch.cuda.default_stream(device)
    _STREAMS[stream.ptr] = stream
    return torch.cuda.ExternalStream(stream.ptr, device)


def _forwards(array: Any) -> Any:
    """A tensor cannot have negative strides, so an array with any is copied."""
    return array if min(array.strides, default=0) >= 0 else array.copy()


def _tensor(array: Any) -> torch.Tensor:
    return from_dlpack(array.__dlpack__(stream=_NO_STREAM))


def _array(result: Any) -> Any:
    if not isinstance(result, torch.Tensor):
        return result
    item, storage = result.itemsize, result.untyped_storage()
    memory = cupy.cuda.UnownedMemory(
        storage.data_ptr(), storage.nbytes(), result, result.device.index
    )
    start = cupy.cuda.MemoryPointer(memory, result.storage_offset() * item)
    strides = tuple([stride * item for stride in result.stride()])
    return cupy.ndarray(result.shape, _cupy_dtype(result.dtype), start, strides)
