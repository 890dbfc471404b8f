"""All that a call can depend on but for the values in its arrays, as bytes.

A *closed* function reaches only numbers, strings, built-in containers, plain objects, other closed
functions, and library functions that are known to be pure. What it does follows from those and from
its arguments' layouts, so while they stay the same it need not run again. If it reaches arrays or
other library functions too, it must run, but can write to no arrays but those.
"""

from __future__ import annotations

import builtins
import cmath
import collections
import dataclasses
import functools
import itertools
import math
import operator
import pickle
import sys
from collections.abc import Iterator
from types import (
    BuiltinFunctionType,
    EllipsisType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from ..api.functions import einsum, ncon, tensordot
from .names import IS, UNBOUND, names_of, values_of

#: The results of `fuse`. Within another they are the function that they wrap.
FUSED: WeakSet[Any] = WeakSet()
#: Larger surroundings could take longer to describe than the function takes to run. Each argument
#: may add a key.
_MOST_BYTES, _KEY_BYTES = 1 << 16, 64
_PURE_BUILTINS = """abs all any bool chr complex dict divmod enumerate filter float frozenset int
isinstance iter len list map max min next ord pow range reversed round set slice sorted str sum
tuple zip AssertionError IndexError KeyError NotImplementedError RuntimeError TypeError
ValueError"""
_PURE_NUMPY = """arange argsort array cumsum diag dtype einsum expand_dims eye full identity
isscalar moveaxis ndarray ndim ones prod ravel reshape shape size squeeze sum swapaxes tensordot
transpose zeros"""
_PURE_TORCH = """Tensor add clone conj div divide einsum flatten is_tensor matmul moveaxis movedim
mul multiply neg negative permute ravel reshape squeeze sub subtract sum swapaxes tensordot
transpose true_divide unsqueeze"""
#: These write to no array but those that they are given: a few built-ins, and these packages.
_HARMLESS = {id(x) for x in (print, repr, format, type, hasattr)}
_HARMLESS_PACKAGES = {"numpy", "scipy", "time", "torch"}
#: A class's special names that no use of an instance calls. `dataclass` adds the last.
_IDLE = """__annotate_func__ __annotations__ __annotations_cache__ __dict__ __doc__ __firstlineno__
__getnewargs__ __init__ __match_args__ __module__ __new__ __orig_bases__ __post_init__ __slots__
__static_attributes__ __weakref__ __dataclass_fields__ __dataclass_params__ __getstate__
__replace__ __setstate__""".split()
_GENERATED = "__delattr__ __eq__ __hash__ __repr__ __setattr__".split()
_FIELD = type(vars(collections.namedtuple("Pair", "first"))["first"])
_FUNCTIONS = FunctionType, BuiltinFunctionType, type(np.sum)
#: `Py_TPFLAGS_IMMUTABLETYPE`, which no class that is written in Python has.
_IN_C = 1 << 8
_serials = itertools.count()


class Surroundings(NamedTuple):
    #: If the function is closed.
    key: bytes | None
    #: The distinct arrays among the arguments, where the function is closed.
    arrays: list[Any]
    #: All other arrays that it can reach, or None if there is no telling.
    reached: list[Any] | None
    #: The identities of the plain objects, which the key tells apart only by what is read of them.
    identities: tuple[int, ...] = ()
    #: Whether it may find with `is` that an argument is one of `reached`, as a stand-in never is.
    may_recognize: bool = False


class _OpenError(Exception):
    """There is no telling what the function can reach."""


@functools.cache
def _pure(torch: Any) -> dict[int, Any]:
    """The functions and classes that a closed function may use, by their identities."""
    found = [einsum, ncon, tensordot, functools.partial, functools.reduce, EllipsisType]
    found += [collections.Counter, collections.defaultdict, collections.OrderedDict]
    for module, names in (builtins, _PURE_BUILTINS), (np, _PURE_NUMPY), (torch, _PURE_TORCH):
        found += [getattr(module, name) for name in names.split() if module]
    for module in cmath, itertools, math, operator:
        found += [x for name, x in vars(module).items() if callable(x) and name[0] != "_"]
    for x in vars(np).values():
        found += [x] * (type(x) is np.ufunc or (type(x) is type and issubclass(x, np.number)))
    by_name = operator.attrgetter, operator.methodcaller
    return {id(x): x for x in found if x not in by_name}


@functools.lru_cache(maxsize=1024)
def _serial_of(kind: type) -> int:
    """Unlike its identity, it is never another class's later."""
    return next(_serials)


class _Sink(list[bytes]):
    """A file that takes only so much."""

    room: int

    def write(self, chunk: bytes) -> None:
        self.room -= len(chunk)
        if self.room < 0:
            raise _OpenError
        self.append(chunk)


def _outline(x: Any, arrays: list[Any], classes: set[type]) -> Any:
    """`x` without its arrays, which are appended to `arrays` in the order of `mapped`."""
    if (kind := type(x)) is dict:
        keys: Any = [*x]
        items: Any = x.values()
    elif kind is list or kind is tuple:
        keys, items = kind is list, x
    elif kind is collections.defaultdict or kind is collections.OrderedDict:
        keys, items = (kind, [*x], getattr(x, "default_factory", None)), x.values()
    elif issubclass(kind, tuple) and hasattr(kind, "_fields") and not hasattr(x, "__dict__"):
        keys, items = tuple.__new__(kind), x  # an empty one brings in the methods
    else:
        arrays += [x] * (kind in classes)
        return None if kind in classes else (x,)
    if classes.issuperset(map(type, items)):
        arrays += items
        return keys, len(x)
    return keys, [_outline(item, arrays, classes) for item in items]


class _Walk(pickle.Pickler):
    """Writes what an object holds as its state, where it may refer to the object again."""

    def __init__(self, sink: _Sink, pure: dict[int, Any], classes: set[type]) -> None:
        # From protocol 5 on, a `bytearray`, which an array's memory may be, would pass unseen.
        super().__init__(sink, 4)
        self._pure, self._classes, self.is_closed = pure, classes, True
        #: The arrays and the instances that were met, and each attribute that code or `**` names.
        self.reached, self.instances, self.attributes = list[Any](), list[Any](), {"keys"}

    def reducer_override(self, x: Any) -> Any:
        kind = type(x)
        if x is tuple or kind in (complex, range, slice, EllipsisType):
            return NotImplemented
        if id(x) in self._pure or x is UNBOUND:
            return tuple, (id(x),)
        if kind is FunctionType and x in FUSED:
            return tuple, (), [x.__dict__]  # with the function that it wraps
        if issubclass(kind, np.number | np.bool_):
            return tuple, (x.dtype.str, x.tobytes())
        if kind in self._classes or _is_harmless(x):
            self.reached += [x] * (kind in self._classes)
            self.is_closed = False
            return tuple, ()
        return tuple, (), self._state(x, kind)

    def _state(self, x: Any, kind: type) -> Any:
        if kind is FunctionType and not (names := names_of(x.__code__)).reaches_far:
            self.attributes |= names.attributes
            return names.serial, values_of(x, names), x.__defaults__, x.__kwdefaults__, x.__dict__
        if kind is functools.partial:
            return "partial", x.func, x.args, x.keywords, x.__dict__
        if kind is MethodType:
            return "method", x.__func__, x.__self__
        if kind is property:
            return "property", x.fget, x.fset, x.fdel
        if kind is staticmethod:
            return "static", x.__func__
        bases = [base for base in kind.__mro__ if base.__flags__ & _IN_C]
        is_plain = bases in ([object], [SimpleNamespace, object], [tuple, object])
        if not is_plain or kind is object or hasattr(kind, "__getattr__"):
            raise _OpenError
        self.instances.append(x)
        self.attributes.update(getattr(kind, "__dataclass_fields__", ()))
        return _serial_of(kind), [*x] if tuple in bases else None

    def finish(self) -> None:
        """Write those attributes of the instances that can be read, until no more turn up."""
        counts = 0, len(self.attributes)
        while counts != (counts := (len(self.instances), len(self.attributes))):
            self.dump([list(self._members(x)) for x in self.instances])
        if self.reached and not self.attributes.isdisjoint(["backward", "grad"]):
            raise _OpenError  # a tensor leads to others
        if self.instances and not self.attributes.isdisjoint(["format", "format_map"]):
            raise _OpenError  # a string names attributes too

    def _members(self, x: Any) -> Iterator[tuple[str, Any]]:
        kind, own = type(x), getattr(x, "__dict__", {})
        is_whole = kind is SimpleNamespace  # whose text and comparisons read every attribute
        yield from [pair for pair in own.items() if is_whole or pair[0] in self.attributes]
        is_generated = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
        for base in [base for base in kind.__mro__ if not base.__flags__ & _IN_C]:
            for name, member in vars(base).items():
                is_special = name.startswith("__") and name not in _IDLE
                if is_special and is_generated and name in _GENERATED and _is_made(member):
                    continue
                if (is_special or name in self.attributes) and type(member) is not _FIELD:
                    is_slot = type(member) is MemberDescriptorType
                    yield name, getattr(x, name, UNBOUND) if is_slot else member


def _is_made(method: Any) -> bool:
    """Whether `dataclass` or `namedtuple` has written a method, which then reads only fields."""
    code = getattr(getattr(method, "__wrapped__", method), "__code__", None)
    return code is None or code.co_filename in ("<string>", collections.__file__)


def _is_harmless(x: Any) -> bool:
    """A function is so by where it is from. A bound one may write to its owner, and is not."""
    if id(x) in _HARMLESS or type(x).__module__.startswith("numpy.random"):
        return True
    owner = x.__self__ if type(x) is BuiltinFunctionType else None
    if type(x) not in _FUNCTIONS or not (owner is None or type(owner) is ModuleType):
        return False
    return (getattr(x, "__module__", None) or "").partition(".")[0] in _HARMLESS_PACKAGES


def described(function: Any, arguments: Any) -> Surroundings:
    sink, torch, arrays = _Sink(), sys.modules.get("torch"), list[Any]()
    classes: Any = {np.ndarray, torch.Tensor, torch.nn.Parameter} if torch else {np.ndarray}
    walk = _Walk(sink, _pure(torch), classes)
    try:
        outline, repeats = _outline(arguments, arrays, classes), None
        sink.room = _MOST_BYTES + _KEY_BYTES * len(arrays)
        if len({*map(id, arrays)}) < len(arrays):
            first = dict[int, int]()
            repeats = [first.setdefault(id(x), i) for i, x in enumerate(arrays)]
            arrays = [arrays[i] for i in first.values()]
        walk.dump((function, outline, repeats))
        walk.finish()
    except (_OpenError, RecursionError):
        return Surroundings(None, [], None)
    key = b"".join(sink) if walk.is_closed else None
    identities = tuple([id(x) for x in walk.instances if not isinstance(x, tuple)])
    may_recognize = IS in walk.attributes and not {*map(id, walk.reached)}.isdisjoint(
        map(id, arrays)
    )
    return Surroundings(key, arrays, walk.reached, identities, may_recognize)
