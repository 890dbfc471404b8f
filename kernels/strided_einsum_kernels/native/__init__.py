"""Compiles planning code, written in plain Python, to machine code.

Planning a step takes hundreds of microseconds in the interpreter, and a few when compiled.
`compiled(f)` equals `f`: whenever the machine code meets what it does not handle, such as an
overflow, an index out of range or a `raise`, it gives up and the interpreter runs `f`. So `f` must
be safe to start again. Numba would need a minute for the planner, and a runtime for its lists.

| The code may use | With |
|---|---|
| `int`, `bool`, `float` | Arithmetic, comparisons, `abs`, `min`, `max`, `round`, parts of `math` |
| Lists and tuples | Indices, slices, operators, comprehensions, `sorted`, `sum`, `heapq` |
| Dictionaries with `int` keys | Indices, `in`, `get`, `items`, `values`, comprehensions |
| Classes, named tuples, dataclasses | Fields, methods, properties; `None` in place of one |
| Functions and lambdas | As arguments too. A closure holds its variables' values when it is made |
| Python objects, as `Held` | Attributes, items, calls, `is`, `type`, loops; not within `scoped()` |
| Statements | `if`, `for`, `while`, `return`, `raise`, assignments, `with scoped()` |

A name keeps the type of its first value, and a list may not change length inside a loop over it.
The arguments' annotations say how to read them. Lists and named tuples come back as tuples.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, ParamSpec, TypeVar

from .cpython import API
from .markers import (
    Borrowed,
    Held,
    Object,
    Words,
    dtype_of,
    lasting,
    repeat,
    scoped,
    shape_of,
    strides_of,
)

__all__ = [
    "Borrowed", "Held", "Object", "Tiered", "Words", "compiled", "dtype_of", "lasting", "repeat",
    "scoped", "shape_of", "strides_of",
]  # fmt: skip

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
#: The calls of a `Tiered` function that repay loading it, and that repay compiling it.
_FEW_CALLS, _MANY_CALLS = 4, 10_000


def compiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`function` as machine code, for positional arguments. It is loaded or compiled now."""
    return _compiled(function)  # type: ignore[no-any-return]


class Tiered:
    """`run` is `function`, which is interpreted until machine code is worth its wait.

    That is from its second call on if other code has been compiled, or this has been before.
    """

    __slots__ = ("_calls", "_function", "run")

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._calls = function, 0
        self.run: Callable[..., Any] = self._counted

    def _counted(self, *arguments: Any) -> Any:
        self._calls = calls = self._calls + 1
        is_cheap = calls > 1 and _compiled.cache_info().currsize
        if is_cheap or calls > _MANY_CALLS or (calls == _FEW_CALLS and self._is_on_disk()):
            self.run = compiled(self._function)
        return self._function(*arguments)

    def _is_on_disk(self) -> bool:
        return _store(self._function).read(_name(self._function)) is not None


def _name(function: Any) -> str:
    return f"native_{function.__module__}_{function.__name__}".replace(".", "_")


def _store(function: Any) -> Any:
    from ..cpu import jit

    return jit.store_for(_name(function), _identity(function))


@cache
def _compiled(function: Any) -> Any:
    from ..cpu import jit

    def make_ir() -> str:
        from .boundary import module_ir

        return module_ir(function, name)

    jit.link_python(*API)
    name = _name(function)
    address = jit.load_module(name, _store(function), make_ir)
    held = map(_held, ctypes.string_at(jit.address_of(f"{name}_held")).decode().split())
    return jit.python_function(address, (function, *held))


def _held(text: str) -> Any:
    module, _, name = text.rpartition(":")
    return getattr(sys.modules[module], name) if module else sys.intern(name)


def _identity(function: Any) -> str:
    """Changes with this package, and with the modules and constants that `function` can reach."""
    package, digest = function.__module__.partition(".")[0], sha256(_own_digest())
    names, seen = [function.__module__], {function.__module__}
    for name in names:
        own, homes = _contents(name)
        digest.update(own)
        names += [home for home in homes if home not in seen and home.startswith(package)]
        seen.update(homes)
    return digest.hexdigest()


@cache
def _own_digest() -> bytes:
    sources = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
    return sha256(b"".join([sys.version.encode(), *sources])).digest()


@cache
def _contents(name: str) -> tuple[bytes, dict[str, None]]:
    """A digest of a module and its constants, and where its functions and classes come from."""
    module, homes = sys.modules[name], dict[str, None]()
    with open(module.__file__ or "", "rb", buffering=0) as file:
        digest = sha256(file.read())
    for key, value in list(vars(module).items()):
        if (kind := type(value)) is FunctionType or isinstance(value, type):
            homes[value.__module__] = None
        elif (kind is int or kind is float) and key.isupper():
            digest.update(repr(value).encode())
        elif kind is ModuleType and value.__name__ != f"{name}.{key}":  # which any import may add
            homes[value.__name__] = None
    return digest.digest(), homes
