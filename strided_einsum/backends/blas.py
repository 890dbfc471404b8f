"""Leaves large products to the library's GEMM, where that is faster than our kernel."""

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
#: A GPU vendor's GEMM over our general kernel, and the time of torch's calls around it.
_VENDOR_GAIN, _VENDOR_CALL_SECONDS = 2.0, 40e-6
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
    """Whether a graph on the CPU is worth asking `bind` about."""
    return graph.dtype in _DTYPES and gain(target.library) > 1 and is_products(graph, target)


def is_products(graph: Graph, target: Target) -> bool:
    """Whether the graph is all products in one dtype, with no limit on memory."""
    dtypes = {x.dtype for x in graph.inputs} | {x.dtype for x in graph.outputs}
    return (
        target.spare_bytes == math.inf
        and graph.semiring == "sum-product"
        and dtypes == {graph.dtype}
        and not any([x.accumulates for x in graph.outputs])
        and all([len(x.reads) == 2 and not x.adds for x in graph.nodes])
        and not any([read.conjugated for x in graph.nodes for read in x.reads])
    )


def bind(
    interpreter: Interpreter, binding: Binding, ours: Callable[[Binding], Runner]
) -> Runner | None:
    """The graph on the library's operations, if they are predicted to finish first."""
    name, threads, dtype = interpreter.library.NAME, binding.threads, interpreter.graph.dtype
    if threads != threads_for(name):  # the BLAS would not keep to them
        return None
    rate, (steps, copied) = multiplications_per_second(dtype), _work(interpreter, binding)
    mine, theirs = 0.0, copied * _COPY_SECONDS
    for batch, side, multiplications, elements in steps:
        own = gain(name) if side >= _LEAST_SIDE and batch == 1 else _THIN_GAIN
        moved = elements * ITEM_BYTES[dtype]
        mine += step_seconds(multiplications, moved, rate, threads)
        theirs += step_seconds(multiplications, moved, rate * own, threads)
    if theirs >= (mine if theirs < _PROMPT_SECONDS else mine / _MUCH_FASTER):
        return None
    runner = Interpreted(interpreter, binding, theirs, False)
    return _OnBlas(runner, binding, ours, name == "torch")


def bind_on_gpu(
    interpreter: Interpreter, binding: Binding, general: Runner, rates: tuple[float, float]
) -> Runner:
    """torch's copies and the vendor's GEMM if they finish before `general` does, and else that.

    `rates` are the multiplications and the elements that the general kernel takes in a second.
    """
    steps, copied = _work(interpreter, binding)
    theirs = 2 * copied / rates[1]
    for _, side, multiplications, elements in steps:
        own = _VENDOR_GAIN if side >= _LEAST_SIDE else _THIN_GAIN
        theirs += _VENDOR_CALL_SECONDS + max(multiplications / rates[0] / own, elements / rates[1])
    if theirs >= general.predicted_seconds:
        return general
    return _OnBlas(Interpreted(interpreter, binding, theirs, False), binding, lambda _: general)


def _work(interpreter: Interpreter, binding: Binding) -> tuple[list[tuple[int, ...]], int]:
    """Each node's batch, least side, multiplications and elements; and the elements copied."""
    graph, (sizes, strides, layouts, _) = interpreter.graph, binding
    steps, copied = list[tuple[int, ...]](), 0
    for estimate in interpreter.estimates:
        batch, m, n, k, alone = [_size(group, sizes) for group in estimate.groups]
        elements = batch * (k * (m + n) * alone + m * n)
        steps.append((batch, min(m, n, k), batch * m * n * k, elements))
        copied += elements * estimate.copies
    terms = [x.labels for x in graph.inputs] + [graph.labels_of(x.value) for x in graph.outputs]
    for term, given in zip(terms, (*strides, *layouts)):
        if given not in (None, c_strides([sizes[c] for c in term])):
            copied += _size(term, sizes)
    return steps, copied


class _OnBlas:
    """A `Runner`. Ours takes over for given outputs, and where torch's threads must not run."""

    def __init__(
        self,
        theirs: Runner,
        binding: Binding,
        ours: Callable[[Binding], Runner],
        on_torch_threads: bool = False,
    ) -> None:
        self._theirs, self._binding, self._bind = theirs, binding, ours
        self._on_torch_threads = on_torch_threads
        self.predicted_seconds, self.table_bytes = theirs.predicted_seconds, 0

    @cached_property
    def _ours(self) -> Runner:
        strides = tuple(self._theirs.output_strides)
        return self._bind(self._binding._replace(output_strides=strides))

    def __call__(
        self, inputs: Sequence[Array], outputs: Sequence[Array] | None = None, beta: Any = None
    ) -> Sequence[Array]:
        if outputs is not None or (self._on_torch_threads and not _may_run(self._binding.threads)):
            return self._ours(inputs, outputs, beta)
        # To autograd a reshaped product would be a view, which limits its later use.
        return [x if type(x) is np.ndarray else x.detach() for x in self._theirs(inputs)]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)


def _may_run(threads: int) -> bool:
    """Whether torch would use so many threads. In a forked child they would hang."""
    is_same = sys.modules["torch"].get_num_threads() == threads
    return bool(is_same and (threads == 1 or not _is_fork(os.getpid())))


@cache
def _is_fork(process: int) -> bool:
    return sys.platform == "linux" and was_forked()


def _size(labels: Sequence[int], sizes: Sequence[int]) -> int:
    return math.prod([sizes[c] for c in labels])
