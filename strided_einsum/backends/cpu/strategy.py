"""The cost model of a contraction: which axes fill the vector lanes, and what that costs.

The GEMM kernel needs only its lanes to be contiguous. A tensor in which they are not is copied
block by block through scratch memory, so the choice of lanes settles which copies a step makes.
Costs are in cycles of a core with two vector multiply-adds and two vector loads per cycle.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from strided_einsum_kernels.cpu.gather import MAX_STEP

from ...ir.axes import BATCH, Axis, K, M, N, Roles, extent, with_extent
from .blocks import vector_count
from .builder import Builder
from .tile_shapes import tile_shape

A, B, C = 1, 2, 3
#: How many L2-sized blocks a packed B may take in L3; and so may C, if its sum is this long.
L3_BLOCKS, LONG_SUM = 8, 512

#: Dot products this short overlap each other's sums across lanes, which then cost half.
_SHORT_DOT = 32
_SHARING_COLUMNS = 6
#: Copying a tensor that is not in L2 waits for memory, with no arithmetic to hide that.
_STALLS, _C_STALLS = 1.3, 2.0

#: After an axis's strides, the role that it has in the step.
_ROLE = 4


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


class _Choice(NamedTuple):
    cycles: float
    swapped: bool
    role: int
    scattered: tuple[bool, bool, bool]
    lanes: list[Axis]


def choose(builder: Builder, axes: Roles, inputs: int) -> Strategy:
    """The cheapest strategy, among lanes taken from the fastest axes of C, A or B."""
    cycles, swapped, role, scattered, lanes = cheapest(builder, axes, inputs)
    groups, run = [list(group) for group in axes], [axis[:_ROLE] for axis in lanes]
    for axis, tagged in zip(run, lanes):
        groups[tagged[_ROLE]].remove(axis)
    if role == BATCH and (last := lanes[-1][_ROLE]) != BATCH:
        # The operand that lacks this axis is expanded along it, so take no more than is needed.
        run[-1], remainder = split(run[-1], extent(run[:-1]), builder.lanes)
        groups[last] = remainder + groups[last]
    if swapped:
        run, groups = _swapped(run), [_swapped(groups[own]) for own in (BATCH, N, M, K)]
    return Strategy(cycles, swapped, run, groups, role, scattered)


def cheapest(builder: Builder, axes: Roles, inputs: int) -> _Choice:
    tagged: list[Axis] = [(*x, role) for role, group in enumerate(axes) for x in group]
    totals = [extent(group) for group in axes]
    batch, m, n, k = totals
    ideal = batch * (m * n * k * builder.parts / 2 + max(m, n) * k + m * n) / builder.lanes
    forced, choices = builder.tuning.forced_lanes, list[_Choice]()
    for source in range(8):
        for lanes in _candidates(builder, tagged, inputs, source):
            if not any([choice.lanes == lanes for choice in choices]):
                choices.append(last := _price(builder, lanes, axes, tagged, totals, inputs))
                if last.cycles <= 1.25 * ideal and not (forced or any(last.scattered)):
                    return min(choices, key=lambda choice: choice.cycles)
    return choices[forced % len(choices)] if forced else min(choices, key=lambda x: x.cycles)


def _swapped(axes: list[Axis]) -> list[Axis]:
    return [(n, b, a, c) for n, a, b, c in axes]


def split(axis: Axis, inner: int, width: int) -> tuple[Axis, list[Axis]]:
    """Factor `axis` so that its fast part, with `inner` points inside it, fills `width` lanes."""
    for part in range(max(2, -(-width // inner)), min(axis[0] // 2, 8 * width) + 1):
        if axis[0] % part == 0 and fills(inner * part, width):
            slow = with_extent(tuple([s * part for s in axis]), axis[0] // part)
            return with_extent(axis, part), [slow]
    return axis, []


def fills(length: int, width: int) -> bool:
    """Whether a run of `length` wastes few lanes."""
    return -length % width * 8 <= length


def is_one_vector(builder: Builder, length: int, role: int, columns: int) -> bool:
    """Whether a short run is one vector with idle lanes, rather than two that overlap.

    Without masks it is loaded in pieces, which pays if many columns share it: `n` in `"mk,kn->mn"`.
    """
    is_cheap = builder.has_masks or columns >= _SHARING_COLUMNS
    return role == M and length < builder.lanes and is_cheap


def _candidates(builder: Builder, tagged: list[Axis], inputs: int, source: int) -> list[list[Axis]]:
    """Runs of the fastest axes of one tensor among some roles. The last source has none."""
    if source == 7:
        return [[]]
    tensor = (C, A, A, B, B, A, B)[source]
    batch, m, n, k = 1 << BATCH, 1 << M, 1 << N, 1 << K
    wanted = (batch | m | n, batch | m, k, batch | n, k, m, n)[source]
    if inputs == 1 and source in (3, 4):
        return []
    order = sorted([x for x in tagged if wanted >> x[_ROLE] & 1], key=lambda x: abs(x[tensor]))
    length, runs = 1, list[list[Axis]]()
    for count, axis in enumerate(order, 1):
        length *= axis[0]
        full = fills(length, builder.lanes)
        if full or length >= min(4, builder.lanes // 2) or count == len(order):
            runs.append(order[:count])
        if full:
            break
    return runs


def _price(
    builder: Builder,
    lanes: list[Axis],
    axes: Roles,
    tagged: list[Axis],
    totals: list[int],
    inputs: int,
) -> _Choice:
    left, length, present = list(totals), 1, 0
    scattered = [False, False, False, False]  # like an axis's strides, from A = 1 on
    for axis in lanes:
        left[axis[_ROLE]] //= axis[0]
        present |= 1 << axis[_ROLE]
        for tensor in range(A, C + 1):
            scattered[tensor] |= axis[tensor] != length
        length *= axis[0]
    role = K if present >> K else M if present in (0, 1 << M, 1 << N) else BATCH
    swapped = present == 1 << N or (role != M and totals[N] > totals[M])
    a, b = (B, A) if swapped else (A, B)
    m, n = (left[N], left[M]) if swapped else (left[M], left[N])
    batch, k = left[BATCH], left[K]
    scattered[b] &= role != M and inputs == 2
    scattered[C] &= role != K

    vectors = 1 if is_one_vector(builder, length, role, n) else vector_count(length, builder.lanes)
    rows, terms = (m, k * vectors) if role == K else (m * vectors, k)
    tiles = tile_shape(
        rows * (batch if rows < 4 else 1), n, terms, builder.parts, role, builder.tuning.registers
    )
    cycles = tiles[2] * (1 if rows < 4 else batch)
    if role == K and k * length <= _SHORT_DOT:
        cycles /= 2

    # Blocks that must hold C, or lanes of both operands, are small: operands are packed again.
    area = builder.block * (L3_BLOCKS if k >= LONG_SUM else 1)
    side = math.isqrt(area // (min(length, 8 * builder.lanes) if role == BATCH else 1))
    tall = m * length if role == M else m
    copied, reused = [0, 0, 0, batch * length * m * n], [False, False, False, False]
    copied[a] = batch * length * m * k * (-(-n // side) if scattered[C] or role == BATCH else 1)
    copied[b] = (
        batch * (1 if role == M else length) * n * k * (-(-tall // side) if scattered[C] else 1)
    )
    if role == M and k > 8:
        reused[a], reused[b] = repays_packing(builder, tall, n, k, axes[K], a, b)
    for tensor in (a, b, C):
        size = copied[tensor]
        if scattered[tensor]:
            stalls = (_C_STALLS if tensor == C else _STALLS) if size > 4 * builder.block else 1
            cycles += 30 + size * stalls * _copy_cycles(builder, lanes, tagged, tensor, length)
        elif reused[tensor]:
            cycles += size * 3 / builder.lanes
    return _Choice(cycles, swapped, role, (scattered[a], scattered[b], scattered[C]), lanes)


def repays_packing(
    builder: Builder, m: int, n: int, k: int, sums: list[Axis], a: int, b: int
) -> tuple[bool, bool]:
    """Whether to pack the vector operand `a` and the broadcast operand `b`, though they need none.

    In place, the terms of a long sum fall in few cache sets and on many pages.
    """
    if k <= 8:
        return False, False
    small = builder.block // 8
    spread = max([abs(axis[a]) * axis[0] for axis in sums]) > 8 * builder.lanes * k
    in_rows = any(axis[b] == 1 and 2 * axis[0] >= min(k, 256) for axis in sums)
    row_tiles = m / (4 * builder.lanes)
    return spread and n > 24 and m * k > small, row_tiles > (
        12 if in_rows else 2
    ) and n * k > 4 * small


def _copy_cycles(
    builder: Builder, lanes: list[Axis], tagged: list[Axis], tensor: int, length: int
) -> float:
    """Cycles per element to move `tensor` between its own layout and one with dense lanes."""
    fastest = [axis for axis in tagged if axis[tensor] == 1]
    if not fastest and 0 < (step := abs(lanes[0][tensor])) <= MAX_STEP:
        return (step + 1) / builder.lanes if lanes[0][0] >= builder.lanes else 1.0
    if not fastest or fastest[0] in lanes[1:]:
        return 1.0
    run, stores = fastest[0][0], vector_count(length, builder.lanes) / length
    if fastest[0] == lanes[0]:
        return vector_count(run, builder.lanes) / run * 1.5 + 1.5 * stores
    if run < builder.lanes:
        following = [axis[0] for axis in tagged if axis[tensor] == run]
        run *= following[0] if following and all([axis[tensor] != run for axis in lanes]) else 1
    return vector_count(run, builder.lanes) / run + 3 * stores
