"""The one call from Python into a program."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache

from . import jit
from .ir import Function
from .ops import STATE
from .pool import claimed
from .signals import without_gil


@cache
def entry_point() -> Callable[[int, int, int, int], None]:
    """`run(op, frame, first, count)`, which releases the GIL and raises what a signal raises.

    The `count` frame slots from `first` hold NumPy arrays' ids, and are given their data pointers:
    Python can read those only at about a microsecond each.
    """
    return ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 4)(_run())


@jit.kernel(4)
def _run(f: Function) -> None:
    record, frame, first, count = f.arguments
    with f.when(count.compare("ne", 0)), f.loop(first, first + count) as slot:
        # NumPy's C API fixes `data` as the first field after the object header.
        frame[slot.index] = (frame[slot.index] + object.__basicsize__)[0]
    with without_gil(f, frame), claimed(f, frame[STATE]):
        f.call_address(record[0], record, frame)
