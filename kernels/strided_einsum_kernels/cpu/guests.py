"""Runs a program on the threads of OpenMP or OpenBLAS, while those are spinning anyway.

Their workers spin for 5 to 100 ms after each call, so ours would share cores with them. Instead
they take our pool's seats as guests. Blocks are the same whoever runs them, and so are a result's
bits. A library returns only when all of its threads have come, which takes milliseconds if they
lack cores. So it is asked only while no other spins, and not for a while after it has been slow.
"""

from __future__ import annotations

from . import host, jit, platform, pool
from .ir import WORD, Function, Value

OPENMP, OPENBLAS = 1, 2
#: Words of a library: its kind; its function that runs ours on each thread; OpenMP's function for
#: the size of its team, or the address of OpenBLAS's count; the address of a C int that is 0 while
#: it has no threads; its first worker's CPU clock, or 0 if unknown; and that clock's last reading.
KIND, INVITE, SIZE, ALIVE, CLOCK, _SPENT, LIBRARY_WORDS = range(7)
#: Words of the roster: the libraries' count; the threads that are about to fork; when clocks were
#: last read; until when we rest; the time that guests have saved; and then the libraries.
COUNT, FORKS, _LOOKED, _RESTS, _CREDIT, LIBRARIES = range(6)
#: Words of a visit: the library, or 0; the threads invited; the pool's memory; the op, and 0 once
#: it has run; its frame; the caller's thread; the guests that have come; whether they are to tell
#: their clocks; and the op's nanoseconds.
LIBRARY, _SEATS, _POOL, _OP, _FRAME, _CALLER, _GUESTS, _ASKS, _TOOK, VISIT_WORDS = range(10)
#: A clock that moved longer ago than this many nanoseconds says nothing about now.
_STALE = 3_000_000
#: Guests are taken to save a quarter of a run. Waiting for them may use up that much of late
#: savings, and a little more. After a longer wait we rest for this many times as long, at most 2 s.
_MOST_CREDIT, _GRACE, _REST_FACTOR, _LONGEST_REST = 20_000_000, 1_000_000, 50, 2_000_000_000

jit.link_python("PyThread_get_thread_ident")


def choose(f: Function, roster: Value, kind: Value, threads: Value, visit: Value) -> None:
    """Emit the choice of the one library that spins, into `visit`.

    One of the caller's `kind` whose clock is unknown comes first, for its guests to tell it.
    """
    stack, first = f.stack(2), roster + LIBRARIES * WORD
    now = platform.nanoseconds(f, stack)
    stale, roster[_LOOKED] = (now - roster[_LOOKED]).compare("ugt", _STALE), now
    end, none = first + roster[COUNT] * (LIBRARY_WORDS * WORD), f.word(0)
    with f.loop(first, end, LIBRARY_WORDS * WORD, [none, none, none]) as each:
        library, (spinning, count, unknown) = each.index, each.carried
        # torch's operations come in runs, so its threads are worth waking if they have run lately.
        is_torch_s = library[KIND].compare("eq", OPENMP).op("and", kind.compare("eq", OPENMP))
        runs = _has_run(f, library, stack)
        is_unsure = runs.op("and", stale).op("and", is_torch_s.op("xor", 1))
        runs = f.value_if(is_unsure, lambda: _has_run(f, library, stack), runs)
        alive = f.load("i32", library[ALIVE]).compare("ne", 0)
        asks = alive.op("and", library[CLOCK].compare("eq", 0))
        each.carried = [
            f.select(runs, library, spinning),
            count + f.cast("zext", runs, "i64"),
            f.select(asks.op("and", library[KIND].compare("eq", kind)), library, unknown),
        ]
    spinning, count, unknown = each.carried
    library = f.select(count.compare("eq", 1), spinning, none)
    library = f.select(unknown.compare("ne", 0), unknown, library)
    free = now.compare("ugt", roster[_RESTS]).op("and", roster[FORKS].compare("eq", 0))
    with f.when(free.op("and", library.compare("ne", 0))):
        for is_blas in f.branches(library[KIND].compare("eq", OPENBLAS)):
            if is_blas:
                size = f.load("i32", library[SIZE])
            else:
                size = f.emit("i32", f"call i32 {f.pointer(library[SIZE]).name}()")
            size = f.cast("zext", size, "i64")
            with f.when(size.compare("uge", threads)):
                # OpenMP would end the threads that a smaller team leaves out.
                visit[LIBRARY], visit[_SEATS] = library, threads if is_blas else size


def _has_run(f: Function, library: Value, stack: Value) -> Value:
    """Emit the test whether its first worker has run since the last test."""
    before = library[_SPENT]
    with f.when(library[CLOCK].compare("ne", 0)):
        failed = f.call("clock_gettime", "i32", f.cast("trunc", library[CLOCK], "i32"), stack)
        for ended in f.branches(failed.compare("ne", 0)):
            if ended:
                library[CLOCK] = 0
            else:
                library[_SPENT] = stack[0] * 10**9 + stack[1]
    return library[_SPENT].compare("ne", before)


def invite(
    f: Function, roster: Value, visit: Value, memory: Value, kernel: Value, op: Value, frame: Value
) -> None:
    """Emit the run of `op` with the chosen library's threads. `kernel` is `guest`'s address."""
    stack, library = f.stack(2), visit[LIBRARY]
    visit[_POOL], visit[_OP], visit[_FRAME], visit[_CALLER] = memory, op, frame, _thread(f)
    visit[_GUESTS], visit[_ASKS] = 0, f.cast("zext", library[CLOCK].compare("eq", 0), "i64")
    seats, zero = f.cast("trunc", visit[_SEATS], "i32"), Value(f, "i32", "0")
    for is_blas in f.branches(library[KIND].compare("eq", OPENBLAS)):
        arguments = (seats, kernel, visit) if is_blas else (kernel, visit, seats)
        f.call_address(library[INVITE], *arguments, zero)
    now = platform.nanoseconds(f, stack)
    lost = now - roster[_LOOKED] - visit[_TOOK]
    credit = roster[_CREDIT] + visit[_TOOK] // 4 - lost
    roster[_CREDIT] = f.call("llvm.smin.i64", "i64", credit, f.word(_MOST_CREDIT))
    with f.when(credit.compare("slt", -_GRACE)):
        rest = (f.word(0) - credit) * _REST_FACTOR
        roster[_RESTS] = now + f.call("llvm.umin.i64", "i64", rest, f.word(_LONGEST_REST))
        roster[_CREDIT] = 0


def _thread(f: Function) -> Value:
    return f.call("PyThread_get_thread_ident", "i64")


@jit.kernel(1)
def guest(f: Function) -> None:
    """`guest(visit)` runs the op on the caller's thread, and helps with its loops on the others."""
    (visit,) = f.arguments
    memory, stack = visit[_POOL], f.stack(platform.CORE_STACK_WORDS)
    for is_caller in f.branches(_thread(f).compare("eq", visit[_CALLER])):
        if is_caller:
            began = platform.nanoseconds(f, stack)
            f.call_address(visit[_OP][0], visit[_OP], visit[_FRAME])
            f.atomic("xchg", visit, _OP, 0)
            visit[_TOOK] = platform.nanoseconds(f, stack) - began
            # The libraries wait without yielding, though a guest may be waiting for this core.
            with f.when((pool.atomic_load(f, visit, _GUESTS) + 1).compare("ult", visit[_SEATS])):
                platform.yield_core(f)
            continue
        number = f.atomic("add", visit, _GUESTS, 1) + 1
        platform.leave_core(f, memory[pool.CORE], stack)
        with f.when(visit[_ASKS].compare("ne", 0)):
            stack[0] = 0
            f.call("pthread_getcpuclockid", "i32", _thread(f), stack)
            f.atomic("umax", visit[LIBRARY], CLOCK, stack[0])  # the oldest thread's is the highest
        with f.when(number.compare("ult", memory[pool.RUNNING])):
            with f.loop(0, -1, 1, [f.word(0)]) as spin:
                spin.carried = [pool.help_once(f, memory, number, spin.carried[0], stack)]
                host.pause(f)
                spin.stop = pool.atomic_load(f, visit, _OP).compare("eq", 0)
