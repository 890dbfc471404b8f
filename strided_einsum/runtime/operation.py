"""Puts a run together, fits it in memory, and deals with empty extents and progress."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, Protocol, TypeVar

from strided_einsum_kernels.native import Held
from strided_einsum_kernels.semirings import zero

from ..arrays import library
from ..backends import choice
from ..backends.array import Interpreter
from ..ir.axes import c_strides
from ..ir.binding import Array, Binding, Prepared, Runner, StepReport, Target
from ..ir.dtypes import ITEM_BYTES
from ..ir.graph import Graph
from ..ir.tree import Blocks
from ..model.machine import SURELY_FREE_BYTES, free_bytes
from ..passes.fitting import narrowed
from ..search.settings import PathOptions
from ..system import progress
from .body import Engine
from .scaled import Scaled
from .slice_loop import Sliced

#: A run predicted to take longer gets a progress bar, and a shorter one needs little memory.
_LONG_SECONDS, _SHORT_SECONDS = 1.0, 1e-4
#: The share of free memory that a workspace may fill.
_USABLE = 0.9
_MOST_DERIVED = 64
_Derived = TypeVar("_Derived")


class Settings(Protocol):
    """The options of a call that say how its graph runs."""

    @property
    def engine(self) -> str: ...
    @property
    def strip_exponent(self) -> bool: ...
    @property
    def devices(self) -> tuple[str, ...]: ...
    @property
    def path(self) -> PathOptions: ...


class Operation:
    """`graph` on the backend that suits it, in slices if there are `blocks`.

    Each output must be a sum over its lacking labels of one product, as an einsum and its gradients
    are: the slices add up to it, and an extent of 0 makes it zero. With `strip_exponent`, inputs
    may be `Scaled` values, and outputs are new ones in the graph's dtype.
    """

    def __init__(
        self,
        graph: Graph,
        target: Target,
        options: Settings,
        blocks: Blocks = (),
        checkpoint: str | None = None,
    ) -> None:
        self.graph, self.target, self.options, self.blocks = graph, target, options, blocks
        self.engine = Engine(target, options.engine, options.strip_exponent)
        self._checkpoint = checkpoint
        self._limit = options.path.usable_bytes
        self._derived: dict[Hashable, Any] = {}
        #: What autograd has derived for each set of inputs that want gradients.
        self.trainings: dict[tuple[int, ...], Any] = {}

    @cached_property
    def interpreter(self) -> Interpreter:
        return Interpreter(self.graph, self.target)

    @cached_property
    def output_labels(self) -> tuple[tuple[int, ...], ...]:
        return tuple([self.graph.labels_of(output.value) for output in self.graph.outputs])

    @cached_property
    def _prepared(self) -> Prepared:
        if not self.blocks:
            return self.engine.prepare(self.graph)
        devices, shows = self.options.devices, self.options.path.progress
        return Sliced(self.graph, self.engine, self.blocks, devices, shows, self._checkpoint)

    def derive(self, key: Hashable, build: Callable[[], _Derived]) -> _Derived:
        """Something built from this operation on first use, and dropped with it."""
        if (found := self._derived.get(key)) is None:
            if len(self._derived) >= _MOST_DERIVED:
                self._derived.clear()
            found = self._derived[key] = build()
        return found

    def like(self, graph: Graph, blocks: Blocks | None = None) -> Operation:
        """Another graph on the same labels, to be run in the same way, but with no checkpoint."""
        blocks = self.blocks if blocks is None else blocks
        checkpoint = self._checkpoint if graph is self.graph else None
        return Operation(graph, self.target, self.options, blocks, checkpoint)

    def bind(self, binding: Held[Binding]) -> Held[Runner]:
        """This compiles."""
        sizes: Sequence[int] = binding[0]
        if 0 in sizes:
            return self.fit(binding)[1]
        runner = choice.bind(self._prepared, binding)
        if self._limit is None:
            seconds: float = runner.predicted_seconds
            if seconds < _SHORT_SECONDS:
                return runner
            if seconds <= _LONG_SECONDS and runner.workspace_bytes <= SURELY_FREE_BYTES:
                return runner
        return self.fit(binding, runner)[1]

    def fit(self, binding: Binding, runner: Runner | None = None) -> tuple[Blocks, Runner]:
        """A runner, and its blocks. They are cut further if it would need too much memory.

        The search for a tree can only estimate what a backend takes, and knows no backward pass.
        """
        if 0 in binding[0]:
            return (), _Zeros(self.graph, self.engine, binding)
        blocks, runner = self.blocks, runner or self._prepared.bind(binding)
        if self._limit is None and runner.predicted_seconds < _SHORT_SECONDS:
            return blocks, runner
        limit = self._room(runner.workspace_bytes, binding)
        while (needed := runner.workspace_bytes) > limit:
            finer = narrowed(self.graph, binding.sizes, blocks, limit / needed)
            leaner = self.like(self.graph, finer)._prepared.bind(binding)
            if leaner.workspace_bytes > max(limit, 0.95 * needed):
                break  # what is left is the kernels' fixed scratch
            blocks, runner = finer, leaner
        if runner.predicted_seconds > _LONG_SECONDS and not blocks:
            return blocks, _Watched(runner, self.options.path.progress)
        return blocks, runner

    def _room(self, needed: int, binding: Binding) -> float:
        """The most bytes that a workspace may take."""
        limit, graph = self._limit or math.inf, self.graph
        if min(needed, limit) > SURELY_FREE_BYTES and (free := free_bytes(self.target.device)):
            elements = sum(map(math.prod, graph.output_shapes(binding.sizes)))
            free -= elements * ITEM_BYTES.get(graph.dtype, 16)
            limit = min(limit, max(_USABLE * free, SURELY_FREE_BYTES))
        return limit


class _Watched:
    """Runs `runner` under a bar that follows its predicted time."""

    def __init__(self, runner: Runner, shows: bool | None) -> None:
        self._runner, self._shows = runner, shows
        self.output_strides, self.report = runner.output_strides, runner.report
        self.workspace_bytes, self.table_bytes = runner.workspace_bytes, runner.table_bytes
        self.predicted_seconds = runner.predicted_seconds

    def __call__(
        self, inputs: Sequence[Array], outputs: Sequence[Array] | None = None, beta: Any = None
    ) -> Sequence[Array]:
        with progress.watching("contracting", self.predicted_seconds, self._shows):
            return self._runner(inputs, outputs, beta)


class _Zeros:
    """The runner where an extent is 0: each output is empty, or an empty sum."""

    workspace_bytes = table_bytes = 0
    predicted_seconds = 0.0

    def __init__(self, graph: Graph, engine: Engine, binding: Binding) -> None:
        self._graph, self._engine = graph, engine
        self._shapes = graph.output_shapes(binding.sizes)
        given = zip(binding.output_strides, self._shapes)
        self.output_strides = [strides or c_strides(shape) for strides, shape in given]

    def __call__(
        self, inputs: Sequence[Array], outputs: Sequence[Array] | None = None, beta: Any = None
    ) -> Sequence[Array]:
        graph, (target, _, strips) = self._graph, self._engine
        lib, results = library(target.library), []
        for i, output in enumerate(graph.outputs):
            dtype = lib.as_dtype(graph.dtype if strips else output.dtype)
            new = self._shapes[i], self.output_strides[i], dtype, target.device
            results.append(lib.empty(*new) if outputs is None else outputs[i])
            if not output.accumulates:
                lib.assign(results[i], zero(graph.semiring, output.dtype))
            elif beta is not None:
                lib.scale(results[i], beta)
        return list(map(Scaled, results)) if strips else results

    def report(self) -> list[StepReport]:
        return []
