"""Runs graphs on AMD, Intel and NVIDIA GPUs, with Triton kernels."""

from __future__ import annotations

from collections.abc import Callable

from strided_einsum_kernels.dtypes import kind

from ...ir.binding import Binding, Prepared, Runner, Target
from ...ir.dtypes import HALVES, ITEM_BYTES
from ...ir.graph import Graph
from ...model.gpu.hardware import find_gpu
from .fallback import Guarded

__all__ = ["can_convert", "prepare", "prepare_general"]


def can_convert(source: str, target: str) -> bool:
    """Whether the kernels read `source` as `target`: not as a lower kind, or as half precision."""
    return target not in HALVES and kind(source) <= kind(target)


def prepare(graph: Graph, target: Target) -> Prepared:
    return Guarded(graph, target, find_gpu(target.device))


def prepare_general(graph: Graph, target: Target) -> Callable[[Binding], Runner | None] | None:
    """What binds `graph` to the `general` kernel, where that suits its extents."""
    if not all([x.dtype == graph.dtype or can_convert(x.dtype, graph.dtype) for x in graph.inputs]):
        return None
    narrow = {x.dtype for x in graph.inputs if ITEM_BYTES[x.dtype] < 4} - {graph.dtype}
    if narrow and graph.dtype.startswith(("float", "complex")):
        return None  # Triton 3.6 cannot take such a load to the float64 matrix units
    if any([x.dtype != graph.dtype for x in graph.outputs]):
        return None
    return Guarded(graph, target, find_gpu(target.device)).bind_general
