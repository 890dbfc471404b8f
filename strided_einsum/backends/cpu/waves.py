"""Runs small steps that do not depend on each other side by side, each on one thread.

Split among threads, a small step spends much of its time in waiting and in packing the same operand
twice. So such steps are gathered into *tasks*, in which each reads what an earlier one wrote, and
independent tasks into a *wave*. What only one task uses lies in its thread's scratch memory.
This keeps to the Python that `strided_einsum_kernels.native` compiles.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from strided_einsum_kernels.cpu import control
from strided_einsum_kernels.cpu.ops import HEADER, Op, Ref
from strided_einsum_kernels.cpu.tasks import together

from ...ir.program import Program, Step
from .buffers import place_buffers, uses_of
from .builder import Builder
from .fusion import Group
from .reports import FIGURES, SECONDS

#: A task has at most this part of one thread's share of the program (`benches.fused`).
_TASK_SHARE = 1 / 3
#: How much longer a step takes in all when it is split, beside the wait for each thread.
_SPLIT_LOSS = 1.4


class Stage(NamedTuple):
    """One step, a fused group, or a wave, by the positions of its steps."""

    steps: list[int]
    #: The buffers that it leaves for later stages.
    written: list[int]
    #: Of a wave: its tasks, and its threads.
    tasks: list[list[int]]
    threads: int


def stages_of(
    builder: Builder, program: Program, groups: list[Group | None], threads: int
) -> list[Stage]:
    """The stages in a runnable order. Only the small steps between two large ones are reordered."""
    steps, stages = program.steps, list[Stage]()
    for i, group in enumerate(groups):
        if not group or group.steps[-1] == i:
            stages.append(_alone(program, group.steps if group else [i]))
    room = builder.tuning.wave_blocks * builder.block * threads
    if threads == 1 or not room or len(stages) < builder.tuning.wave_steps:
        return stages
    seconds = [_seconds(builder, step, program.sizes) for step in steps]
    longest = sum(seconds) * _TASK_SHARE / threads
    ordered, small, held = list[Stage](), list[int](), 0
    waves = _Waves(builder, program, seconds, longest, threads)
    for stage in stages:
        i = stage.steps[-1]
        size = program.intermediates.get(steps[i].target.buffer, 0)
        is_large = len(stage.steps) > 1 or seconds[i] > longest or size > room
        if is_large or held + size > room:
            ordered += waves.of(small)
            small, held = list[int](), 0
        if is_large:
            ordered.append(stage)
        else:
            small.append(i)
            held += size
    return ordered + waves.of(small)


def _alone(program: Program, steps: list[int]) -> Stage:
    return Stage(steps, [program.steps[steps[-1]].target.buffer], list[list[int]](), 0)


def _seconds(builder: Builder, step: Step, sizes: Sequence[int]) -> float:
    elements = step.target.size(sizes) + sum([view.size(sizes) for view in step.inputs])
    return builder.seconds(step.multiplications(sizes), elements, 1)


class _Waves:
    """The lists are by step, or by buffer. A task is named by its last step."""

    def __init__(
        self, builder: Builder, program: Program, seconds: list[float], longest: float, threads: int
    ) -> None:
        self._program, self._seconds, self._longest = program, seconds, longest
        self._threads, self._wait = threads, builder.tuning.seconds_per_thread
        #: A later step of the same task or the step itself; a task's seconds; and its wave.
        self._later, self._load = list(range(len(seconds))), list(seconds)
        self._wave = [0] * len(seconds)
        #: How often it is written or read, and the latest step that wrote it.
        self._uses = uses_of(program)
        self._writer = [-1] * len(self._uses)

    def of(self, small: list[int]) -> list[Stage]:
        """The stages for some consecutive steps."""
        waves = list[list[int]]()
        for i in small:
            self._join(i, small[0])
            if self._wave[i] == len(waves):
                waves.append(list[int]())
            waves[self._wave[i]].append(i)
        return [stage for wave in waves for stage in self._stages(wave)]

    def _task(self, i: int) -> int:
        later = self._later
        while later[i] != i:
            later[i] = later[later[i]]
            i = later[i]
        return i

    def _join(self, i: int, start: int) -> None:
        """Add a step to the latest tasks that it waits for, or else begin one in the next wave."""
        step = self._program.steps[i]
        writers = [self._writer[view.buffer] for view in (*step.inputs, step.target)]
        self._writer[step.target.buffer] = i
        before = {self._task(j): self._wave[j] for j in writers if j >= start}
        wave = max(before.values(), default=0)
        tasks = [task for task, own in before.items() if own == wave]
        load = self._load[i] + sum([self._load[task] for task in tasks])
        if load > self._longest:
            self._wave[i] = wave + 1
            return
        self._wave[i], self._load[i] = wave, load
        for task in tasks:
            self._later[task] = i

    def _stages(self, wave: list[int]) -> list[Stage]:
        """The wave, or its steps one by one if the threads would then be better used."""
        members = {i: list[int]() for i in wave if self._later[i] == i}
        for i in wave:
            members[self._task(i)].append(i)
        tasks = sorted(list(members), key=lambda task: -self._load[task])
        total, split = sum([self._load[task] for task in tasks]), 0.0
        for i in wave:
            own = self._seconds[i]
            split += min(own, _SPLIT_LOSS * own / self._threads + self._wait / 2)
        threads = int(min(self._threads, len(tasks), total / self._wait))
        if threads < 2 or max(self._load[tasks[0]], total / threads) + self._wait > split:
            return [_alone(self._program, [i]) for task in sorted(tasks) for i in members[task]]
        # Each thread starts on a range of its own, so each range starts with a long task.
        turns = [i for first in range(threads) for i in range(first, len(tasks), threads)]
        dealt = [members[tasks[i]] for i in turns]
        return [Stage(wave, [b for task in dealt for b in self._left_by(task)], dealt, threads)]

    def _left_by(self, task: list[int]) -> list[int]:
        """The buffers that a task writes, but for the intermediates that it has to itself."""
        program, uses = self._program, dict[int, int]()
        for i in task:
            for view in (*program.steps[i].inputs, program.steps[i].target):
                uses[view.buffer] = uses.get(view.buffer, 0) + 1
        targets = [program.steps[i].target.buffer for i in task]
        return [b for b in targets if b <= program.operands or uses[b] < self._uses[b]]


def wave_op(
    builder: Builder,
    program: Program,
    wave: Stage,
    ref_of: Callable[[int], Ref],
    op_of: Callable[[Step, list[Ref]], Op],
) -> Op:
    """`ref_of` says where a buffer from outside is, and `op_of` builds a step for one thread."""
    left, offsets, most = {b: True for b in wave.written}, dict[int, int](), 0
    for task in wave.tasks:
        steps = [program.steps[i] for i in task]
        own = [x.target.buffer for x in steps if x.target.buffer not in left]
        elements = {b: program.intermediates[b] for b in own}
        placed, size_bytes = place_buffers([[x] for x in steps], elements, builder.item)
        most = max(most, size_bytes)
        for buffer, offset in placed.items():
            offsets[buffer] = offset
    scratch, first, calls = (
        builder.scratch(-(-most // builder.item)),
        len(builder.figures),
        list[Op](),
    )
    for task in wave.tasks:
        slots, ops = dict[int, int](), list[Op]()
        for i in task:
            step, refs = program.steps[i], list[Ref]()
            for view in (*step.inputs, step.target):
                if view.buffer in offsets:
                    refs.append((scratch[0], scratch[1] + offsets[view.buffer]))
                else:
                    slots[view.buffer] = slots.get(view.buffer, len(slots))
                    refs.append((HEADER + slots[view.buffer], 0))
            ops.append(op_of(step, refs))
        outside = [ref_of(buffer) for buffer in slots]
        calls.append(control.call(builder.code, outside, control.sequence(builder.code, ops)))
    builder.release(scratch)
    for at in range(first + SECONDS, len(builder.figures), FIGURES):
        builder.figures[at] /= wave.threads
    builder.threads = max(builder.threads, wave.threads)
    return together(builder.code, calls, wave.threads)
