"""Everything that a kernel knows at compile time. Two launches with equal specs share a binary."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from ..semirings import SEMIRINGS, neutral


@dataclass(frozen=True)
class Element:
    """How a dtype is stored and in what it is summed."""

    stored: tl.dtype  # what pointers point to
    part: tl.dtype  # of the value, or of its real and imaginary parts
    summed: tl.dtype
    words: int = 1  # stored values in an element
    is_complex: bool = False

    @property
    def size_bytes(self) -> int:
        return int(self.stored.primitive_bitwidth) // 8 * self.words


def _real(dtype: tl.dtype, summed: tl.dtype) -> Element:
    return Element(dtype, dtype, summed)


ELEMENTS = {
    "bool": Element(tl.int8, tl.int1, tl.int32),
    # Wrapping sums and products do not depend on the sign. Only a conversion does.
    **{
        f"{sign}int{bits}": Element(
            getattr(tl, f"int{bits}"),
            getattr(tl, f"{sign}int{bits}"),
            tl.int64 if bits > 32 else tl.int32,
        )
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
    "float16": _real(tl.float16, tl.float32),
    "bfloat16": _real(tl.bfloat16, tl.float32),
    "float32": _real(tl.float32, tl.float32),
    "float64": _real(tl.float64, tl.float64),
    "complex64": Element(tl.int64, tl.float32, tl.float32, is_complex=True),
    "complex128": Element(tl.float64, tl.float64, tl.float64, words=2, is_complex=True),
}


@dataclass(frozen=True)
class Access:
    """How a kernel finds one tensor's elements.

    `modes` has an entry for each group of axes: "none" where the tensor does not move, "unit" for
    a stride of 1, "stride" for any other single stride, "list" and "table". Neighbouring lanes
    run along group `fast`, in aligned runs of `vector` consecutive elements.
    """

    element: Element
    modes: tuple[str, ...]
    fast: int
    vector: int = 1
    masked: bool = False  # lanes past an edge are masked, rather than sent to the last element
    described: bool = False  # moved through a tensor descriptor rather than pointers
    conjugated: bool = False  # how it is read

    @property
    def is_widest(self) -> bool:
        """Whether a lane moves 16 bytes at once."""
        return self.vector * self.element.size_bytes == 16


@dataclass(frozen=True, kw_only=True)
class Spec:
    """What all kernels share. `tensors` are the inputs and then the target."""

    tensors: tuple[Access, ...]
    source: Element  # what the inputs are read as. Those of a GEMM must be stored so too
    semiring: str = "sum-product"
    accumulate: bool = False  # add to the target
    scaled: bool = False  # after multiplying it by a number, whose bits follow the buffers
    index: tl.dtype = tl.int32  # of the plan's entries and of element offsets
    indirect: bool = False  # buffers are found in a table of addresses, and steps share a launch
    overlapped: bool = False  # may start before the previous kernel ends (sm_90's PDL)

    @property
    def target(self) -> Element:
        return self.tensors[-1].element

    @property
    def add(self) -> str:
        return SEMIRINGS[self.semiring].add

    @property
    def multiplies(self) -> bool:
        """Whether a product is the usual one, and not a sum."""
        return SEMIRINGS[self.semiring].multiply == "multiply"

    @property
    def zero(self) -> float:
        """What a sum starts from."""
        return neutral(
            self.semiring, "float" if self.source.summed.is_floating() else str(self.source.summed)
        )


@dataclass(frozen=True, kw_only=True)
class GemmSpec(Spec):
    block_m: int
    block_n: int
    block_k: int
    math: str  # `tl.dot`'s input precision, or "float64" to widen the inputs
    extra_n: int = 0  # more columns, so that a tile need not be a power of two wide
    loops: bool = True  # whether K may have more than one block
    peeled: bool = False  # whole blocks of K are read without a mask, and a ragged one after them
    fold: int = 1  # rows of a tile that run along the FOLD group
    dies: int = 1
    persistent: bool = False


@dataclass(frozen=True, kw_only=True)
class LoopSpec(Spec):
    inputs: int
    block_m: int
    block_n: int = 1  # `direct`: rows of a transposing tile. `reduce`: terms taken at once
    batched: bool = False  # `direct`: the BATCH group has axes
    sector: int = 0  # `direct`: elements in a sector, for a copy whose rows straddle sectors
    unroll: int = 1  # terms of the sum in straight-line code
    loops: bool = False  # whether the sum may have another number of terms than `unroll`
    mixed: bool = False  # steps may have fewer inputs, and may be chained in one program


@dataclass(frozen=True)
class Move:
    """A transposition of a tile: its `shape`, slowest first, and the new order of those axes."""

    shape: tuple[int, ...]
    order: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class GateSpec:
    k: int
    n: int
    width: int  # k, or the fewest columns of a matrix instruction's result
    gather: Move  # puts the summed axes among so many columns of a tile
    feed: Move  # reorders those, so that each stays in its lane for the matrix instruction


@dataclass(frozen=True, kw_only=True)
class StemSpec(Spec):
    tile: int  # elements, as it is read
    gates: tuple[GateSpec, ...]
    last: Move  # into the target's order
    stages: int  # of the pipeline that fetches tiles


class Variant(NamedTuple):
    """What tells one binary from another."""

    kernel: str
    spec: Spec
    options: tuple[tuple[str, Any], ...]
    small: tuple[bool, ...] = ()  # for each pointer, whether all its offsets are under 2 GiB
