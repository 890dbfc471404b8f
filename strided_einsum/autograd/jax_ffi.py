"""A graph as one custom call of XLA's, which runs our CPU kernels on XLA's buffers."""

from __future__ import annotations

import ctypes
import uuid
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
from strided_einsum_kernels.cpu import xla

from ..backends import cpu
from ..backends.casts import with_casts
from ..backends.cpu.runner import CpuRunner
from ..ir.axes import c_strides
from ..ir.binding import Binding
from ..runtime import Operation


def custom_call(
    operation: Operation, sizes: tuple[int, ...], threads: int, results: Sequence[Any]
) -> Callable[..., Any] | None:
    """The function of the operands, unless the graph has a cast that our kernels cannot make."""
    graph = operation.graph
    inputs = tuple([c_strides([sizes[c] for c in x.labels]) for x in graph.inputs])
    binding = Binding(sizes, inputs, tuple([c_strides(x.shape) for x in results]), threads)
    runner = with_casts(graph, operation.target, cpu).bind(binding)
    if not isinstance(runner, CpuRunner):
        return None
    result_bytes = [x.size * x.dtype.itemsize for x in results]
    message = xla.message(runner.code, runner.team, runner.workspace_bytes, result_bytes)
    return partial(jax.ffi.ffi_call(_target(), results), message=message)


@cache
def _target() -> str:
    """The name is this process's own, so that no other runs a stored program's addresses."""
    name, handler = f"strided_einsum_{uuid.uuid4().hex}", ctypes.c_void_p(xla.handler())
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name
