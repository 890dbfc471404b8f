"""Plans the steps that use no matrix instructions: copies, products and sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from strided_einsum_kernels.gpu import plan
from strided_einsum_kernels.gpu.specs import Access, LoopSpec

from ...job import ITEM_BYTES
from ...model.gpu.loops import DIRECT, LINE_BYTES, REDUCE, loop_seconds
from ...model.gpu.tiles import HALVES
from ...planning.axes import Axis, extent, fuse
from .groups import (
    Groups,
    K,
    M,
    N,
    access,
    ceil_div,
    cut,
    fastest_stride,
    general_mode,
    make_dense,
    merged,
    power_of_two,
    widest_vector,
)
from .tasks import Nest, Setting, Task, total_seconds

#: The one kernel that all the smallest steps of a network share.
TINY_INPUTS, TINY_BLOCK, TINY_POINTS = 4, 256, 1 << 15

#: `direct` sums up to this many terms in a lane, through one table.
_LONGEST_DIRECT_SUM = 4096


def plan_loops(setting: Setting, nest: Nest) -> list[Task]:
    """The faster of summing within lanes and summing across them."""
    depth = extent(nest.summed)
    if nest.inputs == 1 and depth == 1 and nest.source == nest.target and not nest.accumulate:
        nest = _as_words(nest)
    ways = [[_direct(setting, nest)]] if depth <= _LONGEST_DIRECT_SUM else []
    if depth > 8:
        ways.append(_reduce(setting, nest))
    return min(ways, key=total_seconds)


def _as_words(nest: Nest) -> Nest:
    """A copy moves integers, so that every bit is kept and dtypes of one size share a kernel."""
    size = ITEM_BYTES[nest.source]
    words = f"int{8 * size}" if size <= 8 else nest.source
    return replace(nest, source=words, target=words)


def _direct(setting: Setting, nest: Nest) -> Task:
    points, depth = extent(nest.kept), extent(nest.summed)
    item = ITEM_BYTES[nest.source]
    summed = fuse(nest.summed, nest.largest + 1)
    tiny = points <= TINY_POINTS and nest.inputs <= TINY_INPUTS
    tiny &= item <= 8 or nest.inputs > 1 or depth > 1  # adding zeros would spoil a copy's -0.0
    unroll = 4 if tiny else min(depth, 4) if depth < 16 or nest.inputs > 1 else 8
    groups: Groups = {M: _in_source_order(nest), K: summed}
    if tiny:
        block_m, block_n, lanes = TINY_BLOCK, 1, TINY_BLOCK
    elif transposing := depth <= 4 and _transposing(nest):
        groups = {**transposing, K: summed}
        block_m, block_n = _transposing_tile(groups, item, nest.inputs * depth)
        lanes = 128
    else:
        block_m, block_n, lanes = 128 * _results_per_lane(nest, points, depth), 1, 128
    fast = [
        N if block_n > 1 and nest.lines(groups[N], i) < nest.lines(groups[M], i) / 2 else M
        for i in range(nest.inputs)
    ] + [M]
    # An input that does not move along N is as cheap to read along M, with no transposition.
    fast = [M if nest.sizes[i] * 32 < points else group for i, group in enumerate(fast)]
    programs = ceil_div(extent(groups[M]), block_m) * ceil_div(extent(groups.get(N, ())), block_n)
    lines = [nest.lines(groups[group], i) + 0.5 for i, group in enumerate(fast)]
    requests = points / 32 * (depth * sum(lines[:-1]) + lines[-1])
    seconds = loop_seconds(
        setting.gpu,
        DIRECT,
        nest.size_bytes,
        requests,
        programs,
        len(fast),
        ceil_div(depth, unroll) * (1 + tiny),
    )

    buffers = nest.buffers
    if tiny:  # absent inputs repeat the first, and the kernel ignores their values
        pad = TINY_INPUTS - nest.inputs
        buffers = (*buffers[:-1], *buffers[:1] * pad, buffers[-1])
        groups = {g: [(*a[:-1], *a[1:2] * pad, a[-1]) for a in groups[g]] for g in groups}
        fast = [M] * len(buffers)
    common = tiny or setting.is_common(seconds)
    spec = LoopSpec(
        tensors=_accesses(setting, nest, groups, fast, common, tables=(K,)),
        accumulate=nest.accumulate,
        inputs=len(buffers) - 1,
        block_m=block_m,
        block_n=block_n,
        unroll=unroll,
        loops=tiny or depth != unroll,
        mixed=tiny,
    )
    blocks = {M: block_m, N: block_n, K: 0}
    scalars = {plan.INPUTS.value: nest.inputs}
    options = (("num_warps", max(1, lanes // setting.gpu.wave)),)
    return Task("direct", spec, buffers, groups, seconds, programs, blocks, scalars, options)


def _results_per_lane(nest: Nest, points: int, depth: int) -> int:
    """Few where latency or registers are the limit, and more where only bandwidth is."""
    if points < 1 << 19:
        return 1 if depth > 4 and points < 1 << 17 else 2
    words = 2 if depth >= 4 else 8 if depth == 1 and nest.inputs <= 2 else 4
    return max(2, min(16, words * 8 // ITEM_BYTES[nest.source]))


def _in_source_order(nest: Nest) -> list[Axis]:
    """A run of the target for a warp, then the largest input's order, so that it is read once."""
    lead, rest = cut(fuse(nest.kept, -1), max(32, 512 // ITEM_BYTES[nest.source]))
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


def _transposing_tile(groups: Groups, item_bytes: int, inputs: int) -> tuple[int, int]:
    area = 1024 if item_bytes > 8 or inputs > 1 else 2048
    block_n = min(32, power_of_two(extent(groups[N])))
    block_m = min(area // block_n, power_of_two(extent(groups[M])))
    return block_m, min(area // block_m, power_of_two(extent(groups[N])))


def _accesses(
    setting: Setting,
    nest: Nest,
    groups: Groups,
    fast: Sequence[int],
    common: bool,
    tables: Sequence[int] = (),
) -> tuple[Access, ...]:
    accesses = []
    for i, group in enumerate(fast):
        dtype = nest.source if i < len(fast) - 1 else nest.target
        vector = widest_vector(groups, i, group, dtype) if setting.aligned and not common else 1
        modes = {g: general_mode(groups, g) for g in (groups if common else tables)}
        accesses.append(access(groups, i, dtype, group, vector, modes))
    return tuple(accesses)


def _reduce(setting: Setting, nest: Nest) -> list[Task]:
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
    wanted = 1 if blocks <= 8 else max(min(8 * gpu.units // workers, blocks // 2), blocks >> 10, 1)
    slice_blocks = ceil_div(blocks, wanted)
    splits = ceil_div(blocks, slice_blocks)
    lines = sum([nest.lines(groups[fast[i]], i) + 0.5 for i in range(nest.inputs)])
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
    sizes, options = {M: block_m, K: block_k}, (("num_warps", max(1, 128 // gpu.wave)),)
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
