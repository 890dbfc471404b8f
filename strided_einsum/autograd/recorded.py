"""Chooses how a planned call on bare tensors records its gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from ..backends.array import ArrayRunner
from ..calls import Call, Signature
from ..libraries import library
from ..planning.subtrees import Part
from ..tree import Tree
from .memory import halves
from .passes import Passes
from .stepwise import Engine, evaluate
from .taped import Einsum

_TORCH = library("torch")
#: How many times a tree may be cut in two: each piece costs a node of autograd's graph.
_CUTS = 2


class Recorded:
    """`run(operands)` is `call` with gradients, for operands like those given here.

    They must have the working dtype, and no conjugate or negative bit.
    """

    run: Callable[[Sequence[Tensor]], Tensor]

    def __init__(self, call: Call, operands: Sequence[Tensor], engine: Engine, cuts: int) -> None:
        tree, wanted = call.tree, _wanted(operands)
        if not wanted or call.is_view or isinstance(call.runner, ArrayRunner):
            self.run = call.run  # if anything is wanted, by operations that autograd sees
        elif call.runner is None or not Passes.exist_for(call, engine.choice):
            self.run = partial(evaluate, tree, engine=engine)
        elif cuts and not _limited(call) and (pieces := halves(tree, wanted)):
            self.run = _InParts(call.signature, *pieces, engine, cuts - 1)
        else:
            passes = Passes(call, operands, wanted)
            self.run = lambda tensors: Einsum.apply(passes, engine, *tensors)


def recorded(call: Call, operands: Sequence[Tensor], engine: Engine) -> Recorded:
    """The `Recorded` that `call` keeps for the gradients that `operands` require."""
    return call.derive(_wanted(operands), lambda: Recorded(call, operands, engine, _CUTS))


def replanned(
    like: Signature, tree: Tree, operands: Sequence[Tensor], engine: Engine, order: str
) -> Call:
    """The call of `tree` on `operands`, with the options of `like` but no cast or scaling."""
    options = replace(like.options, dtype=None, engine=engine.choice, order=order)
    described = list(map(_TORCH.describe, operands))
    return Call(Signature(_TORCH, like.device, tree.network, described, options), tree)


def _wanted(operands: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple([i for i, x in enumerate(operands) if x.requires_grad])


def _limited(call: Call) -> bool:
    return bool(call.tree.blocks) or call.signature.options.path.limits_memory


class _InParts:
    """A tree run as its subtrees `parts` and the `rest`, each of which is recorded separately."""

    def __init__(
        self, whole: Signature, parts: list[Part], rest: Tree, engine: Engine, cuts: int
    ) -> None:
        self._whole, self._parts, self._rest = whole, parts, rest
        self._engine, self._cuts = engine, cuts
        self._pieces: dict[int, Recorded] = {}

    def __call__(self, operands: Sequence[Tensor]) -> Tensor:
        values = [
            self._run(tree, [operands[i] for i in leaves], "K") if tree else operands[leaves[0]]
            for leaves, tree in self._parts
        ]
        return self._run(self._rest, values, self._whole.options.order)

    def _run(self, tree: Tree, operands: list[Tensor], order: str) -> Tensor:
        if id(tree) not in self._pieces:  # a subtree's layout is known once it has run
            call = replanned(self._whole, tree, operands, self._engine, order)
            self._pieces[id(tree)] = Recorded(call, operands, self._engine, self._cuts)
        return self._pieces[id(tree)].run(operands)
