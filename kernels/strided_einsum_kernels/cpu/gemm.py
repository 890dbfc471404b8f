"""The register-tiled GEMM, which reads and writes every tensor in place through offset tables.

    C[outer + row + column] (+)= sum over k of A[outer + row + k] * B[outer + row + column + k]

A row is one vector of A, and a tile is a few rows by a few columns. Only a vector's own lanes need
be contiguous. A ragged edge is covered by moving its last vector back over its neighbour, so no
access leaves a tensor. That vector's entry says how many of its lanes are
repeats, and those are left alone when accumulating. Only a run shorter than a vector is masked.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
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
_FETCHES, _ADDS, _FETCHES_C, _LEG_TERMS, _USED_LANES = range(7, 12)
#: Two axes, each an extent and the strides of A, B and C in bytes.
_ROUNDS, _TERMS = 12, 16
_OUTER, _COLS, _ROWS, _SUMS, _RAGGED_SUMS = range(20, 30, 2)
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
    #: Whether the terms lie along one axis, and so need no table. That is a tenth faster.
    strided: int


def gemm(
    code: Code,
    tile: Tile,
    refs: Sequence[Ref],
    tables: Sequence[Span],
    rounds: Sequence[int],
    terms: Sequence[int],
    used_lanes: int,
    mode: int,
    fetches: float,
) -> Op:
    """The op for A, B and C at `refs`. C may overlap neither input.

    `tables` are the outer points, the columns and the rows (both in whole tiles) and the terms of
    the sum; for `C_RAGGED` also the terms with repeats, which all have equally many. All that
    is run for each point of `rounds`, an axis with strides in bytes. `terms` is the sum as such an
    axis, whose strides only a `strided` tile follows. The op takes `fetches` lines from the
    prefetch queue as it runs.
    """
    outer, columns, rows = [(end - start) // COLUMNS for start, end in tables[:3]]
    tiles = rounds[0] * outer * (columns // tile.columns) * (rows // tile.rows)
    flags = 0
    for flag in (
        tile.strided, tile.masked, tile.conjugates, tile.lead_c, tile.lead_b, tile.lead_a,
        tile.scales, tile.streams, tile.b_per_row, tile.c, tile.b,
    ):  # fmt: skip
        flags = flags << 2 | flag
    number = variant(GEMM, tile.algebra, tile.lanes, tile.rows, tile.columns, flags)
    fetches_c, leg = terms[0] >= _LONG_SUM and tile.c == C_KEPT, _LEG if fetches else terms[0]
    each_leg = ceil(fetches / (tiles * -(-terms[0] // leg)))
    fields = [each_leg, mode == ADD, fetches_c, leg, used_lanes, *rounds, *terms]
    return code.op(number, refs, fields, tables)


def load(algebra: int, lanes: int, rows: int, columns: int, flags: int) -> int:
    return _kernel(Tile(algebra, lanes, rows, columns, *[flags >> 2 * i & 3 for i in range(11)]))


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
        each.carried = [base + record[_ROUNDS + 1 + i] for i, base in enumerate(each.carried)]


def _fetch_tile(f: Function, c: Value, rows: list[Value], columns: list[Value]) -> None:
    c_rows = [c + row[IN_C] for row in rows]
    for column in columns:
        offset = column[IN_C]
        for row in c_rows:
            f.prefetch(row + offset, level=1, write=True)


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

    def add_term(a_offset: Value, b_offset: Value, totals: list[Value]) -> list[Value]:
        vectors = [_load(f, math, row + a_offset, tile.lead_a, used) for row in a]
        if tile.b == B_NONE:
            return [math.add(total, x) for total, x in zip(totals, vectors)]
        updated, offsets = list(totals), [b_offset + row for row in b_rows]
        for j, column in enumerate(b):
            loaded = [factors(column + offset) for offset in offsets]
            for part in range(parts):
                for i, vector in enumerate(vectors):
                    at, factor = (j * tile.rows + i) * parts + part, loaded[i % len(loaded)][part]
                    updated[at] = math.multiply_add(vector, factor, updated[at])
        return updated

    totals = _add_terms(f, tile, add_term, [math.zero] * (tile.rows * tile.columns * parts))
    if tile.c == C_RAGGED:
        first, end = bounds(record, _RAGGED_SUMS)
        fresh = math.lanes_where("sge", first[REPEATS])
        with f.loop(first, end, _ENTRY, totals) as term:
            updated = add_term(term.index[IN_A], term.index[IN_B], term.carried)
            term.carried = [f.select(fresh, new, old) for new, old in zip(updated, term.carried)]
        totals = term.carried
    vectors = [
        math.combine(totals[at : at + parts], tile.conjugates)
        for at in range(0, len(totals), parts)
    ]
    return vectors if tile.c == C_KEPT else [math.sum_lanes(vector) for vector in vectors]


def _add_terms(
    f: Function, tile: Tile, add_term: Callable[..., list[Value]], totals: list[Value]
) -> list[Value]:
    """Emit `add_term(offset in A, offset in B, totals)` for each term, with prefetches between."""
    record, frame = f.arguments
    # The loops carry the two offsets, or the table's entry, ahead of the totals.
    start = [f.word(0), f.word(0)] if tile.strided else [pointed(record, _SUMS)]
    with f.loop(0, record[_TERMS], record[_LEG_TERMS], [*start, *totals]) as leg:
        prefetch.fetch(f, frame, record[_FETCHES])
        count = f.call("llvm.umin.i64", "i64", record[_LEG_TERMS], record[_TERMS] - leg.index)
        steps = [record[_TERMS + 1 + i] for i in (IN_A, IN_B)] if tile.strided else [f.word(_ENTRY)]
        with f.loop(count, 0, -1, leg.carried, "ne") as term:
            at, totals = term.carried[: len(start)], term.carried[len(start) :]
            offsets = at if tile.strided else [at[0][IN_A], at[0][IN_B]]
            totals = add_term(*offsets, totals)
            term.carried = [*[f.opaque(x + step) for x, step in zip(at, steps)], *totals]
        leg.carried = term.carried
    return leg.carried[len(start) :]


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
