"""Finds a program's stems, and cuts each into the passes over memory that take the least time.

A *stem* is a run of steps that each multiply the large result of the one before by a small matrix,
as in `abcd,ce->abed` and then `abed,af->fbed`. Circuits and Ising lattices spend their time there.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...ir.binding import StepReport
from ...ir.dtypes import ITEM_BYTES
from ...ir.program import Step, View
from ...model.gpu.stem import SIDES, has_stems
from .crossings import Crossing, Gate, Layout, crossings, digits, stem_task
from .steps import plan_step
from .tasks import Setting, Task, total_seconds

#: A smaller tensor stays in L2 between steps, and gains too little for a kernel of its own.
LEAST_BYTES = 32 << 20
#: The most gates in a pass.
_MOST_GATES = 5
#: The layouts that the search goes on from, at each step.
_KEPT = 3
#: What a pass may add to the peak of memory, for gates that wait for it.
_SLACK_BYTES = 1 << 17

Planned = tuple[list[Task], StepReport]


class _Link(NamedTuple):
    """A step of a stem."""

    position: int
    source: View
    gate: Gate
    target: View


class _Way(NamedTuple):
    """How to run the start of a stem. A step without a crossing runs on the other kernels."""

    seconds: float
    parts: tuple[Crossing | None, ...]
    layout: Layout  # of the tensor that it leaves

    def then(self, seconds: float, part: Crossing | None, layout: Layout) -> _Way:
        return _Way(self.seconds + seconds, (*self.parts, part), layout)


def plan_steps(setting: Setting, steps: Sequence[Step], sizes: Sequence[int]) -> list[Planned]:
    """Each step's tasks and report. The last step of a pass has its task."""
    planned = [plan_step(setting, step, sizes) for step in steps]
    is_free = setting.gemm == "auto" and setting.semiring == "sum-product"
    if not (is_free and has_stems(setting.gpu, setting.dtype)):
        return planned
    for stem in _stems(setting, steps, sizes):
        alone = [total_seconds(planned[link.position][0]) for link in stem]
        links = iter(stem)
        for crossing in _best_way(setting, stem, sizes, alone, _room(setting, steps)).parts:
            some = list(itertools.islice(links, len(crossing.gates) if crossing else 1))
            if crossing:
                task = stem_task(setting, crossing, some[0].source, some[-1].target)
                for i, link in enumerate(some, 1):
                    report = replace(
                        planned[link.position][1],
                        kernel=f"stem {i}/{len(some)}",
                        copied_bytes=0,
                        predicted_seconds=task.seconds / len(some),
                    )
                    planned[link.position] = [task] * (i == len(some)), report
    return planned


def _stems(setting: Setting, steps: Sequence[Step], sizes: Sequence[int]) -> list[list[_Link]]:
    uses = Counter([view.buffer for step in steps for view in (*step.inputs, step.target)])
    stems: dict[int, list[_Link]] = {}  # by the buffer that each ends in
    every: list[list[_Link]] = []
    for link in _links(setting, steps, sizes):
        buffer = link.source.buffer
        is_private = buffer in setting.buffer_bytes and uses[buffer] == 2
        if is_private and buffer in stems and stems[buffer][-1].target == link.source:
            stem = stems.pop(buffer)
        else:
            every.append(stem := [])
        stem.append(link)
        stems[link.target.buffer] = stem
    return every


def _links(setting: Setting, steps: Sequence[Step], sizes: Sequence[int]) -> Iterator[_Link]:
    """The steps that multiply a large tensor by a matrix whose sides are small powers of two."""
    least = LEAST_BYTES // ITEM_BYTES[setting.dtype]
    for position, step in enumerate(steps):
        if len(step.inputs) != 2 or step.accumulate or SIDES[1] * step.target.size(sizes) < least:
            continue
        small, source = sorted(step.inputs, key=lambda view: view.size(sizes))
        views, kept = (source, small, step.target), step.target.strides.keys()
        own, other = source.strides.keys(), small.strides.keys()
        sides = [math.prod([sizes[c] for c in labels]) for labels in (own & other, other - own)]
        if (
            kept == own ^ other
            and all([SIDES[0] <= x <= SIDES[1] and x.bit_count() == 1 for x in sides])
            and source.size(sizes) + step.target.size(sizes) >= least
            and min([*source.strides.values(), *step.target.strides.values()]) > 0
            and not any([view.buffer in setting.stored for view in views])
        ):
            layout = digits(small, sizes)
            summed = frozenset([digit for digit in layout if digit.label in own])
            gate = Gate(small, layout, summed, tuple([x for x in layout if x not in summed]))
            yield _Link(position, source, gate, step.target)


def _room(setting: Setting, steps: Sequence[Step]) -> Callable[[Sequence[_Link]], bool]:
    """What tells whether a pass needs more memory than the steps do at their peak.

    It holds its source and its target at once, and its source while the gates are being made.
    """
    size = Counter(setting.buffer_bytes)
    times = [(x.buffer, i) for i, step in enumerate(steps) for x in (*step.inputs, step.target)]
    changes = [0] * (len(steps) + 1)
    for buffer, first in dict(reversed(times)).items():
        changes[first] += size[buffer]
    for buffer, last in dict(times).items():
        changes[last + 1] -= size[buffer]
    held = list(itertools.accumulate(changes))
    peak = max(held)

    def fits(links: Sequence[_Link]) -> bool:
        source, last = size[links[0].source.buffer], links[-1]
        needs = [held[last.position] - size[last.source.buffer]]
        for before, link in itertools.pairwise(links):
            between = held[before.position + 1 : link.position]
            needs += [x - size[link.source.buffer] for x in between]
        return max(needs) + source <= peak + _SLACK_BYTES

    return fits


def _best_way(
    setting: Setting,
    stem: Sequence[_Link],
    sizes: Sequence[int],
    alone: Sequence[float],
    fits: Callable[[Sequence[_Link]], bool],
) -> _Way:
    """By dynamic programming. Between two passes the tensor takes a layout of their choice."""
    gates = [link.gate for link in stem]
    layouts = [digits(view, sizes) for view in (stem[0].source, *[x.target for x in stem])]
    # The ways to each step: the best that ends in the program's own layout, and any others.
    usual = [_Way(math.inf if i else 0.0, (), layout) for i, layout in enumerate(layouts)]
    others: list[list[_Way]] = [[] for _ in usual]
    for start in range(len(stem)):
        apart = usual[start].then(alone[start], None, layouts[start + 1])
        usual[start + 1] = min(usual[start + 1], apart, key=_seconds)
        ways = [usual[start], *sorted(others[start], key=_seconds)[:_KEPT]]
        for end in range(start + 1, min(start + _MOST_GATES, len(stem)) + 1):
            some, later = gates[start:end], gates[end : end + _MOST_GATES]
            for way in ways if fits(stem[start:end]) else ():
                for x in crossings(setting, way.layout, some, layouts[end]):
                    usual[end] = min(
                        usual[end], way.then(x.team.seconds, x, x.target), key=_seconds
                    )
                for x in crossings(setting, way.layout, some, None, later) if later else ():
                    others[end].append(way.then(x.team.seconds, x, x.target))
    return usual[-1]


def _seconds(way: _Way) -> float:
    return way.seconds
