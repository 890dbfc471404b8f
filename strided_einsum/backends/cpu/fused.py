"""Builds the loop that runs a group of steps block by block."""

from __future__ import annotations

import math
from collections.abc import Sequence

from strided_einsum_kernels.cpu.control import sequence
from strided_einsum_kernels.cpu.ops import Op, Ref, Table
from strided_einsum_kernels.cpu.prefetch import announce

from ...ir.axes import BATCH, Axis, M, N
from ...ir.program import Program, Step, View
from .buffers import place_buffers
from .builder import Builder, Walk, own_refs
from .fusion import Group
from .lookahead import cache_lines
from .reports import COPIED_BYTES, FIGURES, FUSED, SECONDS
from .steps import Place, build


class FusedLoop:
    """A group's steps as one loop, with its own intermediates in each thread's scratch memory."""

    def __init__(self, builder: Builder, program: Program, group: Group) -> None:
        self._builder, self._sizes, self._chunks = builder, program.sizes, group.chunks
        self._steps = [program.steps[i] for i in group.steps]
        self._inside = {step.target.buffer: step.target for step in self._steps[:-1]}
        views = [view for step in self._steps for view in step.inputs]
        outside = [x for x in (*views, self._steps[-1].target) if x.buffer not in self._inside]
        #: The views that exist in full. The largest come first: three can be fetched ahead.
        self.outside = sorted(outside, key=lambda view: -view.size(program.sizes))
        self._count = math.prod([-(-program.sizes[c] // n) for c, n in self._chunks.items()])

    def op(self, refs: list[Ref], threads: int) -> Op:
        """The op, given where each of `outside` is. The figures of each step are noted."""
        axes: list[Axis] = [
            (self._sizes[label], *[view.strides.get(label, 0) for view in self.outside])
            for label in self._chunks
        ]
        builder, first = self._builder, len(self._builder.figures)
        chunks = list(self._chunks.values())
        full = self._block(chunks, own_refs(len(refs)))

        def body(block: list[Axis], at: list[Ref]) -> Op:
            extents = [axis[0] for axis in block]
            return full if extents == chunks else self._block(extents, at)

        items = [builder.element_of(view).item for view in self.outside]
        walk = Walk(items, threads, overlaps=builder.writes_once)
        op = builder.loop(axes, chunks, refs, body, walk)
        while len(builder.figures) > first + FIGURES * len(self._steps):  # those of short blocks
            builder.figures.pop()
        for i, step in enumerate(self._steps):
            self._scale_figures(step, first + FIGURES * i, threads)
        return op

    def _block(self, extents: list[int], refs: list[Ref]) -> Op:
        builder, sizes = self._builder, list(self._sizes)
        for label, points in zip(self._chunks, extents):
            sizes[label] = points
        strides, elements = dict[int, dict[int, int]](), dict[int, int]()
        for buffer, view in self._inside.items():
            strides[buffer], elements[buffer] = self._block_layout(view, sizes)
        offsets, size_bytes = place_buffers([[x] for x in self._steps], elements, builder.item)
        work = [step.multiplications(sizes) for step in self._steps]
        # Steps that are bound by the cache have no idle time to hide a fetch in.
        lines = self._next_lines(sizes) if max(work) >= 8 * max(elements.values()) else []
        ops = [announce(builder.code, lines)] if lines else []
        rate = 1.25 * len(lines) / sum(work)
        scratch = builder.scratch(-(-size_bytes // builder.item))

        def shrink(view: View) -> View:
            own = strides.get(view.buffer, view.strides)
            return View(
                view.buffer, {c: s for c, s in own.items() if sizes[c] > 1}, view.conjugated
            )

        def ref(view: View) -> Ref:
            if view.buffer in offsets:
                return scratch[0], scratch[1] + offsets[view.buffer]
            return [at for other, at in zip(self.outside, refs) if other is view][0]

        for step in self._steps:
            inputs = [shrink(view) for view in step.inputs]
            block = Step(inputs, shrink(step.target), step.accumulate, step.scaled, step.value)
            place = Place(1, self._count, step is self._steps[-1], rate)
            ops.append(
                build(builder, block, sizes, [ref(x) for x in (*step.inputs, step.target)], place)
            )
        builder.release(scratch)
        return sequence(builder.code, ops)

    def _next_lines(self, sizes: Sequence[int]) -> Table:
        """The cache lines of the large tensors that change from block to block."""
        builder, lines = self._builder, list[int]()
        for i, view in enumerate(self.outside[:3]):
            changes = any([c in view.strides for c in self._chunks])
            if changes and view.size(self._sizes) > 8 * builder.block:
                item = builder.element_of(view).item
                axes: list[Axis] = [(sizes[c], s * item) for c, s in view.strides.items()]
                lines += cache_lines(builder, i, axes, view is self._steps[-1].target)
        return lines

    def _block_layout(self, view: View, sizes: Sequence[int]) -> tuple[dict[int, int], int]:
        """The strides and elements of an intermediate's block."""
        strides, size, lanes = dict[int, int](), 1, self._builder.lanes
        for label in sorted(view.strides, key=lambda c: view.strides[c]):
            strides[label] = size
            size *= sizes[label]
            if label in self._chunks and size == sizes[label] >= 4 * lanes:
                # Rows start aligned, and an odd number of vectors apart to use every cache set.
                size = (-(-size // lanes) | 1) * lanes
            elif size >= 24 * lanes:
                size += -size % lanes  # a long run is aligned at little cost
        return strides, size

    def _scale_figures(self, step: Step, at: int, threads: int) -> None:
        """Turn the figures of a full block into those of all blocks."""
        figures, blocks = self._builder.figures, 1.0
        for label, chunk in self._chunks.items():
            first, last = [label in view.strides for view in (step.inputs[0], step.inputs[-1])]
            shared = len(step.inputs) > 2 or (first and last and len(step.inputs) == 2)
            figures[at + (BATCH if shared else M if first else N)] *= self._sizes[label] / chunk
            blocks *= self._sizes[label] / chunk
        figures[at + COPIED_BYTES] *= blocks
        figures[at + SECONDS] *= blocks / threads
        figures[at + FUSED] = 1.0
