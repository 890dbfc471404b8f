"""Eager reverse mode: a whole contraction is one node of autograd's graph."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import modes
from .passes import Passes
from .pullback import pullback
from .stepwise import Engine, evaluate_flat

#: Asking autograd whether it needs a gradient can take 8 µs, so it takes this much work for each.
_ASKING_SECONDS = 100e-6


class Einsum(torch.autograd.Function):
    """Runs compiled passes. A backward pass that is itself transformed goes step by step."""

    @staticmethod
    def forward(ctx: Any, passes: Passes, engine: Engine, *operands: Tensor) -> Tensor:
        result, tape = passes.forward(operands)
        saved: list[Any] = [*operands, *tape]
        if len(passes.wanted) == 1:  # no gradient depends on its own operand
            sole = operands[passes.wanted[0]]
            ctx.sole_shape, saved[passes.wanted[0]] = sole.shape, None
        ctx.passes, ctx.engine = passes, engine
        ctx.save_for_backward(*saved)
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        passes, saved = ctx.passes, list(ctx.saved_tensors)
        count, asked = len(passes.tree.network.inputs), passes.wanted
        operands = saved[:count]
        if len(asked) > 1 and passes.predicted_seconds > count * _ASKING_SECONDS:
            edges = ctx.next_functions
            asked = tuple([i for i in asked if modes.asked_for(edges[i][0])]) or asked
        if not torch.is_grad_enabled() and modes.bare([cotangent]) and passes.fits(operands):
            ctx.maybe_clear_saved_tensors()  # unless the graph is retained
            gradients: Sequence[Tensor] = passes.backward(saved, cotangent, asked)
        else:
            like: Any = {"dtype": cotangent.dtype, "device": cotangent.device}
            inputs = [torch.zeros(ctx.sole_shape, **like) if x is None else x for x in operands]
            function = partial(evaluate_flat, passes.tree, ctx.engine)
            gradients = pullback(function, inputs, asked, [cotangent])
        return None, None, *map(dict(zip(asked, gradients)).get, range(count))
