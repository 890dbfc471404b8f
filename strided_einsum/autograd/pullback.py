"""Gradients of composite functions that stay differentiable, under any of torch's transforms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import modes

Composite = Callable[..., tuple[Tensor, ...]]


def pullback(
    function: Composite,
    inputs: Sequence[Tensor],
    wanted: Sequence[int],
    cotangents: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    """The partial gradients of `function(*inputs)` by the inputs `wanted`."""

    def of_wanted(*varied: Tensor) -> tuple[Tensor, ...]:
        changed = dict(zip(wanted, varied))
        return function(*[changed.get(i, x) for i, x in enumerate(inputs)])

    varied = [inputs[i] for i in wanted]
    if modes.transforming():
        return torch.func.vjp(of_wanted, *varied)[1](tuple(cotangents))
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the derivatives partial where one input was computed from another.
        varied = [x.view_as(x).requires_grad_() for x in varied]
        pairs = [pair for pair in zip(of_wanted(*varied), cotangents) if pair[0].requires_grad]
    if not pairs:
        return tuple(map(torch.zeros_like, varied))
    results, weights = zip(*pairs)
    return torch.autograd.grad(
        results, varied, weights, create_graph=create_graph, materialize_grads=True
    )


def recomputed(function: Composite, *inputs: Tensor) -> tuple[Tensor, ...]:
    """`function(*inputs)`, keeping only the inputs for its derivatives of every order."""
    if modes.forward_mode() or not modes.functions_work(inputs):
        return function(*inputs)
    return _Recomputed.apply(function, *inputs)


class _Recomputed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(function: Composite, *inputs: Tensor) -> tuple[Tensor, ...]:
        return function(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        function = partial(_flat_pullback, ctx.function, len(inputs), wanted)
        gradients = dict(zip(wanted, recomputed(function, *inputs, *cotangents)))
        return None, *map(gradients.get, range(len(inputs)))


def _flat_pullback(
    function: Composite, count: int, wanted: Sequence[int], *tensors: Tensor
) -> tuple[Tensor, ...]:
    return pullback(function, tensors[:count], wanted, tensors[count:])
