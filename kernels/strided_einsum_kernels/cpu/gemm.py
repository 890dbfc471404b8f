"""The register-tiled GEMM, which reads and writes every tensor in place through offset tables.

    C[outer + row + column] (+)= sum over k of A[outer + row + k] * B[outer + row + column + k]

A row is one vector of A, and a tile is a few rows by a few columns. Only a vector's own lanes need
be contiguous. A ragged edge is covered by moving its last vector back over its neighbour, so no
access leaves a tensor. That vector's entry says how many of its lanes are
repeats, and those are left alone when accumulating. Only a run shorter than a vector is masked.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import ceil
from typing import NamedTuple

from . import jit, prefetch
from .arithmetic import Arithmetic
from .ir import WORD, Function, Value
from .ops import (
    ADD,
    BEGUN,
    BETA,
    GEMM,
    LEAD_BYTES,
    LINE_BYTES,
    STATE,
    Code,
    Op,
    Ref,
    Span,
    bounds,
    pointed,
    resolve,
    variant,
)
from .stream import finish_stores, stores

#: Every table has these columns: byte offsets in A, B and C, and the lanes that are repeats.
IN_A, IN_B, IN_C, REPEATS, COLUMNS = range(5)
_ENTRY = COLUMNS * WORD
_FETCHES, _ADDS, _FETCHES_C, _LEG_BYTES, _USED_LANES, _ROUNDS = range(7, 13)
#: How far A, B and C move from one round to the next.
_ROUND_BYTES = 13
_OUTER, _COLS, _ROWS, _SUMS, _RAGGED_SUMS = range(16, 26, 2)
#: The terms between two rounds of prefetches.
_LEG = 16


#: From this many terms on, a sum is long enough to hide fetching C.
_LONG_SUM = 24
#: B is broadcast over the lanes; or has lanes too; or is absent, so that C sums A.
B_SCALAR, B_VECTOR, B_NONE = range(3)
#: C has lanes; or they are part of the sum; or some of those are repeats too.
C_KEPT, C_SUMMED, C_RAGGED = range(3)


class Tile(NamedTuple):
    """A variant of the kernel. Each field after `columns` is below 4."""

    algebra: int
    lanes: int
    rows: int
    columns: int
    b: int
    c: int
    #: Whether the rows of a tile differ in their offset in B.
    b_per_row: int
    #: Whether to write C past the cache, if it starts on a line. Rows are then whole lines apart.
    streams: int
    #: Whether the sum starts from C times the run's `BETA`.
    scales: int
    #: For each of A, B and C, how far ahead of its vectors to fetch, in halves of `LEAD_BYTES`.
    lead_a: int
    lead_b: int
    lead_c: int
    #: A bit for each of A and B that is read conjugated.
    conjugates: int
    #: Whether only the first lanes of each vector of A and C are touched.
    masked: int


def gemm(
    code: Code,
    tile: Tile,
    refs: Sequence[Ref],
    tables: Sequence[Span],
    rounds: Sequence[int],
    used_lanes: int,
    mode: int,
    fetches: float,
) -> Op:
    """The op for A, B and C at `refs`. C may overlap neither input.

    `tables` are the outer points, the columns and the rows (both in whole tiles) and the terms of
    the sum; for `C_RAGGED` also the terms with repeats, which all have equally many. All that
    is run for each point of `rounds`, an axis with strides in bytes. The op takes
    `fetches` lines from the prefetch queue as it runs.
    """
    outer, columns, rows, terms = [(end - start) // COLUMNS for start, end in tables[:4]]
    legs = rounds[0] * outer * (columns // tile.columns) * (rows // tile.rows) * -(-terms // _LEG)
    flags = 0
    for flag in (
        tile.masked, tile.conjugates, tile.lead_c, tile.lead_b, tile.lead_a, tile.scales,
        tile.streams, tile.b_per_row, tile.c, tile.b,
    ):  # fmt: skip
        flags = flags << 2 | flag
    number = variant(GEMM, tile.algebra, tile.lanes, tile.rows, tile.columns, flags)
    fetches_c = terms >= _LONG_SUM and tile.c == C_KEPT
    leg_bytes = (_LEG if fetches else terms) * _ENTRY
    fields = [ceil(fetches / legs), mode == ADD, fetches_c, leg_bytes, used_lanes, *rounds]
    return code.op(number, refs, fields, tables)


def load(algebra: int, lanes: int, rows: int, columns: int, flags: int) -> int:
    return _kernel(Tile(algebra, lanes, rows, columns, *[flags >> 2 * i & 3 for i in range(10)]))


@jit.kernel(2)
def _kernel(f: Function, tile: Tile) -> None:
    record, frame = f.arguments
    beta, only_adds = frame[STATE][BETA], (frame[BEGUN] | record[_ADDS]).compare("ne", 0)
    if tile.scales:
        only_adds = only_adds.op("or", beta.compare("eq", 0))
    used = None
    if tile.masked:
        used = Arithmetic(f, tile.algebra, tile.lanes).lanes_where("slt", record[_USED_LANES])
    with _outer_points(f, resolve(record, frame, 3)) as (a, b, c):
        with f.loop(*bounds(record, _COLS), tile.columns * _ENTRY) as column_tile:
            columns = [column_tile.index + j * _ENTRY for j in range(tile.columns)]
            b_columns = [b + column[IN_B] for column in columns]
            with f.loop(*bounds(record, _ROWS), tile.rows * _ENTRY) as row_tile:
                rows = [row_tile.index + i * _ENTRY for i in range(tile.rows)]
                if tile.c == C_KEPT and not tile.streams:
                    with f.when(record[_FETCHES_C].compare("ne", 0)):
                        _fetch_tile(f, c, rows, columns)
                a_rows = [a + row[IN_A] for row in rows]
                totals = _sum(f, tile, a_rows, b_columns, rows, used)
                _store(f, tile, totals, c, rows, columns, only_adds, beta, used)
    if tile.streams:
        finish_stores(f)


@contextmanager
def _outer_points(f: Function, bases: list[Value]) -> Iterator[list[Value]]:
    """Emit a body for where A, B and C start at each outer point of each round."""
    record = f.arguments[0]
    with f.loop(0, record[_ROUNDS], 1, bases) as each:
        with f.loop(*bounds(record, _OUTER), _ENTRY) as outer:
            yield [base + outer.index[i] for i, base in enumerate(each.carried)]
        each.carried = [base + record[_ROUND_BYTES + i] for i, base in enumerate(each.carried)]


def _fetch_tile(f: Function, c: Value, rows: list[Value], columns: list[Value]) -> None:
    for column in columns:
        base = c + column[IN_C]
        for row in rows:
            f.prefetch(base + row[IN_C], level=1, write=True)


def _load(
    f: Function, math: Arithmetic, address: Value, lead: int, used: Value | None = None
) -> Value:
    """A prefetch never faults, so it may reach past the tensor."""
    for offset in range(0, math.lanes * math.item_bytes if lead else 0, LINE_BYTES):
        f.prefetch(address + (lead * LEAD_BYTES // 2 + offset), level=1)
    return math.load(address, used)


def _sum(
    f: Function, tile: Tile, a: list[Value], b: list[Value], rows: list[Value], used: Value | None
) -> list[Value]:
    """The tile's vectors, column by column."""
    record, math = f.arguments[0], Arithmetic(f, tile.algebra, tile.lanes)
    parts = 1 if tile.b == B_NONE else math.parts
    b_rows = [row[IN_B] for row in rows] if tile.b_per_row else [f.word(0)]

    def factors(address: Value) -> list[Value]:
        if tile.b == B_SCALAR:
            return [math.broadcast(address, part) for part in range(parts)]
        vector = _load(f, math, address, tile.lead_b)
        return [math.spread(vector, part) for part in range(parts)]

    def add_terms(first: Value, end: Value, totals: list[Value], mask: Value | None) -> list[Value]:
        with f.loop(first, end, _ENTRY, totals) as term:
            a_offset, b_offset = term.index[IN_A], term.index[IN_B]
            vectors = [_load(f, math, row + a_offset, tile.lead_a, used) for row in a]
            updated = list(term.carried)
            if tile.b == B_NONE:
                updated = [math.add(total, x) for total, x in zip(updated, vectors)]
            else:
                offsets = [b_offset + row for row in b_rows]
                for j, column in enumerate(b):
                    loaded = [factors(column + offset) for offset in offsets]
                    for part in range(parts):
                        for i, vector in enumerate(vectors):
                            at = (j * tile.rows + i) * parts + part
                            factor = loaded[i % len(loaded)][part]
                            updated[at] = math.multiply_add(vector, factor, updated[at])
            if mask:
                updated = [f.select(mask, new, old) for new, old in zip(updated, term.carried)]
            term.carried = updated
        return term.carried

    totals = [math.zero] * (tile.rows * tile.columns * parts)
    with f.loop(*bounds(record, _SUMS), record[_LEG_BYTES], totals) as leg:
        prefetch.fetch(f, f.arguments[1], record[_FETCHES])
        end = leg.index + record[_LEG_BYTES]
        end = f.call("llvm.umin.i64", "i64", end, pointed(record, _SUMS + 1))
        totals = leg.carried = add_terms(leg.index, end, leg.carried, None)
    if tile.c == C_RAGGED:
        first, end = bounds(record, _RAGGED_SUMS)
        totals = add_terms(first, end, totals, math.lanes_where("sge", first[REPEATS]))
    vectors = [
        math.combine(totals[at : at + parts], tile.conjugates)
        for at in range(0, len(totals), parts)
    ]
    return vectors if tile.c == C_KEPT else [math.sum_lanes(vector) for vector in vectors]


def _store(
    f: Function,
    tile: Tile,
    totals: list[Value],
    c: Value,
    rows: list[Value],
    columns: list[Value],
    only_adds: Value,
    beta: Value,
    used: Value | None,
) -> None:
    math = Arithmetic(f, tile.algebra, tile.lanes if tile.c == C_KEPT else 1)

    def cells() -> Iterator[tuple[int, Value, Value]]:
        """Each vector's row, value and address."""
        c_rows = [c + row[IN_C] for row in rows]
        for j, column in enumerate(columns):
            offset = column[IN_C]
            for i, row in enumerate(c_rows):
                yield i, totals[j * tile.rows + i], row + offset

    def sums(factor: Value | None) -> Iterator[tuple[Value, Value]]:
        """Each vector with what C holds added to it, and its address."""
        fresh = [math.lanes_where("sge", row[REPEATS]) for row in rows]
        for i, total, address in cells():
            old = _load(f, math, address, tile.lead_c, used)
            new = math.add(math.multiply(old, factor) if factor else old, total)
            yield new if used else f.select(fresh[i], new, old), address

    for adding in f.branches(only_adds):
        if adding or tile.scales:
            vectors = sums(None if adding else math.repeated(beta))
            # A load would wait for a masked store beside it, so then all loads come first.
            for vector, address in list(vectors) if used else vectors:
                math.store(vector, address, used)
            continue
        masked = [partial(math.store, mask=used)]
        for store in masked if used else stores(f, c, bool(tile.streams)):
            for _, total, address in cells():
                store(total, address)
