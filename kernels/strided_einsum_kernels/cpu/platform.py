"""All that differs between Linux, macOS and Windows, in Python and in kernels."""

from __future__ import annotations

import ctypes
import mmap
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .ir import WORD, Function, Value

#: Words in a `cpu_set_t`.
_MASK_WORDS = 16
_MONOTONIC_COARSE = 6
#: The stack that `leave_core` needs.
CORE_STACK_WORDS = 2 * _MASK_WORDS
#: The signals whose handlers are meant to end a computation.
INTERRUPTS: list[int] = [
    signal.SIGINT,
    signal.Signals["SIGBREAK" if sys.platform == "win32" else "SIGALRM"],
]
#: Whether other libraries' threads can be borrowed, which takes their clocks and `/proc`.
HAS_GUESTS = sys.platform == "linux"

Hook = Callable[[], None]


def at_fork(before: Hook, in_parent: Hook, in_child: Hook) -> None:
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)


def usable_cores() -> int:
    """The cores that this process may run on. Apple's efficiency cores are left out.

    A step ends with its slowest thread, and those take three times as long for a block.
    """
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    if sys.platform == "win32":
        allowed, present = ctypes.c_size_t(), ctypes.c_size_t()
        masks = ctypes.byref(allowed), ctypes.byref(present)
        ctypes.windll.kernel32.GetProcessAffinityMask(ctypes.c_void_p(-1), *masks)
        if allowed.value != present.value:
            return allowed.value.bit_count()
    return _sysctl("hw.perflevel0.logicalcpu") or os.cpu_count() or 1


def l2_bytes() -> int:
    """One core's share of the second-level cache, or 0 if that is unknown."""
    if sys.platform == "win32":
        return _windows_l2_bytes()
    if shared := _sysctl("hw.perflevel0.l2cachesize"):
        return shared // (_sysctl("hw.perflevel0.cpusperl2") or 1)
    with suppress(OSError, ValueError):
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(size.strip().removesuffix("K")) << 10
    return _sysctl("hw.l2cachesize")


def _sysctl(name: str) -> int:
    """One of macOS's figures, or 0."""
    value, size = ctypes.c_int64(), ctypes.c_size_t(WORD)
    if sys.platform == "darwin":
        found = ctypes.byref(value), ctypes.byref(size)
        ctypes.pythonapi.sysctlbyname(name.encode(), *found, None, ctypes.c_size_t(0))
    return value.value


def _windows_l2_bytes() -> int:
    """From records of a mask, a relation (2 for a cache), and then the cache's level and size."""
    records, size = (ctypes.c_uint32 * 8 * 2048)(), ctypes.c_uint32(65536)
    if sys.platform == "win32":
        ctypes.windll.kernel32.GetLogicalProcessorInformation(records, ctypes.byref(size))
    return max([x[5] for x in records if x[2] == 2 and x[4] & 255 == 2], default=0)


def user_caches() -> Path:
    if folder := os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"):
        return Path(folder)
    return Path(os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache"))


def runtime_functions() -> list[tuple[str, Any]]:
    """The C functions that LLVM must be shown. Windows has several C runtimes, or none."""
    if sys.platform != "win32":
        return []
    names = "malloc free memcpy memmove memset exp expf exp2 log logf log2 pow ceil floor fma fmaf"
    found = [(name, getattr(ctypes.cdll.ucrtbase, name)) for name in names.split()]
    for name in ("GetTickCount64", "SwitchToThread"):
        found.append((name, getattr(ctypes.windll.kernel32, name)))
    return [*found, ("__chkstk", ctypes.windll.ntdll["__chkstk"])]


def physical_bytes() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.virtual_memory().total
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def address_limits() -> dict[str, int]:
    """The bytes that `ulimit -v` and `-d` allow, under psutil's names for what they count."""
    if sys.platform != "linux":  # no other system enforces them
        return {}
    import resource

    kinds = {"vms": resource.RLIMIT_AS, "data": resource.RLIMIT_DATA}
    limits = {name: resource.getrlimit(kind)[0] for name, kind in kinds.items()}
    return {name: limit for name, limit in limits.items() if limit != resource.RLIM_INFINITY}


def nanoseconds(f: Function, stack: Value, coarse: bool = False) -> Value:
    """Emit a reading of a steady clock. `stack` is two words.

    A `coarse` one may lag by milliseconds, and does not wait for the instructions before it.
    """
    if sys.platform == "win32":
        return f.call("GetTickCount64", "i64") * 10**6
    clock = _MONOTONIC_COARSE if coarse and sys.platform == "linux" else time.CLOCK_MONOTONIC
    f.call("clock_gettime", "i32", Value(f, "i32", str(clock)), stack)
    return stack[0] * 10**9 + stack[1]


def yield_core(f: Function) -> None:
    f.call("SwitchToThread" if sys.platform == "win32" else "sched_yield", "i32")


def current_core(f: Function) -> Value:
    """Emit the number of the core that runs this thread, or -1 where threads cannot choose."""
    if sys.platform != "linux":
        return f.word(-1)
    return f.cast("sext", f.call("sched_getcpu", "i32"), "i64")


def leave_core(f: Function, core: Value, stack: Value) -> None:
    """Emit a move of this thread to another core, if it is on that one. It keeps its affinity.

    Linux often wakes a thread on its waker's core, and takes tens of milliseconds to part them.
    """
    if sys.platform != "linux":
        return
    allowed, others = stack, stack + _MASK_WORDS * WORD
    thread, size = Value(f, "i32", "0"), f.word(_MASK_WORDS * WORD)
    there = current_core(f).compare("eq", core).op("and", core.compare("ult", 64 * _MASK_WORDS))
    with f.when(there):
        with f.when(f.call("sched_getaffinity", "i32", thread, size, allowed).compare("eq", 0)):
            for i in range(_MASK_WORDS):
                others[i] = allowed[i]
            bit = f.word(1).op("shl", core.op("and", 63))
            others[core // 64] = others[core // 64].op("and", bit.op("xor", -1))
            for mask in (others, allowed):  # the first fails if there is no other core
                f.call("sched_setaffinity", "i32", thread, size, mask)


def advise_huge_pages(f: Function, block: Value, size: Value) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start, advice = block.op("and", -mmap.PAGESIZE), str(mmap.MADV_HUGEPAGE)
        f.call("madvise", "i32", start, block + size - start, Value(f, "i32", advice))


def lasting_words(count: int) -> ctypes.Array[ctypes.c_int64]:
    """Zeroed words that are never freed, for what threads and arrays use even during exit."""
    word = ctypes.c_size_t
    allocate = ctypes.PYFUNCTYPE(word, word, word)(("PyMem_RawCalloc", ctypes.pythonapi))
    return (ctypes.c_int64 * count).from_address(allocate(count, WORD))
