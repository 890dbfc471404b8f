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
import threading
from array import array

from . import jit
from .host import host
from .interpreter import cancelled
from .ir import WORD, Function, Value
from .ops import CANCELLED, POOL, SCRATCH, SCRATCH_BYTES, STATE, Op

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


class Pool:
    """One program at a time may use the workers; other callers run on their own thread."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._quit)

    def acquire(self, threads: int) -> int:
        """Wake `threads - 1` workers. Returns the address for a run's state, or 0 if busy."""
        if not self._owner.acquire(blocking=False):
            return 0
        try:
            self._memory[_RUNNING] = threads
            while len(self._workers) < threads - 1:
                self._hire()
            for _, bell in self._workers[: threads - 1]:
                if bell.locked():
                    bell.release()
        except BaseException:
            self.release()
            raise
        return self._memory.buffer_info()[0]

    def release(self) -> None:
        self._memory[_RUNNING] = 0
        self._owner.release()

    def _reset(self) -> None:
        self._memory = array("q", bytes(WORD * (_NEXT + MAX_THREADS * _LINE)))
        self._owner = threading.Lock()
        self._workers: list[tuple[threading.Thread, threading.Lock]] = []

    def _hire(self) -> None:
        serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(_worker())
        memory, number, bell = self._memory, len(self._workers) + 1, threading.Lock()

        def work() -> None:
            while bell.acquire() and not memory[_QUIT]:
                serve(memory.buffer_info()[0], number)

        thread = threading.Thread(target=work, name=f"strided-einsum-{number}", daemon=True)
        self._workers.append((thread, bell))
        thread.start()

    def _quit(self) -> None:
        """No worker may be in native code when the interpreter unloads it."""
        self._memory[_QUIT] = 1
        for thread, bell in self._workers:
            if bell.locked():
                bell.release()
            if thread.is_alive():
                thread.join()


POOL_OF_WORKERS = Pool()


def parallel(blocks: int, loop: Op, count: int, threads: int) -> Op:
    """The op that calls `blocks(loop, frame, i, i + 1, scratch)` for each `i < count`."""
    return Op([_parallel(), blocks, loop.address, count, min(threads, count), _share()], loop)


def _atomic_load(f: Function, base: Value, word: Value | int) -> Value:
    return f.emit("i64", f"load atomic i64, {f.pointer(base + word * WORD)} seq_cst, align 8")


def _atomic(f: Function, operation: str, base: Value, word: Value | int, by: Value | int) -> Value:
    pointer = f.pointer(base + word * WORD)
    return f.emit("i64", f"atomicrmw {operation} {pointer}, {f.word(by)} seq_cst")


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
        _atomic(f, "xchg", memory, _OPEN, ticket + threads)
        f.call_address(record[_SHARE], memory, f.word(0), threads)
        _atomic(f, "xchg", memory, _OPEN, 0)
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
            block = _atomic(f, "add", memory, counter, 1)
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
            _atomic(f, "xchg", memory, inside, 1)
            with f.when(_atomic_load(f, memory, _OPEN).compare("eq", ticket)):
                record = memory[_RECORD]
                # With one block each there is nothing to help with; the caller covers absentees.
                ranges = f.select(record[_COUNT].compare("ugt", threads), threads, f.word(1))
                f.call_address(record[_SHARE], memory, number, ranges)
            _atomic(f, "xchg", memory, inside, 0)
        _pause(f, spin.index)
        wanted = _atomic_load(f, memory, _RUNNING).compare("ugt", number)
        idle = f.select(wanted, f.word(0), idle + 1)
        spin.carried = [f.select(fresh, ticket, seen), idle]
        spin.stop = idle.compare("ugt", _PATIENCE) | _atomic_load(f, memory, _QUIT).compare("ne", 0)
