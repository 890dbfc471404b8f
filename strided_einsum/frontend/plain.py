"""Looks up, plans and runs a call without `out`, `alpha` or `beta`, all in machine code.

Between two calls of a real program the interpreter's code and data leave the cache, and it then
takes longer over a call than a small product does. So the functions here, and those that they name
directly, keep to the Python that `strided_einsum_kernels.native` compiles. They meet the same
graph and planner as a `Call` does, and leave to one whatever is more than a bound graph.
"""

from __future__ import annotations

from collections.abc import Sequence

from strided_einsum_kernels.native import Held, Object, Tiered, Words

from ..backends import choice
from ..ir.binding import Binding
from ..ir.dtypes import LARGEST_ITEM_BYTES
from ..model.machine import SURELY_FREE_BYTES
from ..runtime import Operation
from ..search.paths import Finder
from .cache import CALLS, FORMS
from .forms import ROUNDED, Form, Outline, operation_key

Extents = Sequence[Sequence[int]]

#: By the type of the first operand: `again.run(site, operands)` gives the result of a call that is
#: like an earlier one but for its extents and strides, and else None.
AGAIN: dict[type, Tiered] = {}

_kept: Object = CALLS.get
_forms: Object = FORMS.get
_new: Object = tuple.__new__
_Binding: Object = Binding


def layout_key(shapes: Extents, strides: Extents, threads: int) -> Words:
    words = [threads]
    for shape, steps in zip(shapes, strides):
        words.append(len(shape))
        words += shape
        words += steps
    return Words(words)


def look_up(key: Object) -> Object:
    return _kept(key)


def bound(request: Object, shapes: Extents, strides: Extents, threads: int) -> Object:
    """The runner of the call that `Request.call` would give, or None to have it asked."""
    found = settled(request, shapes, strides, threads)
    return None if found is None else Operation.bind(found[0], found[1])


def settled(request: Object, shapes: Extents, strides: Extents, threads: int) -> Object:
    """That call's operation and binding, or None."""
    if any([n > 1 and not s for shape, own in zip(shapes, strides) for n, s in zip(shape, own)]):
        return None
    for form in _forms(request, ()):
        outline: Outline | None = form.outline
        if outline is None:
            return None
        sizes = outline.axes.sizes(shapes)
        if sizes is not None:
            return _settled(form, outline, sizes, strides, outline.threads or threads)
    return None


def _settled(
    form: Held[Form], outline: Outline, sizes: Sequence[int], strides: Extents, threads: int
) -> Object:
    extents: Object = tuple(sizes)
    finder, elements = outline.finder(threads), 1.0
    for c in outline.layout.output:
        elements *= sizes[c]
    if finder is None or elements * LARGEST_ITEM_BYTES > SURELY_FREE_BYTES:
        return None
    if (merges := Finder.quick(finder, extents)) is None:
        return None
    tree: Object = merges, ()
    operation = outline.operation(operation_key(tree, sizes, len(strides), ROUNDED))
    if operation is None:
        operation = form.operation(tree, extents)
    fields = extents, tuple(strides), (outline.layout(sizes, strides),), threads
    return operation, _new(_Binding, fields)


def run(job: Object, operands: Object) -> Object:
    """The result of what `bound` or `Call.job` gave."""
    return choice.run(job, operands)[0]
