"""Plans a bound graph: from its extents and strides to the bytes that one native call runs.

`plan` and all that it calls keep to the Python that `strided_einsum_kernels.native` compiles.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from strided_einsum_kernels.cpu import control
from strided_einsum_kernels.cpu.launch import ARENA, LAUNCH_WORDS, TENSORS, finish
from strided_einsum_kernels.cpu.ops import Code, Op, Ref
from strided_einsum_kernels.native import Borrowed, Words, scoped

from ...ir.axes import roles
from ...ir.binding import Binding
from ...ir.graph import Graph
from ...ir.program import Program, Step
from ...passes.lowering import lower
from .buffers import place_buffers
from .builder import Builder, Setting, own_refs
from .fused import FusedLoop
from .fusion import fuse_steps
from .layout import Layouts
from .products import merge_products
from .reports import FIGURES, SECONDS
from .steps import Place, build, terms_of
from .waves import Stage, stages_of, wave_op

#: In a longer program, equal steps share their ops, as those of a uniform network do.
_FEW_STEPS = 8


class Planned(NamedTuple):
    """It cannot run until the kernels of its `missing` words are linked in."""

    code: Words
    missing: Sequence[int]
    threads: int
    workspace_bytes: int
    #: The part of the workspace that holds no intermediates.
    scratch_bytes: int
    seconds: float
    output_shapes: Sequence[Sequence[int]]
    output_strides: Sequence[Sequence[int]]
    figures: Sequence[float]


class _Built(NamedTuple):
    """A step's op, all that it depends on, and where its figures are."""

    key: list[int]
    op: Op
    figures_at: int


def plan(
    graph: Graph, binding: Binding, setting: Setting, kernels: Borrowed, explains: bool
) -> Planned:
    """The program for `graph`. With `explains`, the figures of its steps come back too."""
    builder = Builder(setting, Code(kernels, LAUNCH_WORDS))
    program = lower(graph, binding, Layouts(builder, binding.sizes).order)
    op, arena_bytes = assemble(builder, program, binding.threads)
    code, figures, tensors = builder.code, builder.figures, program.operands + 1
    shared_bytes = arena_bytes + builder.shared_bytes
    whole = any([output.accumulates for output in graph.outputs])
    total = finish(code, op, builder.threads, shared_bytes, builder.scratch_bytes, tensors, whole)
    nodes = [graph.nodes[output.value - len(graph.inputs)] for output in graph.outputs]
    return Planned(
        Words(code.words),
        code.missing,
        builder.threads,
        total,
        total - arena_bytes,
        sum([figures[i] for i in range(SECONDS, len(figures), FIGURES)]),
        [[binding.sizes[c] for c in node.labels] for node in nodes],
        program.output_strides,
        figures if explains else [],
    )


def assemble(builder: Builder, lowered: Program, threads: int) -> tuple[Op, int]:
    """The op that runs a program, and the bytes of its arena."""
    program = merge_products(builder, lowered)
    groups = fuse_steps(builder, program, threads)
    stages = stages_of(builder, program, groups, threads)
    written = [b for stage in stages for b in stage.written if b > program.operands]
    elements = {b: program.intermediates[b] for b in written}
    steps = [[program.steps[i] for i in stage.steps] for stage in stages]
    offsets, arena_bytes = place_buffers(steps, elements, builder.item)
    count = sum([len(stage.steps) if stage.tasks else 1 for stage in stages])

    def ref_of(buffer: int) -> Ref:
        return (ARENA, offsets[buffer]) if buffer > program.operands else (TENSORS + buffer, 0)

    def op_of(step: Step, refs: list[Ref], most: int, built: dict[int, _Built]) -> Op:
        small = step.multiplications(program.sizes) <= builder.tuning.tiny_multiplications
        if count > _FEW_STEPS and len(step.inputs) <= 2 and not small:
            return control.call(
                builder.code, refs, _shared(builder, step, program.sizes, most, built)
            )
        with scoped():
            op = build(builder, step, program.sizes, refs, Place(most))
        return op

    def wave_of(stage: Stage) -> Op:
        built = dict[int, _Built]()
        return wave_op(builder, program, stage, ref_of, lambda x, refs: op_of(x, refs, 1, built))

    ops, known = [0] * len(stages), dict[int, _Built]()
    for time, stage in enumerate(stages):
        step, group = steps[time][-1], groups[stage.steps[-1]]
        if stage.tasks:
            ops[time] = wave_of(stage)
        elif group is None:
            refs = [ref_of(x.buffer) for x in (*step.inputs, step.target)]
            ops[time] = op_of(step, refs, threads, known)
        else:
            with scoped():
                fused = FusedLoop(builder, program, group)
                ops[time] = fused.op([ref_of(x.buffer) for x in fused.outside], threads)
    return control.sequence(builder.code, ops), arena_bytes


def _shared(
    builder: Builder, step: Step, sizes: Sequence[int], threads: int, built: dict[int, _Built]
) -> Op:
    """The op for `step` on a frame of its own. `built` has earlier ones, by their keys' hash."""
    terms = terms_of(builder, step)
    key = [terms.mode, terms.conjugates]
    key += [builder.element_of(view).dtype for view in (*step.inputs, step.target)]
    for group in roles(step, sizes):
        key += [-1, len(group), *[word for axis in group for word in axis]]
    digest = 0
    for word in key:
        digest = (digest * 1009 + word) & (1 << 50) - 1
    known = built.get(digest)
    if known is not None and known.key == key:
        builder.figures += builder.figures[known.figures_at : known.figures_at + FIGURES]
        builder.figures[-1] = float(step.value)
        return known.op
    with scoped():
        op = build(builder, step, sizes, own_refs(len(step.inputs) + 1), Place(threads))
    built[digest] = _Built(key, op, len(builder.figures) - FIGURES)
    return op
