"""Leaves large plain products to the library's BLAS, where that is faster than our kernel."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from functools import cache

import numpy as np
from strided_einsum_kernels.cpu.host import host

from ..ir.axes import c_strides
from ..ir.binding import Binding, Runner, Target
from ..ir.dtypes import ITEM_BYTES
from ..ir.graph import Graph
from ..model.cpu import multiplications_per_second, step_seconds
from ..system.threads import threads_for
from .array.interpreter import Interpreted, Interpreter

#: With fewer multiplications, the library's own calls take what its GEMM saves.
LEAST_MULTIPLICATIONS = 3e7
#: A BLAS's rate over ours. MKL's is measured on Intel's AVX-512. Accelerate's is assumed: it runs
#: on a matrix unit that our kernels cannot reach.
_MKL_GAIN, _ACCELERATE_GAIN = 1.2, 2.0
#: With fewer rows, columns or terms, and in a batch, a BLAS has this share of our rate.
_LEAST_SIDE, _THIN_GAIN = 128, 0.5
#: The library's transposing copy of one element.
_COPY_SECONDS = 1e-9
#: Ctrl-C cannot end a call of a BLAS, so a longer one must be much faster.
_PROMPT_SECONDS, _MUCH_FASTER = 0.1, 1.5
_DTYPES = "float32", "float64", "complex64", "complex128"


@cache
def gain(library: str) -> float:
    """How many times faster than ours the large GEMM of "numpy" or "torch" is, or 1."""
    if library == "numpy":
        name = np.show_config("dicts")["Build Dependencies"]["blas"]["name"]
        return _ACCELERATE_GAIN if name == "accelerate" and _is_apple_arm() else 1.0
    if _is_apple_arm():
        return _ACCELERATE_GAIN
    is_intel = "+avx512f" in host().features and not host().cpu.startswith("znver")
    return _MKL_GAIN if is_intel and sys.modules["torch"].backends.mkl.is_available() else 1.0


def _is_apple_arm() -> bool:
    return host().triple.startswith("arm64-apple")


def may_suit(graph: Graph, target: Target) -> bool:
    """Whether the graph is all products in one of a BLAS's dtypes, with no limit on memory."""
    if graph.dtype not in _DTYPES or target.gemm == "triton" or target.spare_bytes < math.inf:
        return False
    dtypes = {x.dtype for x in graph.inputs} | {x.dtype for x in graph.outputs}
    return (
        gain(target.library) > 1
        and dtypes == {graph.dtype}
        and not any([x.accumulates for x in graph.outputs])
        and all([len(x.reads) == 2 and not x.adds for x in graph.nodes])
        and not any([read.conjugated for x in graph.nodes for read in x.reads])
    )


def bind(interpreter: Interpreter, binding: Binding) -> Runner | None:
    """The graph on the library's operations, if they are predicted to finish first."""
    graph, name, (sizes, strides, layouts, threads) = (
        interpreter.graph,
        interpreter.library.NAME,
        binding,
    )
    if threads != threads_for(name):  # the BLAS would not keep to them
        return None
    rate, ours, theirs = multiplications_per_second(graph.dtype), 0.0, 0.0
    for estimate in interpreter.estimates:
        batch, m, n, k, alone = [_size(group, sizes) for group in estimate.groups]
        multiplications, elements = batch * m * n * k, batch * (k * (m + n) * alone + m * n)
        own = gain(name) if min(m, n, k) >= _LEAST_SIDE and batch == 1 else _THIN_GAIN
        moved = elements * ITEM_BYTES[graph.dtype]
        ours += step_seconds(multiplications, moved, rate, threads)
        theirs += step_seconds(multiplications, moved, rate * own, threads)
        theirs += elements * _COPY_SECONDS * estimate.copies
    terms = [x.labels for x in graph.inputs] + [graph.labels_of(x.value) for x in graph.outputs]
    for term, given in zip(terms, (*strides, *layouts)):
        if given not in (None, c_strides([sizes[c] for c in term])):
            theirs += _size(term, sizes) * _COPY_SECONDS
    if theirs >= (ours if theirs < _PROMPT_SECONDS else ours / _MUCH_FASTER):
        return None
    return Interpreted(interpreter, binding, theirs, False)


def _size(labels: Sequence[int], sizes: Sequence[int]) -> int:
    return math.prod([sizes[c] for c in labels])
