"""The one call from Python into a program."""

from __future__ import annotations

import ctypes
from array import array

from . import jit
from .ir import WORD, Function
from .ops import HEADER, POOL, SCRATCH, SCRATCH_BYTES, STATE, STATE_WORDS, THREADS, Op
from .pool import POOL_OF_WORKERS, claimed
from .signals import without_gil

_BLANK_HEADER = [0] * HEADER


class Entry:
    """An op with what its runs need: `threads`, each with `scratch_bytes` of its own.

    The last `ids` addresses of a run are NumPy arrays' ids, for which it reads the data pointers:
    Python can do that only at about a microsecond each.
    """

    def __init__(self, op: Op, threads: int, scratch_bytes: int, ids: int) -> None:
        self._op, self._threads, self._ids = op, threads, ids
        self._state = array("q", bytes(WORD * STATE_WORDS))
        self._state[THREADS], self._state[SCRATCH_BYTES] = threads, scratch_bytes
        self._enter = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 4)(_run())

    def run(self, scratch: int, addresses: list[int]) -> None:
        """Run with `addresses` in the frame. Releases the GIL, and raises what a signal raises."""
        state, frame = self._state[:], array("q", _BLANK_HEADER + addresses)
        frame[SCRATCH], frame[STATE] = scratch, state.buffer_info()[0]
        if self._threads > 1:
            state[POOL] = POOL_OF_WORKERS.wake(self._threads)
        self._enter(self._op.address, frame.buffer_info()[0], len(frame) - self._ids, self._ids)


@jit.kernel(4)
def _run(f: Function) -> None:
    record, frame, first, count = f.arguments
    with f.when(count.compare("ne", 0)), f.loop(first, first + count) as slot:
        # NumPy's C API fixes `data` as the first field after the object header.
        frame[slot.index] = (frame[slot.index] + object.__basicsize__)[0]
    with without_gil(f, frame), claimed(f, frame[STATE]):
        f.call_address(record[0], record, frame)
