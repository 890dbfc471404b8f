"""`environments`: for each operand of a network, the contraction of all the others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from numbers import Integral
from operator import is_
from typing import Any, Unpack

import numpy as np
from strided_einsum_kernels.loading import load
from strided_einsum_kernels.semirings import SEMIRINGS, zero

from ..frontend.cache import CALLS, keep
from ..frontend.options import CallOptions, freeze
from ..ir.axes import c_strides
from ..ir.binding import Array
from ..ir.equation import split_arguments
from ..passes.diagonals import without_diagonals
from ..passes.gradient import gradient
from ..system.threads import array_threads
from .graphs import ARRAYS_KEY, Bound, runner_for


def environments(
    *args: Any, of: Iterable[int] | None = None, **options: Unpack[CallOptions]
) -> list[Array]:
    """For each operand, or those at the positions `of`, the contraction of all the others.

    Each has its operand's shape, and together they cost about three contractions. Output labels
    are summed, so that `(environment * operand).sum()` is the sum of the result.
    """
    subscripts, operands = split_arguments(args)
    count, asked, key = len(operands), None if of is None else tuple(of), None
    for i in asked or ():
        if not isinstance(i, Integral) or not -count <= i < count:
            raise ValueError(f"of has {i!r}, but there are {count} operands")
    if {*map(type, operands)} == {np.ndarray}:
        site = _Environments, subscripts, asked, freeze(options), array_threads()
        if job := CALLS.get(key := (site, ARRAYS_KEY.run(operands))):
            return job(operands)  # type: ignore[no-any-return]
    closed = (
        subscripts.partition("->")[0] + "->" if isinstance(subscripts, str) else (subscripts[0], ())
    )
    bound = Bound.of(closed, operands, options)
    if asked == ():
        return []
    job = _Environments(bound, [int(i) % count for i in asked or range(count)])
    if key and all(map(is_, bound.arrays, operands)):
        keep(key, job, count, True)
    return job(bound.arrays)


class _Environments:
    """Those at the positions `asked`, for arrays that are laid out as `bound`'s."""

    def __init__(self, bound: Bound, asked: Sequence[int]) -> None:
        (form, sizes, arrays, threads), whole = bound, bound.operation()
        graph, self._views = whole.derive("views", lambda: without_diagonals(whole.graph))
        stands_for = {x.input: i for i, x in enumerate(self._views, len(arrays))}
        wanted = tuple(sorted({stands_for.get(i, i) for i in asked}))

        def build() -> Any:
            found = gradient(graph, wanted, conjugates=False)
            outputs = tuple([x._replace(dtype=form.name) for x in found.graph.outputs])
            return whole.like(found.graph._replace(outputs=outputs)), found

        operation, self._found = whole.derive(("environments", wanted), build)
        self._form, self._asked, self._zero = form, asked, zero(graph.semiring, form.name)
        self._conjugated = {i % len(arrays) for i in form.options.conj}
        lib, one = form.library, SEMIRINGS[graph.semiring].one
        self._one = lib.scalar(one, lib.as_dtype(form.work), form.device)
        layouts = list(map(c_strides, operation.graph.output_shapes(sizes)))
        self._run: Callable[[Sequence[Array]], Sequence[Array]]
        if lib.NAME == "numpy":
            self._run = runner_for(operation, sizes, threads, self._inputs(arrays), layouts)
        else:
            evaluate = load("strided_einsum.autograd.tensors").evaluate
            self._run = partial(evaluate, operation, sizes, threads, layouts=tuple(layouts))

    def _inputs(self, arrays: Sequence[Array]) -> list[Array]:
        viewer = self._form.library.viewer
        arrays = [*arrays, *[viewer(x.labels, x.kept)(arrays[x.input]) for x in self._views]]
        return [*map(arrays.__getitem__, self._found.saved), self._one]

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        form, lib = self._form, self._form.library
        results = dict(zip(self._found.found, self._run(self._inputs(arrays))))
        for i, x in enumerate(self._views, len(arrays)):
            if i in results:  # off the diagonal, an operand's entries count for nothing
                shape = arrays[x.input].shape
                results[x.input] = lib.empty(shape, c_strides(shape), form.dtype, form.device)
                lib.assign(results[x.input], self._zero)
                lib.assign(lib.viewer(x.labels, x.kept)(results[x.input]), results[i])
        for i in self._conjugated & results.keys():  # whose gradients come conjugated
            results[i] = lib.conjugate(results[i])
        return list(map(results.__getitem__, self._asked))
