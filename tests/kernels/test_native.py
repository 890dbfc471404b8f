"""Planning code gives the same answers as machine code and in the interpreter."""

from __future__ import annotations

import heapq
import math
import sys
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from strided_einsum_kernels.native import Object, compiled
from support.libraries import cases


class Span(NamedTuple):
    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


def arithmetic(a: int, b: int) -> list[int]:
    return [a // b, a % b, -(-a // b), a >> 2, a & b, abs(a - b), a * b, round(a / b), max(a, b)]


def containers(values: list[int]) -> tuple[list[int], list[int], float]:
    counts = dict[int, int]()
    for value in values:
        counts[value % 5] = counts.get(value % 5, 0) + 1
    heap = list[int]()
    for value in values[::-1]:
        heapq.heappush(heap, value)
    least = [heapq.heappop(heap) for _ in range(min(3, len(values)))]
    by_count = sorted([key for key, _ in counts.items()], key=lambda key: -counts[key])
    return least, by_count, math.log2(1 + sum([abs(x) for x in values[1:-1]]))


def merged(spans: list[Span]) -> list[Span]:
    found = list[Span]()
    for span in sorted(spans, key=lambda x: x.start):
        if found and span.start <= found[-1].end:
            found[-1] = Span(found[-1].start, max(span.end, found[-1].end) - found[-1].start)
        else:
            found.append(span)
    return found


def entry(values: list[int], position: int) -> int:
    if position == 7:
        raise ValueError("seven")
    return values[position]


def visit(owner: Object, callback: Object) -> Object:
    extents: list[int] = owner.extents
    if callback is None:
        return None
    return owner, [callback(owner, 2 * n) for n in extents]


def plain(value):
    return [plain(x) for x in value] if isinstance(value, list | tuple) else value


def test_drawn_arguments(rng):
    for _ in range(300):
        values = rng.integers(-40, 40, rng.integers(12)).tolist()
        spans = [Span(x, abs(x) % 7) for x in values]
        pair = int(rng.integers(-99, 99)), int(rng.choice([-7, -2, 1, 2, 4, 13]))
        for f, arguments in [(arithmetic, pair), (containers, [values]), (merged, [spans])]:
            got = compiled(f)(*arguments)
            assert type(got) is tuple and plain(got) == plain(f(*arguments))


@cases("a, b", [(2**62, 4), (2**70, 3), (-(2**63), -1)])
def test_the_interpreter_takes_over_past_64_bits(a, b):
    assert compiled(arithmetic)(a, b) == arithmetic(a, b)


@cases("position, error", [(3, IndexError), (-4, IndexError), (7, ValueError)])
def test_errors_are_python_s(position, error):
    assert compiled(entry)([1, 2, 3], -3) == 1
    with pytest.raises(error):
        compiled(entry)([1, 2, 3], position)
    with pytest.raises(ZeroDivisionError):
        compiled(arithmetic)(1, 0)


def test_objects_keep_their_counts_of_references():
    owner, seen = SimpleNamespace(extents=[3, 400]), []
    before = sys.getrefcount(owner), sys.getrefcount(owner.extents)
    for _ in range(50):
        assert compiled(visit)(owner, lambda _, n: n + 0.5) == (owner, (6.5, 800.5))
        assert compiled(visit)(owner, None) is None
        with pytest.raises(ZeroDivisionError):
            compiled(visit)(owner, lambda _, n: seen.append(n) or 1 / (n - 800))
    assert seen == [6, 800] * 50  # what has raised is not started again
    assert (sys.getrefcount(owner), sys.getrefcount(owner.extents)) == before


def test_a_callback_may_enter_the_same_code():
    def inner(_, n):
        return compiled(visit)(SimpleNamespace(extents=range(n * 100)), lambda _, m: m)[1][-1]

    assert compiled(visit)(SimpleNamespace(extents=(1, 2)), inner)[1] == (398, 798)
