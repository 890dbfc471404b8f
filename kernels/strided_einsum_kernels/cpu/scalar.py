"""A contraction too small to be worth planning: it builds its own offset tables as it runs."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from . import jit
from .arithmetic import Arithmetic
from .ir import WORD, Function, Value
from .ops import BETA, STATE, Op, Ref, resolve

#: The most results, and the most terms in each: the tables live on the stack.
MAX_POINTS = 1024
_ACCUMULATE, _KEPT_AXES, _SUMMED_AXES, _AXES = 7, 8, 9, 10
_ENTRY = 4 * WORD


def contract(
    dtype: str,
    inputs: int,
    refs: Sequence[Ref],
    accumulate: bool,
    kept: Sequence[Sequence[int]],
    summed: Sequence[Sequence[int]],
) -> Op:
    """`C (+)= sum(A * B)`, or `sum(A)` for one input. Axes are `(extent, *element strides)`."""
    kept, summed = kept or [(1, 0, 0, 0)], summed or [(1, 0, 0, 0)]
    head = _kernel(dtype, inputs), *chain(*refs), accumulate, len(kept), len(summed)
    return Op(chain(head, *kept, *summed))


@jit.kernel(2)
def _kernel(f: Function, dtype: str, inputs: int) -> None:
    record, frame = f.arguments
    math = Arithmetic(f, dtype, 1)
    points, terms = f.stack(4 * MAX_POINTS), f.stack(4 * MAX_POINTS)
    kept = record + _AXES * WORD
    summed = kept + record[_KEPT_AXES] * _ENTRY
    end = summed + record[_SUMMED_AXES] * _ENTRY
    points_end = _tabulate(f, points, resolve(record, frame, 3), kept, summed, math.item_bytes)
    terms_end = _tabulate(f, terms, [f.word(0)] * 2, summed, end, math.item_bytes)
    accumulate, beta = record[_ACCUMULATE].compare("ne", 0), frame[STATE][BETA]
    parts = math.parts if inputs == 2 else 1
    with f.loop(points, points_end, _ENTRY) as point:
        a, b, c = [point.index[i] for i in range(3)]
        with f.loop(terms, terms_end, _ENTRY, [math.zero] * parts) as term:
            x, y = math.load(a + term.index[0]), b + term.index[1]
            term.carried = [
                math.multiply_add(x, math.broadcast(y, part), total)
                if inputs == 2
                else math.add(total, x)
                for part, total in enumerate(term.carried)
            ]
        total = math.combine(term.carried)
        for adding in f.branches(accumulate):
            if adding:
                with f.when(beta.compare("ne", 0)):
                    f.store(math.multiply(math.load(c), math.repeated(beta)), c)
            f.store(math.add(math.load(c), total) if adding else total, c)


def _tabulate(
    f: Function, table: Value, origin: list[Value], axes: Value, axes_end: Value, item_bytes: int
) -> Value:
    """Fill `table` with the address of each point of a loop nest, and return its end."""
    for i, address in enumerate(origin):
        table[i] = address
    with f.loop(axes, axes_end, _ENTRY, [f.word(_ENTRY)]) as axis:
        (filled,) = axis.carried
        extent = axis.index[0]
        strides = [axis.index[1 + i] * item_bytes for i in range(len(origin))]
        with f.when(extent.compare("ugt", 1)):
            with f.loop(table, table + filled * (extent - 1), _ENTRY) as entry:
                for i, stride in enumerate(strides):
                    (entry.index + filled)[i] = entry.index[i] + stride
        axis.carried = [filled * extent]
    return table + axis.carried[0]
