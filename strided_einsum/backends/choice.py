"""Chooses the backend for a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from math import prod
from typing import Any

from strided_einsum_kernels.loading import load
from strided_einsum_kernels.native import Held, Object

from ..ir.binding import Array, Binding, Prepared, Runner, Target
from ..ir.dtypes import ITEM_BYTES
from ..ir.graph import Graph
from . import blas, cpu
from .array.interpreter import Estimate, Interpreted, Interpreter
from .casts import with_casts
from .cpu.runner import BRIEF_SECONDS, CpuPrepared, CpuRunner

#: One node that the library is predicted to finish in this time is not worth planning.
_SMALL_SECONDS = 20e-6
#: No library does more multiplications in that time.
_SMALL_MULTIPLICATIONS = 1 << 20
#: From this time on, it pays to look whether a pair's operands are one array.
_GRAM_SECONDS = 100e-6
#: A GPU copies or sums so many elements in less time than the host takes to launch our kernels.
_SHORT_COPY, _SHORT_SUM = 1 << 20, 1 << 24
#: More launches than so many nodes take are quicker as one graph of the driver's.
_GENERAL_NODES = 12

_CPU_PREPARED: Object = CpuPrepared
_CPU_RUNNER: Object = CpuRunner
_Interpreted: Object = Interpreted
_bind_blas: Object = blas.bind


def backend_name(device: str, dtype: str, engine: str) -> str:
    """The package in `backends` that runs all but small graphs: "cpu", "gpu" or "array"."""
    if engine == "array" or dtype not in ITEM_BYTES:
        return "array"
    return {"cpu": "cpu", "cuda": "gpu", "xpu": "gpu"}.get(device.partition(":")[0], "array")


def prepare(graph: Graph, target: Target, engine: str) -> Prepared:
    """`graph` on the backend that suits its device and dtype, and at each binding its size."""
    name = backend_name(target.device, graph.dtype, engine)
    if name == "array":
        return Interpreter(graph, target)
    either = (_EitherOnCpu if name == "cpu" else _EitherOnGpu)(graph, target, name)
    if graph.semiring != "sum-product" and name == "cpu":
        return either.compiled
    few = _GENERAL_NODES if name == "gpu" else 1
    has_choice = len(graph.nodes) <= few or (name == "cpu" and blas.may_suit(graph, target))
    return either if engine == "auto" and has_choice else either.compiled


def bind(prepared: Held[Prepared], binding: Held[Binding]) -> Held[Runner]:
    """`prepared.bind(binding)`. In compiled code the CPU's kinds then need no interpreter."""
    if type(prepared) is _CPU_PREPARED:
        return CpuPrepared.bind(prepared, binding)  # type: ignore[arg-type]
    if type(prepared) is _EITHER_ON_CPU:
        return _EitherOnCpu.bind(prepared, binding)  # type: ignore[arg-type]
    return prepared.bind(binding)


def run(runner: Object, inputs: Object) -> Object:
    """`runner(inputs)`, in the same way."""
    if type(runner) is _CPU_RUNNER and runner.predicted_seconds < BRIEF_SECONDS:
        return CpuRunner.run(runner, inputs, None, 0)
    return runner(inputs)


class _Either:
    def __init__(self, graph: Graph, target: Target, name: str) -> None:
        self._graph, self._target, self._name = graph, target, name
        self._is_node = len(graph.nodes) == 1

    @cached_property
    def compiled(self) -> Prepared:
        backend = cpu if self._name == "cpu" else load(f"{__package__}.gpu")
        return with_casts(self._graph, self._target, backend)

    @cached_property
    def _interpreter(self) -> Interpreter:
        return Interpreter(self._graph, self._target)


class _EitherOnGpu(_Either):
    """Leaves a short copy or sum to torch, and a few small nodes to the general kernel."""

    @cached_property
    def _general(self) -> Callable[[Binding], Runner | None] | None:
        if self._target.gemm != "auto":
            return None
        if len(self._graph.inputs) == 1 or any(
            [x.dtype not in ITEM_BYTES for x in self._graph.inputs]
        ):
            return None
        return load(f"{__package__}.gpu").prepare_general(self._graph, self._target)  # type: ignore[no-any-return]

    def bind(self, binding: Binding) -> Runner:
        if len(self._graph.inputs) == 1 and _suits_torch(self._graph, binding):
            return self._interpreter.bind(binding)
        return self._general and self._general(binding) or self.compiled.bind(binding)


class _EitherOnCpu(_Either):
    """Leaves to the library one small node, and large plain products if its BLAS is faster."""

    @cached_property
    def _suits_blas(self) -> bool:
        return blas.may_suit(self._graph, self._target)

    def bind(self, binding: Held[Binding]) -> Held[Runner]:
        sizes: Sequence[int] = binding[0]
        points = prod([float(n) for n in sizes])
        if points > blas.LEAST_MULTIPLICATIONS and self._suits_blas:
            if (theirs := _bind_blas(self._interpreter, binding, self._bind_compiled)) is not None:
                return theirs  # type: ignore[no-any-return]
        if points < _SMALL_MULTIPLICATIONS and self._is_node:
            estimate: Estimate = self._interpreter.estimates[0]
            seconds, loops = estimate(sizes)
            if seconds < _SMALL_SECONDS:
                return _Interpreted(self._interpreter, binding, seconds, loops)  # type: ignore[no-any-return]
        runner, strides = bind(self.compiled, binding), [[int(s) for s in x] for x in binding[1]]
        if runner.predicted_seconds > _GRAM_SECONDS and strides[0] == strides[-1]:
            return self._maybe_gram(runner, binding)
        return runner

    def _bind_compiled(self, binding: Binding) -> Runner:
        return self.compiled.bind(binding)

    def _maybe_gram(self, runner: Runner, binding: Binding) -> Runner:
        shapes = [[binding.sizes[c] for c in x.labels] for x in self._graph.inputs]
        if self._gram and shapes[0] == shapes[1]:
            return _MaybeGram(runner, self._gram, binding)
        return runner

    @cached_property
    def _gram(self) -> Prepared | None:
        """The graph of a pair, for calls in which the two operands are one array."""
        graph = self._graph
        if (
            len(graph.inputs) != 2
            or len(graph.nodes) > 1
            or {x.dtype for x in graph.inputs} != {graph.dtype}
        ):
            return None
        reads = tuple([read._replace(value=0) for read in graph.nodes[0].reads])
        nodes = (graph.nodes[0]._replace(reads=reads),)
        return with_casts(graph._replace(nodes=nodes), self._target, cpu)


_EITHER_ON_CPU: Object = _EitherOnCpu


class _MaybeGram:
    """A `Runner` that lets the planner see an array that is passed twice."""

    def __init__(self, runner: Runner, gram: Prepared, binding: Binding) -> None:
        self._runner, self._gram = runner, gram
        self._binding = binding._replace(output_strides=tuple(runner.output_strides))
        self.output_strides, self.report = runner.output_strides, runner.report
        self.workspace_bytes, self.table_bytes = runner.workspace_bytes, runner.table_bytes
        self.predicted_seconds = runner.predicted_seconds

    @cached_property
    def _on_one(self) -> Runner:
        runner = self._gram.bind(self._binding)
        return runner if runner.workspace_bytes <= 2 * self.workspace_bytes else self._runner

    def __call__(
        self, inputs: Sequence[Array], outputs: Sequence[Array] | None = None, beta: Any = None
    ) -> Sequence[Array]:
        return (self._on_one if inputs[0] is inputs[1] else self._runner)(inputs, outputs, beta)


def _suits_torch(graph: Graph, binding: Binding) -> bool:
    """Whether torch runs the graph in one call that is short, or that moves memory in order."""
    ((_, term, _), *others), kept, _ = graph.nodes[0]
    if (
        others
        or len(graph.nodes) > 1
        or graph.semiring != "sum-product"
        or len({*term}) < len(term)
        or graph.dtype.startswith(("bool", "uint"))
    ):
        return False
    size, (given,) = prod([binding.sizes[c] for c in term]), binding.output_strides
    if len(kept) < len(term):
        return size <= _SHORT_SUM and graph.inputs[0].dtype == graph.dtype
    source, target = zip(term, binding.input_strides[0]), zip(kept, given or ())
    return size <= _SHORT_COPY or dict(source) == dict(target)
