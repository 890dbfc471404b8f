"""Plans the steps that use no matrix instructions: copies, products and sums."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from strided_einsum_kernels.gpu import plan
from strided_einsum_kernels.gpu.specs import Access, LoopSpec

from ...job import ITEM_BYTES
from ...model.gpu.loops import DIRECT, LINE_BYTES, REDUCE, leading, loop_seconds
from ...model.gpu.tiles import HALVES
from ...planning.axes import Axis, extent, fuse
from .groups import (
    BATCH,
    SHORT_LIST,
    Groups,
    K,
    M,
    N,
    access,
    ceil_div,
    cut,
    fastest_stride,
    general_mode,
    is_affine,
    make_dense,
    merged,
    power_of_two,
    widest_vector,
)
from .tasks import Nest, Setting, Task, total_seconds

#: Steps with no more inputs and results than these all share one kernel.
TINY_INPUTS, TINY_POINTS = 4, 1 << 15
_TINY_BLOCK = 256
_LANES = 128

#: With this many results, a step fills the card even if each lane makes several.
_LARGE_POINTS = 1 << 19

#: `direct` sums up to this many terms in a lane, through one list.
_LONGEST_DIRECT_SUM = 4096


def plan_loops(setting: Setting, nest: Nest) -> list[Task]:
    """The faster of summing within lanes and summing across them."""
    depth = extent(nest.summed)
    if nest.inputs == 1 and depth == 1 and nest.source == nest.target and not nest.accumulate:
        nest = _as_words(nest)
    ways = [[_direct(setting, nest)]] if depth <= _LONGEST_DIRECT_SUM else []
    if depth > 8:
        ways.append(_reduce(setting, nest, may_split=True))
        if len(ways[-1]) > 1 and ways[-1][0].seconds < setting.call_seconds:
            ways.append(_reduce(setting, nest, may_split=False))
    return min(
        ways,
        key=lambda way: max(
            total_seconds(way), setting.call_seconds * (len(way) - 1) + way[-1].seconds
        ),
    )


def _as_words(nest: Nest) -> Nest:
    """A copy moves integers, so that every bit is kept and dtypes of one size share a kernel."""
    size = ITEM_BYTES[nest.source]
    words = f"int{8 * size}" if size <= 8 else nest.source
    return replace(nest, source=words, target=words)


def _direct(setting: Setting, nest: Nest) -> Task:
    points, depth = extent(nest.kept), extent(nest.summed)
    groups: Groups = {M: _in_memory_order(nest), K: fuse(nest.summed, nest.largest + 1)}
    # The tiny kernel adds zeros, which would spoil the -0.0 in a copy of complex128.
    exact = nest.source == "complex128" and nest.inputs == depth == 1
    if points <= TINY_POINTS and nest.inputs <= TINY_INPUTS and not exact:
        return _tiny(setting, nest, groups)
    block_m, block_n = _LANES * _results_per_lane(nest, points, depth), 1
    fast, padded = [M] * len(nest.buffers), None
    if depth <= 4 and (transposing := (padded := _into_rows(nest)) or _transposing(nest)):
        groups = {**groups, **transposing}
        block_m, block_n = _transposing_tile(groups, nest, depth, bool(padded))
        for i in range(nest.inputs):  # a small input stays in L1, whichever way it is read
            large = 32 * nest.sizes[i] >= points
            fast[i] = N if large and 2 * nest.lines(groups[N], i) < nest.lines(groups[M], i) else M
    unroll = min(depth, 4) if depth < 16 or nest.inputs > 1 else 8
    programs = math.prod(_tiles(groups, block_m, block_n))
    seconds = _direct_seconds(setting, nest, groups, fast, programs, ceil_div(depth, unroll))
    common = setting.is_common(seconds) and not padded
    if not (common or padded):
        groups = _with_batch(groups, block_m, len(nest.buffers))
    tensors = _accesses(setting, nest, groups, fast, common, tables=(K,), padded=bool(padded))
    spec = LoopSpec(
        tensors=tensors,
        accumulate=nest.accumulate,
        inputs=nest.inputs,
        block_m=block_m,
        block_n=block_n,
        batched=bool(groups.get(BATCH)),
        sector=0
        if common or tensors[-1].vector > 1 or block_n == 1
        else _skew(nest, groups, block_m),
        unroll=unroll,
        loops=depth != unroll,
    )
    blocks, options = {BATCH: 1, M: block_m, N: block_n, K: unroll}, _warps(setting, _LANES)
    batch, down, across = _tiles(groups, block_m, block_n)
    scalars = band_scalars(down, across) | {plan.WORKERS.value: down * across}
    programs = batch * down * across
    return Task("direct", spec, nest.buffers, groups, seconds, programs, blocks, scalars, options)


def _tiles(groups: Groups, block_m: int, block_n: int) -> list[int]:
    blocks = {BATCH: 1, M: block_m, N: block_n}
    return [ceil_div(extent(groups.get(group, ())), block) for group, block in blocks.items()]


def _skew(nest: Nest, groups: Groups, block_m: int) -> int:
    item, copies = ITEM_BYTES[nest.source], nest.inputs == 1 and not nest.summed
    copies = copies and not nest.accumulate and nest.source == nest.target
    run = _target_run(groups[M])
    return 32 // item if copies and block_m >= 64 and item <= 8 and run >= block_m else 0


def _target_run(axes: Sequence[Axis]) -> int:
    run = 1
    for axis in axes:
        if axis[-1] != run:
            break
        run *= axis[0]
    return run


def _into_rows(nest: Nest) -> Groups | None:
    """The groups of a transposing tile that writes whole vectors along padded rows."""
    if nest.padded_row % (16 // ITEM_BYTES[nest.source]) == 0 or nest.padded_row < 48:
        return None
    row = fuse([axis for axis in nest.kept if axis[-1] < nest.padded_row], -1)
    across, outer = cut(fuse([axis for axis in nest.kept if axis[-1] >= nest.padded_row], 1), 256)
    if extent(across) < 16 or nest.lines(across, 0) > max(4, ITEM_BYTES[nest.source] / 2):
        return None
    return {BATCH: outer, M: row, N: across}


def _with_batch(groups: Groups, block: int, tensors: int) -> Groups:
    """Move M's outer axes to BATCH, if what is left has a short list and few ragged tiles."""
    if all(is_affine(groups[M], i) for i in range(tensors)):
        return groups
    for tiles in (1, 2, 4, 8, 16):
        inner, outer = cut(groups[M], tiles * block, multiple=math.gcd(16, groups[M][0][0]))
        if outer and extent(inner) <= SHORT_LIST and -extent(inner) % block * 16 <= extent(inner):
            return {**groups, M: inner, BATCH: outer}
    return groups


def _tiny(setting: Setting, nest: Nest, groups: Groups) -> Task:
    """A task for the one kernel of the smallest steps. Missing inputs repeat the first."""
    programs, trips = ceil_div(extent(nest.kept), _TINY_BLOCK), ceil_div(extent(nest.summed), 4)
    seconds = _direct_seconds(setting, nest, groups, [M] * len(nest.buffers), programs, 2 * trips)
    pad = TINY_INPUTS - nest.inputs
    buffers = (*nest.buffers[:-1], *nest.buffers[:1] * pad, nest.buffers[-1])
    groups = {g: [(*a[:-1], *a[1:2] * pad, a[-1]) for a in groups[g]] for g in groups}
    spec = _tiny_spec(nest.source, nest.target, nest.accumulate)
    blocks, scalars = {M: _TINY_BLOCK, K: 4}, {plan.INPUTS.value: nest.inputs}
    options = _warps(setting, _TINY_BLOCK)
    return Task("direct", spec, buffers, groups, seconds, programs, blocks, scalars, options)


@cache
def _tiny_spec(source: str, target: str, accumulate: bool) -> LoopSpec:
    dtypes = [source] * TINY_INPUTS + [target]
    return LoopSpec(
        tensors=tuple([access({}, 0, dtype, M, 1, {M: "table", K: "list"}) for dtype in dtypes]),
        accumulate=accumulate,
        inputs=TINY_INPUTS,
        block_m=_TINY_BLOCK,
        unroll=4,
        loops=True,
        mixed=True,
    )


def _direct_seconds(
    setting: Setting, nest: Nest, groups: Groups, fast: Sequence[int], programs: int, trips: int
) -> float:
    *read, written = [nest.lines(groups[group], i) + 0.5 for i, group in enumerate(fast)]
    lines = extent(nest.kept) / 32 * (extent(nest.summed) * sum(read) + written)
    return loop_seconds(setting.gpu, DIRECT, nest.size_bytes, lines, programs, len(fast), trips)


def _warps(setting: Setting, lanes: int) -> tuple[tuple[str, int]]:
    return (("num_warps", lanes // max(32, setting.gpu.wave)),)


def _results_per_lane(nest: Nest, points: int, depth: int) -> int:
    """Few where latency or registers are the limit, and more where only bandwidth is."""
    if points < _LARGE_POINTS:
        return 1 if depth > 4 and points < _LARGE_POINTS // 4 else 2
    words = 2 if depth >= 4 else 8 if depth == 1 and nest.inputs <= 2 else 4
    most = 8 if points % 2 else 16  # odd extents allow no vectors, so each result has an address
    return max(2, min(most, words * 8 // ITEM_BYTES[nest.source]))


def _in_memory_order(nest: Nest) -> list[Axis]:
    """A run of the target for a warp, then the largest input's order, so that it is read once."""
    by_target, source = fuse(nest.kept, -1), nest.largest
    item, run = ITEM_BYTES[nest.source], by_target[0] if by_target else (1, 0, 0)
    read_once = nest.sizes[source] >= nest.sizes[-1]
    if read_once and run[0] * item % 32 and run[0] * item >= 48 and run[source + 1] == 1:
        return by_target  # parts of sectors cost less to read than to write
    lead, rest = cut(by_target, max(32, 512 // item))
    near, rest = cut(fuse(rest, nest.largest + 1), max(16, 4096 // extent(lead)))
    return merged(lead + near + _continuing(nest, lead, rest))


def _continuing(nest: Nest, lead: Sequence[Axis], rest: Sequence[Axis]) -> list[Axis]:
    """`rest` in source order, after the axes that make the target's run `lead` a page long.

    A sector that a tile writes in part must be completed while it is still in L2, or memory has
    to read it back.
    """
    page, rest = cut(fuse(rest, -1), ceil_div(4096 // ITEM_BYTES[nest.target], extent(lead)))
    return page + fuse(rest, nest.largest + 1)


def _transposing(nest: Nest) -> Groups | None:
    """The groups of a tile that is read along N and written along M, if that saves requests."""
    source, target, item = nest.largest, nest.inputs, ITEM_BYTES[nest.source]
    by_target = fuse(nest.kept, -1)
    least = max(1.0, item / 4)
    untransposed = nest.lines(by_target, source)
    if untransposed <= 3 * least or nest.sizes[source] * 32 < nest.sizes[target]:
        return None
    best, best_cost = None, untransposed + 2 * nest.lines(by_target, target) - least
    for run in (64, 32, 16, 8, 2):
        lead, rest = cut(by_target, run)
        moving = [axis for axis in fuse(rest, source + 1) if axis[source + 1]]
        rows, others = cut(moving, 256)  # long, so that a ragged last tile costs little
        repeating = [axis for axis in rest if not axis[source + 1]]
        columns = merged(lead + repeating + _continuing(nest, lead, others))
        cost = nest.lines(rows, source) + 2 * nest.lines(columns, target)
        if rows and cost < best_cost and fastest_stride(rows, source) * item < LINE_BYTES:
            best, best_cost = {M: columns, N: rows}, cost - 0.5
    return best


def _transposing_tile(groups: Groups, nest: Nest, depth: int, padded: bool) -> tuple[int, int]:
    item = ITEM_BYTES[nest.source]
    area, height = 1024 if item > 8 or nest.inputs * depth > 1 else 2048, 32
    if (
        area == 2048
        and not padded
        and groups[M][0][0] % 2
        and extent(nest.kept) > 4 * _LARGE_POINTS
    ):
        # Unaligned rows end in parts of sectors, which cost more to write than to read.
        area, height = (2048, 16) if item < 8 else (4096, 32)
    block_n = min(height, power_of_two(extent(groups[N])))
    block_m = min(area // block_n, power_of_two(extent(groups[M])))
    return block_m, min(area // block_m, power_of_two(extent(groups[N])))


def _accesses(
    setting: Setting,
    nest: Nest,
    groups: Groups,
    fast: Sequence[int],
    common: bool,
    tables: Sequence[int] = (),
    padded: bool = False,
) -> tuple[Access, ...]:
    accesses = []
    for i, group in enumerate(fast):
        dtype = nest.source if i < len(fast) - 1 else nest.target
        vector = 1
        if setting.aligned and not common:
            vector = widest_vector(groups, i, group, dtype, padded and i == nest.inputs)
        modes = {g: general_mode(groups, g) for g in (groups if common else tables)}
        accesses.append(access(groups, i, dtype, group, vector, modes, i == nest.inputs))
    return tuple(accesses)


def _reduce(setting: Setting, nest: Nest, may_split: bool) -> list[Task]:
    gpu, source, item = setting.gpu, nest.largest, ITEM_BYTES[nest.source]
    groups: Groups = {M: fuse(nest.kept, source + 1), K: _sum_order(nest)}
    points, depth = extent(nest.kept), extent(nest.summed)
    fast = [
        K if fastest_stride(groups[K], i) < fastest_stride(groups[M], i) else M
        for i in range(nest.inputs)
    ]
    # An input that is the same for all results takes the layout of the largest.
    fast = [g if nest.sizes[i] > depth else fast[source] for i, g in enumerate(fast)] + [M]
    area = min(2048, 8192 // item)
    if fast[source] == K:
        block_k = next((b for b in (16, 64) if depth <= b), 256 if points >= 4 else area)
        block_m = area // block_k
    else:
        block_m = next((b for b in (4, 16) if points <= b), 64)
        block_k = area // block_m
    workers, blocks = ceil_div(points, block_m), ceil_div(depth, block_k)
    # Enough programs to fill the card, and no lane adds so many terms that rounding builds up.
    filling = min(8 * gpu.units // workers, blocks // 2) if may_split and blocks > 8 else 1
    slice_blocks = ceil_div(blocks, max(filling, blocks >> 10, 1))
    splits = ceil_div(blocks, slice_blocks)
    lanes = {
        M: [*leading(groups[M], block_m), *groups[K]],
        K: [*leading(groups[K], block_k), *groups[M]],
    }
    lines = sum([nest.lines(lanes[fast[i]], i) + 0.5 for i in range(nest.inputs)])
    requests = workers * blocks * area / 32 * lines
    seconds = loop_seconds(
        gpu, REDUCE, nest.size_bytes, requests, workers * splits, len(fast), slice_blocks + 1
    )

    after: list[Task] = []
    if splits > 1:
        groups, nest, after = add_slices(setting, groups, (M,), splits, nest)
    tensors = _accesses(setting, nest, groups, fast, setting.is_common(seconds))
    spec = LoopSpec(
        tensors=tensors,
        accumulate=nest.accumulate,
        inputs=nest.inputs,
        block_m=block_m,
        block_n=block_k,
    )
    scalars = slice_scalars(workers, splits, slice_blocks, points // tensors[-1].vector)
    sizes, options = {M: block_m, K: block_k}, _warps(setting, _LANES)
    programs = workers * splits
    task = Task("reduce", spec, nest.buffers, groups, seconds, programs, sizes, scalars, options)
    return [task, *after]


def _sum_order(nest: Nest) -> list[Axis]:
    """The largest input's order. Another that is as large gets its turn after a cache line."""
    ranked = sorted(range(nest.inputs), key=nest.sizes.__getitem__, reverse=True)
    axes = fuse(nest.summed, ranked[0] + 1)
    if nest.inputs == 1 or nest.sizes[ranked[1]] * 4 < nest.sizes[ranked[0]]:
        return axes
    lead, rest = cut(axes, LINE_BYTES // ITEM_BYTES[nest.source])
    return merged(lead + fuse(rest, ranked[1] + 1))


def slice_scalars(workers: int, splits: int, blocks: int, stride: int) -> dict[int, int]:
    """The entries of a record that say how programs share a sum."""
    fields = (plan.WORKERS, plan.SPLITS, plan.SLICE_BLOCKS, plan.SLICE_STRIDE)
    return dict(zip([field.value for field in fields], (workers, splits, blocks, stride)))


def band_scalars(down: int, across: int) -> dict[int, int]:
    """The entries of a record that order `down` by `across` tiles."""
    rows = plan.BAND_ROWS.value
    return {plan.BAND.value: rows * across, plan.LAST_HEIGHT.value: down % rows or rows}


def add_slices(
    setting: Setting, groups: Groups, order: Sequence[int], splits: int, nest: Nest
) -> tuple[Groups, Nest, list[Task]]:
    """Send the target of `nest` to a buffer of partial sums, dense along the groups in `order`.

    Returns the new groups and step, and the tasks that add its slices into the target.
    """
    dense, size = make_dense(groups, nest.inputs, order)
    dtype = "float32" if nest.target in HALVES else nest.target
    partial = setting.new_buffer(splits * size * ITEM_BYTES[dtype])
    kept = [(a[0], a[-1], b[-1]) for g in order for a, b in zip(dense[g], groups[g])]
    buffers = (partial, nest.buffers[-1])
    adding = Nest(kept, [(splits, size, 0)], buffers, dtype, nest.target, nest.accumulate)
    sliced = replace(nest, buffers=(*nest.buffers[:-1], partial), target=dtype, accumulate=False)
    return dense, sliced, plan_loops(setting, adding)
