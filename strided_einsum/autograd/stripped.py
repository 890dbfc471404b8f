"""`strip_exponent` with gradients: the exponent is a constant, and the mantissa carries them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from ..runners.scaled import Scaled
from ..tree import Tree
from .stepwise import Engine, evaluate


def evaluate_stripped(
    tree: Tree, operands: Sequence[Tensor], engine: Engine
) -> tuple[Tensor, float]:
    """`(mantissa, exponent)` in base ten, rescaling each operand and each product."""
    if tree.blocks:
        raise NotImplementedError("strip_exponent has no gradients or transforms under slicing")
    bits = 0

    def rescale(x: Tensor) -> Tensor:
        nonlocal bits
        if not x.detach().any():  # zeros have no scale, yet their gradient needs the others'
            return x
        x, exponent = Scaled(x).normalized()
        bits += exponent
        return x

    result = evaluate(tree, list(map(rescale, operands)), engine, rescale)
    if result.detach().any():
        return Scaled(result, bits).decimal()
    exponent, rest = divmod(bits * math.log10(2), 1)
    return result * 10**rest, exponent
