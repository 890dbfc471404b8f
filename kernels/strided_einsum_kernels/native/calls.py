"""Translates calls: of functions and classes, of built-ins, and of lists' and dicts' methods."""

from __future__ import annotations

import ast
import heapq
import inspect
import math
import typing
from collections.abc import Sequence
from typing import Any

from . import cpython, markers, prelude
from .emitter import integer
from .objects import Objects
from .operators import as_word, as_words
from .types import (
    FLOAT,
    INT,
    NONE,
    OBJECT,
    Type,
    UnsupportedError,
    Value,
    annotated,
    defaults_of,
    list_of,
    record_of,
    source_of,
    words_of,
)

_ROUNDINGS = {int: "trunc", round: "rint", math.floor: "floor", math.ceil: "ceil"}
_IN_PRELUDE = {
    math.gcd: prelude.gcd,
    math.isqrt: prelude.isqrt,
    heapq.heappush: prelude.heap_push,
    heapq.heappop: prelude.heap_pop,
}
_REDUCTIONS = {
    sum: (ast.Add, 0),
    math.prod: (ast.Mult, 1),
    any: (ast.BitOr, 0),
    all: (ast.BitAnd, 1),
}
_OF_OBJECTS = {
    type: (cpython.type_of, OBJECT),
    markers.shape_of: (cpython.shape_of, list_of(INT)),
    markers.strides_of: (cpython.strides_of, list_of(INT)),
    markers.dtype_of: (cpython.dtype_of, OBJECT),
}
_MAKE_LISTS = (list, tuple, range, zip, enumerate, reversed)


class Calls(Objects):
    def call_value(
        self, function: Value, arguments: Sequence[Value], keywords: dict[str, Value]
    ) -> Value:
        """Call a function, a method or a closure."""
        raise NotImplementedError

    def call_function(self, function: Any, *arguments: Value) -> Value:
        if isinstance(function, type):
            return self._construct(function, arguments, {})
        return self.call_value(self.constant(function), arguments, {})

    def _call(self, node: ast.Call) -> Value:
        if isinstance(node.func, ast.Attribute):
            owner = self.evaluate(node.func.value)
            if owner.type.kind in ("list", "dict", "int", "Borrowed"):
                return self._method(owner, node.func.attr, [self.evaluate(x) for x in node.args])
            callee = self.member(owner, node.func.attr)
        else:
            callee = self.evaluate(node.func)
        if callee.type.kind == "object" and not node.keywords:
            return self.call_object(callee, node.args)
        if callee.type.kind == "record":
            callee = self.member(callee, "__call__")
        thing = callee.type.origin
        if thing in _MAKE_LISTS:
            return self.collected(node.args[0] if thing in (list, tuple) else node)
        if thing in _REDUCTIONS:
            return self._reduced(thing, node.args[0])
        if thing is bool:
            return self.boolean(self.condition(node.args[0]))
        values = [self.evaluate(x) for x in node.args]
        keywords = {str(x.arg): self.evaluate(x.value) for x in node.keywords}
        if callee.type.kind == "static":
            return self._builtin(thing, values, keywords)
        if self.names.get("lasting") is markers.lasting and ast.unparse(node.func) == "lasting":
            self.call_function(prelude.reserve, as_word(values[0]), *values[1:] or [integer(0)])
            self.write(self.at(values[0].word, prelude.LASTING), "1")
            return values[0]
        if callee.type.origin is source_of(markers.repeat):
            return self.call_function(prelude.repeat, as_word(values[0]), *values[1:])
        return self.call_value(callee, values, keywords)

    def _reduced(self, function: Any, node: ast.expr) -> Value:
        """A sum or a product starts as an integer, and turns into a float with its first term."""
        operator, start = _REDUCTIONS[function]
        slots = {"int": self.slot(str(start)), "float": self.slot(self.constant(1.0 * start).word)}
        with self.each(node) as item:
            term = self.packed(item)
            term = self.boolean(self.truth(term)) if function in (any, all) else term
            slot = slots[term.type.kind]
            self.write(slot, self.binary(operator, Value(self.read(slot), term.type), term).word)
        return Value(self.read(slot), term.type)

    def _builtin(self, thing: Any, values: list[Value], keywords: dict[str, Value]) -> Value:
        first, key = values[0] if values else integer(0), keywords.get("key")
        if thing in (min, max):
            return self._extreme(thing is min, values, key, keywords.get("default"))
        if thing is sorted and keywords.keys() <= {"key"}:
            key = key or self.constant(prelude.itself)
            return self.call_function(prelude.in_order, self.keys(first), key)
        if thing in _OF_OBJECTS:
            read, result = _OF_OBJECTS[thing]
            return Value(self.call_function(read, as_word(first)).word, result)
        if thing is int and first.type.kind == "object":
            return Value(self.coerce(first, INT), INT)
        if thing is len:
            return Value(self.length(self.keys(first)), INT)
        if thing is abs:
            return self.extreme(ast.Gt, first, self.binary(ast.Sub, integer(0), first))
        if thing is float:
            return Value(self.coerce(first, FLOAT), FLOAT)
        if thing in _ROUNDINGS:
            return self.rounded(first, _ROUNDINGS[thing])
        if thing in _IN_PRELUDE:
            return self.call_function(_IN_PRELUDE[thing], *values)
        if thing in (math.sqrt, math.log2):
            self.give_up_if(
                self.compare(ast.LtE if thing is math.log2 else ast.Lt, first, integer(0))
            )
            name = f"llvm.{thing.__name__}.f64"
            return self.boxed(self.external(name, "double", f"double {self.double(first)}"))
        if thing is markers.Words:
            return Value(self.coerce(first, as_words(first).type), Type("Words"))
        if typing.get_origin(thing) in (list, dict) and not values:
            kind: Any = annotated(thing, self.names)
            if kind.kind == "list":
                return self.new_list([], kind)
            return Value(self._dict(None).word, kind)
        if inspect.isclass(thing):
            return self._construct(thing, values, keywords)
        return self._intrinsic(thing, values)

    def _extreme(
        self, is_min: bool, values: list[Value], key: Value | None, default: Value | None
    ) -> Value:
        if len(values) > 1 and not key:
            best = values[0]
            for value in values[1:]:
                best = self.extreme(ast.Lt if is_min else ast.Gt, best, value)
            return best
        items, arms = self.keys(self.packed(values) if values[1:] else values[0]), []
        if default:
            self.branch(self.truth(items), self.new_block(), empty := self.new_block())
            arms.append((empty, default))
        key = key or self.constant(prelude.itself)
        best = self.call_function(prelude.least, items, key, integer(1 if is_min else -1))
        return self.either([(self.block, best), *arms])

    def _construct(self, cls: Any, values: Sequence[Value], keywords: dict[str, Value]) -> Value:
        type, defaults = record_of(cls), defaults_of(cls)
        if defaults is None:
            made = self.new_record([], type, words_of(cls))
            self.call_value(self.member(made, "__init__"), values, keywords)
            return made
        rest = [
            keywords.get(x) or self.constant(defaults[x]) for x in [*type.fields][len(values) :]
        ]
        return self.new_record([*values, *rest], type)

    def _method(self, owner: Value, name: str, values: list[Value]) -> Value:
        item = owner.type.item
        match owner.type.kind, name:
            case "int", "bit_length":
                size = self._builtin(abs, [owner], {}).word
                zeros = self.external("llvm.ctlz.i64", "i64", f"i64 {size}", "i1 false")
                return Value(self.emit(f"sub i64 64, {zeros}"), INT)
            case "Borrowed", "get":
                return self.call_function(cpython.borrowed_get, as_word(owner), *values)
            case "dict", "get":
                position, missing = self.position(owner, values[0]), self.new_block()
                self.branch(self.emit(f"icmp sge i64 {position}, 0"), self.new_block(), missing)
                found = Value(self.walk(self.values(owner))[1](position)[0], item)
                return self.either([(self.block, found), (missing, [*values, Value("0", NONE)][1])])
            case "dict", "values":
                return self.values(owner)
            case "list", "append":
                return self.append(owner, values[0])
            case "list", "insert":
                word = Value(self.coerce(values[1], item), INT)
                return self.call_function(prelude.insert, as_words(owner), values[0], word)
            case "list", "index" | "remove":
                at = Value(self.position(owner, values[0]), INT)
                self.give_up_if(self.compare(ast.Lt, at, integer(0)))
                return at if name == "index" else self._method(owner, "pop", [at])
            case "list", "pop":
                at = values[0] if values else integer(-1)
                return Value(self.call_function(prelude.pop, as_words(owner), at).word, item)
        raise UnsupportedError(f"{owner.type} has no method {name}")

    def _intrinsic(self, thing: Any, values: list[Value]) -> Value:
        words = [value.word for value in values]
        if thing is prelude.context or thing is prelude.raw:
            return Value(words[0] if words else "%context", INT)
        if thing is prelude.peek:
            return Value(self.read(self.at(*words)), INT)
        if thing is prelude.poke:
            self.write(self.at(words[0], words[1]), words[2])
            return Value("0", NONE)
        if thing is not prelude.c_call and thing is not prelude.unchecked:
            raise UnsupportedError(f"cannot call {thing}")
        name, arguments = values[0].type.origin, [f"i64 {word}" for word in words[1:]]
        if thing is prelude.unchecked:
            return Value(self.emit(f"{name} i64 {words[1]}, {words[2]}"), INT)
        return Value(self.external(name, "i64", *arguments), INT)
