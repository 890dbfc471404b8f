"""The worker threads, and the op that shares a loop's blocks among them.

Workers are Python threads that wait in native code, without the GIL, while a program runs and for
a moment after it. Then they sleep, so they do not compete with BLAS's or OpenMP's. Each thread
starts on its own range of blocks, which keeps its cache useful from step to step, and then helps
with the others'. A worker that is late is never waited for.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from . import jit
from .host import host
from .ir import WORD, Function, Value
from .ops import CANCELLED, POOL, SCRATCH, SCRATCH_BYTES, STATE, THREADS, Op
from .signals import cancelled

MAX_THREADS = 256
#: Words of the pool's memory. Those that different threads write are two cache lines apart.
_LINE = 16
_OPEN, _RECORD, _FRAME, _RUNNING, _QUIT = range(_LINE, _LINE + 5)
_EPOCH = 2 * _LINE
#: Each thread has a line with the next block of its range, and whether it is inside the loop.
_NEXT, _INSIDE = 3 * _LINE, 3 * _LINE + 1
#: The open loop's ticket is a multiple of this that grows with each loop, plus its thread count.
_TICKETS = 2 * MAX_THREADS
#: Words of a parallel op.
_BLOCKS, _LOOP, _COUNT, _THREADS, _SHARE = range(1, 6)
#: How many pauses an idle worker waits between two yields, and before it sleeps (about 0.3 ms).
_PAUSES, _PATIENCE = 32, 12_000
_QUIT_SECONDS = 0.1


#: The core that runs this thread, or -1 where threads cannot choose theirs.
_current_core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else lambda: -1


def _leave_core(core: int) -> None:
    """Move this thread to another core if it is on that one. Its affinity stays as it was.

    Linux often wakes a thread on its waker's core, and takes tens of milliseconds to part them.
    """
    if 0 <= core == _current_core():
        allowed = os.sched_getaffinity(0)
        with suppress(OSError):  # there is no other core, or a sandbox forbids the move
            os.sched_setaffinity(0, allowed - {core})
            os.sched_setaffinity(0, allowed)


class Pool:
    """One program at a time may use the workers; other callers run on their own thread."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._quit)

    def wake(self, threads: int) -> int:
        """Wake `threads - 1` workers, and return the address for a run's state.

        The run claims the pool in native code, where no Ctrl-C can come between claim and release.
        """
        while len(self._workers) < threads - 1:
            self._hire()
        self._caller = _current_core()
        for _, bell in self._workers[: threads - 1]:
            if bell.empty():
                bell.put(None)
        return self._memory.buffer_info()[0]

    def _reset(self) -> None:
        self._memory = array("q", bytes(WORD * (_NEXT + MAX_THREADS * _LINE)))
        self._hiring = threading.RLock()
        self._workers: list[tuple[threading.Thread, SimpleQueue[None]]] = []

    def _hire(self) -> None:
        serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(_worker())
        memory, bell = self._memory, SimpleQueue[None]()

        def work(number: int) -> None:
            while bell.get() is None and not memory[_QUIT]:
                _leave_core(self._caller)
                serve(memory.buffer_info()[0], number)

        with self._hiring:
            number = len(self._workers) + 1
            name = f"strided-einsum-{number}"
            thread = threading.Thread(target=work, args=[number], name=name, daemon=True)
            thread.start()
            self._workers.append((thread, bell))

    def _quit(self) -> None:
        """Idle workers leave native code. One that helps a daemon thread is not waited for."""
        self._memory[_QUIT] = 1
        for thread, bell in self._workers:
            bell.put(None)
            thread.join(_QUIT_SECONDS)


POOL_OF_WORKERS = Pool()


def parallel(blocks: int, loop: Op, count: int, threads: int) -> Op:
    """The op that calls `blocks(loop, frame, i, i + 1, scratch)` for each `i < count`."""
    return Op([_parallel(), blocks, loop.address, count, min(threads, count), _share()], [loop])


@contextmanager
def claimed(f: Function, state: Value) -> Iterator[None]:
    """Emit the claim of the run's pool and its release. A run that finds it taken has no pool."""
    with f.when(state[POOL].compare("ne", 0)):
        running = f.pointer(state[POOL] + _RUNNING * WORD)
        pair = f.emit("{i64, i1}", f"cmpxchg {running}, i64 0, {state[THREADS]} seq_cst seq_cst")
        state[POOL] = f.select(f.emit("i1", f"extractvalue {pair}, 1"), state[POOL], f.word(0))
    yield
    with f.when(state[POOL].compare("ne", 0)):
        f.atomic("xchg", state[POOL], _RUNNING, 0)


def _atomic_load(f: Function, base: Value, word: Value | int) -> Value:
    return f.emit("i64", f"load atomic i64, {f.pointer(base + word * WORD)} seq_cst, align 8")


def _pause(f: Function, count: Value) -> None:
    if host().triple.startswith("x86"):
        f.call("llvm.x86.sse2.pause", "void")
    with f.when(count.op("and", _PAUSES - 1).compare("eq", _PAUSES - 1)):
        f.call("sched_yield", "i32")


@jit.kernel(2)
def _parallel(f: Function) -> None:
    record, frame = f.arguments
    memory, count, threads = frame[STATE][POOL], record[_COUNT], record[_THREADS]
    clock = f.stack(2)
    for alone in f.branches(memory.compare("eq", 0)):
        if alone:
            f.call_address(record[_BLOCKS], record[_LOOP], frame, f.word(0), count, frame[SCRATCH])
            continue
        memory[_RECORD], memory[_FRAME] = record, frame
        memory[_EPOCH] = ticket = memory[_EPOCH] + _TICKETS
        with f.loop(0, threads) as thread:
            memory[thread.index * _LINE + _NEXT] = thread.index * count // threads
        f.atomic("xchg", memory, _OPEN, ticket + threads)
        f.call_address(record[_SHARE], memory, f.word(0), threads)
        f.atomic("xchg", memory, _OPEN, 0)
        with f.loop(0, threads) as thread, f.loop(0, -1) as spin:
            spin.stop = _atomic_load(f, memory, thread.index * _LINE + _INSIDE).compare("eq", 0)
            with f.when(spin.stop.op("xor", 1)):
                cancelled(f, frame[STATE], frame[SCRATCH], clock)
                _pause(f, spin.index)


@jit.kernel(3)
def _share(f: Function) -> None:
    """`share(memory, number, ranges)` empties that many threads' ranges, its own first."""
    memory, number, ranges = f.arguments
    record, frame = memory[_RECORD], memory[_FRAME]
    count, threads, state = record[_COUNT], record[_THREADS], frame[STATE]
    scratch = frame[SCRATCH] + number * state[SCRATCH_BYTES]
    with f.loop(number, number + ranges) as turn:
        owner = turn.index.op("urem", threads)
        end, counter = (owner + 1) * count // threads, owner * _LINE + _NEXT
        with f.when(_atomic_load(f, memory, counter).compare("ult", end)), f.loop(0, -1) as attempt:
            block = f.atomic("add", memory, counter, 1)
            attempt.stop = block.compare("uge", end) | state[CANCELLED].compare("ne", 0)
            with f.when(attempt.stop.op("xor", 1)):
                f.call_address(record[_BLOCKS], record[_LOOP], frame, block, block + 1, scratch)


@jit.kernel(2)
def _worker(f: Function) -> None:
    """`worker(memory, number)` joins every loop that wants it, until none has for a while."""
    memory, number = f.arguments
    inside = number * _LINE + _INSIDE
    with f.loop(0, -1, 1, [f.word(0), f.word(0)]) as spin:
        seen, idle = spin.carried
        ticket = _atomic_load(f, memory, _OPEN)
        threads, fresh = ticket.op("and", _TICKETS - 1), ticket.compare("ugt", seen)
        with f.when(fresh.op("and", number.compare("ult", threads))):
            # Announce, then look again: the caller closes the loop before it looks who is inside.
            f.atomic("xchg", memory, inside, 1)
            with f.when(_atomic_load(f, memory, _OPEN).compare("eq", ticket)):
                record = memory[_RECORD]
                # With one block each there is nothing to help with; the caller covers absentees.
                ranges = f.select(record[_COUNT].compare("ugt", threads), threads, f.word(1))
                f.call_address(record[_SHARE], memory, number, ranges)
            f.atomic("xchg", memory, inside, 0)
        _pause(f, spin.index)
        wanted = _atomic_load(f, memory, _RUNNING).compare("ugt", number)
        idle = f.select(wanted, f.word(0), idle + 1)
        spin.carried = [f.select(fresh, ticket, seen), idle]
        spin.stop = idle.compare("ugt", _PATIENCE) | _atomic_load(f, memory, _QUIT).compare("ne", 0)
