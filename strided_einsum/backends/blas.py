"""Leaves large plain products to the library's BLAS, where that is faster than our kernel."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
from strided_einsum_kernels.cpu.host import host
from strided_einsum_kernels.cpu.teams import was_forked

from ..ir.axes import c_strides
from ..ir.binding import Array, Binding, Runner, Target
from ..ir.dtypes import ITEM_BYTES
from ..ir.graph import Graph
from ..model.cpu import multiplications_per_second, step_seconds
from ..system.threads import threads_for
from .array.interpreter import Interpreted, Interpreter

#: With fewer multiplications, the library's own calls take what its GEMM saves.
LEAST_MULTIPLICATIONS = 3e7
#: A BLAS's rate over ours. MKL's is measured on Skylake; on Sapphire Rapids it is 1.04.
#: Accelerate's is assumed: it runs on a matrix unit that our kernels cannot reach.
_MKL_GAIN, _ACCELERATE_GAIN = 1.2, 2.0
#: With fewer rows, columns or terms, and in a batch, a BLAS has this share of our rate.
_LEAST_SIDE, _THIN_GAIN = 128, 0.5
#: The library's transposing copy of one element.
_COPY_SECONDS = 1e-9
#: Ctrl-C cannot end a call of a BLAS, so a longer one must be much faster.
_PROMPT_SECONDS, _MUCH_FASTER = 0.1, 1.5
_SKYLAKES = "skylake-avx512", "cascadelake", "cooperlake"
_DTYPES = "float32", "float64", "complex64", "complex128"


@cache
def gain(library: str) -> float:
    """How many times faster than ours the large GEMM of "numpy" or "torch" is, or 1."""
    if library == "numpy":
        name = np.show_config("dicts")["Build Dependencies"]["blas"]["name"]
        return _ACCELERATE_GAIN if name == "accelerate" and _is_apple_arm() else 1.0
    if _is_apple_arm():
        return _ACCELERATE_GAIN
    has_mkl = sys.modules["torch"].backends.mkl.is_available()
    return _MKL_GAIN if has_mkl and host().cpu in _SKYLAKES else 1.0


def _is_apple_arm() -> bool:
    return host().triple.startswith("arm64-apple")


def may_suit(graph: Graph, target: Target) -> bool:
    """Whether the graph is all products in one of a BLAS's dtypes, with no limit on memory."""
    if graph.dtype not in _DTYPES or target.spare_bytes < math.inf:
        return False
    dtypes = {x.dtype for x in graph.inputs} | {x.dtype for x in graph.outputs}
    return (
        gain(target.library) > 1
        and dtypes == {graph.dtype}
        and not any([x.accumulates for x in graph.outputs])
        and all([len(x.reads) == 2 and not x.adds for x in graph.nodes])
        and not any([read.conjugated for x in graph.nodes for read in x.reads])
    )


def bind(
    interpreter: Interpreter, binding: Binding, ours: Callable[[Binding], Runner]
) -> Runner | None:
    """The graph on the library's operations, if they are predicted to finish first."""
    graph, name, (sizes, strides, layouts, threads) = (
        interpreter.graph,
        interpreter.library.NAME,
        binding,
    )
    if threads != threads_for(name):  # the BLAS would not keep to them
        return None
    rate, mine, theirs = multiplications_per_second(graph.dtype), 0.0, 0.0
    for estimate in interpreter.estimates:
        batch, m, n, k, alone = [_size(group, sizes) for group in estimate.groups]
        multiplications, elements = batch * m * n * k, batch * (k * (m + n) * alone + m * n)
        own = gain(name) if min(m, n, k) >= _LEAST_SIDE and batch == 1 else _THIN_GAIN
        moved = elements * ITEM_BYTES[graph.dtype]
        mine += step_seconds(multiplications, moved, rate, threads)
        theirs += step_seconds(multiplications, moved, rate * own, threads)
        theirs += elements * _COPY_SECONDS * estimate.copies
    terms = [x.labels for x in graph.inputs] + [graph.labels_of(x.value) for x in graph.outputs]
    for term, given in zip(terms, (*strides, *layouts)):
        if given not in (None, c_strides([sizes[c] for c in term])):
            theirs += _size(term, sizes) * _COPY_SECONDS
    if theirs >= (mine if theirs < _PROMPT_SECONDS else mine / _MUCH_FASTER):
        return None
    runner = Interpreted(interpreter, binding, theirs, False)
    return _OnBlas(runner, name, binding, ours)


class _OnBlas:
    """A `Runner`. Ours takes over for given outputs, and where torch's threads must not run."""

    def __init__(
        self, theirs: Runner, library: str, binding: Binding, ours: Callable[[Binding], Runner]
    ) -> None:
        self._theirs, self._binding, self._bind = theirs, binding, ours
        self._torch = sys.modules["torch"] if library == "torch" else None
        self.predicted_seconds, self.table_bytes = theirs.predicted_seconds, 0

    @cached_property
    def _ours(self) -> Runner:
        strides = tuple(self._theirs.output_strides)
        return self._bind(self._binding._replace(output_strides=strides))

    def __call__(
        self, inputs: Sequence[Array], outputs: Sequence[Array] | None = None, beta: Any = None
    ) -> Sequence[Array]:
        torch, threads = self._torch, self._binding.threads
        if outputs is None and not torch:
            return self._theirs(inputs)
        if outputs is None and torch and torch.get_num_threads() == threads:
            if threads == 1 or not _is_fork(os.getpid()):
                # To autograd a reshaped product would be a view, which limits its later use.
                return [x.detach() for x in self._theirs(inputs)]
        return self._ours(inputs, outputs, beta)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)


@cache
def _is_fork(process: int) -> bool:
    return sys.platform == "linux" and was_forked()


def _size(labels: Sequence[int], sizes: Sequence[int]) -> int:
    return math.prod([sizes[c] for c in labels])
