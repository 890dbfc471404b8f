"""Builds the GEMM kernel's tables for one block whose lanes are contiguous."""

from __future__ import annotations

from strided_einsum_kernels.cpu.control import sequence
from strided_einsum_kernels.cpu.gemm import COLUMNS, Tile, gemm
from strided_einsum_kernels.cpu.ops import Op, Ref, Table

from ...planning.axes import Axis, Roles, extent, fuse, offsets
from .blocks import Machine, nearest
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
    fetches: float,
) -> Op:
    """The op for a block with `length` lanes in `role`, and the `rest` of its axes.

    It takes `fetches` lines from the prefetch queue.
    """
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
    tall, wide, _ = tile_shape(height, extent(columns), terms, parts, model, machine.registers)
    b = "none" if inputs == 1 else "scalar" if role == M else "vector"
    c = "kept" if role != K else "ragged" if repeats else "summed"
    long = terms >= _LONG_SUM and role != K
    outer_table, column_table = _table(outer, item), _table(columns, item)
    ops = []
    for tile_columns, some_columns in _whole_tiles(column_table, wide):
        for tile_rows, some_rows in _whole_tiles(row_table, tall):
            tile = Tile(machine.dtype, width, tile_rows, tile_columns, b, per_row, c, long, fetches > 0)
            share = len(some_rows) * len(some_columns) / (height * len(column_table))
            tables = [outer_table, some_columns, some_rows, *sum_tables]
            ops.append(gemm(tile, refs, accumulate, tables, fetches * share))
    return sequence(ops)


def _whole_tiles(table: Table, size: int) -> list[tuple[int, Table]]:
    """Cut `table` into tiles of `size`, and of one smaller size for what is left."""
    whole, rest = divmod(len(table), size)
    if not rest:
        return [(size, table)]
    short = size - rest  # as many tiles of `size - 1` absorb the rest, if there are enough
    if short <= whole and rest < size - 1:
        cut = len(table) - short * (size - 1)
        return [(size, table[:cut]), (size - 1, table[cut:])][cut == 0 :]
    return [(size, table[:-rest]), (rest, table[-rest:])]


def _table(axes: list[Axis], item: int) -> Table:
    return offsets([(n, a * item, b * item, c * item, 0) for n, a, b, c in axes], COLUMNS)
