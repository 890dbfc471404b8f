"""All that a call can depend on but for the values in its arrays, as bytes.

A *closed* function reaches only numbers, strings, built-in containers, other closed functions, and
library functions that are known to be pure. What it does follows from those and from its arguments'
layouts. So while they stay the same it need not run again, and it has no other name by which to
write to an argument.
"""

from __future__ import annotations

import builtins
import cmath
import collections
import dis
import functools
import itertools
import math
import operator
import pickle
import sys
from collections.abc import Sequence
from types import CodeType, EllipsisType, FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from ..api.functions import einsum, ncon, tensordot
from .errors import TraceError

#: The results of `fuse`. Within another they are the function that they wrap.
FUSED: WeakSet[Any] = WeakSet()
#: Larger surroundings could take longer to describe than the function takes to run.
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
_ARRAY_CLASSES = {"ndarray", "generic", "Tensor", "Parameter", "float32", "float64", "complex128"}
#: Instructions and attributes that reach further than the names in a function say.
_FAR_INSTRUCTIONS = {"IMPORT_NAME", "LOAD_BUILD_CLASS", "LOAD_NAME"}
_FAR_ATTRIBUTES = "_", "gi_", "cr_", "ag_", "ctypes"
_serials = itertools.count()


class _OpenError(Exception):
    """The function is not closed."""


class _Names(NamedTuple):
    """What some code, and the code within it, takes from outside."""

    serial: int
    #: Each global or free variable, followed by the attributes that are taken of it.
    globals: Sequence[tuple[str, ...]]
    free: Sequence[tuple[str, ...]]
    reaches_far: bool


@functools.lru_cache(maxsize=4096)
def _names_of(code: CodeType) -> _Names:
    chains: tuple[list[list[str]], list[list[str]]] = [], []
    codes, reaches_far, chain = [code], False, None
    for own in codes:
        codes += [x for x in own.co_consts if type(x) is CodeType]
        for x in dis.get_instructions(own):
            name, word = x.opname, x.argval
            if name.endswith("_GLOBAL") or (name.endswith("_DEREF") and word in code.co_freevars):
                chains[name.endswith("_DEREF")].append(chain := [word])
            elif chain and name in ("LOAD_ATTR", "LOAD_METHOD"):
                chain.append(word)
            elif name != "EXTENDED_ARG":
                chain = None
            is_attribute = name.endswith(("_ATTR", "_METHOD"))
            reaches_far |= word.startswith(_FAR_ATTRIBUTES) if is_attribute else False
            reaches_far |= name in _FAR_INSTRUCTIONS
    distinct = [list(dict.fromkeys(map(tuple, own))) for own in chains]
    return _Names(next(_serials), distinct[0], distinct[1], reaches_far)


def _reached(function: FunctionType, names: _Names) -> list[Any]:
    """The value of each of `names`, as far as it is a module's. What is unbound is `_Names`."""
    scope, fallback = function.__globals__, function.__builtins__
    roots = [scope.get(x[0], fallback.get(x[0], _Names)) for x in names.globals]
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    for name, *_ in names.free:
        try:
            roots.append(cells[name].cell_contents)
        except ValueError:
            roots.append(_Names)
    for i, chain in enumerate((*names.globals, *names.free)):
        for name in chain[1:]:
            if type(roots[i]) is not ModuleType:
                break
            roots[i] = vars(roots[i]).get(name, _Names)
    return roots


@functools.cache
def _pure(torch: Any) -> dict[int, Any]:
    """The functions and classes that a closed function may use, by their identities."""
    found = [einsum, ncon, tensordot, functools.partial, functools.reduce, EllipsisType]
    found += [collections.Counter, collections.defaultdict, collections.OrderedDict]
    for module, names in (builtins, _PURE_BUILTINS), (np, _PURE_NUMPY), (torch, _PURE_TORCH):
        found += [getattr(module, name) for name in names.split() if module]
    for module in cmath, itertools, math, operator:
        found += [x for name, x in vars(module).items() if callable(x) and name[0] != "_"]
    numbers = [x for x in vars(np).values() if type(x) is type and issubclass(x, np.number)]
    return {
        id(x): x for x in (*found, *numbers, *filter(np.ufunc.__instancecheck__, vars(np).values()))
    }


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
    else:
        arrays += [x] * (kind in classes)
        return None if kind in classes else (x,)
    if classes.issuperset(map(type, items)):
        arrays += items
        return keys, len(x)
    return keys, [_outline(item, arrays, classes) for item in items]


class _Objects(pickle.Pickler):
    """Writes what an object holds as its state, where it may refer to the object again."""

    pure: dict[int, Any]

    def reducer_override(self, x: Any) -> Any:
        kind = type(x)
        if x is tuple or kind in (complex, range, slice, EllipsisType):
            return NotImplemented
        if id(x) in self.pure:
            return tuple, (id(x),)
        if kind is FunctionType and x in FUSED:
            return tuple, (), [x.__wrapped__]
        if kind is FunctionType and not (names := _names_of(x.__code__)).reaches_far:
            defaults = x.__defaults__, x.__kwdefaults__
            return tuple, (), (names.serial, _reached(x, names), defaults, x.__dict__)
        if kind is functools.partial:
            return tuple, (), (x.func, x.args, x.keywords, x.__dict__)
        if issubclass(kind, np.number | np.bool_):
            return tuple, (x.dtype.str, x.tobytes())
        raise _OpenError


def described(function: Any, arguments: Any) -> tuple[bytes | None, list[Any]]:
    """The surroundings if `function` is closed, and then the distinct arrays in `arguments`."""
    sink, torch, arrays = _Sink(), sys.modules.get("torch"), list[Any]()
    classes: Any = {np.ndarray, torch.Tensor, torch.nn.Parameter} if torch else {np.ndarray}
    # From protocol 5 on, a `bytearray`, which an array's memory may be, would pass unseen.
    objects = _Objects(sink, 4)
    try:
        outline, repeats = _outline(arguments, arrays, classes), None
        objects.pure, sink.room = _pure(torch), _MOST_BYTES + _KEY_BYTES * len(arrays)
        if len({*map(id, arrays)}) < len(arrays):
            first = dict[int, int]()
            repeats = [first.setdefault(id(x), i) for i, x in enumerate(arrays)]
            arrays = [arrays[i] for i in first.values()]
        objects.dump((function, outline, repeats))
    except (_OpenError, RecursionError):
        return None, []
    return b"".join(sink), arrays


def refuse_exact_types(function: Any) -> None:
    """`type(x)` is the one question that a stand-in cannot answer, so look for it in the code.

    This covers `function`, and the functions of its module that it reaches by name.
    """
    functions = [getattr(function, "__func__", getattr(function, "func", function))]
    for own in functions:
        if type(own) is FunctionType and own.__module__ == functions[0].__module__:
            names = _names_of(own.__code__)
            words = {word for chain in (*names.globals, *names.free) for word in chain}
            if ("type",) in names.globals and words & _ARRAY_CLASSES:
                raise TraceError(f"type(x) of an array in {own.__name__}: use isinstance")
            found = [x for x in _reached(own, names) if type(x) is FunctionType]
            functions += [x for x in dict.fromkeys(found) if x not in functions]
