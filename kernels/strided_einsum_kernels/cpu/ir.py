"""A small builder of LLVM IR text.

Kernels are emitted in SSA form, exactly as they should run, so no optimization pass is needed and
one compiles in milliseconds. Addresses are plain 64-bit integers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

WORD = 8


@dataclass(frozen=True)
class Value:
    """An SSA value. Integers have arithmetic operators, and `address[i]` loads word `i`."""

    function: Function
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def op(self, opcode: str, other: Value | int) -> Value:
        return self.function.emit(self.type, f"{opcode} {self}, {_name(other)}")

    def compare(self, condition: str, other: Value | int) -> Value:
        result = self.type.rpartition(" ")[0] + " i1>" if self.type[0] == "<" else "i1"
        return self.function.emit(result, f"icmp {condition} {self}, {_name(other)}")

    def __add__(self, other: Value | int) -> Value:
        return self if other == 0 else self.op("add", other)

    def __sub__(self, other: Value | int) -> Value:
        return self.op("sub", other)

    def __mul__(self, other: Value | int) -> Value:
        return self.op("mul", other)

    def __floordiv__(self, other: Value | int) -> Value:
        return self.op("udiv", other)

    def __or__(self, other: Value | int) -> Value:
        return self.op("or", other)

    def __getitem__(self, index: Value | int) -> Value:
        return self.function.load("i64", self + index * WORD)

    def __setitem__(self, index: Value | int, value: Value | int) -> None:
        self.function.store(self.function.word(value), self + index * WORD)


@dataclass
class Loop:
    """A loop's state. The body replaces `carried`, which holds the final values afterwards."""

    index: Value
    carried: list[Value]
    #: Set by the body to leave the loop early.
    stop: Value | None = None


class Function:
    """`name(i64, ...)`, under construction. It returns `result`, if that is set."""

    def __init__(self, name: str, arguments: int) -> None:
        self.name = name
        self.arguments = [Value(self, "i64", f"%arg{i}") for i in range(arguments)]
        self.result: Value | None = None
        self._lines = ["entry:"]
        self._block = "entry"
        self._declarations: dict[str, None] = {}
        self._count = 0

    def text(self) -> str:
        arguments = ", ".join(map(str, self.arguments))
        # Without these, LLVM splits 512-bit vectors in two on Intel processors.
        widths = '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
        returns = self.result.type if self.result else "void"
        head = f"define {returns} @{self.name}({arguments}) nounwind {widths} {{"
        tail = f"ret {self.result or 'void'}"
        return "\n".join([*self._declarations, head, *self._lines, tail, "}", ""])

    def emit(self, type: str, instruction: str) -> Value:
        value = Value(self, type, f"%{self._fresh()}")
        self._lines.append(f"{value.name} = {instruction}")
        return value

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def word(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else Value(self, "i64", str(value))

    def vector(self, element: str, items: Sequence[object]) -> Value:
        listed = ", ".join(f"{element} {item}" for item in items)
        return Value(self, f"<{len(items)} x {element}>", f"<{listed}>")

    def cast(self, opcode: str, value: Value, type: str) -> Value:
        return self.emit(type, f"{opcode} {value} to {type}")

    def pointer(self, address: Value) -> Value:
        return self.cast("inttoptr", address, "ptr")

    def load(self, type: str, address: Value) -> Value:
        return self.emit(type, f"load {type}, {self.pointer(address)}, align 1")

    def store(self, value: Value, address: Value) -> None:
        self.do(f"store {value}, {self.pointer(address)}, align 1")

    def atomic(self, operation: str, base: Value, word: Value | int, by: Value | int) -> Value:
        """Apply `operation` to `base[word]`, and return what was there."""
        pointer = self.pointer(base + word * WORD)
        return self.emit("i64", f"atomicrmw {operation} {pointer}, {self.word(by)} seq_cst")

    def stack(self, words: Value | int) -> Value:
        """The address of `words` words that last until the function returns."""
        return self.cast("ptrtoint", self.emit("ptr", f"alloca i64, {self.word(words)}"), "i64")

    def opaque(self, word: Value) -> Value:
        """`word`, but LLVM cannot tell. It would give each address in a loop its own increment."""
        return self.emit("i64", f'call i64 asm "", "=r,0"({word})')

    def select(self, condition: Value, yes: Value, no: Value) -> Value:
        return self.emit(yes.type, f"select {condition}, {yes}, {no}")

    def shuffle(self, first: Value, picks: Iterable[int], second: Value | None = None) -> Value:
        mask = self.vector("i32", list(picks))
        type = f"{mask.type.split()[0]} x {first.type.split()[2]}"
        return self.emit(type, f"shufflevector {first}, {second or first}, {mask}")

    def call(self, name: str, result: str, *arguments: Value) -> Value:
        """Call an intrinsic or a function of the C library."""
        types = ", ".join(argument.type for argument in arguments)
        self._declarations[f"declare {result} @{name}({types})"] = None
        instruction = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.emit(result, instruction)
        self.do(instruction)
        return Value(self, "void", "")

    def call_address(self, address: Value, *arguments: Value) -> None:
        self.do(f"call void {self.pointer(address).name}({', '.join(map(str, arguments))})")

    def prefetch(self, address: Value, level: int, write: bool = False) -> None:
        flags = [Value(self, "i32", str(flag)) for flag in (int(write), 4 - level, 1)]
        self.call("llvm.prefetch.p0", "void", self.pointer(address), *flags)

    @contextmanager
    def loop(
        self,
        start: Value | int,
        end: Value | int,
        step: Value | int = 1,
        carried: Sequence[Value] = (),
        test: str = "ult",
    ) -> Iterator[Loop]:
        """Run the body for `start <= index < end`, or by another `test`, and at least once."""
        initial = [self.word(start), *carried]
        before, body, after = self._block, self._fresh(), self._fresh()
        self.do(f"br label %{body}")
        self._begin(body)
        first_phi = len(self._lines)
        phis = [self.emit(x.type, f"phi {x.type} [{x.name}, %{before}]") for x in initial]
        state = Loop(phis[0], phis[1:])
        yield state
        following = phis[0] + step
        for line, value in enumerate([following, *state.carried], first_phi):
            self._lines[line] += f", [{value.name}, %{self._block}]"
        again = following.compare(test, end)
        if state.stop:
            again = again.op("and", state.stop.op("xor", 1))
        self.do(f"br {again}, label %{body}, label %{after}")
        self._begin(after)

    def value_if(self, condition: Value, emit: Callable[[], Value], otherwise: Value) -> Value:
        """As `select`, but the first value is computed only if it is taken."""
        before = self._block
        with self.when(condition):
            value, last = emit(), self._block
        arms = f"[{value.name}, %{last}], [{otherwise.name}, %{before}]"
        return self.emit(value.type, f"phi {value.type} {arms}")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self._fresh(), self._fresh()
        self.do(f"br {condition}, label %{body}, label %{after}")
        self._begin(body)
        yield
        self.do(f"br label %{after}")
        self._begin(after)

    def branches(self, condition: Value) -> Iterator[bool]:
        """Yield True and then False, for the caller to emit both arms of an `if`."""
        yes, no, after = self._fresh(), self._fresh(), self._fresh()
        self.do(f"br {condition}, label %{yes}, label %{no}")
        for taken, block in ((True, yes), (False, no)):
            self._begin(block)
            yield taken
            self.do(f"br label %{after}")
        self._begin(after)

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def _begin(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self._block = block


def _name(value: Value | int) -> str:
    return value.name if isinstance(value, Value) else str(value)
