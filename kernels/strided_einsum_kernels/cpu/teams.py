"""The threads of a run: our pool's own workers, or `guests` from a library in this process."""

from __future__ import annotations

import ctypes
import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

from . import guests, jit, pool
from .ir import Function, Value
from .ops import CALLER, POOL, STATE, THREADS
from .platform import HAS_GUESTS, at_fork, lasting_words
from .signals import without_gil

#: Words of a team: the pool's memory; the kernels `worker` and `guest`; the roster of libraries;
#: and the kind of library that the caller's arrays use, or 0 if the run takes no guests.
_MEMORY, _WORKER, _GUEST, _ROSTER, _KIND, _WORDS = range(6)
#: A longer run gains little from guests, and would hold up their library's other callers.
_GUEST_SECONDS = 0.1
#: The extension modules whose libraries we know how to borrow threads from. Only Linux's are.
_MODULES = {
    "numpy._core._multiarray_umath": guests.OPENBLAS,
    "scipy.linalg._fblas": guests.OPENBLAS,
    "torch._C": guests.OPENMP,
}
#: The symbols for a library's words `INVITE`, `SIZE` and `ALIVE`. Code is never 0.
_SYMBOLS = {
    guests.OPENBLAS: ("gotoblas_pthread", "blas_cpu_number", "blas_server_avail"),
    guests.OPENMP: ("GOMP_parallel", "omp_get_max_threads", "GOMP_parallel"),
}
#: All of an OpenBLAS's variables lie within this many bytes.
_NEAR_BYTES = 1 << 20

_memory = lasting_words(pool.MEMORY_WORDS)
_roster = lasting_words(guests.LIBRARIES + len(_MODULES) * guests.LIBRARY_WORDS)
_unseen = dict(_MODULES) if HAS_GUESTS else {}
_modules_seen, _process = 0, os.getpid()
_forks: list[None] = []


def team(library: str, predicted_seconds: float) -> int:
    """The address of the team for a program on "numpy" or "torch" arrays. It stays valid."""
    if len(sys.modules) != _modules_seen:
        _find_libraries()
    if predicted_seconds > _GUEST_SECONDS:
        return _team(0)
    return _team(guests.OPENMP if library == "torch" else guests.OPENBLAS)


@cache
def rouser() -> Callable[[], Any]:
    """What to call ahead of planning a program that is likely to want threads."""
    return jit.python_function(pool.rouse(), ctypes.addressof(_memory))


@cache
def _team(kind: int) -> int:
    words = lasting_words(_WORDS)
    words[_MEMORY], words[_WORKER] = ctypes.addressof(_memory), pool.worker()
    if kind and HAS_GUESTS:
        words[_GUEST], words[_ROSTER], words[_KIND] = (
            guests.guest(),
            ctypes.addressof(_roster),
            kind,
        )
    return ctypes.addressof(words)


def _find_libraries() -> None:
    global _modules_seen
    _modules_seen = len(sys.modules)
    for name in list(_unseen):
        if file := getattr(sys.modules.get(name), "__file__", None):
            if kind := _unseen.pop(name, 0):
                _enlist(kind, ctypes.CDLL(file))


def _enlist(kind: int, library: ctypes.CDLL) -> None:
    found: list[Any] = [getattr(library, name, None) for name in _SYMBOLS[kind]]
    if not all(found) or (kind == guests.OPENMP and was_forked()):
        return
    invite, size, alive = [ctypes.cast(x, ctypes.c_void_p).value or 0 for x in found]
    clock = _sleepers_clock(size) if kind == guests.OPENBLAS else 0
    if invite not in _roster[guests.LIBRARIES + guests.INVITE :: guests.LIBRARY_WORDS]:
        index = _roster[guests.COUNT]
        at = guests.LIBRARIES + index * guests.LIBRARY_WORDS
        _roster[at : at + guests.CLOCK + 1] = [kind, invite, size, alive, clock]
        _roster[guests.COUNT] = index + 1


def _sleepers_clock(variable: int) -> int:
    """The CPU clock of the oldest thread that sleeps on a futex near `variable`, or 0.

    To ask OpenBLAS's threads for their clocks would wake them, and leave them spinning.
    """
    with suppress(OSError):
        for thread in sorted(map(int, os.listdir("/proc/self/task"))):
            call = Path(f"/proc/self/task/{thread}/syscall").read_text().split()
            if len(call) > 1 and abs(int(call[1], 16) - variable) < _NEAR_BYTES:
                return (~thread << 3 | 6) & 0xFFFFFFFF  # as Linux numbers them
    return 0


def was_forked() -> bool:
    """Whether this process is a copy of another, whose OpenMP threads it would wait for in vain."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return True
    return bool(flags & 0x40) or os.getpid() != _process  # PF_FORKNOEXEC


def _before_fork() -> None:
    """OpenBLAS ends its threads at a fork, and hangs if they are at work."""
    _forks.append(None)
    _roster[guests.FORKS] = len(_forks)
    while _memory[pool.HOSTED]:
        time.sleep(1e-4)


def _in_parent() -> None:
    del _forks[-1:]
    _roster[guests.FORKS] = len(_forks)


def _in_child() -> None:
    global _modules_seen
    _forks.clear()
    for words in (_memory, _roster):
        ctypes.memset(words, 0, ctypes.sizeof(words))
    _unseen.update(_MODULES if HAS_GUESTS else {})
    _modules_seen = 0


at_fork(_before_fork, _in_parent, _in_child)


def run(
    f: Function, team: Value, op: Value, frame: Value, main: Value, has_gil: bool = True
) -> None:
    """Emit a run of `op` without the GIL, with the `team` if that is not 0 and its pool is free.

    The pool is claimed and released here, where no Ctrl-C can come between the two. Only the `main`
    thread takes guests: it alone cannot be at work when their library cleans up at exit.
    """
    state, stack, visit = frame[STATE], f.stack(2), f.stack(guests.VISIT_WORDS)
    threads, visit[guests.LIBRARY] = state[THREADS], 0
    with f.when(team.compare("ne", 0).op("and", threads.compare("ugt", 1))):
        with f.when(pool.claim(f, team[_MEMORY], threads, stack)):
            state[POOL] = memory = team[_MEMORY]
            if HAS_GUESTS:
                with f.when(main.op("and", team[_KIND].compare("ne", 0))):
                    with f.when(team[_ROSTER][guests.COUNT].compare("ne", 0)):
                        guests.choose(f, team[_ROSTER], team[_KIND], threads, visit)
            for hosted in f.branches(visit[guests.LIBRARY].compare("ne", 0)):
                if hosted:  # a signal handler that called their library would wait for ever
                    memory[pool.HOSTED], state[CALLER] = 1, 0
                else:
                    pool.wake(f, memory, threads, team[_WORKER])
    with without_gil(f, frame, stack) if has_gil else nullcontext():
        for hosted in f.branches(visit[guests.LIBRARY].compare("ne", 0)):
            if hosted:
                guests.invite(f, team[_ROSTER], visit, state[POOL], team[_GUEST], op, frame)
            else:
                f.call_address(op[0], op, frame)
        with f.when(state[POOL].compare("ne", 0)):
            pool.release(f, state[POOL])
