"""Translates expressions, and the loops of comprehensions."""

from __future__ import annotations

import ast
import builtins
import inspect
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from . import prelude
from .emitter import common_type, integer, real
from .operators import Operators, as_table, as_word, as_words
from .types import (
    INT,
    NONE,
    Source,
    Type,
    UnsupportedError,
    Value,
    list_of,
    source_of,
    static,
    tuple_of,
)

#: An item of a loop. Those of `zip` and `enumerate` stay apart, since they are mostly unpacked.
Item = Value | list[Any]
#: The length of what a loop walks, and what emits the item at an index.
Stream = tuple[str, Callable[[str], Item]]


class Expressions(Operators):
    """`names` are the function's globals."""

    def __init__(self, declarations: dict[str, None], names: dict[str, Any]) -> None:
        super().__init__(declarations)
        self.names = names
        #: Each variable's slot and type.
        self.variables: ChainMap[str, Value] = ChainMap()

    def evaluate(self, node: ast.AST) -> Value:
        if not (translate := getattr(self, f"_{type(node).__name__.lower()}", None)):
            raise UnsupportedError(f"no {type(node).__name__}")
        return translate(node)  # type: ignore[no-any-return]

    def condition(self, node: ast.expr) -> str:
        if isinstance(node, ast.BoolOp):
            tests = [ast.Call(ast.Name("bool"), [x], []) for x in node.values]
            return self.truth(self._boolop(ast.BoolOp(node.op, list[ast.expr](tests))))
        return self.truth(self.evaluate(node))

    def constant(self, thing: Any) -> Value:
        if isinstance(thing, int | float):
            return real(thing) if isinstance(thing, float) else integer(thing)
        if isinstance(thing, tuple):
            return self.packed([self.constant(x) for x in thing])
        if inspect.isfunction(thing):
            return Value("0", Type("function", origin=source_of(thing)))
        return Value("0", NONE) if thing is None else static(thing)

    def packed(self, item: Item) -> Value:
        if isinstance(item, Value):
            return item
        values = [self.packed(part) for part in item]
        type = tuple_of([value.type for value in values])
        return self.new_list(values, type) if type.item else self.new_record(values, type)

    def closure(self, node: ast.FunctionDef | ast.Lambda) -> Value:
        used = dict.fromkeys([x.id for x in ast.walk(node) if isinstance(x, ast.Name)])
        own = {argument.arg for argument in node.args.args}
        held = {x: self._name(ast.Name(x)) for x in used if x in self.variables and x not in own}
        fields = {name: value.type for name, value in held.items()}
        type = Type("function", fields=fields, origin=Source(node, self.names))
        return self.new_record(list(held.values()), type) if held else Value("0", type)

    def assign(self, target: ast.expr, item: Item, fresh: bool = False) -> None:
        """A `fresh` name, as a loop's is, may take another type than it had."""
        if isinstance(target, ast.Tuple):
            for part, value in zip(
                target.elts, self._unpacked(item, len(target.elts)), strict=True
            ):
                self.assign(part, value, fresh)
            return
        value = self.packed(item)
        if isinstance(target, ast.Name):
            known = self.variables.maps[0].get(target.id)
            if not known or (fresh or target.id == "_") and known.type.key != value.type.key:
                known = self.variables[target.id] = Value(self.slot(), value.type)
            self.write(known.word, self.coerce(value, known.type))
        elif isinstance(target, ast.Attribute):
            record = self.evaluate(target.value)
            type = record.type.fields.setdefault(target.attr, value.type)
            position = list(record.type.fields).index(target.attr)
            self.write(self.at(record.word, position), self.coerce(value, type))
        elif isinstance(target, ast.Subscript):
            container = self.evaluate(target.value)
            word = Value(self.coerce(value, container.type.item), INT)
            if container.type.kind == "dict":
                key = self.evaluate(target.slice)
                self.call_function(prelude.Table.put, as_table(container), key, word)
            else:
                self.write(self._item_slot(container, target.slice), word.word)
        else:
            raise UnsupportedError("cannot assign to this")

    def stream(self, node: ast.expr) -> Stream:
        """What a loop over `node` walks. Ranges, `zip` and the like make no list."""
        name, parts = "", []
        if isinstance(node, ast.Call):
            name, parts = (
                getattr(node.func, "id", None) or getattr(node.func, "attr", ""),
                node.args,
            )
        if name == "range":
            return self._range([self.evaluate(part) for part in parts])
        if name == "reversed":
            count, get = self.stream(parts[0])
            last = self.emit(f"sub i64 {count}, 1")
            return count, lambda i: get(self.emit(f"sub i64 {last}, {i}"))
        if name == "enumerate":
            count, get = self.stream(parts[0])
            first = self.evaluate(parts[1]) if parts[1:] else integer(0)
            return count, lambda i: [self.binary(ast.Add, first, Value(i, INT)), get(i)]
        if name == "zip":
            return self._zipped([self.stream(part) for part in parts])
        if name == "items":
            dictionary = self.evaluate(node.func.value)  # type: ignore[attr-defined]
            return self._zipped([self.walk(dictionary), self.walk(self.values(dictionary))])
        return self.walk(self.evaluate(node))

    def walk(self, value: Value) -> Stream:
        items = self.keys(value)
        return self.length(items), lambda i: Value(
            self.read(self.item(items, i, checked=False)), items.type.item
        )

    @contextmanager
    def each(self, node: ast.expr, begin: Callable[[str], Any] = str) -> Iterator[Item]:
        """Run the body for each item of `node`, without making the list of a comprehension.

        `begin` is called ahead of the loops, with the length of the outermost.
        """
        if not isinstance(node, ast.ListComp | ast.GeneratorExp):
            count, get = self.stream(node)
            begin(count)
            with self.counting(count) as (index, _, _):
                yield get(index)
            return
        outer, self.variables = self.variables, self.variables.new_child()
        with ExitStack() as loops:
            for generator in node.generators:
                item = loops.enter_context(self.each(generator.iter, begin))
                begin = str
                self.assign(generator.target, item, fresh=True)
                for test in generator.ifs:
                    loops.enter_context(self.when(self.condition(test)))
            yield self.unpacked_tuple(node.elt)
        self.variables = outer

    def collected(self, node: ast.expr) -> Value:
        """A new list of the items of `node`."""
        made, type = list[Value](), list_of()

        def begin(count: str) -> None:
            made.append(self.new_list([], type, count))

        with self.each(node, begin) as item:
            self.append(made[0], self.packed(item))
        return made[0]

    def append(self, items: Value, value: Value) -> Value:
        word = Value(self.coerce(value, items.type.item), INT)
        return self.call_function(prelude.append, as_word(items), word)

    def extend(self, items: Value, more: Value) -> Value:
        added = Value(self.coerce(self.keys(more), items.type), INT)
        return self.call_function(prelude.extend, as_word(items), added)

    def unpacked_tuple(self, node: ast.expr) -> Item:
        """The value of `node`, or its items if it is a tuple that may never have to be made."""
        if isinstance(node, ast.Tuple) and not any([type(x) is ast.Starred for x in node.elts]):
            return [self.unpacked_tuple(x) for x in node.elts]
        return self.evaluate(node)

    def _unpacked(self, item: Item, count: int) -> Sequence[Item]:
        if isinstance(item, list):
            return item
        if item.type.kind == "record":
            return [self.field(item, name) for name in item.type.fields]
        length, get = self.walk(item)
        self.give_up_if(self.emit(f"icmp ne i64 {length}, {count}"))
        return [get(str(i)) for i in range(count)]

    def _range(self, bounds: list[Value]) -> Stream:
        start, stop, step = [*[integer(0)] * (len(bounds) == 1), *bounds, integer(1)][:3]
        span = self.binary(ast.Sub, stop, start)
        if step.word != "1":
            backwards = self.binary(ast.FloorDiv, self.binary(ast.Sub, start, stop), step)
            span = self.binary(ast.Sub, integer(0), backwards)
        return self.extreme(ast.Gt, span, integer(0)).word, lambda i: Value(
            self.emit(f"add i64 {start.word}, {self.emit(f'mul i64 {i}, {step.word}')}"), INT
        )

    def _zipped(self, streams: list[Stream]) -> Stream:
        count = Value(streams[0][0], INT)
        for length, _ in streams[1:]:
            count = self.extreme(ast.Lt, count, Value(length, INT))
        return count.word, lambda i: [get(i) for _, get in streams]

    def _item_slot(self, items: Value, index: ast.expr) -> str:
        word = self.evaluate(index).word
        if word.startswith("-"):
            word = self.emit(f"add i64 {self.length(items)}, {word}")
        return self.item(items, word)

    def _constant(self, node: ast.Constant) -> Value:
        return self.constant(node.value)

    def _name(self, node: ast.Name) -> Value:
        if known := self.variables.get(node.id):
            return Value(self.read(known.word), known.type)
        if node.id not in self.names and not hasattr(builtins, node.id):
            raise UnsupportedError(f"{node.id} has no value yet")
        return self.constant(self.names.get(node.id, getattr(builtins, node.id, None)))

    def _namedexpr(self, node: ast.NamedExpr) -> Value:
        self.assign(node.target, value := self.evaluate(node.value))
        return value

    def _attribute(self, node: ast.Attribute) -> Value:
        return self.member(self.evaluate(node.value), node.attr)

    def member(self, owner: Value, name: str) -> Value:
        if owner.type.kind == "static":
            return self.constant(getattr(owner.type.origin, name))
        found = getattr(owner.type.origin, name, None)
        if isinstance(found, property):
            return self.call_function(found.fget, owner)
        if inspect.isfunction(found):  # a method holds its object as its `item`
            return Value(owner.word, Type("function", owner.type, origin=source_of(found)))
        return self.field(owner, name)

    def _subscript(self, node: ast.Subscript) -> Value:
        return self.indexed(self.evaluate(node.value), node)

    def indexed(self, container: Value, node: ast.Subscript) -> Value:
        type, index = container.type, node.slice
        if type.kind == "static":  # as in `list[int]()`
            return static(eval(ast.unparse(node), self.names))
        if type.kind == "record":
            return self.field(container, list(type.fields)[int(self.evaluate(index).word)])
        if type.kind == "dict":
            position = self.position(container, self.evaluate(index))
            return Value(self.read(self.item(self.values(container), position)), type.item)
        if not isinstance(index, ast.Slice):
            return Value(self.read(self._item_slot(container, index)), type.item)
        if ast.unparse(index) == "::-1":
            return self.collected(ast.Call(ast.Name("reversed"), [node.value], []))
        if index.step:
            raise UnsupportedError("a slice has a step")
        start = self.evaluate(index.lower) if index.lower else integer(0)
        stop = self.evaluate(index.upper) if index.upper else Value(self.length(container), INT)
        return Value(
            self.call_function(prelude.sliced, as_words(container), start, stop).word, type
        )

    def _binop(self, node: ast.BinOp) -> Value:
        return self.binary(type(node.op), self.evaluate(node.left), self.evaluate(node.right))

    def _unaryop(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Not):
            return self.boolean(self.emit(f"xor i1 {self.condition(node.operand)}, true"))
        value, base = self.evaluate(node.operand), -isinstance(node.op, ast.Invert)
        if value.type.kind == "int" and value.word.isdigit():
            return integer(base - int(value.word))
        return self.binary(ast.Sub, integer(base), value)

    def _boolop(self, node: ast.BoolOp) -> Value:
        arms = []
        for part in node.values[:-1]:
            value, yes, no = self.evaluate(part), self.new_block(), self.new_block()
            self.branch(self.truth(value), yes, no)
            decided, self.block = (yes, no) if isinstance(node.op, ast.Or) else (no, yes)
            arms.append((decided, value))
        value = self.evaluate(node.values[-1])
        return self.either([*arms, (self.block, value)])

    def _compare(self, node: ast.Compare) -> Value:
        left, arms = self.evaluate(node.left), []
        for operator, part in zip(node.ops, node.comparators):
            holds = self.compare(type(operator), left, left := self.evaluate(part))
            if part is not node.comparators[-1]:
                self.branch(holds, self.new_block(), no := self.new_block())
                arms.append((no, integer(0)))
        last = self.boolean(holds)
        return self.either([*arms, (self.block, last)]) if arms else last

    def _ifexp(self, node: ast.IfExp) -> Value:
        blocks, arms = (self.new_block(), self.new_block()), []
        self.branch(self.condition(node.test), *blocks)
        for self.block, part in zip(blocks, (node.body, node.orelse)):
            value = self.evaluate(part)
            arms.append((self.block, value))
        return self.either(arms)

    def _tuple(self, node: ast.Tuple) -> Value:
        if any([type(x) is ast.Starred for x in node.elts]):
            return self._list(node)
        return self.packed([self.evaluate(x) for x in node.elts])

    def _list(self, node: ast.List | ast.Tuple) -> Value:
        if not any([type(x) is ast.Starred for x in node.elts]):
            values = [self.evaluate(x) for x in node.elts]
            return self.new_list(values, list_of(common_type(values) if values else None))
        items = self.new_list([], list_of(), "8")
        for part in node.elts:
            if isinstance(part, ast.Starred):
                self.extend(items, self.evaluate(part.value))
            else:
                self.append(items, self.evaluate(part))
        return items

    def _dict(self, node: ast.Dict | None) -> Value:
        if node and node.keys:
            raise UnsupportedError("a dictionary must start empty")
        table = self.call_function(prelude.Table)
        return Value(table.word, Type("dict", Type("unknown")))

    def _dictcomp(self, node: ast.DictComp) -> Value:
        made = self._dict(None)
        with self.each(ast.ListComp(ast.Tuple([node.key, node.value]), node.generators)) as item:
            key, value = [self.packed(part) for part in self._unpacked(item, 2)]
            word = Value(self.coerce(value, made.type.item), INT)
            self.call_function(prelude.Table.put, as_table(made), key, word)
        return made

    _listcomp = _generatorexp = collected
    _lambda = closure
