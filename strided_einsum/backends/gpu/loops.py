"""Plans the steps that use no matrix instructions: copies, products and sums."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from strided_einsum_kernels.gpu import plan
from strided_einsum_kernels.gpu.specs import ELEMENTS, Access, LoopSpec

from ...job import ITEM_BYTES
from ...model.gpu.loops import LINE_BYTES, loop_seconds, touched
from ...model.gpu.tiles import HALVES
from ...planning.axes import Axis, extent, fuse
from .tasks import (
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
    make_dense,
    merged,
    power_of_two,
    widest_vector,
)

#: The one kernel that all the smallest steps of a network share.
TINY_INPUTS, TINY_BLOCK, TINY_POINTS = 4, 256, 1 << 15

#: `direct` sums up to this many terms in a lane, through one table.
_LONGEST_DIRECT_SUM = 4096


@dataclass(frozen=True)
class Nest:
    """`target = sum of the product of the inputs`, over axes with a stride for each buffer."""

    kept: Sequence[Axis]
    summed: Sequence[Axis]
    buffers: tuple[int, ...]
    source: str  # the inputs' dtype
    target: str
    accumulate: bool = False

    @property
    def inputs(self) -> int:
        return len(self.buffers) - 1

    @cached_property
    def sizes(self) -> list[int]:
        """The distinct elements of each tensor."""
        axes = [*self.kept, *self.summed]
        return [math.prod([a[0] for a in axes if a[i + 1]]) for i in range(self.inputs + 1)]

    @property
    def size_bytes(self) -> int:
        written = self.sizes[-1] * ITEM_BYTES[self.target] * (1 + self.accumulate)
        return sum(self.sizes[:-1]) * ITEM_BYTES[self.source] + written

    @property
    def largest(self) -> int:
        return max(range(self.inputs), key=self.sizes.__getitem__)

    def lines(self, axes: Sequence[Axis], tensor: int) -> float:
        """The cache lines that 32 neighbouring lanes touch."""
        item = ITEM_BYTES[self.source if tensor < self.inputs else self.target]
        return touched(axes, tensor + 1, item, LINE_BYTES, min(32, extent(axes)))


def plan_loops(setting: Setting, nest: Nest) -> list[Task]:
    """The faster of summing within lanes and summing across them."""
    depth = extent(nest.summed)
    if nest.inputs == 1 and depth == 1 and nest.source == nest.target and not nest.accumulate:
        nest = _as_words(nest)
    ways = [[_direct(setting, nest)]] if depth <= _LONGEST_DIRECT_SUM else []
    if depth > 8:
        ways.append(_reduce(setting, nest))
    return min(ways, key=total_seconds)


def total_seconds(tasks: Sequence[Task]) -> float:
    return sum([task.seconds for task in tasks])


def _as_words(nest: Nest) -> Nest:
    """A copy moves integers, so that every bit is kept and dtypes of one size share a kernel."""
    size = ITEM_BYTES[nest.source]
    words = f"int{8 * size}" if size <= 8 else nest.source
    return replace(nest, source=words, target=words)


def _direct(setting: Setting, nest: Nest) -> Task:
    points, depth = extent(nest.kept), extent(nest.summed)
    item = ITEM_BYTES[nest.source]
    summed = fuse(nest.summed, nest.largest + 1)
    tiny = setting.many_steps and points <= TINY_POINTS and nest.inputs <= TINY_INPUTS
    unroll = 4 if tiny else min(depth, 4) if depth < 16 or nest.inputs > 1 else 8
    groups: Groups = {M: _in_source_order(nest, max(32, 512 // item)), K: summed}
    if tiny:
        block_m, block_n, lanes = TINY_BLOCK, 1, TINY_BLOCK
    elif transposing := _transposing(nest):
        groups = {**transposing, K: summed}
        block_m, block_n = _transposing_tile(groups, item)
        lanes = 128 if block_m * block_n <= 2048 else 256
    else:
        few = points < 1 << 20 or nest.inputs * unroll > 4 or item > 8
        block_m, block_n, lanes = 128 * max(4 if few else 8, (16 if few else 32) // item), 1, 128
        if points < 1 << 17 and depth > 4:
            block_m = 128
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
        setting.gpu, nest.size_bytes, requests, programs, ceil_div(depth, unroll)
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
    blocks = {M: block_m, N: block_n, K: depth}
    scalars = {plan.INPUTS.value: nest.inputs}
    options = (("num_warps", max(1, lanes // setting.gpu.wave)),)
    return Task("direct", spec, buffers, groups, seconds, programs, blocks, scalars, options)


def _in_source_order(nest: Nest, run: int) -> list[Axis]:
    """A run of the target, then the rest as the largest input lies: it is read only once."""
    lead, rest = cut(fuse(nest.kept, -1), run)
    return merged(lead + fuse(rest, nest.largest + 1))


def _transposing(nest: Nest) -> Groups | None:
    """The groups of a tile that is read along N and written along M, if that saves requests."""
    source, target, item = nest.largest, nest.inputs, ITEM_BYTES[nest.source]
    by_target = fuse(nest.kept, -1)
    least = max(1.0, item / 4)
    untransposed = nest.lines(by_target, source)
    if untransposed <= 3 * least or nest.sizes[source] * 32 < nest.sizes[target]:
        return None
    best, best_cost = None, untransposed + 2 * nest.lines(by_target, target) - least
    for run in (_side(item), 32, 16, 8, 2):
        lead, rest = cut(by_target, run)
        rest = fuse(rest, source + 1)
        moving = [axis for axis in rest if axis[source + 1]]
        rows, others = cut(moving, _side(item), multiple=_side(item))
        if extent(rows) > 16 * _side(item):  # so long that a ragged last tile costs little
            rows, others = cut(moving, 8 * _side(item))
        columns = merged(lead + [axis for axis in rest if not axis[source + 1]] + others)
        cost = nest.lines(rows, source) + 2 * nest.lines(columns, target)
        if rows and cost < best_cost and fastest_stride(rows, source) * item < LINE_BYTES:
            best, best_cost = {M: columns, N: rows}, cost - 0.5
    return best


def _side(item_bytes: int) -> int:
    """The side of a square transposing tile."""
    return 64 if item_bytes <= 4 else 32


def _transposing_tile(groups: Groups, item_bytes: int) -> tuple[int, int]:
    side = _side(item_bytes)
    block_n = min(side, power_of_two(extent(groups[N])))
    block_m = min(side * side // block_n, power_of_two(extent(groups[M])))
    return block_m, min(side * side // block_m, power_of_two(extent(groups[N])))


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
        modes = dict.fromkeys(groups if common else tables, "table")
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
    seconds = loop_seconds(gpu, nest.size_bytes, requests, workers * splits, slice_blocks + 1)

    after: list[Task] = []
    if splits > 1:
        groups, partial, after = add_slices(setting, groups, (M,), splits, nest)
        nest = replace(
            nest,
            buffers=(*nest.buffers[:-1], partial),
            target=partial_dtype(nest.target),
            accumulate=False,
        )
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


def partial_dtype(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


def slice_scalars(workers: int, splits: int, blocks: int, stride: int) -> dict[int, int]:
    """The entries of a record that say how programs share a sum."""
    fields = (plan.WORKERS, plan.SPLITS, plan.SLICE_BLOCKS, plan.SLICE_STRIDE)
    return dict(zip([field.value for field in fields], (workers, splits, blocks, stride)))


def add_slices(
    setting: Setting, groups: Groups, order: Sequence[int], splits: int, nest: Nest
) -> tuple[Groups, int, list[Task]]:
    """Send the target of `nest` to a buffer of partial sums, dense along the groups in `order`.

    Returns the new groups, that buffer, and the tasks that add its slices into the target.
    """
    dense, size = make_dense(groups, nest.inputs, order)
    dtype = partial_dtype(nest.target)
    partial = setting.new_buffer(splits * size * ITEM_BYTES[dtype])
    kept = [(a[0], a[-1], b[-1]) for g in order for a, b in zip(dense[g], groups[g])]
    buffers = (partial, nest.buffers[-1])
    adding = Nest(kept, [(splits, size, 0)], buffers, dtype, nest.target, nest.accumulate)
    return dense, partial, plan_loops(setting, adding)
