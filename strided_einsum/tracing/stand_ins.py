"""What a function under `fuse` gets in place of its arrays: all that NumPy and torch share."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from ..api.functions import einsum, tensordot, tensordot_equation
from ..frontend.options import freeze
from ..ir.equation import Subscripts
from .errors import TraceError, recording, refusal
from .records import reach_of
from .trace import Trace

_NUMBERS = (int, float, complex, bool)
_NO_OPTIONS: dict[str, Any] = {}


def binary(name: str, reflected: bool = False) -> Callable[[StandIn, Any], StandIn]:
    def method(self: StandIn, other: Any) -> StandIn:
        return self._combine(name, *((other, self) if reflected else (self, other)))

    return method


def in_place(name: str) -> Callable[[Mutable, Any], StandIn]:
    return lambda self, other: self._updated(self._combine(name, self, other))


class StandIn:
    """An array with a shape and a dtype, whose values are not known yet.

    `aliases` lists all stand-ins that may share its memory, or is `[None]` if that is an input's.
    A subclass has the attributes of the class that it stands for, and no others.
    """

    __slots__ = ("_aliases", "_trace", "_value")
    #: The method for each of the library's functions.
    _METHODS: ClassVar[dict[str, str]]

    def __init__(self, trace: Trace, value: Any, aliases: Any = None) -> None:
        self._trace, self._value, self._aliases = trace, value, aliases

    def _real_class(self) -> type:
        raise NotImplementedError

    def _made(self, value: int, kind: type | None = None) -> StandIn:
        """The stand-in for a new value. Without axes, NumPy's is a scalar or else of `kind`."""
        raise NotImplementedError

    def _filled(self, array: Any) -> Any:
        """What the function would have had, given the value."""
        return array

    @property
    def shape(self) -> tuple[int, ...]:
        return self._trace.records[self._current()].shape

    @property
    def dtype(self) -> Any:
        return self._trace.records[self._current()].dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _described(self) -> str:
        return f"<traced {self.dtype} array of shape {tuple(self.shape)}>"

    def __repr__(self) -> str:
        if recording.is_on:
            raise TraceError("an array's values as text")
        return self._described()

    def __format__(self, _: str) -> str:
        return repr(self)

    def _current(self) -> int:
        if self._value is None:
            raise TraceError("an array after an in-place update of one that shares its memory")
        return self._value  # type: ignore[no-any-return]

    def _values(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        trace = self._trace
        return tuple(
            [
                x._value if is_stand_in(x) and x._trace is trace else self._outsider(x)
                for x in operands
            ]
        )

    def _outsider(self, operand: Any) -> int:
        if is_stand_in(operand):
            raise TraceError("an array that was kept from another call")
        return self._trace.captured(operand)

    def _result(self, key: tuple[Any, ...], *parameters: Any, kind: type | None = None) -> StandIn:
        trace = self._trace
        new = self._made(value := trace.add(key, *parameters), kind)
        if trace.records[value].is_view and isinstance(new, Mutable):
            self._aliases = new._aliases = self._aliases or [self]
            if self._aliases[0] is not None:
                self._aliases.append(new)
        return new

    def _view(self, name: str, parameter: Any, kind: type | None) -> StandIn:
        return self._result((name, (self._value,), parameter), kind=kind)

    def _combine(self, name: str, a: Any, b: Any) -> StandIn:
        trace = self._trace
        if type(a) is type(b) and a._trace is b._trace:
            key: Any = (a._value, b._value), name
        elif name == "add" and type(a) is int and a == 0 and "bool" not in str(self.dtype):
            return self._copied()  # as `sum` starts
        elif name != "matmul" and (type(a) in _NUMBERS or type(b) in _NUMBERS):
            values = [trace.number(x) if type(x) in _NUMBERS else self._value for x in (a, b)]
            key = tuple(values), name, reach_of(b if a is self else a), type(a), type(b)
        else:
            key = self._values((a, b)), name
        if name == "matmul":
            return self._made(trace.add(("matmul", key[0])))
        return self._made(trace.add(("elementwise", *key), *key[1:3]))

    __add__, __radd__ = binary("add"), binary("add", True)
    __sub__, __rsub__ = binary("sub"), binary("sub", True)
    __mul__, __rmul__ = binary("mul"), binary("mul", True)
    __truediv__, __rtruediv__ = binary("truediv"), binary("truediv", True)

    def __neg__(self) -> StandIn:
        return self._result(("elementwise", (self._value,), "neg"))

    def _copied(self, kind: type | None = None) -> StandIn:
        return self._result(("copy", (self._value,), self.dtype), kind=kind)

    def __einsum__(self, subscripts: Subscripts, operands: Sequence[Any], options: Any) -> StandIn:
        """What `einsum` calls. With one operand, that is `self`."""
        if not options:
            key = "einsum", self._values(operands), subscripts
            return self._result(key, subscripts, _NO_OPTIONS)
        if options.get("out") is not None or options.pop("beta", 0) != 0:
            raise TraceError("einsum's out")
        alpha, own = options.pop("alpha", 1), {k: v for k, v in options.items() if k != "out"}
        result = self._result(
            ("einsum", self._values(operands), subscripts, freeze(own)), subscripts, own
        )
        return result if alpha == 1 else result * alpha

    def __tensordot__(self, a: Any, b: Any, axes: Any, options: Any) -> StandIn:
        """What `tensordot` calls. Its result is never a scalar."""
        trace = self._trace
        both = type(a) is type(b) and a._trace is b._trace
        key = "einsum", (a._value, b._value) if both else self._values((a, b)), None, axes
        if not options and key in trace.branch:
            return self._made(trace.add(key), Mutable)
        shapes = (a.shape, b.shape) if both else [_shape(a), _shape(b)]
        equation = tensordot_equation(shapes[0], shapes[1], axes)
        if options:
            return self._made(self.__einsum__(equation, (a, b), options)._value, Mutable)
        return self._made(trace.add(key, equation, _NO_OPTIONS), Mutable)

    def _permuted(self, *axes: Any) -> StandIn:
        order = axes[0] if len(axes) == 1 and not isinstance(axes[0], int | np.integer) else axes
        if order is None or not len(order):
            order = range(self.ndim)[::-1]
        return self._view("transpose", tuple(map(operator.index, order)), type(self))

    def swapaxes(self, first: int, second: int) -> StandIn:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self._permuted(order)

    T = property(_permuted)

    def _moved(self, source: Any, destination: Any) -> StandIn:
        probe = np.empty(range(self.ndim))  # extents name the axes
        return self._permuted(np.moveaxis(probe, source, destination).shape)

    def _expanded(self, axis: int) -> StandIn:
        return self[(slice(None),) * range(self.ndim + 1)[axis] + (None,)]

    def _summed(self, axes: Any, keep: Any, others: Any) -> StandIn:
        if others:
            raise TraceError("a sum with a dtype or other options")
        axes = tuple(axes) if isinstance(axes, list) else axes
        return self._result(("sum", (self._value,), axes, bool(keep)))

    def reshape(self, *shape: Any, order: str = "C") -> StandIn:
        if order != "C" or (shape and isinstance(shape[-1], str)):
            raise TraceError("a reshape with an order")
        extents = shape[0] if len(shape) == 1 and hasattr(shape[0], "__len__") else shape
        return self._view("reshape", tuple(map(operator.index, extents)), type(self))

    def ravel(self) -> StandIn:
        return self.reshape(-1)

    def _squeezed(self, axes: Sequence[int]) -> StandIn:
        return self.reshape([n for i, n in enumerate(self.shape) if n != 1 or i not in axes])

    def __getitem__(self, index: Any) -> StandIn:
        items = []
        for x in index if type(index) is tuple else (index,):
            if type(x) is slice:
                x = tuple(
                    [n if n is None else operator.index(n) for n in (x.start, x.stop, x.step)]
                )
            elif is_stand_in(x):
                raise TraceError("indexing by an array")
            elif not (x is None or x is ... or type(x) is int or isinstance(x, np.integer)):
                raise TraceError(f"indexing by {type(x).__name__}")
            items.append(x)
        return self._view("index", tuple(items), Mutable if ... in items else None)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        if "out" in keywords:
            raise TraceError(f"numpy.{ufunc.__name__} into an array: for a += b, write a = a + b")
        name = ufunc.__name__ if method == "__call__" else method
        return self._call("numpy", name, inputs, keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        return self._call("numpy", function.__name__, args, keywords)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        nested = [y for x in args for y in (x if type(x) in (list, tuple) else [x])]
        own = next(filter(is_stand_in, nested), None)
        if own is None:
            raise TraceError(f"torch.{function.__name__}")
        return own._call("torch", function.__name__, args, keywords or {})

    def _call(self, library: str, name: str, args: Sequence[Any], keywords: Any) -> Any:
        """One of a library's functions."""
        if name in ("shape", "ndim") and len(args) == 1 and not keywords:
            return getattr(self, name)
        if (operation := _OPERATORS.get(name)) and len(args) == 2 and not keywords:
            return self._combine(operation, *args)
        if library != self._trace.library.NAME:
            raise TraceError(f"{library}.{name} of another library's array")
        if name in ("einsum", "tensordot"):
            return (einsum if name == "einsum" else tensordot)(*args, **keywords)  # type: ignore[operator]
        if name.endswith("_") and name[:-1] in _OPERATORS:
            raise TraceError(f"torch.{name} into a tensor: for a += b, write a = a + b")
        if name in self._METHODS and args and args[0] is self:
            spelled = [keywords.pop(x) for x in _POSITIONAL if x in keywords]
            method, given = getattr(self, self._METHODS[name]), (*args[1:], *spelled)
            try:
                return method(*given, **keywords)
            except TypeError as error:
                raise TraceError(f"{library}.{name} with these arguments") from error
        raise TraceError(f"{library}.{name}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array") or not hasattr(self._real_class(), name):
            raise AttributeError(f"an array has no attribute {name!r}")
        raise TraceError(f"the attribute {name}")

    __bool__ = refusal("a branch on a value")
    __float__ = __int__ = __complex__ = __index__ = __round__ = refusal("a conversion to a number")
    __array__ = refusal("a conversion to a NumPy array")
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __contains__ = refusal("a comparison")
    __pow__ = __rpow__ = refusal("the operator **")
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = refusal("the operators // and %")
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = refusal("a bitwise operator")
    __invert__ = __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __and__
    __abs__ = refusal("abs")
    __reduce_ex__ = refusal("the modules copy and pickle")


class Mutable(StandIn):
    """An array or a tensor, as opposed to one of NumPy's scalars."""

    __slots__ = ()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array without axes")
        return self.shape[0]

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    mT = property(lambda self: self.swapaxes(-1, -2))  # noqa: N815
    __matmul__, __rmatmul__ = binary("matmul"), binary("matmul", True)
    __iadd__, __isub__ = in_place("add"), in_place("sub")
    __imul__, __itruediv__ = in_place("mul"), in_place("truediv")
    __setitem__ = refusal("an assignment to a part of an array")

    def _updated(self, new: StandIn) -> StandIn:
        """Take on the value of `new`. Others that share this memory may not be used again."""
        if self._aliases and self._aliases[0] is None:
            raise TraceError("an in-place update of an array that the function did not compute")
        is_castable = self._trace.library.can_cast(new.dtype, self.dtype, "same_kind")
        if new.shape != self.shape or not is_castable:
            old, result = self._described(), new._described()
            raise TraceError(f"an in-place update of {old} that gives {result}")
        if new.dtype != self.dtype:
            new = new._result(("copy", (new._value,), self.dtype))
        for alias in self._aliases or ():
            alias._value = None
        self._value = new._value
        return self


def _shape(x: Any) -> tuple[int, ...]:
    return x.shape if is_stand_in(x) else np.shape(x)  # type: ignore[no-any-return]


def is_stand_in(x: Any) -> bool:
    return issubclass(type(x), StandIn)


_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "matmul")},
    **{"subtract": "sub", "multiply": "mul"},
    **dict.fromkeys(["divide", "true_divide", "div"], "truediv"),
}
_POSITIONAL = "axes dims shape dim0 dim1 axis1 axis2".split()
