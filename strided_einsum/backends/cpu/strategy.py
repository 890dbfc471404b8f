"""The cost model of a contraction: which axes fill the vector lanes, and what that costs.

The GEMM kernel needs only its lanes to be contiguous. A tensor in which they are not is copied
block by block through scratch memory, so the choice of lanes settles which copies a step makes.
Costs are in cycles of a core with two vector multiply-adds and two vector loads per cycle.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ...planning.axes import Axis, Roles, extent
from .blocks import Machine

A, B, C = 1, 2, 3
BATCH, M, N, K = range(4)

_Tagged = tuple[Axis, int]


class Strategy(NamedTuple):
    """How to run a step. A is the operand that is always read as vectors."""

    cycles: float
    #: Whether A is the step's second input.
    swapped: bool
    #: The axes of the lanes, fastest first, and the other axes by role.
    lanes: list[Axis]
    rest: Roles
    #: The role that the lanes play: M if B is broadcast over them, K if summed, and else BATCH.
    role: int
    #: Whether the lanes are scattered in each of A, B and C.
    scattered: tuple[bool, bool, bool]


def choose(machine: Machine, axes: Roles, inputs: int) -> Strategy:
    """The cheapest strategy, among lanes taken from the fastest axes of C, A or B."""
    tagged = [(axis, role) for role, group in enumerate(axes) for axis in group]
    totals = [extent(group) for group in axes]
    best: tuple[float, list[_Tagged], bool, int, tuple[bool, bool, bool]] | None = None
    for lanes in _candidates(machine, tagged, inputs):
        cycles, ideal, *choice = _price(machine, lanes, tagged, totals, inputs)
        if best is None or cycles < best[0]:
            best = (cycles, lanes, *choice)  # type: ignore[assignment]
            if cycles <= 1.2 * ideal:
                break
    assert best is not None
    cycles, lanes, swapped, role, scattered = best
    groups = [list(group) for group in axes]
    for axis, own in lanes:
        groups[own].remove(axis)
    run = [axis for axis, _ in lanes]
    if role == BATCH and lanes[-1][1] != BATCH:
        # The operand that lacks this axis is expanded along it, so take no more than is needed.
        run[-1], remainder = split(run[-1], extent(run[:-1]), machine.lanes)
        groups[lanes[-1][1]][:0] = remainder
    if swapped:
        run, *groups = [[(n, b, a, c) for n, a, b, c in group] for group in (run, *groups)]
        groups[M], groups[N] = groups[N], groups[M]
    return Strategy(cycles, swapped, run, Roles(*groups), role, scattered)


def split(axis: Axis, inner: int, width: int) -> tuple[Axis, list[Axis]]:
    """Factor `axis` so that its fast part, with `inner` points inside it, fills `width` lanes."""
    for part in range(max(2, -(-width // inner)), min(axis[0] // 2, 8 * width) + 1):
        if axis[0] % part == 0 and _fills(inner * part, width):
            return (part, *axis[1:]), [(axis[0] // part, *[s * part for s in axis[1:]])]
    return axis, []


def vector_width(length: int, widest: int) -> int:
    return min(widest, 1 << (length.bit_length() - 1))


def _fills(length: int, width: int) -> bool:
    return -length % width * 8 <= length


def _candidates(machine: Machine, tagged: list[_Tagged], inputs: int) -> Iterator[list[_Tagged]]:
    seen: list[list[_Tagged]] = []
    orders = [(C, (BATCH, M, N)), (A, (BATCH, M)), (A, (K,))]
    if inputs == 2:
        orders += [(B, (BATCH, N)), (B, (K,))]
    orders += [(A, (M,)), (B, (N,))]
    for tensor, wanted in orders:
        order = sorted([x for x in tagged if x[1] in wanted], key=lambda x: abs(x[0][tensor]))
        length = 1
        for count, (axis, _) in enumerate(order, 1):
            length *= axis[0]
            full = _fills(length, machine.lanes)
            if (full or 2 * length >= machine.lanes or count == len(order)) and (
                order[:count] not in seen
            ):
                seen.append(order[:count])
                yield seen[-1]
            if full:
                break
    yield []


def _price(
    machine: Machine, lanes: list[_Tagged], tagged: list[_Tagged], totals: list[int], inputs: int
) -> tuple[float, float, bool, int, tuple[bool, bool, bool]]:
    """Cycles, a bound on any strategy's cycles, and the strategy's `swapped`, role and copies."""
    left = list(totals)
    length, scattered = 1, [False, False, False]
    for axis, role in lanes:
        left[role] //= axis[0]
        for tensor in (A, B, C):
            scattered[tensor - 1] |= axis[tensor] != length
        length *= axis[0]
    present = {role for _, role in lanes}
    swapped = present == {N} or (present not in ({M}, set()) and totals[N] > totals[M])
    role = K if K in present else M if present in ({M}, {N}, set()) else BATCH
    a, b = (B, A) if swapped else (A, B)
    rows, columns = (left[N], left[M]) if swapped else (left[M], left[N])
    copies = (
        scattered[a - 1],
        scattered[b - 1] and role != M and inputs == 2,
        scattered[2] and role != K,
    )

    vectors = -(-length // vector_width(length, machine.lanes))
    terms, outer = left[K], left[BATCH]
    sizes = [outer * length * rows * terms, outer * length * columns * terms]
    sizes.append(outer * length * rows * columns)
    if role == K:
        terms *= vectors
    else:
        rows *= vectors
    if rows < 4:
        rows, outer = rows * outer, 1
    parts = 2 if machine.dtype.startswith("complex") else 1
    *_, tile_cycles = tile_shape(rows, columns, terms, parts, role, machine.registers)
    cycles = outer * tile_cycles
    for tensor, size, copied in zip((a, b, C), sizes, copies):
        if copied:
            cycles += 30 + size * _copy_cycles(machine, lanes, tagged, tensor, length)
    batch, m, n, k = totals
    ideal = batch * (m * n * k * parts / 2 + max(m, n) * k + m * n) / machine.lanes
    return cycles, ideal, swapped, role, copies


def _copy_cycles(
    machine: Machine, lanes: list[_Tagged], tagged: list[_Tagged], tensor: int, length: int
) -> float:
    """Cycles per element to move `tensor` between its own layout and one with dense lanes."""
    width = vector_width(length, machine.lanes)
    fastest = next((axis for axis, _ in tagged if axis[tensor] == 1), None)
    if fastest is None:
        return 1.0
    run = vector_width(fastest[0], machine.lanes)
    if fastest == lanes[0][0]:
        return 1 / run + 1.5 / width
    if any(fastest == axis for axis, _ in lanes):
        return 1.0
    if run < machine.lanes and any(axis[tensor] == fastest[0] for axis, _ in tagged):
        run *= 2
    return 1 / run + 3 / width


@lru_cache(maxsize=4096)
def tile_shape(
    rows: int, columns: int, terms: int, parts: int, role: int, registers: int
) -> tuple[int, int, float]:
    """The best tile's rows and columns, and the cycles for all tiles of that shape."""
    best = 1, 1, float("inf")
    # A row and a column each hold an address in a register, and x86 has eleven to spare.
    for height in range(min(rows, 4), 0, -1):
        widest = min(columns, 8, 11 - height, (registers - 1 - height) // (height * parts))
        if role == BATCH:
            widest = min(widest, 4)
        for width in range(widest, max(widest // 2 - 1, 0), -1):
            # Tiles are made equal, within one row and one column.
            down, across = -(-rows // height), -(-columns // width)
            tall, wide = rows / down, columns / across
            products = tall * wide * parts
            loads = tall + wide * (tall if role == BATCH else parts if role == M else 1)
            term = max(products / 2 + (loads + 2 * tall) / 16, loads / 2 + 0.5, 4 if terms > 16 else 0)
            finish = 2 + tall + tall * wide * (4 if role == K else 1)
            cycles = down * across * (terms * term + finish)
            cycles += 40 * (bool(rows % height) + bool(columns % width))
            if cycles < best[2]:
                best = height, width, cycles
    return best
