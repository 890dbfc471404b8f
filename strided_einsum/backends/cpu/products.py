"""Chains of steps that sum nothing, as one step with many inputs.

Networks with hyperedges multiply one large tensor by many small ones in turn. The merged step keeps
that order, but the running product stays in registers. Small factors are first repeated along the
large tensor's fastest labels, so that every input is read as vectors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from strided_einsum_kernels.cpu.ops import Op, Ref
from strided_einsum_kernels.cpu.product import product

from ...ir.axes import Axis, dense_strides, fuse
from ...ir.program import Program, Step, View
from .blocks import table, vector_starts, vector_width, widened
from .buffers import is_private, uses_of
from .builder import Builder, Walk

#: The vectors of a row: enough to hide a multiplication's latency, and few enough for registers.
_FEWEST_VECTORS, _MOST_VECTORS = 3, 12
#: A repeated factor is at least this many times smaller than the product.
_MINOR = 32
_MOST_FACTORS, _TABLE_ENTRIES = 32, 512


def merge_products(builder: Builder, program: Program) -> Program:
    """`program` with its chains merged. Its `intermediates` keep those that are gone."""
    if max(program.intermediates.values(), default=0) < builder.block // 4:
        return program
    intermediates = {buffer: size for buffer, size in program.intermediates.items()}
    steps = list[Step]()
    for step in _with_chains(builder, program):
        if len(step.inputs) > 2:
            inputs, row = list(step.inputs), _row(builder, step.inputs[0], program.sizes)
            for i, view in enumerate(inputs):
                if not _starts_with(view, row, program.sizes):
                    buffer = program.operands + 1 + len(intermediates)
                    steps.append(_repeating(view, row, buffer, program.sizes, step.value))
                    inputs[i] = steps[-1].target
                    intermediates[buffer] = inputs[i].size(program.sizes)
            step = Step(inputs, step.target, value=step.value)
        steps.append(step)
    return Program(steps, program.sizes, program.operands, intermediates, program.output_strides)


def _with_chains(builder: Builder, program: Program) -> list[Step]:
    sizes, uses = program.sizes, uses_of(program)
    steps: list[Step | None] = [step for step in program.steps]
    #: By its target's buffer: where a chain's step is in `steps`, and the labels of its rows.
    ends, rows = dict[int, int](), dict[int, list[int]]()

    def fits(factor: View, row: list[int], target: View) -> bool:
        if factor.buffer <= program.operands and _starts_with(factor, row, sizes):
            return True
        added = math.prod([sizes[c] for c in row if c not in factor.strides])
        return factor.size(sizes) * added * _MINOR <= target.size(sizes)

    def extends(chain: Step, row: list[int], source: View, target: View) -> bool:
        return (
            is_private(source, chain.target, uses)
            and len(source.strides) == len(target.strides)
            and len(chain.inputs) <= _MOST_FACTORS
            and _starts_with(target, row, sizes)
        )

    for position, step in enumerate(program.steps):
        target, size = step.target, step.target.size(sizes)
        if len(step.inputs) != 2 or step.accumulate or size < builder.block // 4:
            continue
        if any([view.conjugated or builder.is_cast(view) for view in (*step.inputs, target)]):
            continue
        if step.multiplications(sizes) > size:
            continue
        source, factor = sorted(step.inputs, key=lambda view: -view.size(sizes))
        chain = steps[ends[source.buffer]] if source.buffer in ends else None
        row = rows.get(source.buffer, [])
        if chain and extends(chain, row, source, target) and fits(factor, row, target):
            steps[position], steps[ends[source.buffer]] = (
                Step((*chain.inputs, factor), target, value=step.value),
                None,
            )
        elif (row := _row(builder, source, sizes)) and fits(factor, row, target):
            steps[position] = Step((source, factor), target, value=step.value)
        else:
            continue
        if target.buffer > program.operands:
            ends[target.buffer], rows[target.buffer] = position, row
    return [step for step in steps if step]


def _repeating(factor: View, row: list[int], buffer: int, sizes: Sequence[int], value: int) -> Step:
    """The copy that gives `factor` the rows of its chain."""
    labels = row + [c for c in factor.strides if c not in row]
    source = View(factor.buffer, {c: factor.strides.get(c, 0) for c in labels})
    return Step([source], View(buffer, dense_strides(labels, sizes)), value=value)


def _row(builder: Builder, view: View, sizes: Sequence[int]) -> list[int]:
    """The fastest labels of `view`, if enough of them are contiguous."""
    row, length = list[int](), 1
    for label in sorted(view.strides, key=lambda c: abs(view.strides[c])):
        full = length * sizes[label] > _MOST_VECTORS * builder.lanes
        if view.strides[label] != length or (full and length >= _FEWEST_VECTORS * builder.lanes):
            break
        row.append(label)
        length *= sizes[label]
    return row if length >= _FEWEST_VECTORS * builder.lanes else []


def _starts_with(view: View, row: list[int], sizes: Sequence[int]) -> bool:
    return all([view.strides.get(c, 0) == s for c, s in dense_strides(row, sizes).items()])


def multiplication(builder: Builder, axes: Sequence[Axis], refs: list[Ref], threads: int) -> Op:
    """The op of a merged step. Axes have a stride for each input, and then the target's."""
    item, count = builder.item, len(refs)

    def body(block: list[Axis], at: list[Ref]) -> Op:
        rest = fuse(block, count)
        run = rest.pop(0)[0] if rest and rest[0][1:] == (1,) * count else 1
        width = vector_width(run, builder.lanes)
        length = run if run <= _MOST_VECTORS * width else 8 * width
        rows = [start * item for start in vector_starts(run, length) for _ in range(count)]
        while rest and len(rows) * rest[0][0] <= _TABLE_ENTRIES:
            rows = widened(rows, [rest.pop(0)], count, item)
        starts = [start * item for start in vector_starts(length, width)]
        outer = table(rest, count, item)
        return product(builder.code, builder.setting.algebra, width, starts, at, outer, rows)

    fused = fuse(axes, count)
    chunks = builder.even_blocks(fused, [abs(axis[-1]) for axis in fused], threads)
    return builder.loop(
        fused, chunks, refs, body, Walk([item] * count, threads, by=count, overlaps=True)
    )
