"""Finds the form and the call for a caller's arguments, and remembers them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from math import prod
from operator import itemgetter
from typing import Any

from ..arrays import Kind, Library, Operand
from ..ir.binding import Strides
from ..ir.equation import Subscripts, parse
from ..search.paths import forget_trees
from ..system.bounded import Bounded
from .calls import Call, Change, call_of
from .forms import Form, Scaling
from .options import Options

#: About the memory of a call beside its tables, and of a form, for each operand.
_OPERAND_BYTES = 1024
#: The same for the tables of a forward and a backward pass, which are planned only as they run.
_PASSES_BYTES = 16 << 10
#: Forms that differ only in which axes are broadcast are tried in turn, up to so many.
_BROADCAST_PATTERNS = 8
#: A call with more operands is worth keeping from the first time on, as are most off the CPU.
_FEW_OPERANDS = 8
#: In a call with fewer multiplications, it does not pay to look for repeated elements.
_FEW_MULTIPLICATIONS = 1 << 16
_SEEN_CALLS = 1 << 16

#: The front ends look calls up here directly. Each has keys of its own.
CALLS = Bounded[Any](128 << 20)
#: By the key of their `Request`.
FORMS = Bounded[tuple[Form, ...]](32 << 20)
#: The hashes of calls that came once. Where extents never repeat, keeping their plans would cost
#: fresh memory at each call, which takes longer than planning does, and would set off Python's
#: full garbage collections, which take 0.1 s once torch is imported.
_seen: set[int] = set()
#: How many new calls are kept at once. Each call that comes again adds to that.
_trust, _TRUST_PER_REPEAT, _MOST_TRUST = 0, 16, 4096
_DEFAULTS = Options.of()


class Request:
    """A call without its extents. `key` stands for all the rest, and for the operands' ranks.

    `describe()` gives the device, the operands' kinds and the scaling, if the key is new.
    """

    __slots__ = ("_describe", "_library", "_options", "_subscripts", "key")

    def __init__(
        self,
        key: Hashable,
        library: Library,
        subscripts: Subscripts,
        options: Mapping[str, Any],
        describe: Callable[[], tuple[str, Sequence[Kind], Scaling]],
    ) -> None:
        self.key, self._library, self._subscripts = key, library, subscripts
        self._options, self._describe = options, describe

    def form(self, shapes: Sequence[Sequence[int]]) -> tuple[Form, tuple[int, ...]]:
        """The form for operands of these shapes, and each label's extent."""
        known = FORMS.get(self.key, ())
        for form in known:
            if (sizes := form.axes.sizes(shapes)) is not None:
                return form, sizes
        options = Options.of(**self._options) if self._options else _DEFAULTS
        network, (device, kinds, scaling) = parse(self._subscripts, shapes), self._describe()
        form = Form(self._library, device, network, kinds, options, scaling)
        weight = _OPERAND_BYTES * (len(shapes) + 4)
        FORMS.keep(self.key, (form, *known[: _BROADCAST_PATTERNS - 1]), weight)
        return form, network.sizes

    def call(
        self,
        shapes: Sequence[Sequence[int]],
        strides: tuple[Strides, ...],
        threads: int,
        out: Operand | None = None,
    ) -> Call:
        """The call for these extents. `threads` is the default."""
        form, sizes = self.form(shapes)
        changes: Sequence[Change] = ()
        for own in strides:
            if 0 in own:
                if prod(sizes) > _FEW_MULTIPLICATIONS:
                    shapes, changes = _unexpanded(form, shapes, strides)
                    form, sizes = self.form(shapes)
                break
        return call_of(form, sizes, strides, form.options.threads or threads, out, changes)


def _unexpanded(
    form: Form, shapes: Sequence[Sequence[int]], strides: Sequence[Strides]
) -> tuple[list[list[int]], list[Change]]:
    """Cut axes of stride 0 to one element, as long as another operand has their label.

    `"bij,bjk,bkl->bil"` on two expanded matrices so multiplies them once, and not for each `b`.
    """
    terms, cut, changes = form.network.inputs, list(map(list, shapes)), list[Change]()
    uses = Counter([c for term in terms for c in {*term}])
    for i, (term, own) in enumerate(zip(terms, strides)):
        for axis, c in enumerate(term):
            if not own[axis] and cut[i][axis] > 1 and uses[c] > 1 and term.count(c) == 1:
                uses[c], cut[i][axis] = uses[c] - 1, 1
        if cut[i] != list(shapes[i]):
            changes.append((i, itemgetter(tuple(map(slice, cut[i])))))
    return cut, changes


def keep(key: Hashable, call: Any, operands: int, on_cpu: bool) -> None:
    """Keep `call` under `key` in `CALLS`, unless it is quick to plan and calls seldom recur."""
    global _trust
    if operands <= _FEW_OPERANDS and (on_cpu or getattr(call, "is_quick_to_plan", False)):
        if (digest := hash(key)) in _seen:
            _trust = min(_trust + _TRUST_PER_REPEAT, _MOST_TRUST)
        elif _trust > 0:
            _trust -= 1
        else:
            if len(_seen) > _SEEN_CALLS:
                _seen.clear()
            return _seen.add(digest)
    tables = getattr(call, "table_bytes", _PASSES_BYTES * operands)
    CALLS.keep(key, call, _OPERAND_BYTES * operands + tables)


def clear() -> None:
    """Forget every plan."""
    CALLS.empty()
    FORMS.empty()
    _seen.clear()
    forget_trees()


def scaling_key(alpha: Any, beta: Any) -> tuple[Any, Any]:
    """What a plan knows of `alpha` and `beta`, which must be plain Python numbers."""
    return alpha != 1 and type(alpha), beta != 0 and (beta == 1 or type(beta))


def scaling_of(out: Any, alpha: Any, beta: Any) -> Scaling:
    dtype = None if out is None else out.dtype
    return Scaling(dtype, None if alpha == 1 else alpha, None if beta == 0 else beta == 1 or beta)
