"""The stand-ins for NumPy's arrays and scalars.

Without axes the two differ: `+=` changes an array for all who hold it, and replaces a scalar.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .errors import TraceError, refusal
from .stand_ins import Mutable, StandIn, in_place
from .type_tests import asks_class


class _OfNumpy(StandIn):
    __slots__ = ()
    _METHODS: ClassVar = {
        **{name: name for name in "transpose swapaxes sum reshape ravel squeeze".split()},
        **{"moveaxis": "_moved", "expand_dims": "_expanded", "size": "_size"},
        **{"conjugate": "_conjugated", "negative": "__neg__"},
    }
    device = "cpu"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` asks, and so `numpy.isscalar`."""
        return self._real_class()

    def _made(self, value: int, kind: type | None = None) -> StandIn:
        if self._trace.records[value].shape or kind is Mutable:
            return ArrayStandIn(self._trace, value)
        return (kind or ScalarStandIn)(self._trace, value)  # type: ignore[no-any-return]

    def _size(self) -> int:
        return math.prod(self.shape)

    size = property(_size)
    transpose = StandIn._permuted

    def copy(self) -> StandIn:
        return self._copied(type(self))

    def __pos__(self) -> StandIn:
        return self._copied()

    def conj(self) -> StandIn:
        """The method gives a real array itself, and the function `_conjugated` a copy."""
        return self._conjugated() if self.dtype.kind == "c" else self

    conjugate = conj

    def _conjugated(self) -> StandIn:
        if self.dtype.kind == "b":
            raise TraceError("numpy.conjugate of booleans")
        if self.dtype.kind != "c":
            return self._copied()
        return self._made(self._trace.add(("conj", (self._value,))))

    def sum(self, axis: Any = None, *others: Any, keepdims: bool = False, **more: Any) -> StandIn:
        return self._summed(axis, keepdims, others or more)

    def flatten(self, order: str = "C") -> StandIn:
        return self.reshape(-1, order=order)._copied()

    def squeeze(self, axis: Any = None) -> StandIn:
        shape = self.shape
        axes = range(len(shape)) if axis is None else normalize_axis_tuple(axis, len(shape))
        if axis is not None and any([shape[i] != 1 for i in axes]):
            raise ValueError(f"cannot squeeze the axes {axes} of the shape {shape}")
        return self._squeezed(axes)

    def _call(self, library: str, name: str, args: Sequence[Any], keywords: Any) -> Any:
        result = super()._call(library, name, args, keywords)
        if name == "einsum" and keywords.get("optimize") and type(result) is ScalarStandIn:
            aliases = self._aliases if self._trace.records[result._value].is_view else None
            return _Undecided(self._trace, result._value, aliases and [None])
        return result


class ArrayStandIn(_OfNumpy, Mutable):
    __slots__ = ()
    __imatmul__ = in_place("matmul")

    def _real_class(self) -> type:
        return np.ndarray

    def _filled(self, array: Any) -> Any:
        return np.asarray(array)


class ScalarStandIn(_OfNumpy):
    __slots__ = ()
    __iter__ = None
    __hash__ = refusal("the hash of a value")

    def _real_class(self) -> type:
        return self.dtype.type  # type: ignore[no-any-return]

    def _filled(self, array: Any) -> Any:
        return array[()]

    def _view(self, name: str, parameter: Any, kind: type | None) -> StandIn:
        """Nothing shares a scalar's memory."""
        return self._copied(Mutable)._view(name, parameter, kind)


class _Undecided(_OfNumpy, Mutable):
    """A scalar or an array without axes: from `numpy.einsum`, `optimize` may give either."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._real_class() if asks_class(sys._getframe(1)) else _Undecided

    def _real_class(self) -> type:
        raise TraceError("the type of a result of numpy.einsum that has optimize and no axes")

    def _filled(self, array: Any) -> Any:
        return array[()]

    def _updated(self, new: StandIn) -> StandIn:
        """The updated name has the new value in either case. No other may be used again."""
        if new.dtype != self.dtype:
            self._real_class()
        value, self._value = super()._updated(new)._value, None
        return _Undecided(self._trace, value)
