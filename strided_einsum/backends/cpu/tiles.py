"""Builds the GEMM kernel's tables for one block whose lanes are contiguous."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from strided_einsum_kernels.cpu import gemm
from strided_einsum_kernels.cpu.control import sequence
from strided_einsum_kernels.cpu.gemm import COLUMNS, REPEATS, Tile
from strided_einsum_kernels.cpu.ops import LINE_BYTES, OVERWRITE, SCALE, Op, Ref, Span, Table
from strided_einsum_kernels.native import repeat

from ...ir.axes import BATCH, Axis, K, M, N, Roles, extent, fuse
from .blocks import nearest, vector_width, written
from .builder import Builder
from .strategy import A, B, C, is_one_vector
from .tile_shapes import tile_shape

#: A table of rows this long stays in L1; further axes go to the kernel's outer loop.
_TABLE_ROWS = 64
#: The kernel compares lane numbers as elements, and int8 holds no more.
_MOST_LANES = 64


class Terms(NamedTuple):
    """What a block's sum is of, and what becomes of it."""

    inputs: int
    #: One of `OVERWRITE`, `ADD` and `SCALE`.
    mode: int
    #: A bit for each input that is read conjugated.
    conjugates: int = 0


class Fetching(NamedTuple):
    """How a block meets main memory."""

    #: How far ahead to fetch each of A, B and C.
    leads: Sequence[int]
    #: How many lines to take from the prefetch queue.
    lines: float = 0.0
    #: Whether C is in whole lines, which go past the cache.
    streams: bool = False


def tiled(
    builder: Builder,
    length: int,
    role: int,
    rest: Roles,
    refs: list[Ref],
    terms: Terms,
    fetching: Fetching,
) -> Op:
    """The op for a block with `length` lanes in `role`, and the `rest` of its axes."""
    code, item, width = builder.code, builder.item, vector_width(length, builder.lanes)
    if is_one_vector(builder, length, role, extent(rest[N])):
        width = length
    masked = builder.has_masks and width & width - 1 > 0
    count = -(-length // width)
    columns, sums = fuse(rest[N], B), fuse(rest[K], A)
    breadth, depth = extent(columns), extent(sums) * (count if role == K else 1)
    rows, outer = _rows_and_outer(rest, 1 if role == K else count, breadth * depth)
    height = extent(rows) * (1 if role == K else count)
    per_row = any([axis[B] for axis in rows]) or (role == BATCH and count > 1)
    model = BATCH if per_row else M if role == BATCH else role
    registers = builder.tuning.registers
    tall, wide, _ = tile_shape(height, breadth, depth, builder.parts, model, registers)

    # Several registers as one vector need one table entry, and give a lone sum several chains.
    spare = 8 // (tall * wide * builder.parts)
    for joined in (4, 2):
        suits = (
            joined <= spare and count >= 4 * joined
            if role == K
            else count % joined == tall % joined == 0
        )
        if suits and length >= joined * width <= _MOST_LANES:
            width, tall = width * joined, tall // (1 if role == K else joined)
            break

    moves = (item, item * (role != M and terms.inputs == 2), item * (role != K), 0)
    repeats, origin = -length % width, [0] * COLUMNS
    lanes = origin if role == K else _vectors(length, width, moves)
    row_span = written(code, lanes, rows, COLUMNS, item)
    # The whole vectors of summed lanes are one more axis of the sum. A ragged one is added last.
    ragged = (0, 0)
    if role == K:
        if repeats:
            last = [(length - width) * move for move in moves[:REPEATS]]
            ragged = written(code, [*last, repeats], sums, COLUMNS, item)
        sums = fuse([(length // width, width, width * (terms.inputs - 1), 0), *sums], A)
    strided = len(sums) <= 1
    sum_span = (0, 0) if strided else written(code, origin, sums, COLUMNS, item)
    summed, rounds = _in_bytes(sums, item), _in_bytes(outer[-1:], item)
    outer_span, column_span = [
        written(code, origin, axes, COLUMNS, item) for axes in (outer[:-1], columns)
    ]

    b = gemm.B_NONE if terms.inputs == 1 else gemm.B_SCALAR if role == M else gemm.B_VECTOR
    c = gemm.C_KEPT if role != K else gemm.C_RAGGED if repeats else gemm.C_SUMMED
    streams = fetching.streams and width * item % LINE_BYTES == 0
    lead_a, lead_b, lead_c = fetching.leads
    lead_b, lead_c = lead_b * (b == gemm.B_VECTOR), lead_c * (terms.mode != OVERWRITE)
    ops, vector = list[Op](), 1 << width.bit_length() if masked else width
    for tile_columns, some_columns in _whole_tiles(column_span, wide):
        for tile_rows, some_rows in _whole_tiles(row_span, tall):
            tile = Tile(
                builder.setting.algebra, vector, tile_rows, tile_columns, b, c, per_row,
                streams, terms.mode == SCALE, lead_a, lead_b, lead_c, terms.conjugates, masked,
                strided,
            )  # fmt: skip
            share = _count(some_rows) * _count(some_columns) / (_count(row_span) * breadth)
            tables = [outer_span, some_columns, some_rows, sum_span, ragged]
            lines = fetching.lines * share
            ops.append(
                gemm.gemm(code, tile, refs, tables, rounds, summed, width, terms.mode, lines)
            )
    return sequence(code, ops)


def _in_bytes(axes: Sequence[Axis], item: int) -> list[int]:
    """The points of `axes`, and the first one's strides."""
    return [extent(axes), *[axes[0][t] * item if axes else 0 for t in (A, B, C)]]


def _vectors(length: int, width: int, moves: Sequence[int]) -> Table:
    """A row for each vector of a run. The last is moved back, and counts the lanes it repeats."""
    rows = [0] * COLUMNS
    repeat(rows, 0, -(-length // width), [width * move for move in moves])
    for column, move in enumerate(moves):
        rows[len(rows) - COLUMNS + column] = (length - width) * move
    rows[len(rows) - COLUMNS + REPEATS] = -length % width
    return rows


def _rows_and_outer(rest: Roles, vectors: int, row_work: int) -> tuple[list[Axis], list[Axis]]:
    """Share the free and batch axes between the table of rows and the outer loop."""
    free = sorted([axis for axis in rest[M] if axis[0] > 1], key=nearest)
    rows, height = list[Axis](), vectors
    while free and (height < 16 or height * free[0][0] <= _TABLE_ROWS):
        height *= free[0][0]
        rows.append(free.pop(0))
    outer = sorted([axis for axis in rest[BATCH] if axis[0] > 1] + free, key=nearest)
    while outer and height < (8 if row_work <= 16 else 2):
        height *= outer[0][0]
        rows.append(outer.pop(0))
    return rows, outer


def _count(span: Span) -> int:
    return (span[1] - span[0]) // COLUMNS


def _whole_tiles(span: Span, size: int) -> list[tuple[int, Span]]:
    """Cut a table into tiles of `size`, and of one smaller size for what is left."""
    (start, end), whole, rest = span, _count(span) // size, _count(span) % size
    if not rest:
        return [(size, span)]
    tiles = 1
    if size - rest <= whole and rest < size - 1:  # enough tiles of `size - 1` absorb the rest
        tiles, rest = size - rest, size - 1
    cut = end - tiles * rest * COLUMNS
    return [(size, (start, cut)), (rest, (cut, end))][cut == start :]
