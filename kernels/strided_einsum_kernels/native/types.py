"""The types of compiled values. Every value is one 64-bit word: a number or an address."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import sys
import textwrap
import typing
from collections import abc
from functools import cache
from types import NoneType, UnionType
from typing import Any, NamedTuple

from .markers import Borrowed, Words

_SEQUENCES = (list, tuple, abc.Sequence, abc.Iterable, abc.Collection)


class UnsupportedError(TypeError):
    """The code is outside the subset that compiles."""


@dataclasses.dataclass(eq=False)
class Type:
    """An "unknown" type, as of the items of `[]`, becomes the first that it is unified with."""

    kind: str
    #: Of a "list", which tuples of one type are too, or of the values of a "dict".
    item: Any = None
    #: Of a "record", in memory order; or the variables that a "function" holds.
    fields: dict[str, Type] = dataclasses.field(default_factory=dict)
    #: A record's class, a function's `Source`, or the Python object that is "static".
    origin: Any = None

    @property
    def key(self) -> Any:
        """Equal for types that can share a compiled function."""
        if self.kind == "record" and self.origin:
            return self.origin
        fields = tuple([field.key for field in self.fields.values()])
        return self.kind, self.item and self.item.key, fields, self.origin

    def __repr__(self) -> str:
        return getattr(self.origin, "__name__", self.kind) + (f"[{self.item}]" if self.item else "")


INT, FLOAT, NONE, OBJECT = Type("int"), Type("float"), Type("none"), Type("object")


class Value(NamedTuple):
    """An `i64` in LLVM's text, and what it stands for. A float is held as its bits."""

    word: str
    type: Type


@dataclasses.dataclass(eq=False)
class Source:
    """A function's syntax and globals."""

    node: ast.FunctionDef | ast.Lambda
    names: dict[str, Any]


def list_of(item: Type | None = None) -> Type:
    return Type("list", item or Type("unknown"))


def static(thing: Any) -> Value:
    return Value("0", Type("static", origin=thing))


def unify(a: Type, b: Type) -> Type:
    """The type that values of both have."""
    if a.kind == "none" or b.kind == "none":
        return b if a.kind == "none" else a
    if "unknown" in (a.kind, b.kind):
        unknown, known = (a, b) if a.kind == "unknown" else (b, a)
        unknown.__dict__ = known.__dict__
    elif a.kind == b.kind and a.item:
        unify(a.item, b.item)
    elif a.kind == b.kind == "record" and not (a.origin or b.origin):
        for first, second in zip(a.fields.values(), b.fields.values(), strict=True):
            unify(first, second)
    elif a.key != b.key:
        raise UnsupportedError(f"{a} meets {b}")
    return a


@cache
def source_of(function: Any) -> Source:
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(node, ast.FunctionDef)
    return Source(
        ast.increment_lineno(node, function.__code__.co_firstlineno - 1), function.__globals__
    )


def annotated(annotation: Any, names: dict[str, Any]) -> Type | None:
    """The type that an annotation names, or None if it leaves that to the value."""
    if isinstance(annotation, ast.AST):
        annotation = ast.unparse(annotation)
    annotation = getattr(annotation, "__forward_arg__", annotation)
    if isinstance(annotation, str):
        annotation = eval(annotation, names)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return OBJECT
    parts = [annotated(x, names) for x in arguments if x not in (..., NoneType)]
    if annotation in (int, bool, float):
        return FLOAT if annotation is float else INT
    if annotation in (str, Borrowed, Words):
        return Type(annotation.__name__)
    if origin in (UnionType, typing.Union):
        # Records with the same fields are read as the first of them.
        alike = all([part and list(part.fields) == list(parts[0].fields) for part in parts])  # type: ignore[union-attr]
        return parts[0] if len(parts) == 1 or alike and parts[0].fields else None  # type: ignore[union-attr]
    if origin and None not in parts:
        if origin in (dict, abc.Mapping):
            return Type("dict", parts[1])
        if origin in _SEQUENCES:
            return tuple_of(parts)  # type: ignore[arg-type]
    is_class = isinstance(annotation, type) and annotation not in (Any, object, list)
    return record_of(annotation) if is_class and not origin else None


def tuple_of(parts: list[Type]) -> Type:
    """A tuple whose items have one type is a list, and any other a record."""
    if len({part.key for part in parts}) > 1:
        return Type("record", fields={str(i): part for i, part in enumerate(parts)})
    return list_of(parts[0] if parts else None)


@cache
def record_of(cls: Any) -> Type:
    """A class without declared fields gets them as its methods assign to them."""
    names = vars(sys.modules[cls.__module__])
    declared = inspect.get_annotations(cls).items()
    fields = {name: annotated(x, names) or Type("unknown") for name, x in declared}
    return Type("record", fields=fields, origin=cls)


def defaults_of(cls: Any) -> dict[str, Any] | None:
    """The default values of a named tuple or a dataclass, and None for another class."""
    if dataclasses.is_dataclass(cls):
        return {field.name: field.default for field in dataclasses.fields(cls)}
    return getattr(cls, "_field_defaults", None)


@cache
def words_of(cls: Any) -> int:
    """How many fields the methods of an ordinary class give its objects."""
    methods = [source_of(x).node for x in vars(cls).values() if inspect.isfunction(x)]
    nodes = [node for method in methods for node in ast.walk(method)]
    stored = [x.attr for x in nodes if isinstance(x, ast.Attribute) and type(x.ctx) is ast.Store]
    return len({*stored, *inspect.get_annotations(cls)})
