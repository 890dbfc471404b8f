"""Orders tasks into launches, places their buffers, and writes the plan that the kernels read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from strided_einsum_kernels.gpu.specs import Variant

from ...ir.axes import extent
from ...model.gpu.hardware import Gpu
from ...model.gpu.loops import LINE_BYTES
from ...passes.arena import Lifetime, place
from .encode import Place, PlanWriter
from .tasks import ON_VIEWS, Setting, Task

#: Steps that run side by side may take a third more memory than they would one at a time,
#: but at least and at most these many bytes more.
_SPARE_BYTES = 2 << 20, 8 << 20

#: Fewer launches than this are cheaper for the host one by one than as a graph.
_GRAPH_LAUNCHES = 3

#: A task that takes less than this is bound by its launch as much as by its work.
_SHORT_SECONDS = 25e-6

#: A GEMM that starts early crowds onto the units that are free, which costs a longer one more.
_OVERLAP_SECONDS = 7e-6

#: 32-bit offsets leave room for tiles that hang over an edge.
_NARROW = (1 << 31) - (1 << 22)


@dataclass(frozen=True)
class Launch:
    """One kernel launch. An indirect one finds its buffers in the table of addresses."""

    variant: Variant
    programs: int
    start: int  # in the plan: the record, or with `mapped`, the list of each program's record
    mapped: bool
    places: tuple[Place, ...]
    tasks: tuple[Task, ...]
    level: int  # launches of one level are independent


@dataclass(frozen=True)
class Schedule:
    """The slots hold the addresses of the inputs, the outputs and the arena.

    If an output is scaled, four last slots hold the bits of the factor's real and imaginary parts,
    in single and then in double precision.
    """

    launches: tuple[Launch, ...]
    plan: NDArray[np.integer[Any]]
    dtype: str
    arena_slot: int
    arena_bytes: int


def schedule(
    setting: Setting, tasks: Sequence[Task], operands: int, lent_bytes: int = 0
) -> Schedule:
    """Put independent tasks of one variant in one launch, and tiny chains in one program.

    Until the result is written, its first `lent_bytes` may hold intermediates.
    """
    indirect = setting.many_steps and len(tasks) >= _GRAPH_LAUNCHES
    # A chain passes its results through global memory, which Intel's barrier does not fence.
    levels = _as_chains(_levels(tasks, setting), join=indirect and setting.gpu.vendor != "intel")
    places, arena_bytes = _places(levels, setting.buffer_bytes, operands, lent_bytes)
    wide = max(arena_bytes, lent_bytes) >= 16 * _NARROW or any(_is_wide(task) for task in tasks)
    writer = PlanWriter(places)
    launches = []
    for time, level in enumerate(levels):
        shared: dict[Any, list[list[Task]]] = {}
        for i, chain in enumerate(level):
            variant = _variant(setting, chain[0], indirect, wide)
            shared.setdefault((variant, variant.spec.indirect or -1 - i), []).append(chain)
        for (variant, _), chains in shared.items():
            start = 0 if variant.kernel in ON_VIEWS else writer.add_launch(chains)
            programs = sum([chain[0].programs for chain in chains])
            _check_grid(setting.gpu, variant, programs)
            members = tuple([task for chain in chains for task in chain])
            where = tuple([places[buffer] for buffer in members[0].buffers])
            beta = -2 if variant.spec.target.summed == tl.float64 else -4
            where += (Place(beta, 0), Place(beta + 1, 0)) * variant.spec.scaled
            launches.append(Launch(variant, programs, start, len(chains) > 1, where, members, time))
    plan = writer.finish(np.int64 if wide else np.int32)
    return Schedule(tuple(launches), plan, setting.dtype, operands + 1, arena_bytes)


def _check_grid(gpu: Gpu, variant: Variant, programs: int) -> None:
    """A launch counts its programs in 31 bits, and on AMD its lanes in 32."""
    lanes = dict(variant.options).get("num_warps", 1) * gpu.wave
    if programs > (most := (2**32 - 1) // (lanes if gpu.vendor == "amd" else 2)):
        raise ValueError(
            f"a step needs {programs:,} tiles, but this GPU launches at most {most:,} at once: "
            "name one of its result's labels in sliced, so that it runs in parts"
        )


def _levels(tasks: Sequence[Task], setting: Setting) -> list[list[Task]]:
    """Each task as early as its inputs and the memory allow. A new last level always has room."""
    buffer_bytes = setting.buffer_bytes
    last_reader = {buffer: i for i, task in enumerate(tasks) for buffer in task.buffers[:-1]}
    made = [0 if x.spec.accumulate else buffer_bytes.get(x.buffers[-1], 0) for x in tasks]
    freed = [
        {buffer for buffer in task.buffers[:-1] if last_reader[buffer] == i} & buffer_bytes.keys()
        for i, task in enumerate(tasks)
    ]
    released = [sum([buffer_bytes[buffer] for buffer in buffers]) for buffers in freed]
    in_order = int(np.max(np.cumsum(np.subtract(made, released)) + released, initial=0))
    spare = min(np.clip(in_order // 3, *_SPARE_BYTES), setting.spare_bytes)
    room = np.full(len(tasks) + 1, in_order + spare)

    levels: list[list[Task]] = []
    ready: dict[int, int] = {}  # the first level that may read a buffer, or add to it
    unread: dict[int, int] = {}  # the first level from which none does, so far
    for task, size, buffers in zip(tasks, made, freed):
        level = max([ready.get(buffer, 0) for buffer in task.buffers])
        if len(full := (room[level : len(levels)] < size).nonzero()[0]):
            level += int(full[-1]) + 1
        room[level:] -= size
        ready[task.buffers[-1]] = level + 1
        for buffer in task.buffers[:-1]:
            unread[buffer] = max(unread.get(buffer, 0), level + 1)
        for buffer in buffers:
            room[unread[buffer] :] += buffer_bytes[buffer]
        if level == len(levels):
            levels.append([])
        levels[level].append(task)
    return levels


def _as_chains(levels: list[list[Task]], join: bool) -> list[list[list[Task]]]:
    """With `join`, a level of one-program tasks joins the one before if each extends a chain."""
    joined: list[list[list[Task]]] = []
    for level in levels:
        writers = {x.buffers[-1]: chain for last in joined[-1:] for chain in last for x in chain}
        feeds = [[writers[b] for b in {*task.buffers} if b in writers] for task in level]
        if join and all(
            len(chains) == 1
            and _is_link(task)
            and _is_link(chains[0][0])
            and task.spec == chains[0][0].spec
            for task, chains in zip(level, feeds)
        ):
            for task, chains in zip(level, feeds):
                chains[0].append(task)
        else:
            joined.append([[task] for task in level])
    return joined


def _is_link(task: Task) -> bool:
    return task.programs == 1 and getattr(task.spec, "mixed", False)


def _places(
    levels: list[list[list[Task]]], buffer_bytes: Mapping[int, int], operands: int, lent_bytes: int
) -> tuple[dict[int, Place], int]:
    lifetimes: dict[int, Lifetime] = {}
    for time, level in enumerate(levels):
        for buffer in [b for chain in level for task in chain for b in task.buffers]:
            first = lifetimes[buffer].first if buffer in lifetimes else time
            lifetimes[buffer] = Lifetime(first, time, buffer_bytes.get(buffer, 0))
    written = lifetimes[operands].first if operands in lifetimes else 0
    lent = Lifetime(0, written - 1, lent_bytes - lent_bytes % LINE_BYTES)
    intermediates = {b: life for b, life in lifetimes.items() if b in buffer_bytes}
    offsets, arena_bytes = place(intermediates, LINE_BYTES, lent)
    places = {buffer: Place(buffer, 0) for buffer in range(operands + 1)}
    for b, at in offsets.items():
        places[b] = Place(operands, lent.size_bytes + at) if at < 0 else Place(operands + 1, at)
    return places, arena_bytes


def _is_wide(task: Task) -> bool:
    """Whether an offset or an index may pass 32 bits."""
    reach = max([task.reach(i) * x.element.words for i, x in enumerate(task.spec.tensors)])
    points = max([extent(axes) for axes in task.groups.values()])
    return max(reach, points) >= _NARROW


def _variant(setting: Setting, task: Task, indirect: bool, wide: bool) -> Variant:
    gpu, spec = setting.gpu, task.spec
    if task.kernel in ON_VIEWS or spec.scaled or any(tensor.described for tensor in spec.tensors):
        indirect = False
    # AMD's buffer loads need a pointer that is an argument, which is worth a launch of its own.
    if gpu.vendor == "amd" and task.seconds > _SHORT_SECONDS and not _is_link(task):
        indirect = False
    overlapped = gpu.hopper and (
        task.kernel not in ("gemm", "stem") or task.seconds < _OVERLAP_SECONDS
    )
    index = tl.int64 if wide else tl.int32
    spec = replace(spec, indirect=indirect, index=index, overlapped=overlapped)
    small: tuple[bool, ...] = ()
    if gpu.vendor == "amd" and not indirect:
        # The reach of the view counts, not that of its storage: a large arena keeps buffer loads.
        small = tuple(
            [task.reach(i) * x.element.size_bytes < _NARROW for i, x in enumerate(spec.tensors)]
        )
    return Variant(task.kernel, spec, task.options, small)
