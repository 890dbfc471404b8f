"""How many threads a call may use. The answer can change at any time, so ask at each call."""

from __future__ import annotations

import ctypes
import math
import os
import sys
from functools import cache
from time import monotonic

import numpy as np
import threadpoolctl
from strided_einsum_kernels.cpu.platform import usable_cores

from . import cgroups

#: The affinity and the environment announce no change, so they are read again this often.
_FRESH_SECONDS = 0.1

_expires = 0.0
_cores = _array_limit = _tensor_limit = 1
#: What `threadpoolctl` has set.
_chosen: int | None = None


def _openblas_count(name: str) -> ctypes.c_int:
    try:
        return ctypes.c_int.in_dll(ctypes.CDLL(np._core._multiarray_umath.__file__), name)  # type: ignore[attr-defined]
    except ValueError:  # NumPy has another BLAS
        return ctypes.c_int()


#: The threads that NumPy's OpenBLAS may use, and those that it has. They differ under a limit,
#: even one that was set before this package was imported.
_BLAS_NOW, _BLAS_MOST = _openblas_count("blas_cpu_number"), _openblas_count("blas_num_threads")


def array_threads() -> int:
    """For NumPy arrays: the usable cores, capped by `threadpoolctl` or else `OMP_NUM_THREADS`."""
    if monotonic() > _expires:
        refresh()
    return _array_limit


def tensor_threads() -> int:
    """For torch tensors: the usable cores, capped by `threadpoolctl` and by torch's setting."""
    if monotonic() > _expires:
        refresh()
    count: int = sys.modules["torch"].get_num_threads()
    return count if count < _tensor_limit else _tensor_limit


def threads_for(library: str) -> int:
    """The limit for the library called "numpy" or "torch"."""
    return tensor_threads() if library == "torch" else array_threads()


def refresh() -> None:
    """Read the limits now."""
    global _expires, _cores, _array_limit, _tensor_limit
    _cores = math.ceil(min(usable_cores(), _quota()))
    _tensor_limit = min(_cores, _chosen or _cores)
    _array_limit = _own_limit()
    if 0 < _BLAS_NOW.value < _BLAS_MOST.value:
        _array_limit = min(_array_limit, _BLAS_NOW.value)
    _expires = monotonic() + _FRESH_SECONDS


def _own_limit() -> int:
    return min(_cores, _chosen or _environment_limit())


def _environment_limit() -> int:
    cap = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(cap) if cap.isdecimal() and int(cap) else _cores


_quota = cache(cgroups.cores)


class _Controller(threadpoolctl.LibController):
    """Our entry in `threadpoolctl`, which finds entries by their shared library: we name NumPy's.

    It counts as a BLAS, since we take over calls that a limit on BLAS is meant for.
    """

    user_api, internal_api = "blas", "strided_einsum"
    filename_prefixes, check_symbols = ("_multiarray_umath",), ("PyInit__multiarray_umath",)

    def get_num_threads(self) -> int:
        refresh()
        return _own_limit()

    def set_num_threads(self, num_threads: int) -> None:
        global _chosen, _expires
        # Leaving a limit sets the earlier count, which must not become a limit in its turn.
        unlimited = num_threads < 1 or num_threads == min(_cores, _environment_limit())
        _chosen, _expires = None if unlimited else num_threads, 0.0

    def get_version(self) -> None:
        return None


threadpoolctl.register(_Controller)
