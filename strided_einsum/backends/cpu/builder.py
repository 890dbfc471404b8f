"""The program being built: its code, its scratch memory, and the loops that visit blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from strided_einsum_kernels.cpu import control
from strided_einsum_kernels.cpu.ops import HEADER, LINE_BYTES, SCRATCH, Code, Op, Ref
from strided_einsum_kernels.cpu.prefetch import QUEUE_BYTES
from strided_einsum_kernels.native import lasting

from ...ir.axes import Axis, extent, with_extent
from ...ir.program import View
from ...model.cpu import step_seconds
from .blocks import balancing_cut, grow, nearest
from .tuning import Tuning

#: Builds the op for one block, given its axes and where its tensors start.
Body = Callable[[list[Axis], list[Ref]], Op]
#: No more than one point in so many is computed twice.
_OVERLAP = 16


class Element(NamedTuple):
    """A dtype's position in the kernels' `DTYPES`, and its bytes."""

    dtype: int
    item: int


class Setting(NamedTuple):
    """All that planning knows before the extents."""

    tuning: Tuning
    #: What the arithmetic is on; its number for the kernels; and the scalars in an element.
    element: Element
    algebra: int
    parts: int
    #: Whether sums round, and one core's multiplications per second.
    rounds: bool
    rate: float
    #: What each input and output holds in memory.
    stored: tuple[Element, ...]
    #: The element and the algebra of a complex number's parts. Otherwise they are those above.
    part: Element
    part_algebra: int

    def on_parts(self) -> Setting:
        part, algebra = self.part, self.part_algebra
        return Setting(
            self.tuning, part, algebra, 1, True, 4 * self.rate, self.stored, part, algebra
        )


class Walk(NamedTuple):
    """How a loop visits its blocks."""

    #: The bytes of each tensor's elements.
    items: Sequence[int]
    threads: int = 1
    #: Whether the blocks add to one result.
    summed: bool = False
    #: The column of the strides that order the blocks, or 0 for each axis's smallest.
    by: int = 0
    #: Whether a block only writes final values, so that two may write the same element.
    overlaps: bool = False


class Builder:
    """The processor as one dtype sees it, and what the ops built so far need."""

    def __init__(self, setting: Setting, code: Code) -> None:
        self.setting, self.tuning, self.code = setting, setting.tuning, code
        self.element, self.item, self.parts = setting.element, 1, 1
        #: The elements in a vector; in a block that stays in L2 beside a few others; and in the
        #: largest tensor that stays in the last cache.
        self.lanes, self.block, self.far = 0, 0, 0
        self.adopt(setting)
        #: Each thread's scratch memory, of which `top` is taken; and what the threads share.
        self.scratch_bytes, self.top, self.shared_bytes = QUEUE_BYTES, QUEUE_BYTES, 0
        #: Whether a masked access is as fast as any, as with AVX-512.
        self.has_masks = setting.tuning.vector_bytes == 64
        #: Whether the step built last writes each element of its target once, with its final value.
        self.writes_once = False
        #: The most threads that any op uses.
        self.threads = 1
        #: The figures of each step, as `reports` lays them out.
        self.figures = lasting(list[float](), 256)

    def adopt(self, setting: Setting) -> None:
        """Build the next ops in this arithmetic."""
        self.setting, self.element = setting, setting.element
        self.item, self.parts = setting.element.item, setting.parts
        self.lanes = self.tuning.vector_bytes // self.item
        self.block = self.tuning.l2_bytes // 4 // self.item
        self.far = 64 * self.block

    def element_of(self, view: View) -> Element:
        stored = self.setting.stored
        return stored[view.buffer] if view.buffer < len(stored) else self.element

    def is_cast(self, view: View) -> bool:
        return self.element_of(view).dtype != self.element.dtype

    def seconds(self, multiplications: int, elements: int, threads: int) -> float:
        return step_seconds(multiplications, elements * self.item, self.setting.rate, threads)

    def scratch(self, elements: int) -> Ref:
        """Memory of the running thread's own, until `release`."""
        start = self.top
        # An odd number of lines, so that neighbouring buffers fall in different cache sets.
        self.top += (-(-elements * self.item // LINE_BYTES) | 1) * LINE_BYTES
        self.scratch_bytes = max(self.scratch_bytes, self.top)
        return SCRATCH, start

    def release(self, scratch: Ref) -> None:
        self.top = scratch[1]

    def shared(self, elements: int) -> Ref:
        """Memory for one step on several threads. It ends where the caller's scratch starts."""
        size_bytes = -(-elements * self.item // LINE_BYTES) * LINE_BYTES
        self.shared_bytes = max(self.shared_bytes, size_bytes)
        return SCRATCH, -size_bytes

    def even_blocks(
        self, axes: Sequence[Axis], distances: Sequence[int], threads: int
    ) -> list[int]:
        """The chunks for a step that visits each element once, with the nearest axes whole."""
        chunks, size, extents = [1] * len(axes), extent(axes), [axis[0] for axis in axes]
        limit = min(self.block // 2, max(size // (2 * threads), 1) if threads > 1 else size)
        units = [self.lanes if distance == 1 else 1 for distance in distances]
        grow(chunks, list(range(len(axes))), extents, distances, limit, units)
        position, chunk = balancing_cut(extents, chunks, distances, units, threads)
        if chunk:
            chunks[position] = chunk
        return chunks

    def loop(
        self,
        axes: list[Axis],
        chunks: Sequence[int],
        refs: list[Ref],
        body: Body,
        walk: Walk,
        moves_last: Sequence[int] = (),
    ) -> Op:
        """Visit the blocks with `chunks[i]` points of `axes[i]`, the nearest first.

        `body` is built once for each shape of block. A last block that is nearly full is moved
        back over its neighbour where the walk allows, which saves building another. Where an entry
        of `moves_last` is not 0, the last tensor moves so far from block to block along that axis.
        """
        cut = [i for i, axis in enumerate(axes) if chunks[i] < axis[0]]
        if not cut:
            return body(axes, refs)
        by, cuts, ragged = walk.by, list[control.Cut](), list[int]()
        for i in sorted(
            cut, key=lambda i: chunks[i] * (abs(axes[i][by]) if by else nearest(axes[i]))
        ):
            points, last_body, back = axes[i][0], 0, -axes[i][0] % chunks[i]
            if back and not (walk.overlaps and back * _OVERLAP <= points):
                last_body, back = 1 << len(ragged), 0
                ragged.append(i)
            strides = [axes[i][t] * item for t, item in enumerate(walk.items, 1)]
            steps, backs = [s * chunks[i] for s in strides], [s * back for s in strides]
            if moves_last and moves_last[i]:
                steps[-1] = moves_last[i] * self.item
            cuts.append(control.Cut(-(-points // chunks[i]), steps, walk.summed, last_body, backs))
        bodies = list[Op]()
        for shorts in range(1 << len(ragged)):
            block = [with_extent(axis, min(chunk, axis[0])) for chunk, axis in zip(chunks, axes)]
            for bit, i in enumerate(ragged):
                if shorts >> bit & 1:
                    block[i] = with_extent(axes[i], axes[i][0] % chunks[i])
            bodies.append(body(block, own_refs(len(refs))))
        self.threads = max(self.threads, walk.threads)
        return control.loop(self.code, refs, cuts, bodies, walk.threads)


def own_refs(count: int) -> list[Ref]:
    """Where the body of a loop finds the loop's tensors."""
    return [(HEADER + slot, 0) for slot in range(count)]
