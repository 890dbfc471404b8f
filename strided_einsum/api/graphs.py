"""Runs graphs that are no einsum's own on a caller's operands: arrays or tensors alike."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from strided_einsum_kernels.loading import load
from strided_einsum_kernels.native import Object, Tiered, dtype_of, shape_of, strides_of

from ..arrays import Kind, Library, library
from ..arrays.numpy import as_array, kind_of
from ..frontend.cache import CALLS, Request, keep
from ..frontend.forms import UNROUNDED, Form, Scaling
from ..frontend.options import Options, freeze
from ..frontend.plain import layout_key
from ..ir.binding import Array, Binding, Runner, Strides
from ..ir.equation import Subscripts
from ..runtime import Operation
from ..system.threads import threads_for


def plain(operands: Sequence[Any], dtype: Any = None) -> tuple[Library, str, list[Array]]:
    """The operands' library and device, and the operands as arrays that any backend reads."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    if not any([isinstance(x, tensor) for x in operands]):
        arrays = [
            x
            if type(x) is np.ndarray and x.flags.c_contiguous and x.dtype.isnative
            else _plain(x, i)
            for i, x in enumerate(operands)
        ]
        return library("numpy"), "cpu", arrays
    tensors = load("strided_einsum.arrays.torch_operands").as_tensors(operands, None, dtype)
    if len(devices := sorted({str(x.device) for x in tensors})) > 1:
        raise RuntimeError(f"the tensors must share one device, but are on {devices}")
    return library("torch"), devices[0], [x.resolve_conj().resolve_neg() for x in tensors]


def _plain(operand: Any, position: int) -> Array:
    array = as_array(operand, f"operand {position}")
    return array if kind_of(array).plain else array.astype(array.dtype.newbyteorder("="))


class Bound(NamedTuple):
    """A network and its operands."""

    form: Form
    sizes: tuple[int, ...]
    arrays: list[Array]
    threads: int

    @staticmethod
    def of(subscripts: Subscripts, operands: Sequence[Any], options: Mapping[str, Any]) -> Bound:
        checked = Options.of(**options)
        if checked.strip_exponent or checked.checkpoint:
            raise ValueError(
                "strip_exponent and checkpoint apply to einsum, tensordot and ncon alone"
            )
        lib, device, arrays = plain(operands, checked.dtype)
        dtypes, ranks = [x.dtype for x in arrays], [x.ndim for x in arrays]
        key = "graph", subscripts, freeze(options), device, *dtypes, *ranks
        request = Request(
            key, lib, subscripts, options, lambda: (device, [*map(Kind, dtypes)], Scaling())
        )
        form, sizes = request.form([x.shape for x in arrays])
        for i in form.copied:
            arrays[i] = lib.cast(arrays[i], form.dtype)
        return Bound(form, sizes, arrays, checked.threads or threads_for(lib.NAME))

    def operation(self) -> Operation:
        """The network's own graph, whose result is not rounded."""
        return self.form.operation(self.form.tree(self.sizes, self.threads), self.sizes, UNROUNDED)


def _arrays_key(arrays: Object) -> Object:
    """Stands for the shapes, strides and dtypes of NumPy's arrays. This compiles."""
    shapes, strides = [shape_of(x) for x in arrays], [strides_of(x) for x in arrays]
    words: Object = layout_key(shapes, strides, 0)
    key: Object = words, *[dtype_of(x) for x in arrays]
    return key


ARRAYS_KEY = Tiered(_arrays_key)


def runner_for(
    operation: Operation,
    sizes: tuple[int, ...],
    threads: int,
    arrays: Sequence[Array],
    layouts: Sequence[Strides | None] = (),
) -> Runner:
    """What runs `operation` on plain arrays with the strides of these."""
    target = operation.target
    steps = [x.strides if target.library == "numpy" else x.stride() for x in arrays]
    key = operation, sizes, threads, tuple(steps), tuple(layouts)
    if (runner := CALLS.get(key)) is None:
        strides = tuple(map(library(target.library).strides, arrays))
        given = tuple(layouts) or (None,) * len(operation.graph.outputs)
        runner = operation.bind(Binding(sizes, strides, given, threads))
        keep(key, runner, len(arrays), target.device == "cpu")
    return runner


def run(
    operation: Operation,
    sizes: tuple[int, ...],
    threads: int,
    arrays: Sequence[Array],
    layouts: Sequence[Strides | None] = (),
    outputs: Sequence[Array] | None = None,
) -> Sequence[Array]:
    """The outputs for plain arrays. No gradient is recorded."""
    if operation.target.library == "torch":
        load("strided_einsum.autograd.tensors").require_bare(arrays)
    return runner_for(operation, sizes, threads, arrays, layouts)(arrays, outputs)
