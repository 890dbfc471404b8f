"""The stand-in for torch's tensors."""

from __future__ import annotations

import math
import sys
from typing import Any, ClassVar

from numpy.lib.array_utils import normalize_axis_tuple

from .errors import TraceError
from .stand_ins import Mutable, StandIn
from .type_tests import asks_class

_SPELLED_ALIKE = """transpose swapaxes permute conj sum reshape ravel flatten squeeze unsqueeze
moveaxis movedim clone"""


class TensorStandIn(Mutable):
    __slots__ = ()
    _METHODS: ClassVar = {
        **{name: name for name in _SPELLED_ALIKE.split()},
        **dict.fromkeys(["negative", "neg"], "__neg__"),
    }
    __hash__ = object.__hash__

    def _real_class(self) -> type:
        return self._trace.library.xp.Tensor  # type: ignore[no-any-return]

    def _made(self, value: int, kind: type | None = None) -> StandIn:
        return TensorStandIn(self._trace, value)

    def _outsider(self, operand: Any) -> int:
        if type(operand) in (int, float, complex, bool):
            raise TraceError("a number as an operand of einsum among tensors: multiply by it")
        return super()._outsider(operand)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` asks. torch's own code would take a yes for a real tensor's memory."""
        frame = sys._getframe(1)
        if frame.f_globals.get("__name__") == "torch.nn.parameter":
            raise TraceError("a test of whether a tensor is a parameter")
        return self._real_class() if asks_class(frame) else TensorStandIn

    @property
    def shape(self) -> tuple[int, ...]:
        return self._trace.library.xp.Size(super().shape)  # type: ignore[no-any-return]

    @property
    def device(self) -> Any:
        return self._trace.library.xp.device(self._trace.device)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def dim(self) -> int:
        return self.ndim

    def clone(self) -> StandIn:
        return self._copied()

    def __pos__(self) -> StandIn:
        return self

    permute = t = StandIn._permuted
    transpose = swapdims = StandIn.swapaxes
    movedim = moveaxis = StandIn._moved
    view = StandIn.reshape
    mH = property(lambda self: self.mT.conj())  # noqa: N815

    def conj(self) -> StandIn:
        return self._result(("conj", (self._value,))) if self.dtype.is_complex else self

    def contiguous(self) -> StandIn:
        return self._result(("contiguous", (self._value,)))

    def sum(self, dim: Any = None, keepdim: bool = False, **others: Any) -> StandIn:
        return self._summed(others.pop("axis", dim), others.pop("keepdims", keepdim), others)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> StandIn:
        shape = self.shape or (1,)
        start, end = [range(len(shape))[axis] for axis in (start_dim, end_dim)]
        return self.reshape((*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))

    def unsqueeze(self, dim: int) -> StandIn:
        return self._expanded(dim)

    def squeeze(self, dim: Any = None, *, axis: Any = None) -> StandIn:
        given, rank = axis if dim is None else dim, self.ndim
        return self._squeezed(range(rank) if given is None else normalize_axis_tuple(given, rank))
