"""Binds a graph with the compiled planner, and runs it: one native call, whatever its steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from strided_einsum_kernels.cpu import teams, variants
from strided_einsum_kernels.cpu.arithmetic import algebra_of
from strided_einsum_kernels.cpu.entry import entry
from strided_einsum_kernels.cpu.pool import MAX_THREADS
from strided_einsum_kernels.dtypes import DTYPES
from strided_einsum_kernels.native import Held, Object, Tiered, compiled

from ...ir.binding import Array, Binding, StepReport, Strides, Target
from ...ir.dtypes import ITEM_BYTES
from ...ir.graph import Graph
from ...model.cpu import multiplications_per_second
from ...system import workspace
from . import assembly, results
from .builder import Element, Setting
from .reports import reports
from .tuning import Tuning, host_tuning

_ELEMENTS = {dtype: Element(i, ITEM_BYTES[dtype]) for i, dtype in enumerate(DTYPES)}
_PARTS = {"complex64": "float32", "complex128": "float64"}
#: How many times longer than a multiply-add a term takes, if that is more than twice.
_SLOWER = {"log": 24, "max-plus": 3, "min-plus": 3, "max-product": 3}
#: A graph whose extents multiply to more is likely to run on several threads.
_SHARED_POINTS = 1e6
#: In this time a run cannot fill much memory.
BRIEF_SECONDS = 1e-3

_ADDRESSES: Object = variants.ADDRESSES
_Binding: Object = Binding
_linked: Object = variants.linked
_new: Object = tuple.__new__
_team: Object = teams.team
_workspace: Object = workspace


class CpuPrepared:
    """A graph on the CPU, for any extents and strides."""

    __slots__ = ("graph", "library", "planner", "rouse", "running", "setting", "spare_bytes")

    def __init__(self, graph: Graph, target: Target, tuning: Tuning | None = None) -> None:
        self.graph, self.library, self.spare_bytes = graph, target.library, target.spare_bytes
        tensors: Any = graph.inputs + graph.outputs
        stored = tuple([_ELEMENTS[x.dtype] for x in tensors])
        arithmetic = _arithmetic(graph.dtype, graph.semiring)
        part = _arithmetic(_PARTS.get(graph.dtype, graph.dtype), graph.semiring)[:2]
        tuning = tuning or host_tuning()
        if target.spare_bytes < math.inf:  # waves would keep more intermediates alive
            tuning = tuning._replace(wave_blocks=0)
        self.setting = Setting(tuning, *arithmetic, stored, *part)
        self.planner, on_arrays = compiled(assembly.plan), target.library == "numpy"
        makers = tuple([results.maker(target.library, x.dtype) for x in graph.outputs])
        self.rouse = teams.rouser()
        #: What a run needs beside its plan. For tensors the last gives their addresses.
        self.running = makers, entry(on_arrays), None if on_arrays else results.address_getter()

    def bind(self, binding: Held[Binding]) -> Held[CpuRunner]:
        """This compiles, as does the runner's `run`."""
        sizes, strides, layouts, most = binding
        threads = int(most)
        if threads > MAX_THREADS:
            binding = _new(_Binding, (sizes, strides, layouts, MAX_THREADS))
        if threads > 1 and math.prod([float(n) for n in sizes]) > _SHARED_POINTS:
            self.rouse()
        while True:
            planned = self.planner(self.graph, binding, self.setting, _ADDRESSES, False)
            code, missing, used, workspace_bytes, scratch, seconds, shapes, steps, _ = planned
            if (threads := int(used)) == 1 or scratch <= self.spare_bytes:
                break
            binding = _new(_Binding, (sizes, strides, layouts, threads // 2))
        if missing:
            code = _linked(code, missing)
        team = _team(self.library, seconds) if threads > 1 else 0
        own = self.running, code, team, shapes, steps, workspace_bytes, seconds, self, binding
        return _new(_CpuRunner, own)  # type: ignore[no-any-return]


@cache
def _arithmetic(dtype: str, semiring: str) -> tuple[Element, int, int, bool, float]:
    """The fields of a `Setting` from `element` to `rate`."""
    parts, rounds = 1 + dtype.startswith("complex"), dtype.startswith(("float", "complex"))
    algebra, rate = algebra_of(dtype, semiring), multiplications_per_second(dtype)
    rate /= _SLOWER.get(semiring, 1 if semiring == "sum-product" else 2)
    return _ELEMENTS[dtype], algebra, parts, rounds, rate


class CpuRunner(NamedTuple):
    """A `Runner`."""

    running: Any
    code: bytes
    team: int
    shapes: Sequence[Sequence[int]]
    output_strides: Sequence[Strides]
    workspace_bytes: int
    predicted_seconds: float
    prepared: CpuPrepared
    binding: Binding

    @property
    def table_bytes(self) -> int:
        return len(self.code)

    def __call__(
        self, inputs: Sequence[Array], outputs: Sequence[Array] | None = None, beta: Any = None
    ) -> Sequence[Array]:
        beta_at = 0
        if beta is not None:
            beta_at = (factor := np.array(beta, self.prepared.graph.dtype)).ctypes.data  # noqa: F841
        if self.predicted_seconds < BRIEF_SECONDS:
            return _RUN.run(self, inputs, outputs, beta_at)  # type: ignore[no-any-return]
        try:
            outputs = outputs or self._new_outputs()
            memory = workspace.borrow(self.workspace_bytes)
        except (MemoryError, RuntimeError):  # torch raises the second
            workspace.release()
            outputs = outputs or self._new_outputs()
            memory = workspace.borrow(self.workspace_bytes)
        self._fill(inputs, outputs, memory, beta_at)
        return outputs

    def run(self: Object, inputs: Object, outputs: Object, beta_at: int) -> Object:
        """A brief run, which needs no memory to be freed for it."""
        outputs = outputs or CpuRunner._new_outputs(self)
        CpuRunner._fill(self, inputs, outputs, _workspace.borrow(self.workspace_bytes), beta_at)
        return outputs

    def _new_outputs(self) -> Object:
        running, _, _, shapes, strides, _, _, _, _ = self
        return [results.new(x, shape, own) for x, shape, own in zip(running[0], shapes, strides)]

    def _fill(self, inputs: Object, outputs: Object, memory: Object, beta_at: int) -> None:
        """Run in the borrowed `memory`, and give that back."""
        (_, enter, address), code, team, _, _, _, _, _, _ = self
        tensors = [*inputs, *outputs]
        if address is not None:
            tensors = [address(x) for x in tensors]
        enter(code, team, memory.address, beta_at, *tensors)
        _workspace.give_back(memory)

    def report(self) -> list[StepReport]:
        own = self.prepared
        return reports(own.planner(own.graph, self.binding, own.setting, _ADDRESSES, True)[-1])


_CpuRunner: Object = CpuRunner
_RUN = Tiered(CpuRunner.run)
