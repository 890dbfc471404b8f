"""Sums of products on vectors, for real, complex, integer and boolean elements."""

from __future__ import annotations

from ..dtypes import DTYPES
from ..semirings import SEMIRINGS, WITHOUT_NAN, neutral
from .ir import Function, Value
from .logarithms import constant, softplus

_FLOATS = {"float32": 32, "float64": 64, "complex64": 32, "complex128": 64}


def algebra_of(dtype: str, semiring: str) -> int:
    """The number by which a variant names its elements, and what their sums and products are."""
    return list(SEMIRINGS).index(semiring) * len(DTYPES) + DTYPES.index(dtype)


class Arithmetic:
    """Emits operations on vectors of `lanes` elements of an `algebra_of` some dtype.

    Complex vectors stay interleaved. A complex sum of products is kept as two vectors, the sums of
    `a * b.real` and of `a * b.imag`, so that its inner loop is nothing but multiply-adds.
    """

    def __init__(self, function: Function, algebra: int, lanes: int) -> None:
        dtype, name = DTYPES[algebra % len(DTYPES)], list(SEMIRINGS)[algebra // len(DTYPES)]
        self._semiring, self._sees_nan = SEMIRINGS[name], not name.endswith(WITHOUT_NAN)
        self._f, self._algebra, self._dtype, self.lanes = function, algebra, dtype, lanes
        self._float = dtype in _FLOATS
        if "float" in dtype and not self._float:
            raise TypeError(f"the CPU kernels have no arithmetic in {dtype}")
        self._bits = _FLOATS.get(dtype) or int(dtype.partition("int")[2] or 8)
        self._scalar = {32: "float", 64: "double"}[self._bits] if self._float else f"i{self._bits}"
        #: Scalars per element.
        self.parts = 2 if dtype.startswith("complex") else 1
        self.item_bytes = self.parts * self._bits // 8
        self._count = lanes * self.parts
        self._type = f"<{self._count} x {self._scalar}>"
        self._suffix = f"v{self._count}{'f' if self._float else 'i'}{self._bits}"
        self.zero = Value(function, self._type, "zeroinitializer")
        if (start := neutral(name, dtype)) and self._float:
            self.zero = constant(function, self.zero, start)
        elif start:
            self.zero = function.vector(
                self._scalar, [min(start, -1) if "u" in dtype else start] * lanes
            )

    def load(self, address: Value, mask: Value | None = None) -> Value:
        """Lanes outside a `mask` are not touched, and read as `zero`."""
        f = self._f
        if mask is None:
            return self._truth(f.load(self._type, address))
        arguments = f.pointer(address), Value(f, "i32", "1"), mask, self.zero
        return self._truth(f.call(f"llvm.masked.load.{self._suffix}.p0", self._type, *arguments))

    def store(self, vector: Value, address: Value, mask: Value | None) -> None:
        if mask is None:
            return self._f.store(vector, address)
        arguments = vector, self._f.pointer(address), Value(self._f, "i32", "1"), mask
        self._f.call(f"llvm.masked.store.{self._suffix}.p0", "void", *arguments)

    def broadcast(self, address: Value, part: int) -> Value:
        """One part of the element at `address`, in every position."""
        scalar = self._f.load(f"<1 x {self._scalar}>", address + part * self._bits // 8)
        return self._truth(self._f.shuffle(scalar, [0] * self._count))

    def repeated(self, address: Value) -> Value:
        """The element at `address`, in every lane."""
        element = self._f.load(f"<{self.parts} x {self._scalar}>", address)
        return self._f.shuffle(element, [i % self.parts for i in range(self._count)])

    def spread(self, vector: Value, part: int) -> Value:
        """One part of each element of `vector`, in all of that element's positions."""
        if self.parts == 1:
            return vector
        return self._f.shuffle(vector, [i - i % 2 + part for i in range(self._count)])

    def add(self, a: Value, b: Value) -> Value:
        """In a running sum, `a` is the total."""
        f, kind = self._f, self._semiring.add
        if kind == "add":
            return a.op("fadd" if self._float else "or" if self._dtype == "bool" else "add", b)
        if not self._float:
            name = f"llvm.{'u' if self._dtype.startswith('u') else 's'}{kind}"
            return f.call(f"{name}.{self._suffix}", self._type, a, b)
        flags = f"<{self._count} x i1>"
        best = f.select(
            f.emit(flags, f"fcmp {'olt' if kind == 'min' else 'ogt'} {b}, {a.name}"), b, a
        )
        if self._sees_nan:
            best = f.select(f.emit(flags, f"fcmp uno {b}, {b.name}"), b, best)
        if kind != "logaddexp":
            return best
        apart = f.call(f"llvm.fabs.{self._suffix}", self._type, a.op("fsub", b))
        return best.op("fadd", softplus(f, apart, self._bits))

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        if self._float and self._semiring.add == "add":
            name = f"llvm.fmuladd.{self._suffix}"
            return self._f.call(name, self._type, a, b, total)
        return self.add(total, self.multiply(a, b))

    def multiply(self, a: Value, b: Value) -> Value:
        if self._semiring.multiply == "add":
            return a.op("fadd" if self._float else "add", b)
        if self.parts == 1:
            return a.op("fmul" if self._float else "and" if self._dtype == "bool" else "mul", b)
        # Spelled so that LLVM finds x86's alternating multiply-add.
        straight = a.op("fmul contract", self.spread(b, 0))
        crossed = self._swapped(a).op("fmul", self.spread(b, 1))
        real, imaginary = [straight.op(f"{name} contract", crossed) for name in ("fsub", "fadd")]
        picks = [i + i % 2 * self._count for i in range(self._count)]
        return self._f.shuffle(real, picks, imaginary)

    def combine(self, totals: list[Value], conjugates: int) -> Value:
        """The vector that the per-part sums stand for.

        Bits 0 and 1 of `conjugates` say whether `a` and `b` are read conjugated. That costs nothing
        in the inner loop, since `conj(a) * b` is `conj(a * conj(b))`.
        """
        total = totals[0]
        if len(totals) == 2:
            signs = self._signs(1, -1) if conjugates in (1, 2) else self._signs(-1, 1)
            total = self.multiply_add(self._swapped(totals[1]), signs, total)
        return total.op("fmul", self._signs(1, -1)) if conjugates & 1 else total

    def _signs(self, real: int, imaginary: int) -> Value:
        return self._f.vector(self._scalar, [f"{real}.0", f"{imaginary}.0"] * self.lanes)

    def sum_lanes(self, vector: Value) -> Value:
        """A vector of one element: the sum of `vector`'s."""
        count = self._count
        while count > self.parts:
            count //= 2
            halves = [self._f.shuffle(vector, range(at, at + count)) for at in (0, count)]
            vector = Arithmetic(self._f, self._algebra, count // self.parts).add(*halves)
        return vector

    def lanes_where(self, condition: str, number: Value) -> Value:
        """A mask of the lanes whose numbers compare so, as in `lanes_where("sge", first)`."""
        f, integer = self._f, f"i{self._bits}"
        narrow = number if self._bits == 64 else f.cast("trunc", number, integer)
        bound = f.shuffle(f.cast("bitcast", narrow, f"<1 x {integer}>"), [0] * self._count)
        lanes = f.vector(integer, [i // self.parts for i in range(self._count)])
        return lanes.compare(condition, bound)

    def _swapped(self, vector: Value) -> Value:
        return self._f.shuffle(vector, [i ^ 1 for i in range(self._count)])

    def _truth(self, vector: Value) -> Value:
        if self._dtype != "bool":
            return vector
        ones = self._f.vector("i8", [1] * self._count)
        return self._f.call(f"llvm.umin.{self._suffix}", self._type, vector, ones)
