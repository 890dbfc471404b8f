"""An operation at given extents, and those that differentiating and batching it give."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from math import inf, prod
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..arrays import torch_private as private
from ..arrays.torch import cast, require_storage
from ..ir.binding import Binding, Runner, Strides
from ..ir.dtypes import ITEM_BYTES
from ..ir.graph import Graph
from ..model.machine import SURELY_FREE_BYTES, free_bytes
from ..passes.batch import batched
from ..passes.gradient import Derivative, gradient, tangent, with_tape
from ..passes.pairing import conjugating
from ..passes.tape import Stage, Tapes, stage_bounds, stages
from ..runtime import Operation
from ..runtime.scaled import Scaled

#: Moving an element takes about as long as so many multiplications.
_ELEMENT_MULTIPLICATIONS = 32
#: One more stage of a backward pass must save this much memory.
_STAGE_BYTES = 1 << 20
_MOST_KEPT = 16
_Kept = TypeVar("_Kept")
_facts = attrgetter("shape", "dtype", "device", "__class__")
_stride, _is_conj, _is_neg = Tensor.stride, Tensor.is_conj, Tensor.is_neg


class Derived(NamedTuple):
    """A `Derivative` whose graph is sized."""

    sized: Sized
    saved: tuple[int, ...]
    given: tuple[int, ...]
    found: tuple[int, ...]


class Nests(NamedTuple):
    """The labels of each node's loops, and those of each value."""

    loops: Sequence[Sequence[int]]
    values: Sequence[Sequence[int]]

    @staticmethod
    def of(graph: Graph) -> Nests:
        loops = [(*{c for x in (node, *node.reads) for c in x.labels},) for node in graph.nodes]
        return Nests(tuple(loops), tuple([x.labels for x in (*graph.inputs, *graph.nodes)]))


def work_of(nests: Nests, sizes: Sequence[int]) -> float:
    """About the multiplications that take as long as a run. This compiles."""
    loops, moved = [
        sum([prod([float(sizes[c]) for c in x]) for x in own])
        for own in (nests.loops, nests.values)
    ]
    return loops + _ELEMENT_MULTIPLICATIONS * moved


def require_inputs(operation: Operation, sizes: Sequence[int], tensors: Sequence[Tensor]) -> None:
    """A hook, or an assignment to `data`, can change a tensor between the two passes."""
    device = torch.device(operation.target.device)
    for x, own in zip(tensors, operation.graph.inputs, strict=True):
        shape, dtype = tuple([sizes[c] for c in own.labels]), getattr(torch, own.dtype)
        if x.shape != shape or x.dtype is not dtype or x.device != device:
            raise RuntimeError(
                f"a saved tensor has become {x.dtype} {tuple(x.shape)} on {x.device}, "
                f"and was {dtype} {shape} on {device}"
            )


def taping(operation: Operation, tape: tuple[int, ...]) -> Operation:
    """`operation` with the nodes in `tape` as further outputs."""
    return operation.derive(
        ("taped", tape), lambda: operation.like(with_tape(operation.graph, tape))
    )


def derivative_of(
    operation: Operation, wanted: tuple[int, ...], given: tuple[int, ...], tape: tuple[int, ...]
) -> tuple[Operation, Derivative]:
    """See `passes.gradient`."""

    def build() -> tuple[Operation, Derivative]:
        found = gradient(operation.graph, wanted, given, tape)
        return operation.like(found.graph), found

    return operation.derive(("gradient", wanted, given, tape), build)


class Sized:
    """`layouts` has the strides of the outputs, where they matter. Threads may share it.

    Under a tracer `extents` are the symbols that `sizes` are examples of, and under
    `torch.compile` the graph `emits` an operator. With `strip_exponent`, an input among `powers`
    holds `d` and stands for `10**-d`.
    """

    def __init__(
        self,
        operation: Operation,
        sizes: tuple[int, ...],
        threads: int,
        layouts: Sequence[Strides | None] = (),
        extents: Sequence[Any] = (),
        emits: bool = False,
        powers: Sequence[int] = (),
    ) -> None:
        self.operation, self.graph, self.sizes = operation, operation.graph, sizes
        self.layouts = (*layouts, *[None] * (len(self.graph.outputs) - len(layouts)))
        self.threads, self.extents, self.emits, self.powers = (
            threads,
            extents or sizes,
            emits,
            powers,
        )
        self._kept: dict[Hashable, Any] = {}

    @cached_property
    def work(self) -> float:
        return work_of(self.operation.derive("nests", lambda: Nests.of(self.graph)), self.sizes)

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The outputs for bare tensors. No gradient is recorded."""
        if private.autocasting():
            with private.autocast_off():
                return self.run(tensors)
        if True in map(private.is_zero, tensors):
            tensors = [torch.zeros_like(x) if private.is_zero(x) else x for x in tensors]
        if self.powers:
            return self._run_scaled(tensors)
        if True in map(_is_neg, tensors):
            tensors = [x.resolve_neg() for x in tensors]
        lazy = tuple(map(_is_conj, tensors))
        key = lazy, *map(_facts, tensors), *map(_stride, tensors)
        runner = self._kept.get(key) or self._keep(key, lambda: self._bind(tensors, lazy))
        if tensors[0].is_cpu:
            require_storage(tensors)
        return runner(
            [x.conj() if x.is_conj() else x for x in tensors] if True in lazy else tensors
        )

    def _bind(self, tensors: Sequence[Tensor], lazy: tuple[bool, ...] = ()) -> Runner:
        require_inputs(operation := self.operation, self.sizes, tensors)
        if True in lazy:
            flipped = lambda: self.operation.like(conjugating(self.graph, lazy))  # noqa: E731
            operation = operation.derive(lazy, flipped)
        strides = tuple(map(_stride, tensors))
        return operation.bind(Binding(self.sizes, strides, self.layouts, self.threads))

    def _run_scaled(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        arrays = [x.detach().resolve_conj().resolve_neg() for x in tensors]
        inputs: list[Any] = list(arrays)
        dtype, device = getattr(torch, self.graph.dtype), self.operation.target.device
        for i in self.powers:
            ones = Scaled(torch.ones(arrays[i].shape, dtype=dtype, device=device))
            digits = arrays[i].to(device).contiguous() if arrays[i].ndim else arrays[i].item()
            inputs[i] = ones.divided(digits)
            arrays[i] = inputs[i].array
        runner = self._keep(tuple(map(_stride, arrays)), lambda: self._bind(arrays))
        dtypes = self.operation.interpreter.dtypes
        return [cast(value.over(0), own) for value, own in zip(runner(inputs), dtypes)]

    def like(self, operation: Operation, sources: Sequence[int] = (), layouts: Any = ()) -> Sized:
        """Another operation at these extents, whose first inputs are our values `sources`."""
        powers = [i for i, value in enumerate(sources) if value in self.powers]
        return Sized(operation, self.sizes, self.threads, layouts, self.extents, self.emits, powers)

    def kept_like(self, operation: Operation) -> Sized:
        return self._keep(operation, lambda: self.like(operation))

    def taped(self, wanted: tuple[int, ...]) -> tuple[Sized, tuple[int, ...]]:
        """The forward pass for the gradients of `wanted`, and the nodes that it returns too."""
        if len(self.graph.nodes) == 1 or self.powers or self.operation.blocks:
            return self, ()
        return self._keep(("tape", wanted), lambda: self._taped(wanted)) or (self, ())

    def _taped(self, wanted: tuple[int, ...]) -> tuple[Sized, tuple[int, ...]] | tuple[()]:
        operation, graph = self.operation, self.graph
        tape, _ = operation.derive(("tapes", wanted), lambda: Tapes.of(graph, wanted))(self.sizes)
        # A backward pass holds the tape and as much again. Without one, it can be sliced.
        needed, limit = 2 * self._bytes(graph, tape), operation.options.path.usable_bytes
        if needed > SURELY_FREE_BYTES and limit is None:
            limit = free_bytes(operation.target.device)
        if not tape or needed > (limit or inf) / (
            1 if operation.options.path.max_bytes is None else 2
        ):
            return ()
        return self.like(taping(operation, tape), (), self.layouts), tape

    def gradient(
        self,
        wanted: tuple[int, ...],
        given: tuple[int, ...],
        tape: tuple[int, ...],
        layout: Callable[[int], Strides | None],
    ) -> Derived:
        """See `passes.gradient`. The gradient of an input gets the strides `layout(input)`."""
        key = "gradient", wanted, given, tape
        return self._derived(key, lambda: derivative_of(self.operation, *key[1:]), layout)

    def tangent(self, varied: tuple[int, ...]) -> Derived:
        def build() -> tuple[Operation, Derivative]:
            return self.operation.like((found := tangent(self.graph, varied)).graph), found

        key = "tangent", varied
        return self._derived(key, lambda: self.operation.derive(key, build), lambda _: None)

    def _derived(
        self,
        key: Hashable,
        unsized: Callable[[], tuple[Operation, Derivative]],
        layout: Callable[[int], Any],
    ) -> Derived:
        def build() -> Derived:
            operation, (_, saved, given, found) = unsized()
            return Derived(
                self.like(operation, saved, list(map(layout, found))), saved, given, found
            )

        return self._kept.get(key) or self._keep(key, build)

    def batched(self, axes: tuple[int | None, ...], size: int) -> Sized:
        """The graph for inputs that have a batch of `size` at `axes`. Its label is the last."""
        operation, label = self.operation, len(self.sizes)
        each = operation.derive(
            ("batch", axes), lambda: operation.like(batched(self.graph, axes, label))
        )
        sizes, threads = (*self.sizes, size), self.threads
        return self._keep((axes, size), lambda: Sized(each, sizes, threads, powers=self.powers))

    def stages(self, tape: Sequence[int]) -> list[tuple[Sized, Stage]]:
        """The graph in pieces between which the inputs `tape` die, or none if that saves little."""

        def build() -> list[tuple[Sized, Stage]]:
            graph, operation = self.graph, self.operation
            slack = _STAGE_BYTES / ITEM_BYTES[graph.dtype]
            small = self._bytes(graph, tape) < _STAGE_BYTES
            bounds = () if small else stage_bounds(graph, self.sizes, {*tape}, slack)
            layouts = {x.value: own for x, own in zip(graph.outputs, self.layouts)}
            pieces = operation.derive(
                bounds, lambda: [(operation.like(x.graph), x) for x in stages(graph, bounds)]
            )
            return [(self.like(own, (), [*map(layouts.get, x.outputs)]), x) for own, x in pieces]

        return self._keep("stages", build)

    def _bytes(self, graph: Graph, values: Sequence[int]) -> int:
        elements = sum([prod([self.sizes[c] for c in graph.labels_of(i)]) for i in values])
        return elements * ITEM_BYTES.get(graph.dtype, 16)

    def _keep(self, key: Hashable, build: Callable[[], _Kept]) -> _Kept:
        if (found := self._kept.get(key)) is None:
            if len(self._kept) >= _MOST_KEPT:
                self._kept.clear()
            found = self._kept[key] = build()
        return found
