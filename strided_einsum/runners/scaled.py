"""Values held as an array and a power of two, and a runner that cannot overflow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from .. import execute
from ..job import ITEM_BYTES, Array, Job, Runner, StepReport
from ..libraries import library
from ..planning.axes import c_strides
from ..planning.costs import Costs
from ..planning.subtrees import steps
from ..tree import Tree

#: A largest magnitude within this many bits of 1 is left as it is, which saves a pass.
_TOLERATED_BITS = 12
#: The exponent of an array of zeros, which is below that of any other.
_ZERO = -(1 << 60)
_LOG10_2 = Fraction("0.301029995663981195213738894724493027")


class Scaled(NamedTuple):
    """`array * 2**exponent`. Scaling by powers of two is exact."""

    array: Array
    exponent: int = 0

    def at(self, exponent: int) -> Array:
        """The array that gives the same value with `exponent`."""
        shift = max(self.exponent - exponent, -2200)
        if -100 < shift < 100:
            return self.array * 2.0**shift if shift else self.array
        # In two steps, because the whole factor may lie outside the dtype's range.
        return self.array * 2.0 ** (shift // 2) * 2.0 ** (shift - shift // 2)

    def plus(self, other: Scaled) -> Scaled:
        exponent = max(self.exponent, other.exponent)
        return Scaled(self.at(exponent) + other.at(exponent), exponent)

    def normalized(self) -> Scaled:
        """The same value, with the largest magnitude near 1."""
        largest = _largest(self.array)
        if largest == 0:
            return Scaled(self.array, _ZERO)
        bits = math.frexp(largest)[1]  # 0 for NaN and infinity
        if abs(bits) <= _TOLERATED_BITS:
            return self
        return Scaled(self.at(self.exponent + bits), self.exponent + bits)

    def decimal(self) -> tuple[Array, float]:
        """`(mantissa, exponent)` in base ten, with the largest magnitude from 1 to 10."""
        largest = _largest(self.array)
        if not 0 < largest < math.inf:
            return self.array * 1, 0.0
        digits = self.exponent * _LOG10_2
        exponent = math.floor(digits + Fraction(math.log10(largest) + 1e-12))
        return self.array * 10 ** float(digits - exponent), float(exponent)


class StrippedRunner:
    """Runs an unsliced job merge by merge, rescales after each, and returns a `Scaled`."""

    def __init__(self, job: Job) -> None:
        self._job, self._library = job, library(job.library)
        tree = job.tree
        self._steps: list[tuple[tuple[int, ...], Tree]] = list(steps(tree)) or [((0,), tree)]
        self._runners: dict[tuple[int, tuple[tuple[int, ...], ...]], Runner] = {}
        self._planned = []
        for number, (nodes, step) in enumerate(self._steps):
            dense = [c_strides(step.network.shape(term)) for term in step.network.inputs]
            strides = [job.strides[i] if i < len(job.strides) else s for i, s in zip(nodes, dense)]
            self._planned.append(self._runner(number, tuple(strides)))
        self.predicted_seconds = sum([step.predicted_seconds + 1e-5 for step in self._planned])
        costs = Costs(tree)
        held = (costs.peak + costs.width) * ITEM_BYTES[job.dtype]
        self.workspace_bytes = held + max([step.workspace_bytes for step in self._planned])

    def __call__(self, operands: Sequence[Array], out: None = None) -> Scaled:
        values: dict[int, Scaled] = {}
        for number, (nodes, _) in enumerate(self._steps):
            inputs = [
                values.pop(i) if i in values else Scaled(operands[i]).normalized() for i in nodes
            ]
            # Arithmetic on an array without axes gives a NumPy scalar, which [...] turns back.
            arrays = [value.array[...] for value in inputs]
            strides = tuple([self._library.describe(array).strides for array in arrays])
            exponent = sum([value.exponent for value in inputs])
            result = Scaled(self._runner(number, strides)(arrays), exponent)
            del inputs, arrays
            result = values[len(operands) + number] = result.normalized()
        return result

    def report(self) -> list[StepReport]:
        return [line for step in self._planned for line in step.report()]

    def _runner(self, number: int, strides: tuple[tuple[int, ...], ...]) -> Runner:
        if (number, strides) not in self._runners:
            tree = self._steps[number][1]
            layout = self._job.result_strides if number == len(self._steps) - 1 else None
            layout = layout or c_strides(tree.network.result_shape)
            job = replace(self._job, tree=tree, strides=strides, result_strides=layout)
            self._runners[number, strides] = execute.compile_job(job)
        return self._runners[number, strides]


def _largest(array: Array) -> float:
    if "complex" in str(array.dtype):
        return max(_largest(array.real), _largest(array.imag))
    return float(max(array.max().item(), -array.min().item()))
