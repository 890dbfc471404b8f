"""The permutation copy of one block, as tiles transposed in registers.

A tile is read as `reads` vectors, each contiguous in the source, and written as `writes` vectors,
each contiguous in the target. With one read and one write it is a plain move of one item, which
may be as wide as a vector. Tiles may overlap, since copying twice is harmless.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from . import jit
from .ir import WORD, Function, Value
from .ops import AHEAD, Op, Ref, Table, resolve

_OUTER, _READS, _WRITES = 5, 7, 9


def transpose(
    item_bytes: int, refs: Sequence[Ref], outer: Table, reads: Table, writes: Table, ahead: bool
) -> Op:
    """The op that copies from `refs[0]` to `refs[1]`, which may not overlap.

    There is a tile for each combination of a row of the three tables of byte offsets, with the
    last table running fastest. Rows of `outer` are `(source, target)`, rows of `reads` are
    `(target, *sources)`, and rows of `writes` are `(source, *targets)`. With `ahead`, the same
    places in the source's next block are fetched meanwhile.
    """
    kernel = _kernel(item_bytes, reads.shape[1] - 1, writes.shape[1] - 1, ahead)
    return Op.with_tables([kernel, *chain(*refs)], (outer, reads, writes))


@jit.kernel(2)
def _kernel(f: Function, item_bytes: int, reads: int, writes: int, ahead: bool) -> None:
    record, frame = f.arguments
    source, target = resolve(record, frame, 2)
    to_next_block = frame[AHEAD] - source
    words = max(1, item_bytes // WORD)
    vector = f"<{writes * words} x i{8 * item_bytes // words}>"
    first, last = record[_WRITES], record[_WRITES + 1]
    with f.loop(record[_OUTER], record[_OUTER + 1], 2 * WORD) as outer:
        source, target = source + outer.index[0], target + outer.index[1]
        with f.loop(record[_READS], record[_READS + 1], (1 + reads) * WORD) as read:
            target += read.index[0]
            sources = [source + read.index[1 + i] for i in range(reads)]
            with f.loop(first, last, (1 + writes) * WORD) as write:
                offset = write.index[0]
                rows = [f.load(vector, address + offset) for address in sources]
                for address in sources if ahead else ():
                    f.prefetch(address + offset + to_next_block, level=2)
                tile, length = _interleave(f, rows, writes, words), reads * words
                for j in range(writes):
                    column = f.shuffle(tile, range(j * length, (j + 1) * length))
                    f.store(column, target + write.index[1 + j])


def _interleave(f: Function, rows: list[Value], items: int, words: int) -> Value:
    """One vector with the first item of every row, then the second of every row, and so on."""
    while len(rows) > 1:
        half = len(rows) // 2
        picks = [
            (side * items + item) * words + word
            for item in range(items)
            for side in range(2)
            for word in range(words)
        ]
        rows = [f.shuffle(rows[i], picks, rows[i + half]) for i in range(half)]
        items *= 2
    return rows[0]
