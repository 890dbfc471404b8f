"""What a loop nest touches in a tensor."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

#: `(extent, stride, stride, ...)`, with a stride for each tensor. Lists run fastest axis first.
Axis = tuple[Any, ...]


def leading(axes: Iterable[Axis], points: float) -> list[Axis]:
    """The part of a loop nest that its first `points` points span. Extents may be fractions."""
    taken = []
    for length, *strides in axes:
        if points <= 1:
            break
        taken.append((min(length, points), *strides))
        points /= length
    return taken


def runs(axes: Iterable[Axis], column: int, gap: int = 1) -> tuple[float, float]:
    """The length and number of the runs that a loop nest makes in the tensor of `column`.

    Elements up to `gap` apart count as one run.
    """
    length, count = 1.0, 1.0
    for stride, extent in sorted([(abs(axis[column]), axis[0]) for axis in axes]):
        if stride <= max(length, gap):
            length += stride * (extent - 1)
        else:
            count *= extent
    return length, count


def touched(axes: Iterable[Axis], column: int, item_bytes: int, granule_bytes: int) -> float:
    """About how many aligned granules, such as cache lines, hold a loop nest's elements."""
    length, count = runs(axes, column, granule_bytes // item_bytes)
    return count * max(1.0, length * item_bytes / granule_bytes)
