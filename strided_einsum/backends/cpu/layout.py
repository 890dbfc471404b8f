"""Lays out each intermediate so that the step that writes it, and later ones, need no copy.

The fastest axes of a result are inherited from an operand where they can be: they are then the
step's vector lanes, contiguous on both sides. Where they cannot, the labels that live longest
become the fastest, so that the following steps inherit them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from ...planning.axes import dense_strides, roles
from ...program import Step, View
from .blocks import Machine
from .steps import TINY
from .strategy import choose


class Layouts:
    """A `Layout` for `lower`."""

    def __init__(self, machine: Machine, sizes: Sequence[int]) -> None:
        self._machine, self._sizes = machine, sizes

    def __call__(
        self, inputs: tuple[View, ...], labels: list[int], summed_next: frozenset[int]
    ) -> Sequence[int]:
        lanes = self._machine.lanes
        if self._size({*inputs[0].strides, *inputs[-1].strides}) <= TINY:
            return labels
        views = sorted(inputs, key=lambda view: -self._size(view.strides))
        kept = set(labels)
        runs = [self._run(view, kept) for view in views]
        added = views[-1].strides.keys() - views[0].strides.keys()
        thin = self._size(added) * self._size(views[0].strides.keys() - kept) <= 16
        if thin and self._lasting(runs[0], summed_next) >= 4 * lanes:
            return _led_by(runs[0], labels)

        leads = [run for run in runs if run]
        for view, other in zip(views, views[::-1]):
            own = [c for c in labels if c in view.strides and c not in other.strides]
            leads.append(self._enough(own))
        orders = {tuple(_led_by(lead, labels)): None for lead in [*leads, []]}
        if len(orders) == 1:
            return labels
        return min(orders, key=lambda order: self._cycles(inputs, order, summed_next))

    def _cycles(
        self, inputs: tuple[View, ...], order: Sequence[int], summed_next: frozenset[int]
    ) -> float:
        """This step's cost, and a guess at what the layout costs the next."""
        machine = self._machine
        step = Step(inputs, View(-1, dense_strides(order, self._sizes)))
        cycles = choose(machine, roles(step, self._sizes), len(inputs)).cycles
        lasting = self._lasting(order, summed_next)
        size = self._size(order)
        if summed_next and lasting < min(size, 4 * machine.lanes):
            cycles += size / machine.lanes * (3 if lasting < machine.lanes else 1)
        return cycles

    def _run(self, view: View, kept: set[int]) -> list[int]:
        """The fastest labels of `view`, as far as they are contiguous and kept."""
        run, follows = [], 1
        for label in sorted(view.strides, key=lambda c: abs(view.strides[c])):
            if label not in kept or view.strides[label] != follows:
                break
            run.append(label)
            follows *= self._sizes[label]
        return run

    def _enough(self, labels: list[int]) -> list[int]:
        """The first of `labels`, up to a run long enough to stream."""
        size = 1
        for count, label in enumerate(labels):
            if size >= 32 * self._machine.lanes:
                return labels[:count]
            size *= self._sizes[label]
        return labels

    def _lasting(self, order: Sequence[int], summed_next: frozenset[int]) -> int:
        """The length of the run that the next step can inherit."""
        size = 1
        for label in order:
            if label in summed_next:
                break
            size *= self._sizes[label]
        return size

    def _size(self, labels: Iterable[int]) -> int:
        return math.prod([self._sizes[c] for c in labels])


def _led_by(lead: list[int], labels: list[int]) -> list[int]:
    return list(dict.fromkeys(lead + labels))
