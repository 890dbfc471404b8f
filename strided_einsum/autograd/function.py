"""A whole graph as one node of autograd. Its rules are graphs again, and so serve every order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ..arrays import torch_private as private
from ..ir.axes import dense_like
from ..ir.binding import Strides
from ..passes.gradient import dependants, is_linear
from ..passes.tape import Stage
from ..runtime import Operation
from ..system import workspace
from . import semirings, traced
from .sized import Sized

#: A few nodes with less `Sized.work` than this cost less as torch's operations than a `Function`
#: does: in an eager call, and under a transform or a compiler.
_FEW_NODES, _EAGER_WORK, _TRANSFORMED_WORK = 3, 1 << 19, 1 << 22
#: With dynamic shapes each call is planned, and the compiler's own code is not.
_DYNAMIC_FACTOR = 32
#: Asking autograd whether it needs a gradient can take 20 µs. This much work repays that for one
#: input, on the CPU and on a GPU.
_ASKING_WORK = 1 << 24, 1 << 31
#: A staged pass on the CPU frees a larger workspace: kept, it would lie beside the next whole tape.
_KEPT_WORKSPACE_BYTES = 64 << 20


class Visit:
    """One application of a `Sized`. The inputs `wanted` get gradients from the nodes in `tape`."""

    __slots__ = ("is_bare", "known", "sized", "tape", "taped", "wanted")

    def __init__(self, sized: Sized, is_bare: bool, wanted: tuple[int, ...], known: Any = None):
        self.sized, self.is_bare, self.wanted = sized, is_bare, wanted
        #: The outputs, if they have been computed already.
        self.known = known
        self.tape: tuple[int, ...] = ()
        self.taped: Sequence[Tensor] = ()

    def __repr__(self) -> str:
        return "Visit"  # `jit.trace` compares the text of two traces


def small_work(operation: Operation, is_eager: bool) -> float:
    """With less `Sized.work` than this, a graph is best left to torch's own operations."""
    options = operation.options
    if options.engine == "array" and not options.path.limits_memory:
        return 0 if operation.blocks else math.inf
    if len(operation.graph.nodes) > _FEW_NODES or options.engine == "compiled" or operation.blocks:
        return 0
    return _EAGER_WORK if is_eager else _TRANSFORMED_WORK / (math.prod(private.batch_sizes()) or 1)


def apply(sized: Sized, tensors: Sequence[Tensor], known: Any = None) -> Sequence[Tensor]:
    """The outputs for any tensors, differentiable under whatever torch is doing."""
    if sized.graph.semiring != "sum-product":
        return semirings.apply(sized, tensors)
    is_bare = sized.emits or private.bare(tensors)
    works = is_bare or (
        not private.tracing() and private.functions_transform() and private.are_plain(tensors)
    )
    if not sized.powers:
        least = small_work(sized.operation, is_bare and not sized.emits)
        if sized.emits and sized.operation.target.device == "cpu":
            least *= _DYNAMIC_FACTOR if {*map(type, sized.extents)} != {int} else 1
        if not works or sized.work < least:
            return traced.evaluate(sized, tensors)
    wanted = [i for i, x in enumerate(tensors) if is_bare and is_grad_enabled() and x.requires_grad]
    visit = Visit(sized, is_bare, tuple(wanted), known)
    return (apply_bare if is_bare else Contraction.apply)(visit, *tensors)


def _run(sized: Sized, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if sized.emits:
        from .operator import emit

        return emit(sized, tensors)
    return sized.run(tensors)


class Contraction(torch.autograd.Function):
    @staticmethod
    def forward(visit: Visit, *tensors: Tensor) -> tuple[Tensor, ...]:
        sized, outputs, visit.known = visit.sized, visit.known, None
        if not visit.is_bare and private.batched_by_autograd(tensors):
            if sized.powers:
                raise NotImplementedError(
                    "strip_exponent supports neither is_grads_batched nor vectorize: "
                    "use torch.func.jacrev"
                )
            return tuple(traced.evaluate(sized, tensors))
        if outputs is None and visit.wanted:
            forward, visit.tape = sized.taped(visit.wanted)
            outputs, count = _run(forward, tensors), len(sized.layouts)
            outputs, visit.taped = outputs[:count], outputs[count:]
        # Autograd forbids changing in place a view that a Function returns.
        return tuple([x.detach() if x._is_view() else x for x in outputs or _run(sized, tensors)])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        visit, *saved = inputs
        ctx.visit, ctx.sole = visit, None
        ctx.set_materialize_grads(False)
        if visit.wanted and len(output) > 1:
            graph, wanted = visit.sized.graph, visit.wanted
            varied = visit.sized.operation.derive(
                ("varied", wanted), lambda: dependants(graph, wanted)
            )
            fixed = [x for x, own in zip(output, graph.outputs) if own.value not in varied]
            ctx.mark_non_differentiable(*fixed)
        if not visit.is_bare:
            ctx.save_for_forward(*saved)
        elif len(wanted := visit.wanted) == 1:
            operation = visit.sized.operation
            if operation.derive(wanted[0], lambda: is_linear(operation.graph, wanted)):
                ctx.sole, saved[wanted[0]] = _layout(saved[wanted[0]], visit), None  # never read
        ctx.save_for_backward(*saved, *visit.taped)
        visit.taped = ()

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        visit, held = ctx.visit, [ctx.saved_tensors]
        count = len(visit.sized.graph.inputs)
        asked = visit.wanted or tuple([i for i in range(count) if ctx.needs_input_grad[i + 1]])
        if visit.is_bare and visit.sized.work > asking_work(visit.sized.operation):
            asked = asked_of(ctx, asked)

        def layout(i: int) -> Strides | None:
            return ctx.sole if held[0][i] is None else _layout(held[0][i], visit)

        return gradients(ctx, visit, held, cotangents, asked, layout)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Tensor, ...]:
        sized, saved = ctx.visit.sized, ctx.saved_tensors
        own = sized.tangent(tuple([i for i, x in enumerate(tangents) if x is not None]))
        inputs = [*[saved[i] for i in own.saved], *[tangents[i] for i in own.given]]
        found = dict(zip(own.found, apply(own.sized, inputs) if own.found else ()))
        layouts = zip(sized.graph.output_shapes(sized.sizes), sized.operation.interpreter.dtypes)
        return tuple(
            [
                found[i] if i in found else saved[0].new_zeros(shape, dtype=dtype)
                for i, (shape, dtype) in enumerate(layouts)
            ]
        )

    @staticmethod
    def vmap(info: Any, in_dims: Any, visit: Visit, *tensors: Tensor) -> tuple[Any, Any]:
        sized, axes = visit.sized, tuple(in_dims[1:])
        varied = dependants(sized.graph, [i for i, axis in enumerate(axes) if axis is not None])
        outputs = apply(sized.batched(axes, info.batch_size), tensors)
        return tuple(outputs), tuple(
            [0 if x.value in varied else None for x in sized.graph.outputs]
        )


apply_bare = private.bare_apply(Contraction)


def asking_work(operation: Operation) -> int:
    """From this work on, it pays to ask which gradients a backward pass needs."""
    return len(operation.graph.inputs) * _ASKING_WORK[operation.target.device != "cpu"]


def asked_of(ctx: Any, wanted: tuple[int, ...]) -> tuple[int, ...]:
    """`wanted` itself, unless the running backward pass needs only some of those gradients."""
    if len(wanted) > 1:
        edges = ctx.next_functions
        if len(asked := [i for i in wanted if private.asked_for(edges[i][0])]) < len(wanted):
            return tuple(asked) or wanted
    return wanted


def gradients(
    ctx: Any,
    visit: Visit,
    held: list[Sequence[Tensor]],
    cotangents: Sequence[Any],
    asked: tuple[int, ...],
    layout: Callable[[int], Strides | None],
) -> tuple[Tensor | None, ...]:
    """What `Function.backward` returns. The saved tensors are taken out of `held`, to die early."""
    sized, count = visit.sized, len(visit.sized.graph.inputs)
    given = tuple([i for i, x in enumerate(cotangents) if x is not None])
    is_last = visit.is_bare and not is_grad_enabled()
    is_last = is_last and (sized.emits or private.bare([cotangents[i] for i in given]))
    tape = visit.tape if is_last else ()
    back = sized.gradient(asked, given, tape, layout)
    values = dict(zip([*range(count), *tape], held.pop()))
    inputs = [*[values[value] for value in back.saved], *[cotangents[i] for i in back.given]]
    values.clear()
    found: Sequence[Tensor] = ()
    if back.found and not is_last:
        found = apply(back.sized, inputs)
    elif back.found:
        dying = [i for i, value in enumerate(back.saved) if value >= count]
        if dying and not sized.emits and len(stages := back.sized.stages(dying)) > 1:
            private.release_saved(ctx)
            found = _run_stages(back.sized, stages, inputs)
        else:
            found = _run(back.sized, inputs)
    return None, *map(dict(zip(back.found, found)).get, range(count))


def gradient_layout(shape: Sequence[int], strides: Sequence[int]) -> Strides:
    """Autograd copies a gradient whose layout is not that of its tensor. This compiles."""
    moving = {axis: s or 1 << 62 for axis, s in enumerate(strides) if shape[axis] != 1}
    dense = dense_like(moving, shape)
    return tuple([dense.get(axis, s or 1) for axis, s in enumerate(strides)])


def _layout(x: Tensor, visit: Visit) -> Strides | None:
    return gradient_layout(x.shape, x.stride()) if visit.is_bare and not visit.sized.emits else None


def _run_stages(
    whole: Sized, stages: Sequence[tuple[Sized, Stage]], inputs: list[Tensor]
) -> list[Tensor]:
    """`inputs` is emptied, so that its tensors can die on the way."""
    live = dict(enumerate(inputs))
    inputs.clear()
    for sized, stage in stages:
        live.update(zip(stage.outputs, sized.run([live[value] for value in stage.inputs])))
        for value in stage.dead:
            del live[value]
    workspace.trim(_KEPT_WORKSPACE_BYTES)
    return [live[output.value] for output in whole.graph.outputs]
