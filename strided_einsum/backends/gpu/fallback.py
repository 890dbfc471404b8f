"""What runs when a kernel cannot: a plan without its tile, or else torch's own operations.

This module imports no Triton, which may be missing.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from strided_einsum_kernels.loading import load

from ...ir.binding import Array, Binding, Runner, Target
from ...ir.graph import Graph
from ...model.gpu.gemm import require_dtype
from ...model.gpu.hardware import Gpu
from ..array import Interpreter
from .errors import KernelError, describe

_OLDEST_TRITON = (3, 6)
#: After so many tiles that did not fit, the fault is not theirs.
_MOST_UNFIT = 6
#: The architectures on which the test suite has run. Any other checks each kernel once.
TRIED = {"sm_90"}


@cache
def warn(cause: str, device: str, others: str = "torch's own operations") -> None:
    message = f"strided_einsum: {cause}, so {others} run on {device}, more slowly"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@cache
def _why_not_triton(device: str) -> str | None:
    try:
        version = load("triton").__version__
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
            return f"Triton {version} is older than 3.6"
        # This starts Triton's driver, which takes a C compiler.
        load(f"{__package__}.streams").streams(load("torch").device(device))
    except Exception as error:
        return f"Triton cannot be used ({describe(error)})"
    return None


class Guarded:
    """A `Prepared` graph whose runners survive a `KernelError`.

    Every binding starts from the whole set of tiles, so no call's bits depend on earlier calls.
    """

    def __init__(self, graph: Graph, target: Target, gpu: Gpu) -> None:
        for dtype in {
            graph.dtype,
            *[x.dtype for x in graph.inputs],
            *[x[1] for x in graph.outputs],
        }:
            require_dtype(gpu, dtype)
        self.graph, self.target, self.gpu = graph, target, gpu
        self._obstacle = _why_not_triton(target.device)
        self.is_tried = gpu.arch in TRIED or target.device == "cpu"

    @cached_property
    def interpreter(self) -> Interpreter:
        return Interpreter(self.graph, self.target)

    @cached_property
    def _general(self) -> Any:
        return load(f"{__package__}.general").General(self.graph, self.target, self.gpu)

    def bind_general(self, binding: Binding) -> Any:
        runner = None if self._obstacle else self._general.bind(binding)
        return runner and _Guard(self, binding, runner, None)

    def bind(self, binding: Binding, unfit: frozenset[Any] = frozenset()) -> Any:
        if self._obstacle:
            return self.on_torch(binding, self._obstacle)
        gpu = replace(self.gpu, unfit=unfit) if unfit else self.gpu
        runner = load(f"{__package__}.planner").bind(self.graph, self.target, gpu, binding)
        return _Guard(self, binding, runner, unfit)

    def on_torch(self, binding: Binding, cause: str) -> Runner:
        warn(cause, self.target.device)
        return self.interpreter.bind(binding)


class _Guard:
    """A `Runner` that gives way to the next best at the first call that cannot get its kernels.

    `unfit` has the tiles that have failed, and is None for a runner on the `general` kernel.
    """

    def __init__(self, guarded: Guarded, binding: Binding, runner: Any, unfit: Any) -> None:
        self._guarded, self._binding, self._runner, self._unfit = guarded, binding, runner, unfit
        self._is_trusted = guarded.is_tried
        self.is_quick_to_plan = unfit is None and guarded.is_tried
        self.predicted_seconds, self.table_bytes = runner.predicted_seconds, runner.table_bytes

    def __call__(
        self, inputs: Sequence[Array], outputs: Sequence[Array] | None = None, beta: Any = None
    ) -> Sequence[Array]:
        runner, guarded = self._runner, self._guarded
        try:
            if not self._is_trusted:
                trial = load(f"{__package__}.trial").trial
                self._is_trusted = trial(runner, guarded.interpreter, self._binding, beta)
            return runner(inputs, outputs, beta)  # type: ignore[no-any-return]
        except KernelError as error:
            # The caller has been told the layout of the outputs.
            binding = self._binding._replace(output_strides=tuple(runner.output_strides))
            if self._unfit is None:
                warn(str(error), guarded.target.device, "other kernels")
                runner = guarded.bind(binding)
            elif error.blocks in (None, *self._unfit) or len(self._unfit) >= _MOST_UNFIT:
                runner = guarded.on_torch(binding, str(error))
            else:
                runner = guarded.bind(binding, self._unfit | {error.blocks})
        self._runner, self._is_trusted = runner, True
        return runner(inputs, outputs, beta)  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)
