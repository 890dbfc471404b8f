"""A checksum at the speed of memory, which tells whether an array has been written to."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from . import jit
from .ir import WORD, Function, Value

#: Each 32-bit word of a block goes into a lane of its own.
_BLOCK_BYTES, _VECTOR_BYTES = 512, 64
#: Odd factors, for a lane and for a word.
_NARROW, _WIDE = 0x2C1B3C6D, 0x2545F4914F6CDD1D

jit.link_python("PyTuple_GetItem", "PyLong_AsLongLong", "PyLong_FromLongLong")


@cache
def checksum() -> Callable[[Any, int], int]:
    """A function of a contiguous NumPy array and its bytes.

    Each step is one-to-one in its word, so the change of a single word always shows. It is not
    linear, so changes of signs or of order do not cancel as they would in a sum.
    """
    return jit.python_function(_checksum(), None)


def _mixed(state: Value, word: Value, factor: Value | int, shift: Value | int) -> Value:
    spread = state.op("xor", word) * factor
    return spread.op("xor", spread.op("lshr", shift))


@jit.kernel(2)
def _checksum(f: Function) -> None:
    array, boxed = [f.call("PyTuple_GetItem", "i64", f.arguments[1], f.word(i)) for i in range(2)]
    start, size = (array + object.__basicsize__)[0], f.call("PyLong_AsLongLong", "i64", boxed)
    factor, shift = [f.vector("i32", [x] * (_VECTOR_BYTES // 4)) for x in (_NARROW, 15)]
    offsets, last = range(0, _BLOCK_BYTES, _VECTOR_BYTES), f.stack(_BLOCK_BYTES // WORD)
    for i in offsets:
        f.store(shift, last + i)
    end = start + size.op("and", -_BLOCK_BYTES)
    f.call("memcpy", "i64", last, end, start + size - end)
    with f.loop(start, end + 1, _BLOCK_BYTES, [factor] * len(offsets)) as loop:
        block = f.select(loop.index.compare("eq", end), last, loop.index)
        words = [f.load(factor.type, block + i) for i in offsets]
        loop.carried = [_mixed(x, word, factor, shift) for x, word in zip(loop.carried, words)]
    for i, lanes in zip(offsets, loop.carried):
        f.store(lanes, last + i)
    with f.loop(0, _BLOCK_BYTES // WORD, 1, [size]) as fold:
        fold.carried = [_mixed(fold.carried[0], last[fold.index], _WIDE, 29)]
    f.result = f.call("PyLong_FromLongLong", "i64", fold.carried[0])
