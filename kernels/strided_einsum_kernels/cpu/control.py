"""Ops that run other ops, so that a whole program runs without returning to Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from . import jit
from .ir import WORD, Function, Value
from .ops import (
    AHEAD,
    BEGUN,
    BLOCKS,
    CANCELLED,
    HEADER,
    LOOP,
    PARALLEL,
    SCRATCH,
    SEQUENCE,
    SHARE,
    STATE,
    Code,
    Op,
    Ref,
    pointed,
)
from .signals import cancelled

_BLOCKS, _REFS, _CUTS, _BODIES, _COUNT, _INHERITS, _FIELDS = range(1, 8)


class Cut(NamedTuple):
    """One axis of a loop over blocks."""

    blocks: int
    #: How far each of the loop's refs moves from one block to the next.
    step_bytes: Sequence[int]
    #: Whether the blocks are terms of one sum, so that all but the first accumulate.
    summed: bool
    #: What the last block adds to the index of the body to run: not 0 if that block is short.
    last_body: int
    #: How far the last block is moved back in each ref, so that it is as long as the others.
    back_bytes: Sequence[int]


def sequence(code: Code, ops: Sequence[Op]) -> Op:
    if len(ops) == 1:
        return ops[0]
    op = code.begin(SEQUENCE, [], [len(ops)])
    code.point(op, ops)
    return op


def loop(
    code: Code,
    refs: Sequence[Ref],
    cuts: Sequence[Cut],
    bodies: Sequence[Op],
    threads: int,
    inherits: bool = True,
) -> Op:
    """Run a body for each block, the first cut running fastest.

    The body's frame holds the moved `refs`, in order, after the header. With several `threads`, no
    cut may be summed, and the loop may not be inside another of several blocks. Unless it
    `inherits`, its sum begins anew inside a loop whose sum has begun.
    """
    count, words = 1, [word for ref in refs for word in ref]
    for cut in cuts:
        count *= cut.blocks
        words += (cut.blocks, cut.summed, cut.last_body)
        words += cut.step_bytes
        words += cut.back_bytes
    serial = code.begin(LOOP, [], [])
    code.kernel(BLOCKS)
    code.words += (len(refs), len(cuts), _FIELDS + len(words), count, inherits)
    code.words += words
    code.point(serial, bodies)
    return serial if threads == 1 else parallel(code, BLOCKS, serial, count, threads)


def parallel(code: Code, blocks: int, record: Op, count: int, threads: int) -> Op:
    """Share out `count` blocks, of which the kernel `blocks` runs a range from `record`."""
    op = code.begin(PARALLEL, [], [])
    code.kernel(blocks)
    code.point(op, [record])
    code.words += (count, min(threads, count))
    code.kernel(SHARE)
    return op


def call(code: Code, refs: Sequence[Ref], body: Op, inherits: bool = True) -> Op:
    """Run `body` once, on a frame that holds `refs`."""
    still = [0] * len(refs)
    return loop(code, refs, [Cut(1, still, False, 0, still)], [body], 1, inherits)


def _run(f: Function, record: Value, frame: Value) -> None:
    f.call_address(record[0], record, frame)


@jit.kernel(2)
def _sequence(f: Function) -> None:
    record, frame = f.arguments
    with f.loop(2, record[1] + 2) as step:
        _run(f, pointed(record, step.index), frame)
        step.stop = frame[STATE][CANCELLED].compare("ne", 0)


@jit.kernel(2)
def _loop(f: Function) -> None:
    record, frame = f.arguments
    run_whole(f, record, frame, frame[SCRATCH])


def run_whole(f: Function, record: Value, frame: Value, scratch: Value) -> None:
    """Emit a run of all the blocks of a loop."""
    f.call_address(record[_BLOCKS], record, frame, f.word(0), record[_COUNT], scratch)


@jit.kernel(5)
def _blocks(f: Function) -> None:
    """`blocks(record, frame, first, end, scratch)` runs a range of a loop's blocks."""
    record, frame, first, end, scratch = f.arguments
    refs = record[_REFS]
    child, ahead, clock = f.stack(refs + HEADER), f.stack(refs), f.stack(2)
    child[SCRATCH], child[STATE] = scratch, frame[STATE]
    slots, cut_bytes = child + HEADER * WORD, (refs * 2 + 3) * WORD
    cuts = record + (refs * 2 + _FIELDS) * WORD

    def locate(block: Value, addresses: Value) -> list[Value]:
        """Write where a block's refs begin. Returns whether its sum has begun, and its body."""
        with f.loop(0, refs) as ref:
            pair = record + (ref.index * 2 + _FIELDS) * WORD
            addresses[ref.index] = frame[pair[0]] + pair[1]
        state = [block, frame[BEGUN] * record[_INHERITS], record[_BODIES]]
        with f.loop(cuts, cuts + record[_CUTS] * cut_bytes, cut_bytes, state) as cut:
            rest, begun, body = cut.carried
            count = cut.index[0]
            index = rest.op("urem", count)
            is_last = f.cast("zext", index.compare("eq", count - 1), "i64")
            with f.loop(0, refs) as ref:
                step, back = cut.index[ref.index + 3], cut.index[ref.index + refs + 3]
                addresses[ref.index] = addresses[ref.index] + index * step - is_last * back
            body += is_last * cut.index[2]
            cut.carried = [rest // count, begun | index * cut.index[1], body]
        return cut.carried[1:]

    with f.loop(first, end) as block:
        child[BEGUN], body = locate(block.index, slots)
        for i in range(3):
            child[AHEAD + i] = frame[AHEAD + i]
        following = block.index + 1
        with f.when(following.compare("ult", record[_COUNT])):
            locate(following, ahead)
            with f.loop(0, f.call("llvm.umin.i64", "i64", refs, f.word(3))) as ref:
                with f.when(ahead[ref.index].compare("ne", slots[ref.index])):
                    child[ref.index + AHEAD] = ahead[ref.index]
        _run(f, pointed(record, body), child)
        block.stop = cancelled(f, frame[STATE], scratch, clock)
