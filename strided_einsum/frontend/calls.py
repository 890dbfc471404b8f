"""A form at its extents and strides, ready to run.

All that a graph need not know ends here: views, `order`, operands that must be copied, `alpha`,
`beta`, and an `out` that cannot be written directly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..arrays import Dtype, Operand
from ..backends.casts import Copy
from ..ir.binding import Array, Binding, Runner, Strides
from ..ir.dtypes import HALVES
from ..ir.tree import Tree
from ..passes.lowering import label_strides
from ..search.paths import check_result_fits
from .forms import ROUNDED, SCALED, UNROUNDED, Form

#: The position of an operand, and what is done to it before the graph reads it.
Change = tuple[int, Callable[[Array], Array]]

#: Any floating-point arithmetic holds a smaller factor. The library deals with the others.
_LARGEST_BETA = 1e38
_new = tuple.__new__  # a third of the time that calling a NamedTuple takes


def call_of(
    form: Form,
    sizes: tuple[int, ...],
    strides: tuple[Strides, ...],
    threads: int,
    out: Operand | None = None,
    changes: Sequence[Change] = (),
) -> Call:
    """The call of `form` on operands with these extents and strides, after any `changes`."""
    kind = Call
    if form.may_view and is_view(form, sizes, strides):
        kind = View
    elif out is not None or form.scaling[1] is not None:
        kind = Scaled
    elif form.options.strip_exponent:
        kind = Stripped
    return kind(form, sizes, strides, threads, out, changes)


class Call:
    """`run(operands)` gives the result. A call holds no array, and threads may share it."""

    #: A `Runner`, or None for a view.
    runner: Any

    def __init__(
        self,
        form: Form,
        sizes: tuple[int, ...],
        strides: tuple[Strides, ...],
        threads: int,
        out: Operand | None,
        changes: Sequence[Change],
    ) -> None:
        self.form, self.sizes, self.threads, self.out = form, sizes, threads, out
        self.result_strides = form.layout(sizes, strides)
        if out is None and not form.may_view:
            check_result_fits(sizes, form.network.output, form.work, form.device)
        if form.copied or form.lazy:
            strides, changes = _changed(form, sizes, strides, changes)
        self._strides, self._changes = strides, changes
        self._tree = form.tree(sizes, threads)
        self._prepare()

    def _prepare(self) -> None:
        self.runner = self._bound(ROUNDED, self._strides, self.result_strides)

    def _bound(self, delivery: int, strides: tuple[Strides, ...], result: Strides | None) -> Runner:
        binding = _new(Binding, (self.sizes, strides, (result,), self.threads))
        self._blocks, runner = self.form.operation(self._tree, self.sizes, delivery).fit(binding)
        return runner

    def run(self, operands: Sequence[Array]) -> Any:
        result = self(operands)[0]
        return result[()] if self.form.gives_scalar else result

    def __call__(self, operands: Sequence[Array]) -> Any:
        return self.runner(self._inputs(operands) if self._changes else operands)

    @property
    def job(self) -> Any:
        """Like a `Runner`, this gives the result as its one output, which is no NumPy scalar."""
        return self.runner if self.form.outline and not self._changes else self

    @property
    def table_bytes(self) -> int:
        return self.runner.table_bytes if self.runner else 0

    @property
    def tree(self) -> Tree:
        return Tree(replace(self.form.network, sizes=self.sizes), self._tree[0], self._blocks)

    @property
    def _shape(self) -> tuple[int, ...]:
        return tuple([self.sizes[c] for c in self.form.network.output])

    def _inputs(self, operands: Sequence[Array]) -> list[Array]:
        inputs = list(operands)
        for position, change in self._changes:
            inputs[position] = change(inputs[position])
        return inputs

    def _copy(self, array: Array, dtype: Dtype) -> Array:
        form = self.form
        strides = self.result_strides or form.library.strides(array)
        copy = form.library.empty(self._shape, strides, dtype, form.device)
        form.library.assign(copy, array)
        return copy


class View(Call):
    """A transpose or a diagonal."""

    def _prepare(self) -> None:
        self.runner, self._blocks, self._view = None, (), self.form.viewer

    def __call__(self, operands: Sequence[Array]) -> Any:
        return (self._view(operands[0]),)


class Stripped(Call):
    """A call with `strip_exponent`."""

    def __call__(self, operands: Sequence[Array]) -> Any:
        form, lib = self.form, self.form.library
        mantissa, exponent = self.runner(self._inputs(operands))[0].decimal(form.dtype)
        if form.work != form.name or self.result_strides not in (None, lib.strides(mantissa)):
            mantissa = self._copy(mantissa, form.dtype)
        return ((mantissa[()] if form.gives_scalar else mantissa, exponent),)

    def run(self, operands: Sequence[Array]) -> Any:
        return self(operands)[0]


class Scaled(Call):
    """`scaled(operands, out, alpha, beta)` gives `alpha * result + beta * out`."""

    def _prepare(self) -> None:
        form, out, (_, alpha, beta) = self.form, self.out, self.form.scaling
        if out is not None:
            form.check_out(out.shape, self.sizes)
        # Half precision would round `alpha`, and the kernels have no `beta` for integers.
        is_inexact = form.work.startswith(("float", "bfloat", "complex"))
        self._direct = (alpha is None or form.work not in HALVES) and (
            out is None
            or (is_inexact or beta is None or beta is True)
            and _is_writable(out, form.dtype)
        )
        self._scalar = form.library.as_dtype(form.work) if alpha is not None else None
        if self._direct:
            strides = (*self._strides, ()) if alpha is not None else self._strides
            self.runner = self._bound(SCALED, strides, out.strides if out else self.result_strides)
        else:
            self.runner = self._unrounded

    @cached_property
    def _unrounded(self) -> Runner:
        return self._bound(UNROUNDED, self._strides, None if self.out else self.result_strides)

    def scaled(self, operands: Sequence[Array], out: Array, alpha: Any, beta: Any) -> Array:
        form, lib, inputs = self.form, self.form.library, self._inputs(operands)
        if self._direct and abs(beta) < _LARGEST_BETA:
            if out is None or not lib.overlaps(out, operands):
                if self._scalar is not None:
                    inputs.append(lib.scalar(alpha, self._scalar, form.device))
                factor = None if beta in (0, 1) else beta
                result = self.runner(inputs, None if out is None else [out], factor)[0]
                return result[()] if out is None and form.gives_scalar else result
        result = self._unrounded(inputs)[0]
        if alpha != 1:
            result = self._times(result, alpha)
        if out is None:
            return self._copy(result, form.dtype)
        lib.assign(out, lib.add_into(self._times(out, beta), result) if beta != 0 else result)
        return out

    def _times(self, array: Array, factor: Any) -> Array:
        """`factor * array`, in a dtype that does not round it first."""
        form, lib = self.form, self.form.library
        wide = lib.as_dtype("float32" if form.work in HALVES else form.work)
        scaled = lib.copy(array, wide)
        lib.scale(scaled, factor)
        return scaled


def is_view(form: Form, sizes: Sequence[int], strides: Sequence[Strides]) -> bool:
    """Whether a form that `may_view` does so at these strides."""
    if form.options.order == "K":
        return True
    own, wanted = (
        label_strides(form.network.inputs[0], strides[0], sizes),
        form.layout(sizes, strides),
    )
    return not form.copied and own == label_strides(form.network.output, wanted or (), sizes)


def _changed(
    form: Form, sizes: Sequence[int], strides: Sequence[Strides], earlier: Sequence[Change]
) -> tuple[tuple[Strides, ...], list[Change]]:
    """The strides that the graph reads, and what brings the operands there."""
    read, changes = list(strides), [*earlier, *[(i, form.library.conjugate) for i in form.lazy]]
    for i in form.copied:
        term = form.network.inputs[i]
        copy = Copy(form.library, form.device, term, [sizes[c] for c in term], read[i], form.dtype)
        read[i] = copy.strides
        changes.append((i, copy))
    return tuple(read), changes


def _is_writable(out: Operand, dtype: Dtype) -> bool:
    """Whether `out` has the result's dtype and no two of its elements can share an address."""
    reach = 0
    for stride, extent in sorted(zip(map(abs, out.strides), out.shape)):
        if extent > 1 and stride <= reach:
            return False
        reach += stride * (extent - 1)
    return bool(out.kind == (dtype, True, False))
