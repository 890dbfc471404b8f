"""What a function takes from outside, as its bytecode says."""

from __future__ import annotations

import dis
import itertools
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .errors import TraceError

_ARRAY_CLASSES = {"ndarray", "generic", "Tensor", "Parameter", "float32", "float64", "complex128"}
#: Instructions and attributes that reach further than the names in a function say.
_FAR_INSTRUCTIONS = {"IMPORT_NAME", "LOAD_BUILD_CLASS", "LOAD_NAME", "MATCH_CLASS"}
_FAR_ATTRIBUTES = "__", "gi_", "cr_", "ag_", "ctypes"
#: Stands for the value of a name that has none.
UNBOUND = object()
#: Among the attributes of code that compares identities.
IS = "is"
_serials = itertools.count()


class Names(NamedTuple):
    """What some code, and the code within it, takes from outside."""

    serial: int
    #: Each global or free variable, followed by the attributes that are taken of it.
    globals: Sequence[tuple[str, ...]]
    free: Sequence[tuple[str, ...]]
    attributes: frozenset[str]
    reaches_far: bool


@lru_cache(maxsize=4096)
def names_of(code: CodeType) -> Names:
    chains: tuple[list[list[str]], list[list[str]]] = [], []
    codes, attributes, reaches_far, chain = [code], list[str](), False, None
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
            attributes += [word] * name.endswith(("_ATTR", "_METHOD")) + [IS] * (name == "IS_OP")
            reaches_far |= name in _FAR_INSTRUCTIONS
    reaches_far |= any([word.startswith(_FAR_ATTRIBUTES) for word in attributes])
    distinct = [list(dict.fromkeys(map(tuple, own))) for own in chains]
    return Names(next(_serials), distinct[0], distinct[1], frozenset(attributes), reaches_far)


def values_of(function: FunctionType, names: Names) -> list[Any]:
    """The value of each of `names`, as far as it is a module's."""
    scope, fallback = function.__globals__, function.__builtins__  # type: ignore[attr-defined]
    roots = [scope.get(x[0], fallback.get(x[0], UNBOUND)) for x in names.globals]
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    for name, *_ in names.free:
        try:
            roots.append(cells[name].cell_contents)
        except ValueError:
            roots.append(UNBOUND)
    for i, chain in enumerate((*names.globals, *names.free)):
        for name in chain[1:]:
            if type(roots[i]) is not ModuleType or name not in vars(roots[i]):
                break  # a module may compute what it lacks
            roots[i] = vars(roots[i])[name]
    return roots


def refuse_exact_types(function: Any) -> None:
    """`type(x)` is the one question that a stand-in cannot answer, so look for it in the code.

    This covers `function`, and the functions of its module that it reaches by name.
    """
    functions = [getattr(function, "__func__", getattr(function, "func", function))]
    for own in functions:
        if type(own) is FunctionType and own.__module__ == functions[0].__module__:
            names = names_of(own.__code__)
            words = {word for chain in (*names.globals, *names.free) for word in chain}
            if ("type",) in names.globals and words & _ARRAY_CLASSES:
                raise TraceError(f"type(x) of an array in {own.__name__}: use isinstance")
            found = [x for x in values_of(own, names) if type(x) is FunctionType]
            functions += [x for x in dict.fromkeys(found) if x not in functions]
