"""Assembles a program into one op, with every intermediate placed in an arena."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from strided_einsum_kernels.cpu.control import sequence
from strided_einsum_kernels.cpu.ops import HEADER, Op, Ref
from strided_einsum_kernels.cpu.prefetch import announce

from ...job import StepReport
from ...planning.arena import Lifetime, place
from ...planning.axes import Axis
from ...program import Program, Step, View
from .blocks import LINE_BYTES, Machine
from .fusion import Group, fuse_steps
from .lookahead import cache_lines
from .steps import build

#: The slots of a run's frame: the arena, and then the operands and the result.
ARENA, OPERANDS = HEADER, HEADER + 1


def assemble(machine: Machine, program: Program, threads: int) -> tuple[Op, int, list[StepReport]]:
    """The op that runs `program`, the bytes of its arena, and a report of each step."""
    groups = fuse_steps(machine, program, threads)
    stages = [[program.steps[i] for i in group.steps] for group in groups]
    lasting = {stage[-1].target.buffer for stage in stages} & program.intermediates.keys()
    sizes = {buffer: program.intermediates[buffer] for buffer in lasting}
    offsets, arena_bytes = _place(machine, stages, sizes)

    def ref(view: View) -> Ref:
        if view.buffer in offsets:
            return ARENA, offsets[view.buffer]
        return OPERANDS + view.buffer, 0

    ops, reports = [], []
    for group, stage in zip(groups, stages):
        if len(stage) == 1:
            refs = [ref(view) for view in (*stage[0].inputs, stage[0].target)]
            op, report = build(machine, stage[0], program.sizes, refs, threads)
            reports.append(report)
        else:
            fused = _Fused(machine, program, group)
            op = fused.op([ref(view) for view in fused.outside], threads)
            reports += fused.reports
        ops.append(op)
    return sequence(ops), arena_bytes, reports


def _place(
    machine: Machine, stages: list[list[Step]], sizes: dict[int, int]
) -> tuple[dict[int, int], int]:
    """Byte offsets for the buffers in `sizes`, when each stage's steps run at one time."""
    born = {stage[-1].target.buffer: time for time, stage in enumerate(stages)}
    lifetimes = {
        view.buffer: Lifetime(born[view.buffer], time, _padded(sizes[view.buffer] * machine.item))
        for time, stage in enumerate(stages)
        for step in stage
        for view in step.inputs
        if view.buffer in sizes
    }
    return place(lifetimes, LINE_BYTES)


def _size(view: View, sizes: Sequence[int]) -> int:
    return math.prod([sizes[label] for label in view.strides])


def _padded(size_bytes: int) -> int:
    """A store delays loads from any address 4 KiB away, so buffers are kept out of step."""
    return size_bytes + 17 * LINE_BYTES * (size_bytes % 2048 == 0)


class _Fused:
    """A group's steps as one loop, with its own intermediates in each thread's scratch memory."""

    def __init__(self, machine: Machine, program: Program, group: Group) -> None:
        self._machine, self._sizes, self._chunks = machine, program.sizes, group.chunks or {}
        self._steps = [program.steps[i] for i in group.steps]
        self._inside = {step.target.buffer: step.target for step in self._steps[:-1]}
        views = [view for step in self._steps for view in step.inputs]
        outside = [x for x in (*views, self._steps[-1].target) if x.buffer not in self._inside]
        #: The largest first, since the first three can be fetched ahead.
        self.outside = sorted(outside, key=lambda view: -_size(view, program.sizes))
        self._count = math.prod([-(-program.sizes[c] // n) for c, n in self._chunks.items()])
        self.reports: list[StepReport] = []

    def op(self, refs: list[Ref], threads: int) -> Op:
        axes = [
            (self._sizes[label], *[view.strides.get(label, 0) for view in self.outside])
            for label in self._chunks
        ]
        op = self._machine.loop(axes, list(self._chunks.values()), refs, self._block, threads)
        self.reports = [self._whole(*pair, threads) for pair in zip(self._steps, self.reports)]
        return op

    def _block(self, axes: list[Axis], refs: list[Ref]) -> Op:
        sizes = list(self._sizes)
        for label, axis in zip(self._chunks, axes):
            sizes[label] = axis[0]
        inside_strides, elements = {}, {}
        for buffer, view in self._inside.items():
            inside_strides[buffer], elements[buffer] = self._dense(view, sizes)
        offsets, size_bytes = _place(self._machine, [[step] for step in self._steps], elements)
        outside = {id(view): ref for view, ref in zip(self.outside, refs)}

        def shrink(view: View) -> View:
            strides = view.strides
            if view.buffer in self._inside:
                strides = inside_strides[view.buffer]
            return View(view.buffer, {c: s for c, s in strides.items() if sizes[c] > 1})

        ahead = [
            (
                number,
                [(sizes[c], s) for c, s in view.strides.items()],
                view is self._steps[-1].target,
            )
            for number, view in enumerate(self.outside[:3])
            if _size(view, self._sizes) > 8 * self._machine.block
            and self._chunks.keys() & view.strides
        ]
        labels = [{*step.inputs[0].strides, *step.inputs[-1].strides} for step in self._steps]
        work = [math.prod([sizes[c] for c in some]) for some in labels]
        # Steps that are bound by the cache have no idle time to hide a fetch in.
        busy = max(work) >= 8 * max(elements.values())
        lines = cache_lines(self._machine, ahead if busy else [])
        rate = 1.25 * len(lines) / sum(work)
        built = []
        with self._machine.scratch(-(-size_bytes // self._machine.item)) as (slot, start):
            inside = {buffer: (slot, start + offset) for buffer, offset in offsets.items()}
            for step in self._steps:
                block = Step(tuple(map(shrink, step.inputs)), shrink(step.target), step.accumulate)
                places = [
                    inside.get(x.buffer) or outside[id(x)] for x in (*step.inputs, step.target)
                ]
                built.append(build(self._machine, block, sizes, places, 1, self._count, rate))
        self.reports = self.reports or [report for _, report in built]
        return sequence([announce(lines)] * bool(rate) + [op for op, _ in built])

    def _dense(self, view: View, sizes: Sequence[int]) -> tuple[dict[int, int], int]:
        """The strides and elements of an intermediate's block."""
        strides, size, lanes = {}, 1, self._machine.lanes
        for label in sorted(view.strides, key=view.strides.__getitem__):
            strides[label] = size
            size *= sizes[label]
            if label in self._chunks and size == sizes[label] >= 4 * lanes:
                # Rows start aligned, and an odd number of vectors apart to use every cache set.
                size = (-(-size // lanes) | 1) * lanes
        return strides, size

    def _whole(self, step: Step, block: StepReport, threads: int) -> StepReport:
        """The report of a full block, scaled to all blocks."""
        shape, blocks = [block.batch, block.m, block.n], 1.0
        for label, chunk in self._chunks.items():
            first, last = [label in view.strides for view in (step.inputs[0], step.inputs[-1])]
            role = 0 if first and last and len(step.inputs) == 2 else 1 if first else 2
            shape[role] = shape[role] // chunk * self._sizes[label]
            blocks *= self._sizes[label] / chunk
        return replace(
            block,
            batch=shape[0],
            m=shape[1],
            n=shape[2],
            kernel=f"{block.kernel}, fused",
            copied_bytes=round(block.copied_bytes * blocks),
            predicted_seconds=block.predicted_seconds * blocks / threads,
        )
