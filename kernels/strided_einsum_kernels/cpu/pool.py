"""The op that shares a loop's blocks among threads, and the worker threads of our own.

Each thread starts on its own range of blocks, which keeps its cache useful from step to step, and
then helps with the others'. A loop never waits for a thread that is late. One program at a time
has the pool; other callers run on their own thread.

Workers are native threads that know nothing of the GIL. They spin while a program runs and for a
moment after it, and then sleep. Another library's threads may take their seats as `guests`.
"""

from __future__ import annotations

from . import host, jit, platform
from .ir import WORD, Function, Value
from .ops import CANCELLED, POOL, SCRATCH, SCRATCH_BYTES, STATE, pointed
from .signals import cancelled

MAX_THREADS = 256
#: Words of the pool's memory. Those that different threads write are two cache lines apart.
_LINE = 16
#: The open loop's ticket, op and frame; the threads that the running program wants, or 0; whether
#: they are another library's; the caller's floating-point mode and core; and the seats filled.
_OPEN, _RECORD, _FRAME, RUNNING, HOSTED, _MODE, CORE, _HIRED = range(_LINE, _LINE + 8)
#: The last ticket; the workers started; how many of our own threads the last program wanted; and
#: how many are to be woken ahead of the next.
_EPOCH, _STARTED, _LAST, _CALLED = range(2 * _LINE, 2 * _LINE + 4)
#: Each seat has two lines. One has the next block of its range, and whether a thread is inside the
#: loop. The other has whether its worker sleeps, and the lock on which it does.
_SEAT = 2 * _LINE
_NEXT, _INSIDE, _ASLEEP, _BELL = 3 * _LINE, 3 * _LINE + 1, 4 * _LINE, 4 * _LINE + 1
MEMORY_WORDS = _NEXT + MAX_THREADS * _SEAT
#: The open loop's ticket is a multiple of this that grows with each loop, plus its thread count.
_TICKETS = 2 * MAX_THREADS
#: Words of a parallel op.
_BLOCKS, _LOOP, _COUNT, _THREADS, _SHARE = range(1, 6)
#: How many pauses an idle worker waits between two yields, and before it sleeps (about 0.3 ms).
_PAUSES, _PATIENCE = 32, 12_000
#: Each thread wakes this many, since a wake-up costs the waker microseconds.
_FAN_OUT = 4

# Python's C API has threads and locks for every system.
jit.link_python(
    *[f"PyThread_{name}_lock" for name in ("allocate", "acquire", "release")],
    "PyThread_start_new_thread",
    "PyLong_AsLongLong",
    "Py_IncRef",
)


def claim(f: Function, memory: Value, threads: Value, stack: Value) -> Value:
    """Emit an attempt to take the pool for a program. `stack` is one word."""
    running = f.pointer(memory + RUNNING * WORD)
    pair = f.emit("{i64, i1}", f"cmpxchg {running}, i64 0, {threads} seq_cst seq_cst")
    with f.when(taken := f.emit("i1", f"extractvalue {pair}, 1")):
        memory[_MODE], memory[CORE] = host.float_mode(f, stack), platform.current_core(f)
    return taken


def release(f: Function, memory: Value) -> None:
    memory[_LAST] = f.select(memory[HOSTED].compare("eq", 0), memory[RUNNING], f.word(0))
    memory[HOSTED], memory[_CALLED] = 0, 0
    f.atomic("xchg", memory, RUNNING, 0)


def wake(f: Function, memory: Value, threads: Value, worker_address: Value) -> None:
    """Emit the start of missing workers and the wake-up of sleeping ones. It needs the pool.

    Where the system refuses a thread, the others do its share.
    """
    with f.when((memory[_HIRED] + 1).compare("ult", threads)):
        with f.loop(memory[_HIRED] + 1, threads):
            f.call("PyThread_start_new_thread", "i64", worker_address, memory)
        memory[_HIRED] = threads - 1
    _ring_next(f, memory, f.word(0), threads)


@jit.kernel(2)
def rouse(f: Function) -> None:
    """A built-in that wakes the last program's workers, to be there once the next is planned."""
    boxed, _ = f.arguments
    memory = f.call("PyLong_AsLongLong", "i64", boxed)
    memory[_CALLED] = threads = memory[_LAST]
    _ring_next(f, memory, f.word(0), threads)
    f.call("Py_IncRef", "void", boxed)
    f.result = boxed


def help_once(f: Function, memory: Value, number: Value, seen: Value, stack: Value) -> Value:
    """Emit a thread's part in the open loop, unless it has `seen` it. Returns the new `seen`."""
    ticket, inside = atomic_load(f, memory, _OPEN), number * _SEAT + _INSIDE
    threads, fresh = ticket.op("and", _TICKETS - 1), ticket.compare("ugt", seen)
    with f.when(fresh.op("and", number.compare("ult", threads))):
        # Announce, then look again: the caller closes the loop before it looks who is inside.
        with f.when(f.atomic("xchg", memory, inside, 1).compare("eq", 0)):
            with f.when(atomic_load(f, memory, _OPEN).compare("eq", ticket)):
                record, own_mode = memory[_RECORD], host.float_mode(f, stack)
                host.set_float_mode(f, memory[_MODE], stack)
                # With one block each there is nothing to help with; the caller covers absentees.
                ranges = f.select(record[_COUNT].compare("ugt", threads), threads, f.word(1))
                f.call_address(record[_SHARE], memory, number, ranges)
                host.set_float_mode(f, own_mode, stack)
            f.atomic("xchg", memory, inside, 0)
    return f.select(fresh, ticket, seen)


def atomic_load(f: Function, base: Value, word: Value | int) -> Value:
    return f.emit("i64", f"load atomic i64, {f.pointer(base + word * WORD)} seq_cst, align 8")


def _pause(f: Function, count: Value) -> None:
    """Emit the wait in turn `count` of a loop that spins."""
    host.pause(f)
    with f.when(count.op("and", _PAUSES - 1).compare("eq", _PAUSES - 1)):
        platform.yield_core(f)


def _ring(f: Function, memory: Value, number: Value) -> None:
    asleep = number * _SEAT + _ASLEEP
    with f.when(atomic_load(f, memory, asleep).compare("ne", 0)):
        with f.when(f.atomic("xchg", memory, asleep, 0).compare("ne", 0)):
            f.call("PyThread_release_lock", "void", memory[number * _SEAT + _BELL])


def _ring_next(f: Function, memory: Value, number: Value, threads: Value) -> None:
    first = number * _FAN_OUT + 1
    with f.when(first.compare("ult", threads)):
        with f.loop(first, f.call("llvm.umin.i64", "i64", first + _FAN_OUT, threads)) as seat:
            _ring(f, memory, seat.index)


@jit.kernel(2)
def _parallel(f: Function) -> None:
    record, frame = f.arguments
    memory, count, threads = frame[STATE][POOL], record[_COUNT], record[_THREADS]
    clock = f.stack(2)
    for alone in f.branches(memory.compare("eq", 0)):
        if alone:
            f.call_address(
                record[_BLOCKS], pointed(record, _LOOP), frame, f.word(0), count, frame[SCRATCH]
            )
            continue
        memory[_RECORD], memory[_FRAME] = record, frame
        memory[_EPOCH] = ticket = memory[_EPOCH] + _TICKETS
        with f.loop(0, threads) as thread:
            memory[thread.index * _SEAT + _NEXT] = thread.index * count // threads
        f.atomic("xchg", memory, _OPEN, ticket + threads)
        f.call_address(record[_SHARE], memory, f.word(0), threads)
        f.atomic("xchg", memory, _OPEN, 0)
        with f.loop(0, threads) as thread, f.loop(0, -1) as spin:
            spin.stop = atomic_load(f, memory, thread.index * _SEAT + _INSIDE).compare("eq", 0)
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
        end, counter = (owner + 1) * count // threads, owner * _SEAT + _NEXT
        with f.when(atomic_load(f, memory, counter).compare("ult", end)), f.loop(0, -1) as attempt:
            block = f.atomic("add", memory, counter, 1)
            attempt.stop = block.compare("uge", end) | state[CANCELLED].compare("ne", 0)
            with f.when(attempt.stop.op("xor", 1)):
                f.call_address(
                    record[_BLOCKS], pointed(record, _LOOP), frame, block, block + 1, scratch
                )


@jit.kernel(1)
def worker(f: Function) -> None:
    """`worker(memory)` takes the next seat, and serves in it until the process ends."""
    (memory,) = f.arguments
    stack, number = f.stack(platform.CORE_STACK_WORDS), f.atomic("add", memory, _STARTED, 1) + 1
    memory[number * _SEAT + _BELL] = bell = f.call("PyThread_allocate_lock", "i64")

    def wait() -> None:
        f.call("PyThread_acquire_lock", "i32", bell, Value(f, "i32", "1"))

    def demand() -> tuple[Value, Value]:
        """How many of our own threads are wanted, and whether other threads have the seats."""
        hosted = atomic_load(f, memory, HOSTED).compare("ne", 0)
        return f.select(hosted, f.word(0), atomic_load(f, memory, RUNNING)), hosted

    with f.when(bell.compare("ne", 0)):
        wait()  # takes the new lock, so that the next wait blocks
        with f.loop(0, -1):
            _ring_next(f, memory, number, memory[_CALLED])
            platform.leave_core(f, memory[CORE], stack)
            with f.loop(0, -1, 1, [f.word(0), f.word(0)]) as spin:
                (seen, idle), (threads, hosted) = spin.carried, demand()
                _ring_next(f, memory, number, threads)
                seen = help_once(f, memory, number, seen, stack)
                _pause(f, spin.index)
                spin.carried = [seen, f.select(threads.compare("ugt", number), f.word(0), idle + 1)]
                spin.stop = idle.compare("ugt", _PATIENCE) | hosted
            f.atomic("xchg", memory, number * _SEAT + _ASLEEP, 1)
            with f.when(demand()[0].compare("ugt", number)):  # its waker may have looked too early
                _ring(f, memory, number)
            wait()
