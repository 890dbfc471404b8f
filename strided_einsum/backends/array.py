"""Runs a job with the operands' own library: for small calls, other dtypes and other devices.

With torch every operation here is differentiable and traceable.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter, methodcaller

import numpy as np

from ..job import ITEM_BYTES, Array, Job, StepReport
from ..libraries import library
from ..libraries.numpy import spell
from ..model.cpu import library_seconds

#: Up to this many multiplications, `numpy.einsum`'s plain loops beat a reshape and a matmul.
_LOOP_MULTIPLICATIONS = 600
#: With more axes than this, merging them before a product pays; torch on a GPU stops at 25.
_BROADCAST_AXES = 6

_Unary = Callable[[Array], Array]
_Labels = Sequence[int]


class ArrayRunner:
    """A list of library calls, each of which replaces one or two values with a new one."""

    def __init__(self, job: Job) -> None:
        self._job, self._library = job, library(job.library)
        tree, network = job.tree, job.tree.network
        self._network = network
        self._dtype = self._library.as_dtype(job.dtype)
        self._loops = job.library == "numpy" and job.dtype != "object"
        self._steps: list[tuple[Callable[..., Array], tuple[int, ...]]] = []
        self._reports: list[StepReport] = []

        labels = list[_Labels](network.inputs)
        root = len(tree.legs) - 1
        for node, pair in enumerate(tree.merges or [(0,)], len(labels)):
            terms = [labels[i] for i in pair]
            kept: _Labels = network.output
            if node < root:
                needed = tree.legs[node].union(network.output)
                kept = [c for c in dict.fromkeys([*terms[0], *terms[-1]]) if c in needed]
            function, kept = self._step(terms, kept, exact=node >= root)
            labels.append(kept)
            self._steps.append((function, pair))

        self._sole = self._steps[0][0] if len(self._steps) == 1 else None
        self.predicted_seconds = sum([report.predicted_seconds for report in self._reports])
        largest = max([network.size(term) for term in labels])
        self.workspace_bytes = 3 * largest * ITEM_BYTES.get(job.dtype, 16)

    def __call__(self, operands: Sequence[Array], out: Array | None = None) -> Array:
        if self._sole:
            result = self._sole(*operands)
        else:
            values = list(operands)
            for function, (a, b) in self._steps:
                values.append(function(values[a], values[b]))
                values[a] = values[b] = None
            result = values[-1]
        if out is None:
            job = self._job
            if job.result_strides is None:
                return result
            if self._library.describe(result).strides == job.result_strides:
                return result
            out = self._library.empty(result.shape, job.result_strides, self._dtype, job.device)
        if self._job.accumulate:
            out += result
        else:
            self._library.assign(out, result)
        return out

    def report(self) -> list[StepReport]:
        return list(self._reports)

    def _step(
        self, terms: list[_Labels], kept: _Labels, exact: bool
    ) -> tuple[Callable[..., Array], _Labels]:
        """A function for one step, and its result's labels: `kept`, in that order if `exact`."""
        size = self._network.size
        left, right = terms[0], terms[1] if len(terms) > 1 else ()
        batch = [c for c in kept if c in left and c in right]
        m = [c for c in kept if c not in right]
        n = [c for c in kept if c not in left]
        k = [c for c in dict.fromkeys(left) if c in right and c not in kept]
        shape = size(batch), size(m), size(n), size(k)
        distinct = {*left, *right}
        loops = self._loops and len(distinct) <= 32 and size(distinct) <= _LOOP_MULTIPLICATIONS
        summed = len(distinct) > len(kept)
        plain = list(left) == batch + m + k and list(right) == batch + k + n
        plain = plain and len(m) == len(n) == len(k) == 1 and list(kept) == batch + m + n

        function: Callable[..., Array]
        if plain:
            function, kernel = self._library.matmul, "matmul"
        elif loops and (summed or len(terms) == 2):
            function, kernel = partial(np.einsum, spell(terms, kept)), "einsum"
        elif len(terms) == 2 and not summed and len(kept) <= _BROADCAST_AXES:
            first, second = (_chain(self._spread(term, kept)) for term in terms)
            multiply = self._library.multiply
            function, kernel = (lambda a, b: multiply(first(a), second(b))), "multiply"
        elif len(terms) == 1:
            function, kernel = partial(self._fresh, _chain(self._gather(left, [kept]))), "sum"
            if summed:
                function = _chain(self._gather(left, [[c] for c in kept]))
        else:
            if n and m and kept.index(n[0]) < kept.index(m[0]) and self._job.dtype != "object":
                swapped, kept = self._step([right, left], kept, exact)
                return lambda a, b: swapped(b, a), kept
            made = batch + m + n
            function = self._product(left, right, batch, m, n, k, kept if exact else made)
            kernel, kept = "matmul" if shape[3] > 1 else "multiply", kept if exact else made
        elements = sum([size(term) for term in terms]) + size(kept)
        seconds = library_seconds(*shape, elements, self._job.dtype)
        self._reports.append(StepReport(*shape, f"{self._job.library}.{kernel}", 0, seconds))
        return function, kept

    def _product(
        self,
        left: _Labels,
        right: _Labels,
        batch: list[int],
        m: list[int],
        n: list[int],
        k: list[int],
        kept: _Labels,
    ) -> Callable[[Array, Array], Array]:
        lead = [batch] if batch else []
        first = _chain(self._gather(left, [*lead, m, k]))
        second = _chain(self._gather(right, [*lead, k, n]))
        made = batch + m + n
        finish: list[_Unary] = []
        if len(batch) > 1 or len(m) != 1 or len(n) != 1:
            finish.append(methodcaller("reshape", self._network.shape(made)))
        last = _chain(finish + self._permutation(made, kept))
        multiply = self._library.matmul if self._network.size(k) > 1 else self._library.multiply
        return lambda a, b: last(multiply(first(a), second(b)))

    def _gather(self, term: _Labels, groups: Sequence[_Labels]) -> list[_Unary]:
        """The calls that give an array labelled `term` one axis per group, and sum the rest."""
        calls: list[_Unary] = []
        wanted = [c for group in groups for c in group]
        labels = list(dict.fromkeys(term))
        if len(labels) < len(term):
            calls.append(self._library.viewer(term, labels))
        rest = [c for c in labels if c not in wanted]
        if rest:
            axes = tuple([labels.index(c) for c in rest])
            calls.append(methodcaller("sum", axes, dtype=self._dtype, keepdims=True))
        calls += self._permutation(labels, wanted + rest)
        if rest or any(len(group) != 1 for group in groups):
            calls.append(methodcaller("reshape", tuple(map(self._network.size, groups))))
        return calls

    def _spread(self, term: _Labels, kept: _Labels) -> list[_Unary]:
        """The calls that make an array labelled `term` broadcast against one labelled `kept`."""
        calls = self._gather(term, [[c] for c in kept if c in term])
        index = [slice(None) if c in term else None for c in kept]
        while index and index[0] is None:
            del index[0]
        return [*calls, itemgetter(tuple(index))] if None in index else calls

    def _permutation(self, labels: list[int], wanted: _Labels) -> list[_Unary]:
        if labels == list(wanted):
            return []
        order, permute = [labels.index(c) for c in wanted], self._library.permute
        return [lambda array: permute(array, order)]

    def _fresh(self, view: _Unary, array: Array) -> Array:
        flat = view(array)
        copy = self._library.empty(flat.shape, (1,), self._dtype, self._job.device)
        self._library.assign(copy, flat)
        return copy.reshape(self._network.result_shape)


def _chain(calls: list[_Unary]) -> _Unary:
    if len(calls) == 1:
        return calls[0]

    def run(array: Array) -> Array:
        for call in calls:
            array = call(array)
        return array

    return run


compile_job = ArrayRunner
