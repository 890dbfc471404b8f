"""Plans a step as a batched GEMM: the order of each group's axes, what to copy first, the tile."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from strided_einsum_kernels.gpu.specs import ELEMENTS, GemmSpec, Spec

from ...job import ITEM_BYTES
from ...model.gpu.gemm import Matrix, Problem, choose, vendor_seconds
from ...model.gpu.hardware import Gpu
from ...model.gpu.loops import LAUNCH_SECONDS, SECTOR_BYTES, touched, traffic_seconds
from ...model.gpu.tiles import Tile, occupancy
from ...planning.axes import Axis, extent, fuse
from .loops import Nest, add_slices, partial_dtype, plan_loops, slice_scalars, total_seconds
from .tasks import (
    BATCH,
    FOLD,
    Groups,
    K,
    M,
    N,
    Setting,
    Task,
    access,
    ceil_div,
    cut,
    fastest_stride,
    is_affine,
    make_dense,
    merged,
    power_of_two,
    widest_vector,
)

A, B, C = range(3)

#: The groups of each matrix's rows and columns.
_SIDES = ((M, K), (K, N), (M, N))

#: Launching one more kernel outside a graph, which the host must keep up with.
_CALL_SECONDS = 4e-6


@dataclass(frozen=True)
class Arrangement:
    """One way to present a step to a GEMM."""

    groups: Groups
    fast: tuple[int, ...]  # for each of A, B and C, the group along which it is read or written
    copies: tuple[tuple[int, list[Axis], int], ...] = ()  # (matrix, axes of its copy, elements)

    def copy_seconds(self, setting: Setting) -> float:
        item = ITEM_BYTES[setting.dtype]
        launch = LAUNCH_SECONDS + (0 if setting.many_steps else _CALL_SECONDS)
        return sum(
            [launch + 1.15 * traffic_seconds(setting.gpu, 2 * c[2] * item) for c in self.copies]
        )


def plan_gemm(setting: Setting, nest: Nest) -> list[Task]:
    """The fastest way, by the model, to run a step with two inputs as a GEMM."""
    nest, groups = as_matrices(nest)
    ways = []
    if setting.gemm != "vendor":
        arrangement = arrange(setting, groups)
        problem = describe(setting, arrangement, common=setting.many_steps)
        choice = choose(problem, setting.gpu)
        if setting.is_common(choice.predicted_seconds):
            return gemm_tasks(setting, nest, arrangement, problem, choice.tile, choice.split_k)
        for arrangement in _arrangements(setting, groups):
            problem = describe(setting, arrangement)
            seconds = choose(problem, setting.gpu).predicted_seconds
            ways.append((seconds + arrangement.copy_seconds(setting), arrangement, problem))
    if setting.gemm != "triton":
        plain = _plain_arrangement(setting, groups)
        seconds = vendor_seconds(describe(setting, plain), setting.gpu)
        if not ways or seconds + plain.copy_seconds(setting) < min([way[0] for way in ways]):
            return _vendor_tasks(setting, nest, plain, seconds)
    _, arrangement, problem = min(ways, key=lambda way: way[0])
    choice = choose(problem, setting.gpu)
    return gemm_tasks(setting, nest, arrangement, problem, choice.tile, choice.split_k)


def as_matrices(nest: Nest) -> tuple[Nest, Groups]:
    """The step with the taller input first, and its axes by group."""
    batch = [axis for axis in nest.kept if axis[1] and axis[2]]
    n = [axis for axis in nest.kept if axis[2] and not axis[1]]
    m = [axis for axis in nest.kept if not axis[2]]
    groups = {BATCH: batch, M: m, N: n, K: list(nest.summed)}
    if extent(m) >= extent(n):
        return nest, groups
    groups[M], groups[N] = n, m
    a, b, c = nest.buffers
    swapped = {g: [(x[0], x[2], x[1], x[3]) for x in axes] for g, axes in groups.items()}
    return replace(nest, buffers=(b, a, c)), swapped


def arrange(
    setting: Setting, groups: Groups, copied: Sequence[int] = (), by_a: bool = False
) -> Arrangement:
    """Order each group for the matrix that needs it most. Copied matrices take any order.

    With `by_a`, the rows follow A whatever C needs.
    """
    fast = [
        rows if fastest_stride(groups[rows], i) < fastest_stride(groups[columns], i) else columns
        for i, (rows, columns) in enumerate(_SIDES)
    ]
    sizes = [extent(groups[rows]) * extent(groups[columns]) for rows, columns in _SIDES]

    def leader(group: int, *matrices: int) -> int:
        return max(
            matrices, key=lambda i: (i not in copied) * sizes[i] * (8 if fast[i] == group else 1)
        )

    leaders = {BATCH: leader(BATCH, A, C), M: leader(M, C, A), N: leader(N, C, B)}
    leaders |= {K: leader(K, A, B)} | ({M: A} if by_a else {})
    ordered: Groups = {g: fuse(groups[g], i + 1) for g, i in leaders.items()}
    copies = []
    for i in copied:
        ordered, fast[i], copy = _copy(setting, ordered, i, fast[i])
        copies.append(copy)
    return Arrangement({g: merged(axes) for g, axes in ordered.items()}, tuple(fast), tuple(copies))


def _copy(
    setting: Setting, groups: Groups, matrix: int, fast: int
) -> tuple[Groups, int, tuple[int, list[Axis], int]]:
    """Make one matrix dense with an aligned pitch: its new groups, its fast group, its copy."""
    pitch = max(1, 16 // ITEM_BYTES[setting.dtype])
    if matrix != C:
        # Padding holds no zeros, so it must not be summed over: it goes after the rows of A and
        # the columns of B, where it only reaches results that are not stored.
        fast = K if extent(groups[K]) % pitch == 0 else (M, N)[matrix]
    order = (fast, sum(_SIDES[matrix]) - fast, BATCH)
    dense, size = make_dense(groups, matrix, order, pitch)
    pairs = [(old, new) for g in order for old, new in zip(groups[g], dense[g])]
    if matrix == C:
        pairs = [(new, old) for old, new in pairs]
    return dense, fast, (matrix, [(x[0], x[matrix + 1], y[matrix + 1]) for x, y in pairs], size)


def _arrangements(setting: Setting, groups: Groups) -> Iterator[Arrangement]:
    for copied in ((), (B,), (A,), (A, B)):
        arrangement = arrange(setting, groups, copied)
        yield arrangement
        if A not in copied and arrangement.fast[A] == arrangement.fast[C] == M:
            if len(arrangement.groups[M]) > 1:
                yield from _folded(setting, arrange(setting, groups, copied, by_a=True))


def _folded(setting: Setting, arrangement: Arrangement) -> Iterator[Arrangement]:
    """The arrangement with A's fastest rows in the FOLD group, if C's fastest are others."""
    rows = arrangement.groups[M]
    run = 2 * SECTOR_BYTES // ITEM_BYTES[setting.dtype]
    fold, rest = ([rows[0]], list(rows[1:])) if rows[0][0] >= run // 2 else cut(rows, run)
    if fastest_stride(rest, C) < fastest_stride(fold, C):
        groups = {**arrangement.groups, FOLD: fold, M: fuse(rest, C + 1)}
        yield Arrangement(groups, (FOLD, *arrangement.fast[1:]), arrangement.copies)


def _plain_arrangement(setting: Setting, groups: Groups) -> Arrangement:
    """The arrangement with the fewest copied bytes in which all three are plain matrices."""
    subsets = [s for count in range(4) for s in itertools.combinations((A, B, C), count)]
    arrangements = [arrange(setting, groups, copied) for copied in subsets]
    plain = [x for x in arrangements if all(_is_plain(x, i) for i in (A, B, C))]
    return min(plain, key=lambda x: x.copy_seconds(setting))


def _is_plain(arrangement: Arrangement, i: int) -> bool:
    """Whether a matrix has unit stride one way, and rows that do not overlap the other way."""
    groups, fast = arrangement.groups, arrangement.fast[i]
    if FOLD in groups or not all(is_affine(axes, i) for axes in groups.values()):
        return False
    along, across = groups[fast], groups[sum(_SIDES[i]) - fast]
    return (not along or along[0][i + 1] == 1) and (not across or across[0][i + 1] >= extent(along))


def describe(setting: Setting, arrangement: Arrangement, common: bool = False) -> Problem:
    """What the model needs to know of an arrangement."""
    groups, item = arrangement.groups, ITEM_BYTES[setting.dtype]
    copied = [copy[0] for copy in arrangement.copies]
    matrices = []
    for i, fast in enumerate(arrangement.fast):
        rows, columns = _SIDES[i]
        axes = [*groups[fast], *groups[rows if fast == columns else columns]]
        points = min(32, extent(axes))
        used = max(1.0, points * item / SECTOR_BYTES)
        spread = max(1.0, touched(axes, i + 1, item, SECTOR_BYTES, points) / used)
        vector = 1
        if (setting.aligned or i in copied) and not common:
            vector = widest_vector(groups, i, fast, setting.dtype, padded=i in copied and i != C)
        plain = vector * item == 16 and "complex" not in setting.dtype and _is_plain(arrangement, i)
        plain &= bool(groups[rows] and groups[columns])
        matrices.append(Matrix(fast != columns, vector, spread, plain))
    m = extent(groups[M]) * extent(groups.get(FOLD, ()))
    n, k, batch = (extent(groups[group]) for group in (N, K, BATCH))
    return Problem(m, n, k, batch, setting.dtype, *matrices, setting.tf32, FOLD in groups, common)


def gemm_tasks(
    setting: Setting,
    nest: Nest,
    arrangement: Arrangement,
    problem: Problem,
    tile: Tile,
    splits: int,
) -> list[Task]:
    """The copies, the GEMM with `tile` and up to `splits` slices of K, and the sum of those."""
    gpu, groups, fast = setting.gpu, arrangement.groups, arrangement.fast
    buffers, before, _ = _copy_tasks(setting, nest, arrangement)
    blocks = ceil_div(problem.k, tile.block_k)
    slice_blocks = ceil_div(blocks, splits)
    splits = ceil_div(blocks, slice_blocks)
    vectors = [problem.a.vector, problem.b.vector, problem.c.vector]
    target, accumulate = nest.target, nest.accumulate
    after: list[Task] = []
    if splits > 1:
        order = [g for g in (fast[C], M + N - fast[C], FOLD, BATCH) if g in groups]
        groups, buffers[C], after = add_slices(setting, groups, order, splits, nest)
        target, accumulate = partial_dtype(target), False
        vectors[C] = 1 if problem.common else widest_vector(groups, C, fast[C], target)

    fold = _fold_rows(setting, groups, tile) if FOLD in groups else 1
    tensors = []
    for i, matrix in enumerate((problem.a, problem.b, problem.c)):
        modes = _common_modes(groups, i) if problem.common else {}
        vector = min(vectors[i], {FOLD: fold, M: tile.block_m // fold}.get(fast[i], 16))
        described = tile.descriptors and matrix.plain and (i != C or not (after or accumulate))
        tensors.append(
            replace(
                access(groups, i, target if i == C else nest.source, fast[i], vector, modes),
                described=described,
            )
        )
    spec = GemmSpec(
        tensors=tuple(tensors),
        accumulate=accumulate,
        block_m=tile.block_m,
        block_n=tile.block_n,
        block_k=tile.block_k,
        math=tile.math,
        fold=fold,
        group_m=4 if gpu.vendor == "intel" else 8,
        dies=gpu.dies,
        persistent=tile.persistent,
    )
    sizes = {BATCH: 1, M: tile.block_m // fold, N: tile.block_n, K: tile.block_k, FOLD: fold}
    workers = 1
    for group in (M, N, FOLD):
        workers *= ceil_div(extent(groups.get(group, ())), sizes[group])
    if tile.persistent:
        slots = gpu.units * occupancy(gpu, setting.dtype, tile)
        workers = min(workers, max(1, slots // (problem.batch * splits)))
    results = problem.batch * problem.m * problem.n
    scalars = slice_scalars(workers, splits, slice_blocks, results // tensors[C].vector)
    seconds = max(LAUNCH_SECONDS, choose(problem, gpu).predicted_seconds - total_seconds(after))
    programs, options = workers * splits * problem.batch, _options(gpu, tile)
    task = Task("gemm", spec, tuple(buffers), groups, seconds, programs, sizes, scalars, options)
    return [*before, task, *after]


def _common_modes(groups: Groups, matrix: int) -> dict[int, str]:
    """Tables, which suit any step. K keeps its stride if it can: it is read in the inner loop."""
    affine = is_affine(groups[K], A) and is_affine(groups[K], B)
    sides = (BATCH, *_SIDES[matrix])
    return {group: "stride" if group == K and affine else "table" for group in sides}


def _fold_rows(setting: Setting, groups: Groups, tile: Tile) -> int:
    """Share a tile's rows between A's run and C's. A part of a sector costs more to write."""
    side = 1 << (tile.block_m.bit_length() - 1) // 2
    if extent(groups[K]) > extent(groups[N]) and side * ITEM_BYTES[setting.dtype] < SECTOR_BYTES:
        side = tile.block_m // side
    return min(side, power_of_two(extent(groups[FOLD])))


def _options(gpu: Gpu, tile: Tile) -> tuple[tuple[str, Any], ...]:
    options: dict[str, Any] = {"num_warps": tile.num_warps, "num_stages": tile.num_stages}
    if gpu.vendor == "amd":
        options["matrix_instr_nonkdim"] = 16
    if gpu.vendor == "intel":
        options["grf_mode"] = "256"
    return tuple(options.items())


def _copy_tasks(
    setting: Setting, nest: Nest, arrangement: Arrangement
) -> tuple[list[int], list[Task], list[Task]]:
    """The buffers that the GEMM sees, the copies into them, and the copy out of them."""
    buffers, dtype = list(nest.buffers), setting.dtype
    before, after = [], []
    for i, axes, size in arrangement.copies:
        buffers[i] = setting.new_buffer(size * ITEM_BYTES[dtype])
        if i == C:
            copy = Nest(axes, (), (buffers[i], nest.buffers[i]), dtype, dtype, nest.accumulate)
            after += plan_loops(setting, copy)
        else:
            before += plan_loops(
                setting, Nest(axes, (), (nest.buffers[i], buffers[i]), dtype, dtype)
            )
    return buffers, before, after


def _vendor_tasks(setting: Setting, nest: Nest, plain: Arrangement, seconds: float) -> list[Task]:
    buffers, before, after = _copy_tasks(setting, nest, plain)
    tensors = tuple(
        [access(plain.groups, i, setting.dtype, plain.fast[i], 1, {}) for i in (A, B, C)]
    )
    spec = Spec(tensors=tensors, accumulate=nest.accumulate and not after)
    return [*before, Task("vendor", spec, tuple(buffers), plain.groups, seconds), *after]
