"""Builds the LLVM IR of one compiled function: blocks, variables, memory and checks.

A function takes the call's context and one word for each argument. It returns a word, and whether
it has given up. Variables are stack slots, which LLVM turns into registers.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from . import prelude
from .types import FLOAT, INT, NONE, OBJECT, Type, UnsupportedError, Value, unify

RESULT = "{i64, i1}"


class Emitter:
    """`declarations` collects those of the module's C functions and intrinsics."""

    def __init__(self, declarations: dict[str, None]) -> None:
        self._declarations = declarations
        self._blocks: dict[str, list[str]] = {"entry": [], "give_up": []}
        self._blocks["give_up"].append(f"ret {RESULT} {{i64 0, i1 true}}")
        self._count = 0
        self.block = self.first = self.new_block()

    def call_function(self, function: Any, *arguments: Value) -> Value:
        raise NotImplementedError

    def text(self, name: str, arguments: int, attributes: str = "") -> str:
        words = "".join([f", i64 %arg{i}" for i in range(arguments)])
        self._blocks["entry"].append(f"br label %{self.first}")
        attributes += " nounwind optsize"  # the code mostly runs once, from a cold cache
        lines = [f"define internal {RESULT} @{name}(i64 %context{words}) {attributes} {{"]
        for label, block in self._blocks.items():
            ended = block and block[-1].startswith(("br ", "ret "))
            lines += [f"{label}:", *block, *["unreachable"] * (not ended)]
        return "\n".join([*lines, "}"])

    def emit(self, instruction: str) -> str:
        self._count += 1
        self._blocks[self.block].append(f"%v{self._count} = {instruction}")
        return f"%v{self._count}"

    def do(self, instruction: str) -> None:
        self._blocks[self.block].append(instruction)

    def external(self, name: str, result: str, *arguments: str) -> str:
        """Call a C function or an intrinsic. The arguments are spelled with their types."""
        types = ", ".join([argument.split()[0] for argument in arguments])
        self._declarations[f"declare {result} @{name}({types})"] = None
        return self.emit(f"call {result} @{name}({', '.join(arguments)})")

    def new_block(self) -> str:
        self._count += 1
        self._blocks[f"b{self._count}"] = []
        return f"b{self._count}"

    def leave(self, instruction: str) -> None:
        """End the block. What follows is dead until another is chosen."""
        self.do(instruction)
        self.block = self.new_block()

    def jump(self, label: str, then: str | None = None) -> None:
        self.do(f"br label %{label}")
        self.block = then or self.new_block()

    def branch(self, condition: str, yes: str, no: str) -> None:
        self.do(f"br i1 {condition}, label %{yes}, label %{no}")
        self.block = yes

    def give_up_if(self, condition: str) -> None:
        after = self.new_block()
        self.do(f"br i1 {condition}, label %give_up, label %{after}, !prof !0")
        self.block = after

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        after = self.new_block()
        self.branch(condition, self.new_block(), after)
        yield
        self.jump(after, after)

    @contextmanager
    def counting(self, count: str) -> Iterator[tuple[str, str, str]]:
        """Run the body for each index below `count`. Yields it, and where to continue and break."""
        slot, (test, following, after) = self.slot("0"), [self.new_block() for _ in range(3)]
        self.jump(test, test)
        index = self.read(slot)
        self.branch(self.emit(f"icmp slt i64 {index}, {count}"), self.new_block(), after)
        yield index, following, after
        self.jump(following, following)
        self.write(slot, self.emit(f"add nsw i64 {index}, 1"))
        self.jump(test, after)

    def either(self, arms: Sequence[tuple[str, Value]]) -> Value:
        """Join open blocks, each of which has a value."""
        type, slot, after = common_type([value for _, value in arms]), self.slot(), self.new_block()
        for self.block, value in arms:
            self.write(slot, self.coerce(value, type))
            self.jump(after, after)
        return Value(self.read(slot), type)

    def slot(self, word: str | None = None) -> str:
        self._count += 1
        self._blocks["entry"].append(f"{(slot := f'%s{self._count}')} = alloca i64")
        if word is not None:
            self.write(slot, word)
        return slot

    def read(self, slot: str) -> str:
        return self.emit(f"load i64, ptr {slot}")

    def write(self, slot: str, word: str) -> None:
        self.do(f"store i64 {word}, ptr {slot}")

    def at(self, address: str, index: str | int) -> str:
        """The slot so many words from an address."""
        pointer = self.emit(f"inttoptr i64 {address} to ptr")
        return self.emit(f"getelementptr i64, ptr {pointer}, i64 {index}") if index else pointer

    def length(self, items: Value) -> str:
        return self.read(self.at(items.word, prelude.LENGTH))

    def item(self, items: Value, index: str | int, checked: bool = True) -> str:
        """The slot of a list's item."""
        if checked:
            self.give_up_if(self.emit(f"icmp uge i64 {index}, {self.length(items)}"))
        return self.at(self.read(self.at(items.word, prelude.ITEMS)), index)

    def new_list(self, values: Sequence[Value], type: Type, capacity: str | None = None) -> Value:
        sizes = integer(len(values)), Value(capacity or str(len(values) or 6), INT)
        header = self.call_function(prelude.new_list, *sizes).word
        for i, value in enumerate(values, prelude.LIST_WORDS):
            self.write(self.at(header, i), self.coerce(value, type.item))
        return Value(header, type)

    def new_record(self, values: Sequence[Value], type: Type, words: int = 0) -> Value:
        record = self.call_function(prelude.allocate, integer(words or len(values))).word
        for i, (value, field) in enumerate(zip(values, type.fields.values())):
            self.write(self.at(record, i), self.coerce(value, field))
        return Value(record, type)

    def field(self, record: Value, name: str) -> Value:
        fields = record.type.fields
        if name not in fields:
            raise UnsupportedError(f"{record.type} has no field {name} yet")
        return Value(self.read(self.at(record.word, list(fields).index(name))), fields[name])

    def coerce(self, value: Value, type: Type) -> str:
        """The word of `value` as one of `type`, to which an integer is converted."""
        if (value.type.kind, type.kind) == ("int", "float"):
            return self.boxed(self.double(value)).word
        unify(type, value.type)
        return value.word

    def double(self, value: Value) -> str:
        if value.type.kind not in ("int", "float"):
            raise UnsupportedError(f"{value.type} is no number")
        opcode = "sitofp" if value.type.kind == "int" else "bitcast"
        return self.emit(f"{opcode} i64 {value.word} to double")

    def boxed(self, double: str) -> Value:
        return Value(self.emit(f"bitcast double {double} to i64"), FLOAT)

    def boolean(self, condition: str) -> Value:
        return Value(self.emit(f"zext i1 {condition} to i64"), INT)

    def checked(self, operation: str, a: str, b: str) -> Value:
        """`a` and `b` added, subtracted or multiplied, if that fits 64 bits."""
        name = f"llvm.s{operation}.with.overflow.i64"
        return Value(self.unless_given_up(self.external(name, RESULT, f"i64 {a}", f"i64 {b}")), INT)

    def unless_given_up(self, pair: str) -> str:
        self.give_up_if(self.emit(f"extractvalue {RESULT} {pair}, 1"))
        return self.emit(f"extractvalue {RESULT} {pair}, 0")


def integer(number: int) -> Value:
    return Value(str(int(number)), INT)


def real(number: float) -> Value:
    return Value(str(struct.unpack("q", struct.pack("d", number))[0]), FLOAT)


def common_type(values: Sequence[Value]) -> Type:
    if {value.type.kind for value in values} == {"int", "float"}:
        return FLOAT
    if any([value.type.kind == "object" for value in values]):
        return OBJECT
    type = NONE
    for value in values:
        type = unify(type, value.type)
    return type
