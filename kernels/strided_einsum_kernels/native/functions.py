"""Translates statements and whole functions: one copy for each combination of argument types."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from . import prelude
from .calls import Calls
from .emitter import RESULT, integer
from .types import INT, NONE, Source, Type, UnsupportedError, Value, annotated


class Module:
    """The functions translated so far."""

    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.texts: list[str] = []
        self.held: list[str] = []
        self._functions: dict[Any, tuple[str, Type]] = {}

    def function(self, callee: Type, types: dict[str, Type]) -> tuple[str, Type]:
        """The name and the result type of `callee` for these parameters.

        It may recur only if its result is annotated.
        """
        source = callee.origin
        key = source.node, *[x.key for x in (*callee.fields.values(), *types.values())]
        if key not in self._functions:
            body = Body(self, source)
            name = f"{getattr(source.node, 'name', 'lambda')}.{len(self._functions)}"
            self._functions[key] = name, body.result or NONE
            body.translate(callee, types)
            inlined = source.names is vars(prelude) and name.partition(".")[0] in prelude.INLINED
            self.texts.append(body.text(name, len(types) + 1, "alwaysinline" * inlined))
            self._functions[key] = name, body.result or NONE
        return self._functions[key]


class Body(Calls):
    """One function. Its first argument is the record of the variables that a closure holds."""

    def __init__(self, module: Module, source: Source) -> None:
        super().__init__(module.declarations, source.names)
        self._module, self._node, self.held = module, source.node, module.held
        returns = getattr(source.node, "returns", None)
        self.result = returns and annotated(returns, source.names)
        #: For each enclosing loop, where to continue and where to break to.
        self._loops: list[tuple[str, str]] = []

    def translate(self, callee: Type, parameters: dict[str, Type]) -> None:
        for name in callee.fields:
            self.assign(ast.Name(name), self.field(Value("%arg0", callee), name))
        for i, (name, type) in enumerate(parameters.items(), 1):
            self.assign(ast.Name(name), Value(f"%arg{i}", type))
        body = self._node.body
        self._run(body if isinstance(body, list) else [ast.copy_location(ast.Return(body), body)])
        self.give_back("0")

    def give_back(self, word: str) -> None:
        pair = self.emit(f"insertvalue {RESULT} zeroinitializer, i64 {word}, 0")
        self.leave(f"ret {RESULT} {pair}")

    def call_value(
        self, function: Value, arguments: Sequence[Value], keywords: dict[str, Value]
    ) -> Value:
        callee = function.type
        if callee.kind != "function":
            raise UnsupportedError(f"cannot call {callee}")
        signature, names = callee.origin.node.args, callee.origin.names
        bound = [Value(function.word, callee.item)] if callee.item else []
        given = dict(zip([x.arg for x in signature.args], [*bound, *arguments])) | keywords
        defaults = dict(zip(signature.args[::-1], signature.defaults[::-1]))
        types, words = {}, [function.word]
        for parameter in signature.args:
            value = given.get(parameter.arg)
            value = value or self.constant(eval(ast.unparse(defaults[parameter]), names))
            declared = parameter.annotation and annotated(parameter.annotation, names)
            types[parameter.arg] = type = declared or value.type
            words.append(self.coerce(value, type))
        name, result = self._module.function(callee, types)
        listed = "".join([f", i64 {word}" for word in words])
        return Value(
            self.unless_given_up(self.emit(f"call {RESULT} @{name}(i64 %context{listed})")), result
        )

    def _run(self, statements: Sequence[ast.stmt]) -> None:
        for node in statements:
            try:
                self._statement(node)
            except Exception as error:
                error.add_note(f"compiling {self.names['__name__']}, line {node.lineno}")
                raise

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(value):
                self.evaluate(value)
            case ast.Assign([target], value):
                self.assign(target, self.unpacked_tuple(value))
            case ast.Assign(targets, value):
                shared = self.evaluate(value)
                for target in targets:
                    self.assign(target, shared)
            case ast.AnnAssign(target, annotation, value) if value:
                given = self.evaluate(value)
                type = annotated(annotation, self.names) or given.type
                self.assign(target, Value(self.coerce(given, type), type))
            case ast.AugAssign(target, operator, value):
                old, change = self.evaluate(target), self.evaluate(value)
                if old.type.kind == "list" and isinstance(operator, ast.Add):
                    self.extend(old, change)
                else:
                    self.assign(target, self.binary(operator.__class__, old, change))
            case ast.Return(value):
                result = self.evaluate(value) if value else Value("0", NONE)
                self.result = self.result or (None if result.type is NONE else result.type)
                self.give_back(self.coerce(result, self.result or NONE))
            case ast.If(test, body, orelse):
                yes, no, after = [self.new_block() for _ in range(3)]
                self.branch(self.condition(test), yes, no)
                for self.block, arm in ((yes, body), (no, orelse)):
                    self._run(arm)
                    self.jump(after, after)
            case ast.For(target, items, body, []):
                count, get = self.stream(items)
                with self.counting(count) as (index, following, after):
                    self.assign(target, get(index), fresh=True)
                    self._loop(body, following, after)
            case ast.While(test, body, []):
                start, after = self.new_block(), self.new_block()
                self.jump(start, start)
                self.branch(self.condition(test), self.new_block(), after)
                self._loop(body, start, after)
                self.jump(start, after)
            case ast.Continue() | ast.Break():
                self.jump(self._loops[-1][isinstance(node, ast.Break)])
            case ast.Raise():
                self.jump("give_up")
            case ast.FunctionDef(name):
                self.assign(ast.Name(name), self.closure(node))
            case ast.With([item], body) if ast.unparse(item) == "scoped()":
                self._scoped(body)
            case _:
                raise UnsupportedError(f"no {node.__class__.__name__}")

    def _loop(self, body: Sequence[ast.stmt], following: str, after: str) -> None:
        self._loops.append((following, after))
        self._run(body)
        self._loops.pop()

    def _scoped(self, body: Sequence[ast.stmt]) -> None:
        slots = [self.at("%context", i) for i in (prelude.TOP, prelude.END, prelude.BLOCKS)]
        top, end, blocks = map(self.read, slots)
        self._run(body)
        self.call_function(prelude.free_blocks, integer(prelude.BLOCKS), Value(blocks, INT))
        self.write(slots[0], top)
        self.write(slots[1], end)
