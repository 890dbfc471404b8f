"""A NumPy memory handler (NEP 49) that keeps the last block freed, for the next array of its size.

The arrays own their memory as any other does. A kept block holds its size in its first word.
The handler's context is two words: the kept block, and the size above which none is kept.
"""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable
from contextvars import copy_context
from functools import cache
from typing import Any

import numpy as np

from . import jit
from .ir import Function, Value
from .ops import LINE_BYTES

#: The position of `PyDataMem_SetHandler` in NumPy's C API.
_SET_HANDLER = 304
_POINTER, _OBJECT = ctypes.c_void_p, ctypes.py_object


class _Handler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`, and then what it points to."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", _POINTER),
        ("functions", _POINTER * 4),
        ("kept", _POINTER),
        ("most_bytes", ctypes.c_size_t),
        ("capsule_name", ctypes.c_char * 16),
    )


def recycled(make: Callable[[], Any]) -> Any:
    """`make()`, whose arrays use the handler."""
    _, capsule, set_handler = _installed()
    # NumPy holds the handler in a context variable, so nothing, not even Ctrl-C, can leave it set.
    context = copy_context()
    context.run(set_handler, capsule)
    return context.run(make)


def release() -> None:
    """Free the kept block, and keep none of those in use."""
    if _installed.cache_info().currsize:
        ctypes.CFUNCTYPE(None, _POINTER)(_release())(_installed()[0].context)


@cache
def _installed() -> tuple[_Handler, Any, Any]:
    """The handler, its capsule, and the function that sets one."""
    api: Any = ctypes.pythonapi
    # Arrays outlive this module at exit, so the handler is never freed.
    address = ctypes.PYFUNCTYPE(_POINTER, ctypes.c_size_t, ctypes.c_size_t)(
        ("PyMem_RawCalloc", api)
    )(1, ctypes.sizeof(_Handler))
    handler = _Handler.from_address(address)
    handler.name, handler.version, handler.capsule_name = b"strided_einsum", 1, b"mem_handler"
    handler.context = address + _Handler.kept.offset
    handler.functions[:] = _malloc(), _forward("calloc"), _forward("realloc"), _free()
    wrap = ctypes.PYFUNCTYPE(_OBJECT, _POINTER, _POINTER, _POINTER)(("PyCapsule_New", api))
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(_POINTER), _OBJECT, _POINTER)(
        ("PyCapsule_GetPointer", api)
    )
    table = unwrap(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    capsule = wrap(address, address + _Handler.capsule_name.offset, None)
    return handler, capsule, ctypes.PYFUNCTYPE(_OBJECT, _OBJECT)(table[_SET_HANDLER])


@jit.kernel(2)
def _malloc(f: Function) -> None:
    slot, size = f.arguments
    block = f.stack(1)
    f.atomic("umax", slot, 1, size)
    block[0] = kept = f.atomic("xchg", slot, 0, 0)
    with f.when(kept.compare("ne", 0)), f.when(kept[0].compare("ne", size)):
        f.call("free", "void", kept)
        block[0] = 0
    with f.when(block[0].compare("eq", 0)):
        f.call("posix_memalign", "i32", block, f.word(LINE_BYTES), size)
        if hasattr(mmap, "MADV_HUGEPAGE"):  # as NumPy's own handler does
            start, advice = block[0].op("and", -mmap.PAGESIZE), str(mmap.MADV_HUGEPAGE)
            with f.when(start.compare("ne", 0)):
                f.call("madvise", "i32", start, block[0] + size - start, Value(f, "i32", advice))
    f.result = block[0]


@jit.kernel(3)
def _free(f: Function) -> None:
    slot, block, size = f.arguments
    suits = size.compare("uge", LINE_BYTES).op("and", size.compare("ule", slot[1]))
    for keeps in f.branches(suits.op("and", block.compare("ne", 0))):
        if keeps:
            block[0] = size
        f.call("free", "void", f.atomic("xchg", slot, 0, block) if keeps else block)


@jit.kernel(1)
def _release(f: Function) -> None:
    f.arguments[0][1] = 0
    f.call("free", "void", f.atomic("xchg", f.arguments[0], 0, 0))


@jit.kernel(3)
def _forward(f: Function, name: str) -> None:
    f.result = f.call(name, "i64", *f.arguments[1:])
