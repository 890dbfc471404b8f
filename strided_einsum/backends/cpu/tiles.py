"""Builds the GEMM kernel's tables for one block whose lanes are contiguous."""

from __future__ import annotations

import numpy as np

from strided_einsum_kernels.cpu.gemm import COLUMNS, REPEATS, Tile, gemm
from strided_einsum_kernels.cpu.ops import Op, Ref, Table

from ...planning.axes import Axis, Roles, extent, fuse, offsets
from .blocks import LINE_BYTES, Machine, nearest
from .strategy import BATCH, A, B, K, M, tile_shape, vector_width

#: A table of rows this long stays in L1; further axes go to the kernel's outer loop.
_TABLE_ROWS = 64
_LONG_SUM = 24


def tiled(
    machine: Machine,
    length: int,
    role: int,
    rest: Roles,
    inputs: int,
    refs: list[Ref],
    accumulate: bool,
    fetches: Table,
) -> Op:
    """The op for a block with `length` lanes in `role`, and the `rest` of its axes."""
    width = vector_width(length, machine.lanes)
    count, repeats = -(-length // width), -length % width
    moves = (1, int(role != M and inputs == 2), int(role != K))
    vectors = (count, *[width * move for move in moves])
    free = sorted([axis for axis in rest.m if axis[0] > 1], key=nearest)
    outer = [axis for axis in rest.batch if axis[0] > 1]
    columns, sums = fuse(rest.n, B), fuse(rest.k, A)
    rows = [] if role == K else [vectors]
    height = extent(rows)
    while free and (height < 16 or height * free[0][0] <= _TABLE_ROWS):
        height *= free[0][0]
        rows.append(free.pop(0))
    outer = sorted(outer + free, key=nearest)
    while outer and height < (8 if extent(columns) * extent(sums) <= 16 else 2):
        height *= outer[0][0]
        rows.append(outer.pop(0))

    item = machine.item
    row_table = _table(rows, item)
    sum_tables = [_table([vectors, *sums] if role == K else sums, item)]
    if repeats:
        ragged = (sum_tables[0] if role == K else row_table).reshape(-1, count, COLUMNS)
        ragged[:, -1] += [*[-repeats * item * move for move in moves], repeats]
        if role == K:
            sum_tables = [ragged[:, :-1], ragged[:, -1]]

    terms = extent(sums) * (count if role == K else 1)
    per_row = any(axis[B] and axis[0] > 1 for axis in rows)
    parts = 2 if machine.dtype.startswith("complex") else 1
    model = BATCH if per_row else M if role == BATCH else role
    shape = tile_shape(height, extent(columns), terms, parts, model, machine.registers)[:2]
    b = "none" if inputs == 1 else "scalar" if role == M else "vector"
    c = "kept" if role != K else "ragged" if repeats else "summed"
    long = terms >= _LONG_SUM and role != K
    tile = Tile(machine.dtype, width, *shape, b, per_row, c, long, len(fetches) > 0)
    tables = [
        _table(outer, item),
        _padded(_table(columns, item), shape[1], width),
        _padded(row_table, shape[0], width),
        *sum_tables,
    ]
    return gemm(tile, refs, accumulate, tables, fetches)


def cache_lines(axes: list[Axis], tensor: int, item: int) -> Table:
    """A byte offset in each cache line of a block of `tensor`, marked as the kernel expects."""
    moving = fuse([(axis[0], axis[tensor] * item) for axis in axes if axis[tensor]], 1)
    lines = np.zeros(1, np.int64)
    if moving and abs(moving[0][1]) < LINE_BYTES:
        count, stride = moving.pop(0)
        span = (count - 1) * abs(stride)
        lines = np.arange(0, span + LINE_BYTES, LINE_BYTES).clip(max=span) + min(0, span * stride // abs(stride))
    return (offsets(moving, 1) + lines).ravel() & ~3 | tensor - 1


def _table(axes: list[Axis], item: int) -> Table:
    return offsets([(n, a * item, b * item, c * item, 0) for n, a, b, c in axes], COLUMNS)


def _padded(table: Table, multiple: int, lanes: int) -> Table:
    """`table` in whole tiles: its last entry is repeated, in all of its lanes."""
    count = len(table)
    if count % multiple:
        table = table.take(np.arange(count + -count % multiple), 0, mode="clip")
        table[count:, REPEATS] = lanes
    return table
