"""The intermediates of a sequence of steps: who uses them, and where they lie."""

from __future__ import annotations

from collections.abc import Mapping

from strided_einsum_kernels.cpu.ops import LINE_BYTES

from ...ir.program import Program, Step, View
from ...passes.arena import Lifetime, place


def uses_of(program: Program) -> list[int]:
    """How many times each buffer is written or read."""
    uses = [0] * (max(program.intermediates, default=program.operands) + 1)
    for step in program.steps:
        uses[step.target.buffer] += 1
        for view in step.inputs:
            uses[view.buffer] += 1
    return uses


def is_private(view: View, written: View, uses: list[int]) -> bool:
    """Whether `view` is the only read of an intermediate, as one step has `written` it."""
    same = [view.strides.get(c, 0) == stride for c, stride in written.strides.items()]
    return uses[view.buffer] == 2 and len(same) == len(view.strides) and all(same)


def place_buffers(
    stages: list[list[Step]], elements: Mapping[int, int], item: int
) -> tuple[dict[int, int], int]:
    """Byte offsets for the buffers in `elements`, and their total. A stage runs as one step."""
    born, lifetimes = dict[int, int](), dict[int, Lifetime]()
    for time, stage in enumerate(stages):
        for step in stage:
            born[step.target.buffer] = born.get(step.target.buffer, time)
        for view in [view for step in stage for view in step.inputs if view.buffer in elements]:
            size_bytes = _padded(elements[view.buffer] * item)
            lifetimes[view.buffer] = Lifetime(born[view.buffer], time, size_bytes)
    return place(lifetimes, LINE_BYTES)


def _padded(size_bytes: int) -> int:
    """A store delays loads from any address 4 KiB away, so buffers are kept out of step."""
    return size_bytes + 17 * LINE_BYTES * (size_bytes % 2048 == 0)
