"""The operator that runs a graph in a program of `torch.compile`. Its outputs are in C order."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from strided_einsum_kernels.native import Object, Tiered
from torch import Tensor

from ..arrays import torch_private as private
from ..arrays.torch import require_storage
from ..backends import choice
from ..frontend import plain
from ..frontend.cache import keep
from ..frontend.options import Options
from ..ir.axes import c_strides
from ..ir.binding import Binding, Target
from ..ir.graph import Add, Contract, Graph, Input, Output, Read
from ..runtime import Operation
from ..system.threads import tensor_threads
from .sized import Sized, require_inputs

_Binding: Object = Binding
_keep: Object = keep
_new: Object = tuple.__new__
_require_inputs: Object = require_inputs
_stride: Object = Tensor.stride


def emit(sized: Sized, tensors: Sequence[Tensor]) -> list[Tensor]:
    operation, options = sized.operation, sized.operation.options
    keywords = {name: getattr(options, name) for name in ("engine", "gemm", "threads")}
    keywords["memory_limit"] = options.path.memory_limit
    spec = repr((_plain(operation.graph), operation.blocks, keywords))
    return torch.ops.strided_einsum.contract(spec, list(tensors), list(sized.extents))


def _plain(value: Any) -> Any:
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value


@lru_cache(maxsize=256)
def _operation(spec: str, device: torch.device) -> tuple[Operation, int | None]:
    (inputs, nodes, outputs, *arithmetic), blocks, keywords = ast.literal_eval(spec)
    graph = Graph(
        tuple(map(Input._make, inputs)),
        tuple(
            [(Add if adds else Contract)(tuple(map(Read._make, x)), own) for x, own, adds in nodes]
        ),
        tuple(map(Output._make, outputs)),
        *arithmetic,
    )
    options = Options.of(**keywords)
    target = Target("torch", str(device), options.gemm, options.path.spare_bytes)
    return Operation(graph, target, options, blocks), options.threads


# A first call allocates its plan on the device, which Inductor's CUDA graphs take for a leak.
torch.library.define(
    "strided_einsum::contract",
    "(str spec, Tensor[] inputs, SymInt[] sizes) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),
)


@torch.library.impl("strided_einsum::contract", "default")
def _contract(spec: str, inputs: list[Tensor], sizes: list[int]) -> list[Tensor]:
    operation, threads = _operation(spec, inputs[0].device)
    arguments = operation, inputs, sizes, threads or tensor_threads()
    if private.autocasting():
        with private.autocast_off():
            return list(_RUN.run(*arguments))
    return list(_RUN.run(*arguments))


def _run(operation: Object, inputs: Object, sizes: Sequence[int], threads: int) -> Object:
    """The dispatcher has resolved any lazy conjugates. This compiles."""
    shapes: plain.Extents = [x.shape for x in inputs]
    strides: plain.Extents = [_stride(x) for x in inputs]
    layout, kinds = (
        plain.layout_key([sizes, *shapes], [sizes[:0], *strides], threads),
        [x.dtype for x in inputs],
    )
    key: Object = operation, layout, *kinds, *[x.is_cpu for x in inputs]
    if is_cpu := inputs[0].is_cpu:
        require_storage(inputs)
    if (runner := plain.look_up(key)) is None:
        _require_inputs(operation, tuple(sizes), inputs)
        terms: plain.Extents = operation.output_labels
        layouts = tuple([c_strides([sizes[c] for c in term]) for term in terms])
        fields = tuple(sizes), tuple(strides), layouts, threads
        runner = Operation.bind(operation, _new(_Binding, fields))
        _keep(key, runner, len(strides), is_cpu)
    return choice.run(runner, inputs)


_RUN = Tiered(_run)


@torch.library.register_fake("strided_einsum::contract")
def _(spec: str, inputs: list[Tensor], sizes: list[Any]) -> list[Tensor]:
    graph = _operation(spec, inputs[0].device)[0].graph
    layouts = zip(graph.output_shapes(sizes), graph.outputs)
    return [inputs[0].new_empty(shape, dtype=getattr(torch, x.dtype)) for shape, x in layouts]
