"""Lays out each intermediate so that the step that writes it, and later ones, need no copy.

The fastest axes of a result are inherited from an operand where they can be: they are then the
step's vector lanes, contiguous on both sides. Where they cannot, the labels that live longest
become the fastest, so that the following steps inherit them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from strided_einsum_kernels.native import scoped

from ...ir.axes import dense_strides, roles
from ...ir.program import Step, View
from ...passes.lowering import Reader
from .builder import Builder
from .strategy import cheapest, fills

#: A tensor this many times smaller than another costs next to nothing to copy.
_MINOR = 8
#: Cycles per vector of a transposing copy.
_PACK_CYCLES = 4
#: A result of so few blocks and labels is copied in less time than its layouts take to compare.
#: One with more labels hands its layout on to larger tensors.
_FEW_BLOCKS, _FEW_LABELS = 4, 6


class Layouts:
    """`order` is a `Layout` for `lower`."""

    def __init__(self, builder: Builder, sizes: Sequence[int]) -> None:
        self._builder, self._sizes = builder, sizes

    def order(self, inputs: Sequence[View], labels: list[int], reader: Reader) -> Sequence[int]:
        large, small = inputs[0], inputs[-1]
        added = self._size([c for c in small.strides if c not in large.strides])
        if large.size(self._sizes) * added <= self._builder.tuning.tiny_multiplications:
            return labels
        if small.size(self._sizes) > large.size(self._sizes):
            large, small = small, large
            added = self._size([c for c in small.strides if c not in large.strides])
        views = [large, small][: len(inputs)]
        leads = [self._run(view, labels) for view in views]
        if len(labels) <= _FEW_LABELS and self._size(labels) <= _FEW_BLOCKS * self._builder.block:
            return self._first_fit(leads, labels, reader)
        thin = added * self._size([c for c in large.strides if c not in labels]) <= 16
        if thin and self._size(leads[0]) >= 4 * self._builder.lanes:
            inherited = _led_by(leads[0], labels)
            if self._reading_cycles(inherited, labels, reader) < 1:
                return inherited

        leads = [run for run in leads if run]
        for view, other in zip(views, views[::-1]):
            own = [c for c in labels if c in view.strides and c not in other.strides]
            leads.append(self._enough(own))
        if reader.partner_view and self._size(reader.partner) * _MINOR >= self._size(labels):
            leads.append(
                self._run(reader.partner_view, [c for c in labels if c not in reader.summed])
            )
        orders = list[list[int]]()
        for lead in [*leads, []]:
            if (order := _led_by(lead, labels)) not in orders:
                orders.append(order)
        if len(orders) == 1:
            return labels
        vectors = self._size(labels) / self._builder.lanes
        return min(
            orders,
            key=lambda order: (
                self._writing_cycles(inputs, order)
                + vectors * self._reading_cycles(order, labels, reader)
                # Tensors in the given order agree with each other, so more steps can be fused.
                - vectors * (order == labels)
            ),
        )

    def _first_fit(self, leads: list[list[int]], labels: list[int], reader: Reader) -> list[int]:
        """The first inherited order that suits the reader, or else the given one."""
        lanes = self._builder.lanes
        for lead in leads:
            if (size := self._size(lead)) >= 2 * lanes or fills(size, lanes):
                order = _led_by(lead, labels)
                if self._reading_cycles(order, labels, reader) <= 1:
                    return order
        return labels

    def _writing_cycles(self, inputs: Sequence[View], order: Sequence[int]) -> float:
        with scoped():
            step = Step(inputs, View(-1, dense_strides(order, self._sizes)))
            cycles = cheapest(self._builder, roles(step, self._sizes), len(inputs)).cycles
        return cycles

    def _reading_cycles(self, order: Sequence[int], labels: list[int], reader: Reader) -> float:
        """A guess at the cycles per vector that the reader spends on copies, given this order."""
        lanes, size, partner = self._builder.lanes, self._size(order), self._size(reader.partner)
        lead = self._enough(order, lanes)
        if _meet(reader.summed, lead):
            # It is transposed, unless the partner has the lanes and this is broadcast over them.
            own = [c for c in reader.partner if c not in order]
            return 1 if self._size(own) >= 2 * lanes else _PACK_CYCLES
        short = int(_meet(reader.summed, self._enough(order, 4 * lanes)))
        if not _meet(reader.partner, lead):
            return short
        if partner * _MINOR < size:
            return short + 0.5
        # Both inputs need these lanes. A partner that is laid out later tends to the given order.
        theirs = self._run(reader.partner_view, order) if reader.partner_view else labels
        matched = list(theirs[: len(lead)]) == list(lead)
        return short if matched else _PACK_CYCLES * min(1, partner / size)

    def _run(self, view: View, kept: Sequence[int]) -> list[int]:
        """The fastest labels of `view`, as far as they are contiguous and kept."""
        run, follows = [], 1
        for label in sorted(view.strides, key=lambda c: abs(view.strides[c])):
            if label not in kept or view.strides[label] != follows:
                break
            run.append(label)
            follows *= self._sizes[label]
        return run

    def _enough(self, labels: Sequence[int], elements: int = 0) -> list[int]:
        """The first of `labels`, up to `elements`: by default, a run long enough to stream."""
        size = 1
        for count, label in enumerate(labels):
            if size >= (elements or 32 * self._builder.lanes):
                return list(labels[:count])
            size *= self._sizes[label]
        return list(labels)

    def _size(self, labels: Sequence[int]) -> int:
        return math.prod([self._sizes[c] for c in labels])


def _led_by(lead: list[int], labels: list[int]) -> list[int]:
    return lead + [c for c in labels if c not in lead]


def _meet(some: Sequence[int], others: Sequence[int]) -> bool:
    return any([c in others for c in some])
