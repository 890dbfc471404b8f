"""Arrays of any layout in memory where a stray access shows.

Gaps are filled with 0xFF bytes, which are NaN as floats. On POSIX one end of the array touches a
page that may be neither read nor written.
"""

import ctypes
import mmap
import os
from dataclasses import dataclass

import numpy as np

POISON = 0xFF


@dataclass(frozen=True)
class Layout:
    """`order` lists the axes from the fastest. Each has a step and a slack.

    A step multiplies the axis's stride, and may be zero or negative. The slack is added to the
    extent before the next stride is worked out: padding if positive, overlap if negative.
    """

    order: tuple[int, ...]
    steps: tuple[int, ...]
    slacks: tuple[int, ...]
    misaligned: bool = False
    swapped: bool = False
    guard_at_end: bool = True

    def strides(self, shape):
        strides, pitch = [0] * len(shape), 1
        for axis, step, slack in zip(self.order, self.steps, self.slacks):
            strides[axis] = pitch * step
            pitch *= max(1, shape[axis] * abs(step) + slack)
        return strides


def laid_out(values, layout):
    """An array that `values` were assigned to, and the bytes that it lies in."""
    dtype = values.dtype.newbyteorder() if layout.swapped else values.dtype
    strides = [stride * dtype.itemsize for stride in layout.strides(values.shape)]
    reach = [max(n - 1, 0) * stride for n, stride in zip(values.shape, strides)]
    span = sum(map(abs, reach)) + dtype.itemsize
    raw = guarded(span + 2 * layout.misaligned, layout.guard_at_end)
    origin = layout.misaligned - sum(r for r in reach if r < 0)
    array = np.ndarray(values.shape, dtype, raw, origin, strides)
    array[...] = values
    return array, raw


def guarded(size, at_end):
    page = mmap.PAGESIZE
    inner = -(-size // page) * page
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    pages[page:-page] = POISON
    if os.name == "posix":
        for guard in (pages[:page], pages[-page:]):
            address = ctypes.c_void_p(guard.ctypes.data)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    return pages[-page - size : -page] if at_end else pages[page : page + size]
