"""Python objects in compiled code: reading and making them, their attributes, and calls of them.

An object turns into numbers, lists and records where an annotation asks for those, and they turn
into objects in the same way. New references are all released when the call from Python returns.
"""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Sequence
from functools import cache

from . import cpython, prelude
from .emitter import integer
from .expressions import Expressions
from .operators import as_word
from .types import FLOAT, INT, OBJECT, Type, UnsupportedError, Value, list_of


@cache
def declared_objects(module: str) -> frozenset[str]:
    """The globals of a module that are annotated as `Object`."""
    annotations = inspect.get_annotations(sys.modules[module])
    return frozenset([name for name, text in annotations.items() if text == "Object"])


class Objects(Expressions):
    #: What the module's code is given when it is loaded: "module:global", or an attribute's name.
    held: list[str]

    def c(self, name: str, *words: str) -> Value:
        return Value(self.external(name, "i64", *[f"i64 {word}" for word in words]), INT)

    def owned(self, reference: Value) -> Value:
        return Value(self.call_function(cpython.owned, as_word(reference)).word, OBJECT)

    def hold(self, text: str) -> Value:
        if text not in self.held:
            self.held.append(text)
        items = self.read(self.at("%context", prelude.HELD))
        return Value(self.read(self.at(items, self.held.index(text))), OBJECT)

    def call_object(self, function: Value, arguments: Sequence[ast.expr]) -> Value:
        words = self.new_list([], list_of(OBJECT), str(len(arguments) + 4))
        for node in arguments:
            if isinstance(node, ast.Starred):
                with self.each(node.value) as item:
                    self.append(words, self.packed(item))
            else:
                self.append(words, self.evaluate(node))
        items = self.read(self.at(words.word, prelude.ITEMS))
        call = self.c("PyObject_Vectorcall", function.word, items, self.length(words), "0")
        return self.owned(call)

    def coerce(self, value: Value, type: Type) -> str:
        if type.kind == "object" and value.type.kind not in ("object", "unknown"):
            if value.type.kind == "none":
                return self.hold("builtins:None").word
            return self.owned(Value(self.written(value), INT)).word
        if value.type.kind == "object" and type.kind not in ("object", "unknown", "none"):
            read = self.from_python(value.word, type)
            self.give_up_if(self.truth(self.c("PyErr_Occurred")))
            return read.word
        if value.type.kind == type.kind == "list":
            kinds = {value.type.item.kind, type.item.kind}
            if "object" in kinds and kinds - {"object", "unknown"}:
                count, get = self.walk(value)
                made = self.new_list([], type, count)
                with self.counting(count) as (index, _, _):
                    self.append(made, self.packed(get(index)))
                return made.word
        return super().coerce(value, type)

    def truth(self, value: Value) -> str:
        if value.type.kind == "object":
            value = self.call_function(cpython.is_true, as_word(value))
        return super().truth(value)

    def keys(self, value: Value) -> Value:
        if value.type.kind != "object":
            return super().keys(value)
        return Value(self.call_function(cpython.read_items, as_word(value)).word, list_of(OBJECT))

    def compare(self, operator: type, a: Value, b: Value) -> str:
        if "object" in (a.type.kind, b.type.kind):
            type = OBJECT if operator in (ast.Is, ast.IsNot) else FLOAT
            a, b = [Value(self.coerce(x, type), type) for x in (a, b)]
        return super().compare(operator, a, b)

    def member(self, owner: Value, name: str) -> Value:
        if owner.type.kind != "object":
            return super().member(owner, name)
        return self.owned(self.c("PyObject_GetAttr", owner.word, self.hold(name).word))

    def indexed(self, container: Value, node: ast.Subscript) -> Value:
        if container.type.kind != "object":
            return super().indexed(container, node)
        index = self.coerce(self.evaluate(node.slice), OBJECT)
        return self.owned(self.c("PyObject_GetItem", container.word, index))

    def _name(self, node: ast.Name) -> Value:
        module = self.names["__name__"]
        if node.id not in self.variables and node.id in declared_objects(module):
            return self.hold(f"{module}:{node.id}")
        return super()._name(node)

    def read_fields(self, source: str, types: list[Type]) -> list[Value]:
        parts = self._unpacked(Value(source, OBJECT), len(types))
        return [self.from_python(self.packed(x).word, type) for x, type in zip(parts, types)]

    def from_python(self, source: str, type: Type) -> Value:
        """A string is read as its hash, which tells it from others."""
        if type.kind == "float":
            return self.boxed(self.external("PyFloat_AsDouble", "double", f"i64 {source}"))
        if type.kind in ("int", "str"):
            name = "PyLong_AsLongLong" if type.kind == "int" else "PyObject_Hash"
            return Value(self.c(name, source).word, type)
        if type.kind in ("Borrowed", "object"):
            return Value(source, type)
        if type.kind not in ("list", "record"):
            raise UnsupportedError(f"{type} cannot be read from Python")
        none, absent = self.hold("builtins:None").word, self.new_block()
        self.branch(self.emit(f"icmp ne i64 {source}, {none}"), self.new_block(), absent)
        if type.kind == "record":
            value = self.new_record(self.read_fields(source, list(type.fields.values())), type)
        else:
            value = Value(self.keys(Value(source, OBJECT)).word, type)
            with self.counting(self.length(value)) as (index, _, _):
                slot = self.item(value, index, checked=False)
                self.write(slot, self.from_python(self.read(slot), type.item).word)
        return self.either([(self.block, value), (absent, Value("0", type))])

    def written(self, value: Value) -> str:
        """A new reference to `value` as a Python object."""
        kind = value.type.kind
        if kind == "int":
            return self.c("PyLong_FromLongLong", value.word).word
        if kind == "float":
            return self.external("PyFloat_FromDouble", "i64", f"double {self.double(value)}")
        if kind == "Words":
            size_bytes = self.emit(f"shl i64 {self.length(value)}, 3")
            items = self.read(self.at(value.word, prelude.ITEMS))
            return self.c("PyBytes_FromStringAndSize", items, size_bytes).word
        if kind in ("object", "none", "unknown"):
            word = value.word if kind == "object" else self.hold("builtins:None").word
            self.c("Py_IncRef", word)
            return word
        absent = self.new_block()
        self.branch(self.emit(f"icmp ne i64 {value.word}, 0"), self.new_block(), absent)
        count = str(len(value.type.fields)) if kind == "record" else self.length(self.keys(value))
        made = self.call_function(cpython.new_tuple, Value(count, INT))
        if kind == "record":
            for i, name in enumerate(value.type.fields):
                self._put(made, integer(i), self.field(value, name))
        else:
            _, get = self.walk(value)
            with self.counting(count) as (index, _, _):
                self._put(made, Value(index, INT), self.packed(get(index)))
        present, self.block = self.block, absent
        none = Value(self.written(self.constant(None)), INT)
        return self.either([(present, made), (self.block, none)]).word

    def _put(self, made: Value, index: Value, item: Value) -> None:
        self.call_function(cpython.put_item, made, index, Value(self.written(item), INT))
