"""Releases the GIL for a run, and takes it back now and then so that Ctrl-C can end the run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from . import jit
from .ir import Function, Value
from .ops import CALLER, CANCELLED, CHECKED, STATE, THREAD_STATE
from .platform import nanoseconds

#: Signals are checked when the clock's nanoseconds change above this bit: four times a second.
_PERIOD_BITS = 28

jit.link_python(
    "PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals", "_PyOS_IsMainThread"
)


def on_main_thread(f: Function) -> Value:
    """Emit the test for the one thread that handles signals. It needs the GIL.

    Another thread must not ask for the GIL during a run: at exit that would end it, while workers
    still read its stack.
    """
    return f.call("_PyOS_IsMainThread", "i32").compare("ne", 0)


@contextmanager
def without_gil(f: Function, frame: Value, clock: Value) -> Iterator[None]:
    """Emit the release of the GIL, and its return. `clock` is two words of stack."""
    state = frame[STATE]
    state[CHECKED] = _period(f, clock)
    state[THREAD_STATE] = f.call("PyEval_SaveThread", "i64")
    yield
    f.call("PyEval_RestoreThread", "void", state[THREAD_STATE])


def cancelled(f: Function, state: Value, scratch: Value, clock: Value) -> Value:
    """Emit the test for a cancelled run. On the caller's thread, signal handlers may run first.

    Threads are told apart by their `scratch`; `clock` is two words of stack.
    """
    running = state[CANCELLED].compare("eq", 0)
    with f.when(running.op("and", scratch.compare("eq", state[CALLER]))):
        period = _period(f, clock)
        with f.when(period.compare("ne", state[CHECKED])):
            state[CHECKED] = period
            f.call("PyEval_RestoreThread", "void", state[THREAD_STATE])
            state[CANCELLED] = f.cast("sext", f.call("PyErr_CheckSignals", "i32"), "i64")
            f.call("PyEval_SaveThread", "i64")
    return state[CANCELLED].compare("ne", 0)


def _period(f: Function, clock: Value) -> Value:
    return nanoseconds(f, clock, coarse=True).op("lshr", _PERIOD_BITS)
