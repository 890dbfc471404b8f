"""Runs a graph node by node."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ...arrays import library
from ...arrays.semirings import accumulate
from ...ir.axes import c_strides
from ...ir.binding import Array, Binding, StepReport, Strides, Target
from ...ir.dtypes import ITEM_BYTES
from ...ir.graph import Graph, Node
from ...model.cpu import LibraryRates, library_rates
from .spelling import Function, Sizes, kernel_of, roles, spelled

#: Up to this many multiplications, `numpy.einsum`'s plain loops beat reshapes and a matmul.
_LOOP_MULTIPLICATIONS, _LOOP_LABELS = 1000, 32
#: A node that copies its reads takes about so many of the library's calls. A toy is not charged for
#: them, so that it never waits for the planner to compile.
_COPYING_CALLS, _TOY_MULTIPLICATIONS = 6, 4096


class Interpreter:
    """A `Prepared` graph, which can also be evaluated without being bound."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target, self.library = graph, target, library(target.library)
        self.dtypes = [self.library.as_dtype(output.dtype) for output in graph.outputs]
        #: Whether each output's value is an array of its own, in the output's dtype.
        self.is_new = [
            x.dtype == graph.dtype and _is_new(graph.nodes[x.value - len(graph.inputs)])
            for x in graph.outputs
        ]

    @cached_property
    def estimates(self) -> list[Estimate]:
        return [_estimate(node, self.graph.dtype, self.library.NAME) for node in self.graph.nodes]

    @cached_property
    def values(self) -> Function:
        """The outputs' values in the graph's dtype and any layout. One may be a view."""
        return spelled(self.graph, self.library)

    @cached_property
    def looped(self) -> Function:
        einsum = partial(np.einsum, dtype=np.dtype(self.graph.dtype), casting="unsafe")
        return spelled(self.graph, self.library, einsum)

    def evaluate(self, inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
        """New arrays with the outputs' values, by operations that autograd and tracers can see."""
        lib, values = self.library, self.values(inputs, sizes)
        return [
            value if is_new else lib.copy(value, dtype)
            for value, is_new, dtype in zip(values, self.is_new, self.dtypes)
        ]

    def bind(self, binding: Binding) -> Interpreted:
        seconds, loops = zip(*[estimate(binding.sizes) for estimate in self.estimates])
        return Interpreted(self, binding, sum(seconds), loops == (True,))


def _is_new(node: Node) -> bool:
    held = {c for read in node.reads for c in read.labels}
    return kernel_of(node) != "copy" and held.issuperset(node.labels)


class Estimate(NamedTuple):
    """`estimate(sizes)` is the seconds that a node takes, and whether plain loops are the way."""

    #: The labels of each role, and then those that one read has alone.
    groups: Sequence[Sequence[int]]
    rates: LibraryRates
    may_loop: bool
    #: Whether a matmul cannot take the operands as they are.
    copies: bool

    def __call__(self, sizes: Sequence[int]) -> tuple[float, bool]:
        call, multiplication, element, loop, matmul, looped = self.rates
        batch, m, n, k, alone = [prod([sizes[c] for c in group]) for group in self.groups]
        points, elements = batch * m * n * k * alone, batch * (k * (m + n) * alone + m * n)
        if self.copies and points > _TOY_MULTIPLICATIONS:
            call *= _COPYING_CALLS
        loop /= max(min(sizes, default=2), 2)  # a loop starts for as few elements as that
        # Plain loops suit a node that visits no element twice, or a tiny one.
        if self.may_loop and points <= max(_LOOP_MULTIPLICATIONS, elements):
            loops = sum([len(group) for group in self.groups])
            return call + points * (looped + loop * max(1, loops / 2)), True
        copies = elements * (element + loop / 2 * self.copies)
        return call + copies + points * multiplication + batch * matmul * (k > 1), False


def _estimate(node: Node, dtype: str, library: str) -> Estimate:
    batch, m, n, k = groups = roles(node)
    labels = {c for read in node.reads for c in read.labels}
    left, right = [list(read.labels) for read in (node.reads[0], node.reads[-1])]
    copies = not (
        left in (batch + m + k, batch + k + m)
        and right in (batch + k + n, batch + n + k)
        and list(node.labels) in (batch + m + n, batch + n + m)
    )
    may_loop = library == "numpy" and dtype != "object" and len(labels) <= _LOOP_LABELS
    may_loop &= kernel_of(node) != "copy" and not any([x.conjugated for x in node.reads])
    may_loop &= copies or not len(m) == len(n) == len(k) == 1
    held = tuple(map(tuple, (*groups, labels.difference(*groups))))
    return Estimate(held, library_rates(dtype, library), may_loop, copies)


class Interpreted:
    """See `Runner`. A new output whose strides are not given has the library's own layout."""

    __slots__ = ("_binding", "_interpreter", "_loops", "_suits", "predicted_seconds")
    table_bytes = 0

    def __init__(
        self, interpreter: Interpreter, binding: Binding, seconds: float, loops: bool
    ) -> None:
        self._interpreter, self._binding = interpreter, binding
        self.predicted_seconds, self._loops = seconds, loops
        #: Whether the values have been seen to need nothing done to them.
        self._suits = False

    def __call__(
        self, inputs: Sequence[Array], outputs: Sequence[Array] | None = None, beta: Any = None
    ) -> Sequence[Array]:
        own, (sizes, _, given, _) = self._interpreter, self._binding
        values, lib = (own.looped if self._loops else own.values)(inputs, sizes), own.library
        if self._suits and outputs is None:
            return values
        for i, value in enumerate(values):
            if outputs is not None:
                values[i] = outputs[i]
            elif own.is_new[i] and (given[i] is None or lib.strides(value) == given[i]):
                values[i] = value if value.shape else lib.cast(value, own.dtypes[i])  # no scalar
                self._suits = len(values) == 1 and values[i] is value
                continue
            else:
                strides = given[i] or c_strides(value.shape)
                values[i] = lib.empty(value.shape, strides, own.dtypes[i], own.target.device)
            if own.graph.outputs[i].accumulates:
                accumulate(lib, own.graph.semiring, values[i], value, beta)
            else:
                lib.assign(values[i], value)
        return values

    @property
    def output_strides(self) -> list[Strides]:
        shapes = self._interpreter.graph.output_shapes(self._binding.sizes)
        return [x or c_strides(shape) for x, shape in zip(self._binding.output_strides, shapes)]

    @property
    def workspace_bytes(self) -> int:
        """A product copies its reads, and its value is copied into its place."""
        graph = self._interpreter.graph
        most = [
            3 * max(self._size(x.labels) for x in (node, *node.reads))
            if len(node.reads) > 1
            else self._size(node.labels) * (kernel_of(node) != "copy")
            for node in graph.nodes
        ]
        return max(most) * ITEM_BYTES.get(graph.dtype, 16)

    def report(self) -> list[StepReport]:
        own, lines = self._interpreter, []
        for value, node in enumerate(own.graph.nodes, count := len(own.graph.inputs)):
            batch, m, n, k = map(self._size, roles(node))
            kernel = f"{own.library.NAME}.{'einsum' if self._loops else kernel_of(node)}"
            seconds = own.estimates[value - count](self._binding.sizes)[0]
            lines.append(StepReport(batch, m, n, k, kernel, 0, seconds, value))
        return lines

    def _size(self, labels: Sequence[int]) -> int:
        return prod([self._binding.sizes[c] for c in {*labels}])
