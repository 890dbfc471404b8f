"""A whole graph as one primitive of JAX. On the CPU it runs on our kernels, and elsewhere on XLA's.

Its tangent, its transpose and its batched form are graphs again, so transforms nest to any depth.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..arrays import library
from ..arrays.foreign import foreign
from ..backends.array.spelling import spelled
from ..frontend.cache import CALLS, keep
from ..ir.axes import c_strides
from ..ir.binding import Binding
from ..ir.dtypes import HALVES, ITEM_BYTES
from ..ir.graph import Graph
from ..passes.batch import batched
from ..passes.diagonals import without_diagonals
from ..passes.gradient import dependants, gradient, tangent, with_tape
from ..passes.tape import Tapes
from ..runtime import Operation
from ..system.threads import array_threads
from . import jax_ffi

#: With fewer multiplications, XLA gains more by fusing the steps with their neighbours.
_LEAST_MULTIPLICATIONS = 1 << 18
Sizes = tuple[int, ...]

contract = Primitive("strided_einsum")
contract.multiple_results = True


def apply(operation: Operation, sizes: Sizes, operands: Sequence[Any]) -> Sequence[Any]:
    """The outputs for JAX's arrays or tracers."""
    graph, lib = operation.graph, foreign(jnp)
    is_ours = operation.options.engine != "array" and graph.semiring == "sum-product"
    is_ours &= graph.dtype in ITEM_BYTES and graph.dtype not in HALVES
    is_ours &= {*map(type, sizes)} <= {int} and 0 not in sizes
    if not is_ours or not _repays(operation, sizes) or _is_on_a_mesh(operands):
        return _on_xla(*operands, operation=operation, sizes=sizes)

    def build() -> Any:
        plain, views = without_diagonals(graph)
        target = operation.target._replace(library="numpy", device="cpu")
        return Operation(plain, target, operation.options), views

    own, views = operation.derive("on our kernels", build)
    diagonals = [lib.viewer(x.labels, x.kept)(operands[x.input]) for x in views]
    return contract.bind(*operands, *diagonals, operation=own, sizes=sizes)  # type: ignore[no-any-return]


def _is_on_a_mesh(operands: Sequence[Any]) -> bool:
    """The primitive knows no shardings, so it would lose the sums across a mesh's devices."""
    meshes = [jax.typeof(x).sharding.mesh for x in operands]
    return not all([mesh.empty for mesh in (jax.sharding.get_abstract_mesh(), *meshes)])


def _repays(operation: Operation, sizes: Sizes) -> bool:
    loops = [{c for read in node.reads for c in read.labels} for node in operation.graph.nodes]
    work = sum([prod([sizes[c] for c in labels]) for labels in loops])
    return work >= _LEAST_MULTIPLICATIONS or operation.options.engine != "auto"


def _on_xla(*operands: Any, operation: Operation, sizes: Sizes) -> list[Any]:
    lib: Any = foreign(jnp)
    run = operation.derive("spelled", lambda: spelled(operation.graph, lib, lib.einsum))
    values = zip(run(operands, sizes), operation.graph.outputs)
    return [(x if "complex" in own.dtype else x.real).astype(own.dtype) for x, own in values]


def _threads(operation: Operation) -> int:
    return operation.options.threads or array_threads()  # type: ignore[attr-defined]


def _on_kernels(operation: Operation, sizes: Sizes, *operands: Any) -> Sequence[Any]:
    arrays, threads = list(map(np.asarray, operands)), _threads(operation)
    strides = tuple(map(library("numpy").strides, arrays))
    if (runner := CALLS.get(key := (operation, sizes, threads, strides))) is None:
        layouts = tuple(map(c_strides, operation.graph.output_shapes(sizes)))
        runner = operation.bind(Binding(sizes, strides, layouts, threads))
        keep(key, runner, len(arrays), True)
    return runner(arrays)  # type: ignore[no-any-return]


def _results(graph: Graph, sizes: Sizes) -> list[tuple[tuple[int, ...], Any]]:
    shapes = graph.output_shapes(sizes)
    return [(tuple(shape), jnp.dtype(x.dtype)) for shape, x in zip(shapes, graph.outputs)]


@contract.def_impl
def _eagerly(*operands: Any, operation: Operation, sizes: Sizes) -> list[Any]:
    devices = {device for x in operands if isinstance(x, jax.Array) for device in x.devices()}
    if len(devices) != 1 or (device := devices.pop()).platform != "cpu":
        return _on_xla(*operands, operation=operation, sizes=sizes)
    return [
        jax.device_put(x, device, may_alias=True) for x in _on_kernels(operation, sizes, *operands)
    ]


@contract.def_abstract_eval
def _abstractly(*_: Any, operation: Operation, sizes: Sizes) -> list[Any]:
    return [jax.core.ShapedArray(*result) for result in _results(operation.graph, sizes)]


def _by_ffi(*operands: Any, operation: Operation, sizes: Sizes) -> Any:
    results = [jax.ShapeDtypeStruct(*result) for result in _results(operation.graph, sizes)]
    if call := jax_ffi.custom_call(operation, sizes, _threads(operation), results):
        return call(*operands)
    return _on_xla(*operands, operation=operation, sizes=sizes)


def _lowered_for_cpu(context: Any, *operands: Any, **parameters: Any) -> Any:
    """An exported function may run in another process, which has none of our machine code."""
    is_exported = context.module_context.lowering_parameters.for_export
    return mlir.lower_fun(_on_xla if is_exported else _by_ffi)(context, *operands, **parameters)


def _jvp(primals: Any, tangents: Any, operation: Operation, sizes: Sizes) -> Any:
    """The values come with a tape, so that the transposed tangent need not compute them again."""
    graph = operation.graph
    varied = tuple([i for i, x in enumerate(tangents) if type(x) is not ad.Zero])
    tape, _ = operation.derive(("tapes", varied), lambda: Tapes.of(graph, varied))(sizes)
    taping = operation.derive(("taped", tape), lambda: operation.like(with_tape(graph, tape)))
    own = operation.derive(("tangent", varied, tape), lambda: tangent(graph, varied, tape))
    linear = operation.derive(("linear", varied, tape), lambda: operation.like(own.graph))
    everything = contract.bind(*primals, operation=taping, sizes=sizes)
    values, kept = everything[: len(graph.outputs)], everything[len(graph.outputs) :]
    known = dict(enumerate(primals)) | dict(zip(tape, kept))
    inputs = [*[known[i] for i in own.saved], *[tangents[i] for i in own.given]]
    changes = contract.bind(*inputs, operation=linear, sizes=sizes) if own.found else ()
    found = dict(zip(own.found, changes))
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in values]
    return values, [found.get(i, zero) for i, zero in enumerate(zeros)]


def _transposed(cotangents: Any, *inputs: Any, operation: Operation, sizes: Sizes) -> list[Any]:
    """JAX's cotangents are not conjugated."""
    wanted = tuple([i for i, x in enumerate(inputs) if ad.is_undefined_primal(x)])
    given = tuple([i for i, x in enumerate(cotangents) if type(x) is not ad.Zero])
    derive = partial(gradient, operation.graph, wanted, given, conjugates=False)
    own = operation.derive(("transpose", wanted, given), derive)
    back = operation.derive(("back", wanted, given), lambda: operation.like(own.graph))
    read = [*[inputs[i] for i in own.saved], *[cotangents[i] for i in own.given]]
    values = contract.bind(*read, operation=back, sizes=sizes) if own.found else ()
    return list(map(dict(zip(own.found, values)).get, range(len(inputs))))


def _batched(operands: Any, axes: Any, operation: Operation, sizes: Sizes) -> Any:
    graph, mapped = operation.graph, [i for i, axis in enumerate(axes) if axis is not None]
    each = operation.derive(
        ("batch", *axes), lambda: operation.like(batched(graph, axes, len(sizes)))
    )
    size, varied = operands[mapped[0]].shape[axes[mapped[0]]], dependants(graph, mapped)
    values = contract.bind(*operands, operation=each, sizes=(*sizes, size))
    return values, [0 if x.value in varied else None for x in graph.outputs]


mlir.register_lowering(contract, mlir.lower_fun(_on_xla))
mlir.register_lowering(contract, _lowered_for_cpu, platform="cpu")
ad.primitive_jvps[contract] = _jvp
ad.primitive_transposes[contract] = _transposed
batching.primitive_batchers[contract] = _batched
