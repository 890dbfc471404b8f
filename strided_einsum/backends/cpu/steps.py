"""Chooses how one step runs, and builds its op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from strided_einsum_kernels.cpu import scalar
from strided_einsum_kernels.cpu.ops import ADD, OVERWRITE, SCALE, Op, Ref

from ...ir.axes import BATCH, Axis, K, M, N, Roles, extent, fuse, roles
from ...ir.program import Step
from ...model.cpu import STEP_SECONDS
from . import gram, reports
from .builder import Builder, Element
from .contraction import UNFUSED, Contraction
from .copying import copy
from .products import multiplication
from .strategy import A, B, C
from .tiles import Terms

#: With fewer rows, columns or terms, a step is bound by memory, and its lanes are best left whole.
_LEAST_SIDE = 4


class Place(NamedTuple):
    """How a step is run: by itself, or `repeats` times on one thread in a fused loop."""

    threads: int
    repeats: int = 1
    #: Whether its target is a whole tensor's, as only the last of a fused loop's is.
    whole: bool = True
    fetch_rate: float = UNFUSED


def build(builder: Builder, step: Step, sizes: Sequence[int], refs: list[Ref], place: Place) -> Op:
    """The op for `step`, whose inputs and target are at `refs`. Its figures are noted."""
    builder.writes_once = not step.accumulate
    if len(step.inputs) > 2:
        return _product(builder, step, sizes, refs, place.threads)
    axes, inputs = roles(step, sizes), len(step.inputs)
    batch, m, n, k = shape = [extent(group) for group in axes]
    terms, three = terms_of(builder, step), [refs[0], refs[-2], refs[-1]]
    stored = [builder.element_of(x) for x in (step.inputs[0], step.inputs[-1], step.target)]
    casts = [x.dtype != builder.element.dtype for x in stored]
    moves = inputs == k == 1 and terms.mode == OVERWRITE and not terms.conjugates
    multiplications = batch * m * n * k
    if (
        multiplications <= max(builder.tuning.tiny_multiplications // place.repeats, 32)
        and max(k, batch * m * n) <= scalar.MAX_POINTS
        and not (moves or any(casts))
    ):
        _note(builder, step, shape, reports.SCALAR, 0, 0, STEP_SECONDS + multiplications * 3e-10)
        kept, algebra = [*axes[BATCH], *axes[M], *axes[N]], builder.setting.algebra
        return scalar.contract(
            builder.code, algebra, inputs, three, terms.mode, terms.conjugates, kept, axes[K]
        )

    elements = batch * m * k, batch * n * k * (inputs - 1), batch * m * n
    threads = _useful_threads(builder, multiplications, sum(elements), place.threads)
    seconds = builder.seconds(multiplications, sum(elements), threads)
    if moves and not all(casts):
        _note(builder, step, shape, reports.CONVERT if any(casts) else reports.COPY, 0, m, seconds)
        moved: list[Axis] = [(size, a, c) for size, a, _, c in axes[M]]
        return copy(builder, moved, refs, stored[1:], threads)
    # A target that is far by itself may still fit in the cache beside small inputs.
    written, read = place.repeats * batch * m * n, place.repeats * batch * k * (m + n)
    far = place.whole and not step.accumulate and min(written, (written + read) // 2) > builder.far
    setting, real = builder.setting, _real_input(builder, stored, terms, shape)
    if real:
        builder.adopt(setting.on_parts())
        axes, stored = _in_parts(axes, real), [setting.part] * 3
        terms = Terms(inputs, terms.mode)
    is_gram = place.fetch_rate == UNFUSED and not any(casts) and gram.is_gram(axes, three, terms)
    if is_gram:
        op, role, packs = gram.gram(builder, axes, three, threads), M, [True, True, False]
    else:
        contraction = Contraction(builder, axes, terms, stored, threads, place.fetch_rate, far)
        op, role, packs = contraction.op(three), contraction.role, contraction.packs
        builder.writes_once = contraction.writes_once
    builder.adopt(setting)
    copied = sum([size for size, on in zip(elements, packs) if on])
    kernel, flags = (
        reports.REDUCE if inputs == 1 else role,
        sum([on << i for i, on in enumerate(packs)]),
    )
    _note(builder, step, shape, kernel, flags, copied, seconds / (1 + (real > 0 or is_gram)))
    return op


def _real_input(builder: Builder, stored: list[Element], terms: Terms, shape: list[int]) -> int:
    """A or B, if that holds real numbers and the step is best run on parts, and else 0."""
    if builder.parts == 1 or terms.mode == SCALE or min(shape[M:]) < _LEAST_SIDE:
        return 0
    whole, part = builder.element.dtype, builder.setting.part.dtype
    for real in (A, B):
        if stored[real - 1].dtype == part and stored[2 - real].dtype == whole:
            return real * (stored[2].dtype == whole and not terms.conjugates >> 2 - real & 1)
    return 0


def _in_parts(axes: Roles, real: int) -> Roles:
    """Real times complex is a real product, in which the parts are one more free axis.

    `"ik,kj->ij"` becomes `"ik,kjp->ijp"`, at half the arithmetic and with nothing to convert.
    """
    a, b, role = 1 + (real != A), 1 + (real != B), N if real == A else M
    doubled: Roles = [[(x[0], a * x[1], b * x[2], 2 * x[3]) for x in group] for group in axes]
    parts: Axis = (2, a - 1, b - 1, 1)
    doubled[role] = fuse([parts, *doubled[role]], C)
    return doubled


def terms_of(builder: Builder, step: Step) -> Terms:
    conjugates = sum([view.conjugated << i for i, view in enumerate(step.inputs)])
    mode = SCALE if step.scaled else ADD if step.accumulate else OVERWRITE
    return Terms(len(step.inputs), mode, conjugates * (builder.parts - 1))


def _product(
    builder: Builder, step: Step, sizes: Sequence[int], refs: list[Ref], threads: int
) -> Op:
    views, count = [*step.inputs, step.target], len(step.inputs)
    axes = [(sizes[c], *[view.strides.get(c, 0) for view in views]) for c in step.target.strides]
    size = extent(axes)
    threads = _useful_threads(builder, size * (count - 1), 2 * size, threads)
    seconds = builder.seconds(size * (count - 1), 2 * size, threads)
    _note(builder, step, [size, 1, 1, 1], reports.PRODUCT, count, 0, seconds)
    return multiplication(builder, axes, refs, threads)


def _useful_threads(builder: Builder, multiplications: int, elements: int, threads: int) -> int:
    shares = builder.seconds(multiplications, elements, 1) / builder.tuning.seconds_per_thread
    return max(1, int(min(threads, shares)))


def _note(
    builder: Builder,
    step: Step,
    shape: Sequence[int],
    kernel: int,
    packs: int,
    copied: int,
    seconds: float,
) -> None:
    builder.figures += [float(x) for x in (*shape, kernel, packs, copied * builder.item)]
    builder.figures += (seconds, 0.0, float(step.value))
