"""The calling convention of the kernels.

An op is a record of 64-bit words whose first is a kernel's address, and runs as
`kernel(record, frame)`. A frame is a header followed by base addresses. Ops name their tensors as
a frame slot plus a byte offset, so one op serves every call, block and thread. They name their
tables and other ops by a byte offset from the record, so a program is plain bytes.

Beside each kernel is the function that writes its record. Those run as part of the compiled
planner, and so keep to the Python of `native`.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..native import Borrowed, lasting
from .ir import WORD, Value

#: The frame's header: whether an enclosing loop has begun the sum; this thread's scratch memory;
#: the state of the whole run; and where the next blocks of the first three refs begin.
BEGUN, SCRATCH, STATE, AHEAD, HEADER = 0, 1, 2, 3, 6
#: The state of a run: whether it is cancelled; its thread pool, or 0; the threads that it wants;
#: one thread's scratch bytes (never 0); the address of the factor for what an accumulating op finds
#: in its target, or 0; and of the calling thread its scratch (0 if it is not to look at signals),
#: its Python state and its last look at signals.
CANCELLED, POOL, THREADS, SCRATCH_BYTES, BETA, CALLER, THREAD_STATE, CHECKED, STATE_WORDS = range(9)

LINE_BYTES = 64
#: How far ahead of a lone run a kernel fetches.
LEAD_BYTES = 4096

#: A frame slot, and a byte offset from the address in it.
Ref = tuple[int, int]
#: A table's rows, one after the other; and where its words start and end in a `Code`.
Table = list[int]
Span = tuple[int, int]
#: Where a record starts in a `Code`.
Op = int

#: The kernels, as `variant` numbers them.
SEQUENCE, LOOP, BLOCKS, PARALLEL, SHARE, ANNOUNCE, SCALAR, GEMM = range(8)
TRANSPOSE, GATHER, STREAM, CONVERT, PRODUCT, TASKS = range(8, 14)
#: How a step treats its target: it overwrites it, adds to it, or first multiplies it by `BETA`.
OVERWRITE, ADD, SCALE = range(3)
#: Most programs fit in so many words.
_USUAL_WORDS = 24_000


def variant(
    kernel: int, kind: int = 0, lanes: int = 0, rows: int = 0, columns: int = 0, flags: int = 0
) -> int:
    """One number for a kernel's compile-time settings. All but `flags` are below 256."""
    return kernel | kind << 8 | lanes << 16 | rows << 24 | columns << 32 | flags << 40


def settings_of(number: int) -> tuple[int, ...]:
    """The arguments of `variant`."""
    return *[number >> 8 * i & 255 for i in range(5)], number >> 40


class Code:
    """The words of a program's records and tables. `addresses` has the variants that are loaded."""

    def __init__(self, addresses: Borrowed, reserved: int) -> None:
        self._addresses = addresses
        self.words = lasting([0] * reserved, _USUAL_WORDS)
        #: The words that hold a variant's number, for want of its address.
        self.missing = lasting(list[int]())

    def kernel(self, number: int) -> None:
        """Append the address of a variant."""
        address = self._addresses.get(number, 0)
        if not address:
            self.missing.append(len(self.words))
        self.words.append(address or number)

    def table(self, entries: Table) -> Span:
        self.words += entries
        return len(self.words) - len(entries), len(self.words)

    def begin(self, number: int, refs: Sequence[Ref], fields: Sequence[int]) -> Op:
        """Start a record with the kernel's address, its refs and some numbers."""
        op = len(self.words)
        self.kernel(number)
        for ref in refs:
            self.words += ref
        self.words += fields
        return op

    def point(self, op: Op, positions: Sequence[int]) -> None:
        """Go on with the record `op`: where these ops or tables are."""
        for position in positions:
            self.words.append((position - op) * WORD)

    def op(
        self, number: int, refs: Sequence[Ref], fields: Sequence[int], tables: Sequence[Span]
    ) -> Op:
        op = self.begin(number, refs, fields)
        for table in tables:
            self.point(op, table)
        return op


def pointed(record: Value, word: Value | int) -> Value:
    """The address that a word of `record` points to."""
    return record + record[word]


def bounds(record: Value, word: int) -> tuple[Value, Value]:
    """Where the table starts and ends that two words of `record` point to."""
    return pointed(record, word), pointed(record, word + 1)


def resolve(record: Value, frame: Value, count: int) -> list[Value]:
    """The addresses of the `count` refs that follow the kernel's address in `record`."""
    return [frame[record[1 + 2 * i]] + record[2 + 2 * i] for i in range(count)]
