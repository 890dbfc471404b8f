"""The op that shares unlike ops among threads, as a loop shares its blocks."""

from __future__ import annotations

from collections.abc import Sequence

from . import control, jit
from .ir import Function
from .ops import TASKS, Code, Op, pointed


def together(code: Code, calls: Sequence[Op], threads: int) -> Op:
    """Run `calls`, which `control.call` made, in any order. None of them may use threads."""
    listed = len(code.words)
    code.point(listed, calls)
    return control.parallel(code, TASKS, listed, len(calls), threads)


@jit.kernel(5)
def _tasks(f: Function) -> None:
    """`tasks(record, frame, first, end, scratch)` runs a range of the calls."""
    record, frame, first, end, scratch = f.arguments
    with f.loop(first, end) as task:
        control.run_whole(f, pointed(record, task.index), frame, scratch)
