"""A heap for large results, which keeps freed blocks for the next results of about their size.

Fresh pages cost several times more to fault in than to fill, and the C library returns large
blocks to the system when they are freed. NumPy takes the heap as a memory handler (NEP 49), and
torch as a storage's deleter, so a block comes back only when its owner frees it.

The first block of a new magnitude is not kept, and a request that no kept block fits first frees as
much as it takes. So the heap never exceeds the peak of its blocks in use by over `_SPARE_BYTES`.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from . import jit, platform
from .ir import WORD, Function, Value

#: Words of the heap: its lock; the block freed last; the bytes that may be kept now, and at most;
#: and the kernels `_malloc` and `_free`.
_LOCK, _FIRST, _ROOM, _LIMIT, _MALLOC, _FREE, _HEAP_WORDS = range(7)
#: Words before a block: what `malloc` returned; its bytes; the next kept block; and its heap.
_ORIGIN, _CAPACITY, _NEXT, _HEAP = range(-4, 0)
_ALIGN = 64
_SPARE_BYTES, _MOST_BLOCKS = 32 << 20, 32
#: NumPy asks for huge pages from this size on.
HUGE_BYTES = 4 << 20
#: The position of `PyDataMem_SetHandler` in NumPy's C API.
_SET_HANDLER = 304
_POINTER, _OBJECT = ctypes.c_void_p, ctypes.py_object

_heap = platform.lasting_words(_HEAP_WORDS)


class _Handler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`, and the name of its capsule."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", _POINTER),
        ("functions", _POINTER * 4),
        ("capsule_name", ctypes.c_char * 16),
    )


class Owner(NamedTuple):
    """Which words of an object hold its memory: it calls `deleter(context)` when it dies."""

    data: int
    context: int
    deleter: int
    size: int


def keep_at_most(size_bytes: int) -> None:
    _heap[_LIMIT] = size_bytes


def room_bytes() -> int:
    """The most that is kept now."""
    return int(_heap[_ROOM])


def release() -> None:
    """Free the kept blocks."""
    if _heap[_ROOM]:
        ctypes.CFUNCTYPE(None, _POINTER)(_release())(ctypes.addressof(_heap))


@cache
def numpy_context() -> Context:
    """A context in which new arrays take their memory from the heap. Run a copy of it."""
    api: Any = ctypes.pythonapi
    handler = _Handler.from_buffer(platform.lasting_words(ctypes.sizeof(_Handler) // WORD))
    address = ctypes.addressof(handler)
    handler.name, handler.version, handler.capsule_name = b"strided_einsum", 1, b"mem_handler"
    handler.context = ctypes.addressof(_heap)
    _heap[_MALLOC], _heap[_FREE] = _malloc(), _free()
    handler.functions[:] = _malloc(), _calloc(), _realloc(), _free()
    wrap = ctypes.PYFUNCTYPE(_OBJECT, _POINTER, _POINTER, _POINTER)(("PyCapsule_New", api))
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(_POINTER), _OBJECT, _POINTER)(
        ("PyCapsule_GetPointer", api)
    )
    table = unwrap(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    capsule = wrap(address, address + _Handler.capsule_name.offset, None)
    (context := Context()).run(ctypes.PYFUNCTYPE(_OBJECT, _OBJECT)(table[_SET_HANDLER]), capsule)
    return context


def heap_functions() -> tuple[int, int, int]:
    """The addresses of the heap, of `malloc(heap, bytes)` and of `free(heap, block, bytes)`."""
    return ctypes.addressof(_heap), _malloc(), _free()


def endower(owner: Owner) -> Callable[[int, int], int | None]:
    """`endow(address, size_bytes)` gives a block to an empty owner. It is None without memory."""
    endow = ctypes.PYFUNCTYPE(_POINTER, *[_POINTER] * 4)(_endow(owner))
    heap, deleter = ctypes.addressof(_heap), _delete()
    return lambda address, size_bytes: endow(heap, deleter, address, size_bytes)


@contextmanager
def _locked(f: Function, heap: Value) -> Iterator[None]:
    """Emit a body that is skipped while another thread has the heap, so that nothing ever waits."""
    with f.when(f.atomic("xchg", heap, _LOCK, 1).compare("eq", 0)):
        yield
        f.atomic("xchg", heap, _LOCK, 0)


@contextmanager
def _each_kept(f: Function, heap: Value, cursor: Value) -> Iterator[tuple[Value, Value]]:
    """Emit a loop over the kept blocks, latest first, each with the word that points to it.

    The body may unlink its block. `cursor` is one word of stack.
    """
    cursor[0] = heap + _FIRST * WORD
    with f.when(heap[_FIRST].compare("ne", 0)), f.loop(0, -1) as walk:
        link = cursor[0]
        block = link[0]
        yield link, block
        cursor[0] = link = f.select(link[0].compare("eq", block), block + _NEXT * WORD, link)
        walk.stop = link[0].compare("eq", 0)


def _trim(f: Function, heap: Value, room: Value, stack: Value) -> None:
    """Emit the freeing of all but the latest blocks that fit in `room`. `stack` is three words."""
    stack[1], stack[2] = room, _MOST_BLOCKS
    with _each_kept(f, heap, stack) as (link, block):
        fits = block[_CAPACITY].compare("ule", stack[1]).op("and", stack[2].compare("ne", 0))
        for stays in f.branches(fits):
            if stays:
                stack[1], stack[2] = stack[1] - block[_CAPACITY], stack[2] - 1
            else:
                link[0] = block[_NEXT]
                f.call("free", "void", block[_ORIGIN])


def _take(f: Function, heap: Value, size: Value) -> Value:
    """Emit the smallest kept block that `size` fills by half, or else a new one, or else 0."""
    stack, found = f.stack(3), f.stack(4)
    block, best_link, best_capacity, total = range(4)
    found[block], found[best_link], found[best_capacity], found[total] = 0, 0, size * 2, 0
    # Room to grow costs nothing until it is touched.
    capacity = f.select(size.compare("ult", heap[_LIMIT] // 2), size + size // 4, size)
    with _locked(f, heap):
        with _each_kept(f, heap, stack) as (link, kept):
            holds, found[total] = kept[_CAPACITY], found[total] + kept[_CAPACITY]
            better = holds.compare("ult", found[best_capacity])
            with f.when(better.op("and", holds.compare("uge", size))):
                found[best_link], found[best_capacity] = link, holds
        for fits in f.branches(found[best_link].compare("ne", 0)):
            if fits:
                found[block] = found[best_link][0]
                found[best_link][0] = found[block][_NEXT]
            else:
                room = f.call("llvm.smax.i64", "i64", found[total] - size, f.word(_SPARE_BYTES))
                _trim(f, heap, room, stack)
    with f.when(found[block].compare("eq", 0)):
        origin = f.call("malloc", "i64", capacity + 2 * _ALIGN)
        with f.when(origin.compare("ne", 0)):
            found[block] = new = (origin + 2 * _ALIGN).op("and", -_ALIGN)
            new[_ORIGIN], new[_CAPACITY], new[_HEAP] = origin, capacity, heap
            with f.when(size.compare("uge", HUGE_BYTES)):
                platform.advise_huge_pages(f, new, capacity)
    return found[block]


def _give(f: Function, block: Value) -> None:
    stack = f.stack(4)
    with f.when(block.compare("ne", 0)):
        heap, capacity, stack[3] = block[_HEAP], block[_CAPACITY], block[_ORIGIN]
        with f.when(capacity.compare("ule", heap[_LIMIT])), _locked(f, heap):
            with f.when(capacity.compare("ule", heap[_ROOM])):
                block[_NEXT], heap[_FIRST], stack[3] = heap[_FIRST], block, 0
            room = f.call("llvm.umax.i64", "i64", capacity * 4, f.word(2 * _SPARE_BYTES))
            room = f.call("llvm.umax.i64", "i64", room, heap[_ROOM])
            heap[_ROOM] = room = f.call("llvm.umin.i64", "i64", room, heap[_LIMIT])
            _trim(f, heap, room, stack)
        f.call("free", "void", stack[3])


def _call_malloc(f: Function, heap: Value, size: Value) -> Value:
    return f.emit("i64", f"call i64 {f.pointer(heap[_MALLOC]).name}({heap}, {size})")


@jit.kernel(2)
def _malloc(f: Function) -> None:
    f.result = _take(f, *f.arguments)


@jit.kernel(3)
def _calloc(f: Function) -> None:
    heap, count, item = f.arguments
    f.result = block = _call_malloc(f, heap, count * item)
    with f.when(block.compare("ne", 0)):
        f.call("memset", "i64", block, Value(f, "i32", "0"), count * item)


@jit.kernel(3)
def _realloc(f: Function) -> None:
    heap, old, size = f.arguments
    f.result = block = _call_malloc(f, heap, size)
    with f.when(block.compare("ne", 0).op("and", old.compare("ne", 0))):
        f.call("memcpy", "i64", block, old, f.call("llvm.umin.i64", "i64", size, old[_CAPACITY]))
        f.call_address(heap[_FREE], heap, old, size)


@jit.kernel(3)
def _free(f: Function) -> None:
    _give(f, f.arguments[1])


@jit.kernel(4)
def _endow(f: Function, words: Owner) -> None:
    heap, deleter, owner, size = f.arguments
    f.result = block = _take(f, heap, size)
    with f.when(block.compare("ne", 0)):
        for word, value in zip(words, (block, block, deleter, size)):
            owner[word] = value


@jit.kernel(1)
def _delete(f: Function) -> None:
    _give(f, *f.arguments)


@jit.kernel(1)
def _release(f: Function) -> None:
    (heap,), stack = f.arguments, f.stack(3)
    with _locked(f, heap):
        heap[_ROOM] = 0
        _trim(f, heap, f.word(0), stack)
