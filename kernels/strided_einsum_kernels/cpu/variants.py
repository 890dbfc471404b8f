"""Loads the kernel variants that a program names by number."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..native import Borrowed
from . import (
    control,
    convert,
    gather,
    gemm,
    ops,
    pool,
    prefetch,
    product,
    scalar,
    stream,
    tasks,
    transpose,
)

#: The address of each variant that is loaded.
ADDRESSES = Borrowed()

_PLAIN = {
    ops.SEQUENCE: control._sequence,
    ops.LOOP: control._loop,
    ops.BLOCKS: control._blocks,
    ops.PARALLEL: pool._parallel,
    ops.SHARE: pool._share,
    ops.TASKS: tasks._tasks,
    ops.ANNOUNCE: prefetch._announce,
}
_VARIED: dict[int, Callable[..., int]] = {
    ops.SCALAR: scalar.load,
    ops.GEMM: gemm.load,
    ops.TRANSPOSE: transpose.load,
    ops.GATHER: gather.load,
    ops.STREAM: stream.load,
    ops.CONVERT: convert.load,
    ops.PRODUCT: product.load,
}


def linked(program: bytes, missing: Iterable[int]) -> bytes:
    """`program` with addresses in its `missing` words. Their variants are loaded now."""
    words = memoryview(bytearray(program)).cast("q")
    for place in missing:
        if (number := words[place]) not in ADDRESSES:
            kind, *settings = ops.settings_of(number)
            ADDRESSES[number] = _PLAIN[kind]() if kind in _PLAIN else _VARIED[kind](*settings)
        words[place] = ADDRESSES[number]
    return words.tobytes()
