"""A checksum at the speed of memory, which tells whether an array has been written to."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache

from . import jit
from .ir import Function

#: Each 32-bit word of a block goes into a lane of its own.
BLOCK_BYTES = 512
_VECTOR_BYTES, _MIXER, _SHIFT = 64, 0x2C1B3C6D, 15


@cache
def mixer() -> Callable[[int, int, int], None]:
    """`mix(state, start, end)` mixes one or more whole blocks into the block at `state`.

    A lane's step is one-to-one in its word, so the change of a single word always shows. It is not
    linear, so changes of signs or of order do not cancel as they would in a sum.
    """
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(_mix())


@jit.kernel(3)
def _mix(f: Function) -> None:
    state, start, end = f.arguments
    factor, shift = [f.vector("i32", [x] * (_VECTOR_BYTES // 4)) for x in (_MIXER, _SHIFT)]
    offsets = range(0, BLOCK_BYTES, _VECTOR_BYTES)
    with f.loop(start, end, BLOCK_BYTES, [f.load(factor.type, state + i) for i in offsets]) as loop:
        words = [f.load(factor.type, loop.index + i) for i in offsets]
        spread = [x.op("xor", word).op("mul", factor) for x, word in zip(loop.carried, words)]
        loop.carried = [x.op("xor", x.op("lshr", shift)) for x in spread]
    for i, lanes in zip(offsets, loop.carried):
        f.store(lanes, state + i)
