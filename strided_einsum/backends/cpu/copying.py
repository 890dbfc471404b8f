"""The permutation copy: blocks that span both tensors' fastest axes, visited in source order.

Axes here are `(extent, source stride, target stride)`. A copy also casts, at its end that is stored
in another dtype than the program's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from strided_einsum_kernels.cpu.control import sequence
from strided_einsum_kernels.cpu.convert import convert
from strided_einsum_kernels.cpu.gather import MAX_ITEM_BYTES, MAX_STEP, gather
from strided_einsum_kernels.cpu.ops import LEAD_BYTES, Op, Ref, Table
from strided_einsum_kernels.cpu.stream import stream
from strided_einsum_kernels.cpu.transpose import transpose

from ...ir.axes import Axis, extent, fuse
from .blocks import nearest, table, vector_count, vector_starts, vector_width, widened
from .builder import Builder, Element, Walk

SOURCE, TARGET = 1, 2
#: The most rows of a tile: more would not fit in registers.
_TILE = 16
#: Tables of about this many rows stay in L1 beside the data.
_TABLE_ROWS = 128
#: A run this long fills cache lines, wherever it starts, well enough to be copied directly.
_LONG_RUN_BYTES = 256
#: A cast of so few elements is not worth a second pass to get vectors.
_FEW_ELEMENTS = 64


def copy(
    builder: Builder, axes: Sequence[Axis], refs: list[Ref], ends: list[Element], threads: int
) -> Op:
    """Copy a tensor of any size from `refs[0]` to `refs[1]`, whose elements are `ends`."""
    fused = fuse(axes, TARGET)
    size = extent(fused)
    chunks = builder.even_blocks(fused, [nearest(axis) for axis in fused], threads)
    far = size > builder.far
    unstaged = size <= builder.block // 16 or fused == fuse(fused, SOURCE)  # small, or in order

    def body(block: list[Axis], at: list[Ref]) -> Op:
        if ends[0].dtype != ends[1].dtype:
            return cast_block(builder, block, at, ends)
        if unstaged or _run_bytes(builder, block) >= _LONG_RUN_BYTES:
            return copy_out(builder, block, at, far, SOURCE)
        return _staged(builder, block, at, far)

    walk = Walk([end.item for end in ends], threads, by=SOURCE, overlaps=True)
    return builder.loop(fused, chunks, refs, body, walk)


def cast_block(builder: Builder, axes: Sequence[Axis], refs: list[Ref], ends: list[Element]) -> Op:
    """Copy a block that fits in cache. To transpose it too takes a pass through scratch memory."""
    if ends[0].dtype == ends[1].dtype:
        return copy_block(builder, axes, refs)
    stored = SOURCE if ends[0].dtype != builder.element.dtype else TARGET
    ordered = fuse(axes, stored)
    if extent(ordered) <= _FEW_ELEMENTS or ordered[0][stored] != 1 or ordered[0][3 - stored] == 1:
        return _converted(builder, ordered, refs, ends)
    inward, outward, size = list[Axis](), list[Axis](), 1
    for count, source, target in ordered:
        inward.append((count, source, size))
        outward.append((count, size, target))
        size *= count
    buffer = builder.scratch(size)
    first, second = [refs[0], buffer], [buffer, refs[1]]
    if stored == SOURCE:
        ops = [_converted(builder, inward, first, ends), copy_block(builder, outward, second)]
    else:
        ops = [copy_block(builder, inward, first), _converted(builder, outward, second, ends)]
    builder.release(buffer)
    return sequence(builder.code, ops)


def _converted(builder: Builder, axes: Sequence[Axis], refs: list[Ref], ends: list[Element]) -> Op:
    source, target = ends
    scaled = fuse([(n, a * source.item, b * target.item) for n, a, b in axes], TARGET)
    run, rows = [*scaled, (1, 0, 0), (1, 0, 0)][:2]
    widest = builder.tuning.vector_bytes // max(source.item, target.item)
    lanes = vector_width(run[0], widest if run[1:] == (source.item, target.item) else 1)
    outer = table(scaled[2:], 2)
    return convert(builder.code, source.dtype, target.dtype, lanes, refs, run, rows, outer)


def _staged(builder: Builder, axes: Sequence[Axis], refs: list[Ref], far: bool) -> Op:
    """Transpose into scratch memory and copy that out, so that memory sees long runs both ways."""
    inward, outward = list[Axis](), list[Axis]()
    stride = follows = 1
    for count, source, target in _by(axes, TARGET):
        if (target != follows or stride >= 64 * builder.lanes) and count > 1:
            if stride % (16 * builder.lanes) == 0:
                stride += builder.lanes  # rows a power of two apart would share cache sets
        inward.append((count, source, stride))
        outward.append((count, stride, target))
        if count > 1:
            stride, follows = stride * count, target * count
    buffer = builder.scratch(stride)
    first = copy_block(builder, inward, [refs[0], buffer], SOURCE, far)
    second = copy_out(builder, outward, [buffer, refs[1]], far, TARGET)
    builder.release(buffer)
    return sequence(builder.code, [first, second])


def copy_out(builder: Builder, axes: Sequence[Axis], refs: list[Ref], far: bool, walk: int) -> Op:
    """Copy a block. Long runs of a `far` target are written past the cache."""
    run_bytes = _run_bytes(builder, axes)
    if run_bytes >= (_LONG_RUN_BYTES if far else builder.tuning.memcpy_bytes):
        runs = table(_by(fuse(axes, TARGET)[1:], walk), 2, builder.item)
        return stream(builder.code, refs, run_bytes, runs, far)
    return copy_block(builder, axes, refs, walk, far=far)


def _run_bytes(builder: Builder, axes: Sequence[Axis]) -> int:
    """The length of the runs that are contiguous in both tensors."""
    fused = fuse(axes, TARGET)
    return builder.item * (fused[0][0] if fused and fused[0][1:] == (1, 1) else 1)


def _by(axes: Sequence[Axis], tensor: int) -> list[Axis]:
    return sorted(axes, key=lambda axis: abs(axis[tensor]))


def copy_block(
    builder: Builder,
    moves: Sequence[Axis],
    refs: list[Ref],
    walk: int = SOURCE,
    ahead: bool = False,
    far: bool = False,
) -> Op:
    """Copy a block that fits in cache, in the stride order of the tensor `walk`."""
    item, vector_bytes, fused = builder.item, builder.tuning.vector_bytes, fuse(moves, TARGET)
    axes: list[Axis] = [(n, source * item, target * item) for n, source, target in fused]
    height, width, reads, writes = 1, 1, [0, 0], [0, 0]
    if fused and fused[0][1:] == (1, 1):
        run = axes.pop(0)[0] * item
        item = vector_width(run, vector_bytes)
        writes = [start for start in vector_starts(run, item) for _ in range(2)]
    elif fused and _gathers(builder, fused):
        length, step, _ = axes.pop(0)
        vectors = [
            i * stride for i in vector_starts(length, builder.lanes) for stride in (step, item)
        ]
        outer, leads = table(_by(axes, walk), 2), length * abs(step) >= 2 * LEAD_BYTES
        return gather(builder.code, item, builder.lanes, step // item, refs, outer, vectors, leads)
    if len(writes) == 2 and item < vector_bytes:
        widest = min(_TILE, vector_bytes // item)
        of_target, of_source, axes = _tile_axes(axes, item, widest)
        height, width = [vector_width(extent(run), widest) for run in (of_target, of_source)]
        reads, writes = _vectors(of_target, TARGET, height), _vectors(of_source, SOURCE, width)

    # The remaining axes are spread over the kernel's innermost and outermost loops.
    rest, count = _by(axes, walk), len(writes) // (1 + width)
    while rest and (count < 8 or count * rest[0][0] <= _TABLE_ROWS):
        points, source, target = rest.pop(0)
        writes = widened(writes, [(points, source, *[target] * width)], 1 + width, 1)
        count *= points
    outer = table(rest, 2)
    return transpose(builder.code, item, height, width, refs, outer, reads, writes, ahead, far)


def _gathers(builder: Builder, axes: Sequence[Axis]) -> bool:
    """Whether the target's run is long, and the source's fastest axis too but with a short step."""
    length, step, target = axes[0]
    nearest_step = min([abs(axis[SOURCE]) for axis in axes if axis[SOURCE]], default=0)
    fits = length >= builder.lanes and target == 1 and builder.item <= MAX_ITEM_BYTES
    return fits and 0 < abs(step) == nearest_step <= MAX_STEP and step != 1


def _tile_axes(
    axes: Sequence[Axis], item: int, widest: int
) -> tuple[list[Axis], list[Axis], list[Axis]]:
    """Share out axes, with strides in bytes: a run of the target, one of the source, the rest."""
    least = math.inf
    for first in (TARGET, SOURCE):
        rest = list(axes)
        runs = [_take_run(rest, tensor, item, widest) for tensor in (first, 3 - first)]
        moves = sum([vector_count(extent(run), widest) / extent(run) for run in runs])
        if moves < least:
            least, best = moves, (runs[first != TARGET], runs[first == TARGET], rest)
        if moves * widest <= 2.4:
            break
    return best


def _take_run(axes: list[Axis], tensor: int, item: int, widest: int) -> list[Axis]:
    """Move out of `axes` the first few that are contiguous in `tensor`: enough to fill vectors."""
    run, length = list[Axis](), 1
    while length < widest or vector_count(length, widest) * widest > 1.25 * length:
        following = [i for i, axis in enumerate(axes) if axis[tensor] == length * item]
        if not following:
            break
        run.append(axes.pop(following[0]))
        length *= run[-1][0]
    return run


def _vectors(run: list[Axis], tensor: int, width: int) -> Table:
    """For each vector of a run of `tensor`: its offset, then its items' in the other tensor."""
    offsets = table(run, 2)
    return [
        offsets[2 * start + tensor - 1] if i < 0 else offsets[2 * (start + i) + 2 - tensor]
        for start in vector_starts(extent(run), width)
        for i in range(-1, width)
    ]
