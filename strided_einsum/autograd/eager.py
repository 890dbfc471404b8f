"""One step of ordinary training on bare tensors, with both of its passes bound in machine code.

It binds the graphs that `function.Contraction` would. Whatever else a backward pass turns out to be
asked for, such as a second derivative, is left to that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from strided_einsum_kernels.native import Object, Tiered
from torch import Tensor

from ..arrays import torch_private as private
from ..arrays.torch import require_storage
from ..backends import choice
from ..frontend.plain import Extents, layout_key
from ..ir.binding import Binding
from ..ir.dtypes import ITEM_BYTES
from ..passes.diagonals import without_diagonals
from ..passes.gradient import is_linear
from ..passes.tape import Tapes
from ..runtime import Operation
from . import function, traced
from .sized import Nests, Sized, derivative_of, taping, work_of

#: A larger tape is worth freeing in stages, and may not fit.
_MOST_TAPE_BYTES = 16 << 20
_MOST_LAYOUTS = 16

_grad_enabled: Object = torch.is_grad_enabled
_is_view: Object = Tensor._is_view
_len: Object = len
_new: Object = tuple.__new__
_stride: Object = Tensor.stride
_Binding: Object = Binding


class Training:
    """What the gradients of the inputs `wanted` take, at any extents."""

    def __init__(self, operation: Operation, wanted: tuple[int, ...]) -> None:
        graph, options = operation.graph, operation.options
        self.operation, self.wanted = operation, wanted
        self.is_ordinary = not (
            graph.semiring != "sum-product"
            or operation.blocks
            or options.path.limits_memory
            or without_diagonals(graph)[1]
        )
        self.nests, self.small_work = Nests.of(graph), function.small_work(operation, True)
        self.tapes, self.asking_work = Tapes.of(graph, wanted), function.asking_work(operation)
        self.most_taped = _MOST_TAPE_BYTES / ITEM_BYTES.get(graph.dtype, 16)
        #: The input that no gradient reads, or -1.
        self.sole = wanted[0] if len(wanted) == 1 and is_linear(graph, wanted) else -1
        self.passes: dict[tuple[int, ...], _Passes] = {}

    def for_tape(self, tape: tuple[int, ...]) -> _Passes:
        return self.passes.setdefault(tape, _Passes(self, tape))


class _Passes:
    """The backward one reads the tensors at the positions `saved`, and then the cotangent."""

    def __init__(self, training: Training, tape: tuple[int, ...]) -> None:
        operation, self.training, self.tape = training.operation, training, tape
        self.forward = taping(operation, tape) if tape else operation
        self.backward, derivative = derivative_of(operation, training.wanted, (0,), tape)
        values = [*range(len(operation.graph.inputs)), *tape]
        self.saved, self.found = tuple(map(values.index, derivative.saved)), derivative.found
        self.terms = tuple([x.labels for x in self.backward.graph.inputs])
        self.matches: Any = lambda *tensors: False

    def admit(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the backward pass can read these as they are. Their like is then known."""
        device = torch.device(self.backward.target.device)
        for x, own in zip(tensors, self.backward.graph.inputs, strict=True):
            facts = x.dtype, x.ndim, x.device, x.is_conj(), x.is_neg()
            if facts != (getattr(torch, own.dtype), len(own.labels), device, False, False):
                return False
        if private.autocasting() or not private.bare(tensors):
            return False
        self.matches = private.matcher(tensors)
        return True


class _Small(NamedTuple):
    """A job that torch's own operations do, and differentiate."""

    operation: Operation
    binding: Binding
    is_quick_to_plan = True  # type: ignore[misc]

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        sizes, _, (strides,), _ = self.binding
        return (traced.ordered(self.operation.interpreter.evaluate(tensors, sizes)[0], strides),)


class _Step(NamedTuple):
    """A job. `runners` has those of the backward pass, by the layout of its inputs."""

    passes: _Passes
    binding: Binding
    forward: Any
    runners: dict[bytes, Any]
    asks: bool

    @property
    def is_quick_to_plan(self) -> bool:
        return getattr(self.forward, "is_quick_to_plan", False)

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return (_apply(self, *tensors),)


_Training: Object = Training
_SMALL: Object = _Small
_STEP: Object = _Step
_dict: Object = dict


def job(operation: Object, binding: Object, wanted: Object) -> Object:
    """What `plain.run` takes to give a result that autograd follows, or None. This compiles."""
    training = operation.trainings.get(wanted)
    if training is None:
        training = operation.trainings.setdefault(wanted, _Training(operation, wanted))
    extents, strides, layouts, threads = binding
    sizes: Sequence[int] = extents
    if not training.is_ordinary or 0 in sizes:
        return None
    if (work := work_of(training.nests, sizes)) < training.small_work:
        return _new(_SMALL, (operation, binding))
    tapes: Tapes = training.tapes
    tape, elements = tapes(sizes)
    if elements > training.most_taped:
        return None
    passes = training.passes.get(tape)
    if passes is None:
        passes = training.for_tape(tape)
    free: Object = None
    layouts = (layouts[0], *[free for _ in tape])
    forward = Operation.bind(passes.forward, _new(_Binding, (extents, strides, layouts, threads)))
    return _new(_STEP, (passes, binding, forward, _dict(), work > training.asking_work))


def _forward(ctx: Object, step: Object, tensors: Object) -> Object:
    passes, _, runner, _, _ = step
    outputs, sole = list(choice.run(runner, tensors)), int(passes.training.sole)
    ctx.save_for_backward(*[None if i == sole else x for i, x in enumerate(tensors)], *outputs[1:])
    # Autograd forbids changing in place a view that a Function returns.
    return outputs[0].detach() if _is_view(outputs[0]) else outputs[0]


def _backward(step: Object, saved: Object, cotangent: Object) -> Object:
    """What `Function.backward` returns, or None if this is no ordinary pass."""
    passes, (extents, given, _, threads), _, runners, _ = step
    tensors = [*[saved[i] for i in passes.saved], cotangent]
    if _grad_enabled() or not private.unwatched():
        return None
    if not (passes.matches(*tensors) or passes.admit(tensors)):
        return None
    sizes: Sequence[int] = extents
    shapes: Extents = [x.shape for x in tensors]
    strides: Extents = [_stride(x) for x in tensors]
    found: Sequence[int] = passes.found
    runner = runners.get(key := layout_key(shapes, strides, 0))
    if runner is None:
        terms: Extents = passes.terms
        if any([list(x) != [sizes[c] for c in term] for x, term in zip(shapes, terms)]):
            return None
        layouts = tuple([_layout(passes.training, given, sizes, i) for i in found])
        fields = extents, tuple(strides), layouts, threads
        runner = Operation.bind(passes.backward, _new(_Binding, fields))
        if _len(runners) < _MOST_LAYOUTS:
            runners.setdefault(key, runner)
    if cotangent.is_cpu:
        require_storage(tensors)
    absent: Object = None
    gradients = [absent] * (len(given) + 1)
    for i, gradient in zip(found, choice.run(runner, tensors)):
        gradients[i + 1] = gradient
    return tuple(gradients)


def _layout(training: Object, strides: Object, sizes: Sequence[int], i: int) -> Sequence[int]:
    labels: Sequence[int] = training.operation.graph.inputs[i].labels
    return function.gradient_layout([sizes[c] for c in labels], strides[i])


_FORWARD, _BACKWARD = Tiered(_forward), Tiered(_backward)


class EagerContraction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: _Step, *tensors: Tensor) -> Any:
        ctx.step = step
        ctx.set_materialize_grads(False)
        return _FORWARD.run(ctx, step, tensors)

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> Any:
        step, saved = ctx.step, ctx.saved_tensors
        training = step.passes.training
        asked = function.asked_of(ctx, training.wanted) if step.asks else training.wanted
        if cotangent is not None and asked is training.wanted:
            if gradients := _BACKWARD.run(step, saved, cotangent):
                return gradients
        sizes, strides, layouts, threads = step.binding
        sized = Sized(training.operation, sizes, threads, layouts)
        visit = function.Visit(sized, True, training.wanted)
        visit.tape = step.passes.tape

        def layout(i: int) -> Any:
            return _layout(training, strides, sizes, i)

        return function.gradients(ctx, visit, [saved], (cotangent,), asked, layout)


_apply = private.bare_apply(EagerContraction)
