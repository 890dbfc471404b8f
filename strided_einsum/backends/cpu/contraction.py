"""Turns one contraction into loops over cache-sized blocks.

    for each task, in parallel:            batch, columns and a range of rows
        for each block of the sum:         pack B
            for each block of rows:        pack A; run the GEMM kernel

A tensor is packed only if its lanes are scattered, if it has another dtype, or if it is reused
enough to repay the copy. To pack C, a task sums into scratch memory and copies that out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from strided_einsum_kernels.cpu import control
from strided_einsum_kernels.cpu.ops import LINE_BYTES, OVERWRITE, Op, Ref
from strided_einsum_kernels.cpu.prefetch import announce
from strided_einsum_kernels.native import scoped

from ...ir.axes import BATCH, Axis, K, M, N, Roles, extent, fuse
from .blocking import Blocking
from .blocks import grow, nearest
from .builder import Body, Builder, Element, Walk, own_refs
from .copying import TARGET, cast_block, copy_out
from .lookahead import cache_lines
from .strategy import A, B, C, choose, split
from .tiles import Fetching, Terms, tiled

#: The `fetch_rate` of a step that is in no fused loop.
UNFUSED = -1.0


class Contraction:
    """The ops of one step. `stored` is what its two inputs (its one input twice) and target hold.

    Inside a fused loop, `fetch_rate` is how many of that loop's queued cache lines to fetch for
    each multiplication. A `far` target is overwritten, and too large for the cache.
    """

    def __init__(
        self,
        builder: Builder,
        axes: Roles,
        terms: Terms,
        stored: list[Element],
        threads: int,
        fetch_rate: float,
        far: bool,
    ) -> None:
        self._builder, self._threads, self._far = builder, threads, far
        strategy = choose(builder, axes, terms.inputs)
        self._swapped, self.role = strategy.swapped, strategy.role
        order = (B, A, C) if self._swapped else (A, B, C)
        conjugates = (0, 2, 1, 3)[terms.conjugates] if self._swapped else terms.conjugates
        self._terms = Terms(terms.inputs, terms.mode, conjugates)
        #: By tensor, with A at position 1.
        self._stored = [builder.element, *[stored[t - 1] for t in order]]
        casts = [x.dtype != builder.element.dtype for x in self._stored]
        casts[B] &= terms.inputs == 2
        cached = _cached(builder, fetch_rate)
        # In a fused loop the sizes are of one block, and what `cached` leaves out is all distant.
        distant = 32 * builder.block if fetch_rate == UNFUSED else cached
        self._plan = plan = Blocking(
            builder, strategy, terms.inputs, threads, cached, distant, far, casts
        )
        self._packs_c = plan.packs[C]
        #: Whether each of the step's inputs, and then its target, is copied.
        self.packs = [plan.packs[t] for t in order]
        #: Whether each element of the target is written once, with its final value.
        self.writes_once = terms.mode == OVERWRITE and (self._packs_c or plan.has_whole_sum)
        self._fetch_rate, self._announce = max(fetch_rate, 0.0), list[Op]()
        if plan.streamed and plan.block != plan.extents:
            self._plan_prefetch()

    def op(self, refs: list[Ref]) -> Op:
        """`refs` are the step's two inputs (its one input twice) and its target."""
        plan = self._plan
        if self._swapped:
            refs = [refs[1], refs[0], refs[2]]
        if any([plan.task[i] < plan.extents[i] for i in plan.groups[K]]):
            return self._partial_sums(refs)
        walk = Walk(self._items(C), self._threads, overlaps=self.writes_once)
        return self._builder.loop(plan.axes, plan.task, refs, self._task, walk)

    def _items(self, unpacked: int) -> list[int]:
        """The element bytes of A, B and C, of which those up to `unpacked` are as stored."""
        return [self._stored[t if t <= unpacked else 0].item for t in (A, B, C)]

    def _plan_prefetch(self) -> None:
        """Queue, before each block, the next block of each streamed tensor that changes with it."""
        plan, lines = self._plan, list[int]()
        whole = [all([plan.block[i] >= plan.task[i] for i in group]) for group in plan.groups]
        changes = [False, True, whole[M], whole[K] and not plan.streams_c]
        for t in plan.streamed:
            if changes[t]:
                block = [(n, x[t] * self._stored[t].item) for n, x in zip(plan.block, plan.axes)]
                lines += cache_lines(self._builder, t - 1, block, t == C)
        if lines:
            self._announce = [announce(self._builder.code, lines)]
            self._fetch_rate = len(lines) / math.prod(plan.block)

    def _partial_sums(self, refs: list[Ref]) -> Op:
        """Each part of the sum goes to a copy of C of its own; those are added in a fixed order."""
        builder, plan, kept = self._builder, self._plan, self._kept()
        axes, size = _restrided(plan.axes, C, kept)
        size += -size % (2 * LINE_BYTES)
        copies, steps = 1, [0] * len(axes)
        for i in plan.groups[K]:
            steps[i] = copies * size
            copies *= -(-plan.extents[i] // plan.task[i])
        points = fuse([(axes[i][0], axes[i][C], 0, plan.axes[i][C]) for i in kept], C)
        adding: Roles = [[], points, [], [(copies, size, 0, 0)]]
        stored = [builder.element, builder.element, self._stored[C]]
        total = Contraction(builder, adding, Terms(1, self._terms.mode), stored, 1, UNFUSED, False)
        self._packs_c, self._terms = False, self._with_mode(OVERWRITE)
        buffer, walk = builder.shared(copies * size), Walk(self._items(B), self._threads)
        parts = builder.loop(axes, plan.task, [*refs[:2], buffer], self._task, walk, steps)
        return control.sequence(builder.code, [parts, total.op([buffer, buffer, refs[2]])])

    def _with_mode(self, mode: int) -> Terms:
        return Terms(self._terms.inputs, mode, self._terms.conjugates)

    def _kept(self) -> list[int]:
        """C's axes: the lanes, and then the others in C's own order."""
        plan = self._plan
        others = [i for group in plan.others[:K] for i in group]
        lanes = list(range(plan.lanes if self.role != K else 0))
        return lanes + sorted(others, key=lambda i: abs(plan.axes[i][C]))

    def _task(self, axes: list[Axis], refs: list[Ref]) -> Op:
        if not self._packs_c:
            return self._sum_blocks(axes, refs)
        builder, kept, stored = self._builder, self._kept(), self._stored[C]
        dense, size = _restrided(axes, C, kept, self._plan.lanes, builder.lanes)
        outward: list[Axis] = [(axes[i][0], dense[i][C], axes[i][C]) for i in kept]
        buffer = builder.scratch(size)
        ops = [self._sum_blocks(dense, [*refs[:2], buffer])]
        if stored.dtype == builder.element.dtype:
            ops.append(copy_out(builder, outward, [buffer, refs[2]], self._far, TARGET))
        else:
            ops.append(cast_block(builder, outward, [buffer, refs[2]], [builder.element, stored]))
        if self._terms.mode != OVERWRITE:
            inward: list[Axis] = [(n, target, source) for n, source, target in outward]
            ops.insert(0, cast_block(builder, inward, [refs[2], buffer], [stored, builder.element]))
        builder.release(buffer)
        return control.sequence(builder.code, ops)

    def _sum_blocks(self, axes: list[Axis], refs: list[Ref]) -> Op:
        """A sum over very many blocks is a sum of groups, each of which is a sum of its own."""
        builder, plan, sums = self._builder, self._plan, self._plan.groups[K]
        chunks, walk = [axis[0] for axis in axes], Walk(self._items(B), summed=True)
        blocks = [-(-axis[0] // chunk) for axis, chunk in zip(axes, plan.block)]
        counts, most = [1] * len(axes), builder.tuning.sum_blocks
        total = math.prod([blocks[i] for i in sums])
        if builder.setting.rounds and total > 2 * most:
            if extent([axes[i] for i in self._kept()]) <= builder.block:
                distances = [nearest(axis) * chunk for axis, chunk in zip(axes, plan.block)]
                grow(counts, sums, blocks, distances, max(most, total // most), list(counts))
        for i in sums:
            chunks[i] = plan.block[i] * counts[i]
        if max(counts, default=1) > 1:
            return builder.loop(axes, chunks, refs, self._group, walk)
        return builder.loop(axes, chunks, refs, self._pack_b, walk)

    def _group(self, axes: list[Axis], refs: list[Ref]) -> Op:
        """Sum some blocks from zero in scratch memory, and add that to C."""
        builder, kept, terms = self._builder, self._kept(), self._terms
        dense, size = _restrided(axes, C, kept)
        buffer, self._terms = builder.scratch(size), self._with_mode(OVERWRITE)
        body, self._terms = self._sum_blocks(dense, own_refs(3)), terms
        group = control.call(builder.code, [*refs[:2], buffer], body, False)
        points: list[Axis] = [(axes[i][0], dense[i][C], 0, axes[i][C]) for i in kept]
        lanes = self._plan.lanes if self.role != K else 0
        rest: Roles = [[], points[lanes:], [], []]
        ends, adding = [buffer, buffer, refs[2]], Terms(1, terms.mode)
        add = tiled(builder, extent(points[:lanes]), M, rest, ends, adding, Fetching([0, 0, 0]))
        builder.release(buffer)
        return control.sequence(builder.code, [group, add])

    def _pack_b(self, axes: list[Axis], refs: list[Ref]) -> Op:
        plan, others = self._plan, self._plan.others
        if not plan.packs[B]:
            return self._row_blocks(axes, refs)
        lanes = plan.lanes if self.role != M else 0
        order = [*range(lanes), *others[K], *others[N], *others[BATCH]]
        return self._packed(axes, refs, B, order, lanes or len(others[K]), self._row_blocks)

    def _row_blocks(self, axes: list[Axis], refs: list[Ref]) -> Op:
        overlaps = self._terms.mode == OVERWRITE and self._plan.has_whole_sum
        walk = Walk(self._items(A), overlaps=overlaps)
        return self._builder.loop(axes, self._plan.block, refs, self._pack_a, walk)

    def _pack_a(self, axes: list[Axis], refs: list[Ref]) -> Op:
        builder, plan = self._builder, self._plan
        lanes, others, rows = plan.lanes, plan.others, plan.others[M]
        lines = self._fetch_rate * extent(axes)
        if plan.packs[A] and self.role == M and lanes:
            # Panels one tile wide, so that the kernel reads each as one run.
            inner = extent(axes[: lanes - 1])
            fast, slow = split(axes[lanes - 1], inner, builder.lanes * plan.height)
            rows = [len(axes)] * len(slow) + rows
            axes = [*axes[: lanes - 1], fast, *axes[lanes:], *slow]

        def kernel(axes: list[Axis], refs: list[Ref]) -> Op:
            rest = [[axes[i] for i in g] for g in (others[BATCH], rows, others[N], others[K])]
            length = extent(axes[:lanes])
            streams = plan.streams_c and length * builder.item % LINE_BYTES == 0
            fetching = Fetching(plan.leads, lines, streams)
            with scoped():
                op = tiled(builder, length, self.role, rest, refs, self._terms, fetching)
            return control.sequence(builder.code, [*self._announce, op])

        if not plan.packs[A]:
            return kernel(axes, refs)
        order = [*range(lanes), *others[K], *rows, *others[BATCH]]
        return self._packed(axes, refs, A, order, lanes, kernel)

    def _packed(
        self, axes: list[Axis], refs: list[Ref], tensor: int, order: list[int], row: int, body: Body
    ) -> Op:
        """Copy `tensor`'s block to scratch memory with its axes in `order`, and then run `body`."""
        builder = self._builder
        dense, size = _restrided(axes, tensor, order, row, builder.lanes)
        moves: list[Axis] = [(axes[i][0], axes[i][tensor], dense[i][tensor]) for i in order]
        buffer, moved = builder.scratch(size), list(refs)
        ends = [self._stored[tensor], builder.element]
        with scoped():
            pack = cast_block(builder, moves, [refs[tensor - 1], buffer], ends)
        moved[tensor - 1] = buffer
        op = body(dense, moved)
        builder.release(buffer)
        return control.sequence(builder.code, [pack, op])


def _cached(builder: Builder, fetch_rate: float) -> float:
    """The most elements that an input may have and need no prefetching by the step itself."""
    if fetch_rate == UNFUSED:
        return builder.block * builder.tuning.cached_blocks
    return math.inf if fetch_rate else 2 * builder.block


def _restrided(
    axes: list[Axis], tensor: int, order: Sequence[int], row: int = 0, align: int = 1
) -> tuple[list[Axis], int]:
    """`axes` with `tensor` dense in `order`, and its size. The first `row` axes start aligned."""
    dense, size = list(axes), 1
    for position, i in enumerate(order):
        if position == row and size > align > 1:
            size += -size % align
            if size % (16 * align) == 0:
                size += align  # rows a power of two apart would share cache sets
        dense[i] = tuple([size if t == tensor else stride for t, stride in enumerate(axes[i])])
        size *= axes[i][0]
    return dense, size
