"""What planning code tells the compiler. None of it changes what the interpreter computes."""

from __future__ import annotations

from array import array
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Annotated, Any, TypeVar

_Number = TypeVar("_Number", int, float)
_Kind = TypeVar("_Kind")

#: What stays a Python object in compiled code. So does a global that is annotated as `Object`.
Held = Annotated[_Kind, "held"]
Object = Held[Any]
#: Of a NumPy array. Compiled code reads them in place, and makes no tuple.
shape_of, strides_of, dtype_of = map(attrgetter, ("shape", "strides", "dtype"))


class Borrowed(dict[int, int]):
    """An argument that is not copied in: `get` asks the dictionary itself."""


class Words(bytes):
    """`Words(integers)` is a result that comes back as bytes, eight for each."""

    def __new__(cls, integers: list[int]) -> Words:
        return array("q", integers).tobytes()  # type: ignore[return-value]


def scoped() -> AbstractContextManager[None]:
    """What is made inside this block is freed at its end. Only `lasting` lists may grow in it."""
    return nullcontext()


def lasting(numbers: list[_Number], room: int = 0) -> list[_Number]:
    """`numbers`, which may grow inside a later `scoped` block: up to `room`, without moving."""
    return numbers


def repeat(words: list[int], start: int, times: int, steps: list[int]) -> None:
    """Make the rows from `start` on `times` as many, each copy `steps` further than the last.

    `repeat(w := [0, 5], 0, 3, [1, 10])` leaves `w == [0, 5, 1, 15, 2, 25]`.
    """
    filled = len(words) - start
    for i in range(filled * (times - 1)):
        words.append(words[start + i] + steps[i % len(steps)])
