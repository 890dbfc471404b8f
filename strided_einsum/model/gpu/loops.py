"""Predicts the time of the kernels that use no matrix instructions, and of memory traffic."""

from __future__ import annotations

from collections.abc import Iterable

from .hardware import Gpu

LINE_BYTES = 128
SECTOR_BYTES = 32

#: From one kernel's last store to the next one's first load, and one trip to L2.
LAUNCH_SECONDS = 1.5e-6
LOAD_SECONDS = 0.3e-6


def touched(
    axes: Iterable[tuple[int, ...]], column: int, item_bytes: int, granule_bytes: int, points: int
) -> float:
    """About how many aligned granules hold the first `points` elements of a loop nest.

    `axes` are `(extent, stride, ...)`, fastest first, and `column` picks the tensor's stride.
    """
    left = float(points)
    taken = []
    for axis in axes:
        if left <= 1:
            break
        if axis[column]:
            taken.append((abs(axis[column]) * item_bytes, min(axis[0], left)))
        left /= axis[0]
    run, runs = float(item_bytes), 1.0
    for stride, count in sorted(taken):
        if stride <= max(run, granule_bytes):
            run += stride * (count - 1)
        else:
            runs *= count
    return runs * max(1.0, run / granule_bytes) * max(1.0, left)


def traffic_seconds(gpu: Gpu, size_bytes: float) -> float:
    """The time to move `size_bytes` once. What fits in L2 comes faster than from memory."""
    cached = size_bytes < 0.5 * gpu.l2_bytes
    return size_bytes / (gpu.bytes_per_second * (1.3 if cached else 0.85))


def loop_seconds(gpu: Gpu, size_bytes: float, requests: float, programs: int, trips: int) -> float:
    """The time of a kernel that moves `size_bytes` in `requests` cache lines.

    A unit serves about one line a cycle, and each program makes `trips` loads one after another.
    """
    units = min(programs, gpu.units)
    serving = 1.5 * requests / (units * gpu.ghz * 1e9)
    waiting = (trips + 1) * LOAD_SECONDS * max(1.0, programs / (8 * gpu.units))
    return LAUNCH_SECONDS + max(traffic_seconds(gpu, size_bytes), serving, waiting)
