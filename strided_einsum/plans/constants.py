"""A plan whose constant operands have been contracted with each other in advance."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..api import einsum
from ..calls import Signature, result_dtype
from ..equation import Subscripts, parse
from ..job import Array
from ..network import Network
from ..options import Options
from ..planning.costs import Costs
from ..planning.linear import merges_to_linear
from ..planning.options import SEARCHES
from ..planning.paths import find_tree
from ..planning.search.greedy import Forest, shrinkage
from ..planning.subtrees import Part, split
from ..tree import Tree
from .prepared import Plan, join_arguments
from .signature import target

#: The options that apply to the folding too.
_FOLDING = ("casting", "threads", "engine", "gemm", "strip_exponent", "memory_limit", "progress")


class FoldedPlan(Plan):
    """The plan of what is left for each call, which passes the operands that are not constant.

    The constants are copied: changing them afterwards has no effect.
    """

    def __init__(self, whole: Signature, options: Any, constants: Mapping[int, Array]) -> None:
        _check(whole, constants)
        tree = _tree(whole, constants)
        count, names = len(whole.operands), whole.network.names
        varies = [cut or i not in constants for i, cut in enumerate(Costs(tree).varies[:count])]
        if target(whole)[0] in ("float16", "bfloat16"):
            varies = [True] * count  # a folded intermediate would be rounded, or overflow
        for a, b in tree.merges:
            varies.append(varies[a] or varies[b])
        parts, rest = split(tree, varies)

        self._dtype = result_dtype(whole)
        self._exponent = 0.0
        folding = {name: options[name] for name in _FOLDING if name in options}
        self._values = [self._fold(part, constants, whole, folding) for part in parts]
        self._slots = [slot for slot, value in enumerate(self._values) if value is None]
        self._folds = len(parts) < count and options.get("dtype") is None
        self._accepted: set[Any] = set()
        #: Axes planned with extent 1, whose labels the folding may have summed already.
        self._broadcasts = [
            (slot, axis)
            for slot in (self._slots if len(parts) < count else ())
            for axis, extent in enumerate(whole.operands[parts[slot].operands[0]].shape)
            if extent == 1
        ]

        operands = [
            whole.operands[part.operands[0]] if value is None else whole.library.describe(value)
            for part, value in zip(parts, self._values)
        ]
        subscripts = _subscripts(rest.network)
        network = parse(subscripts, [operand.shape for operand in operands])
        sliced = {names[label]: block for label, block in rest.blocks}
        options = {**options, "optimize": replace(rest, blocks=()), "sliced": sliced}
        signature = replace(
            whole, network=network, operands=operands, options=Options.of(**options)
        )
        super().__init__(subscripts, signature, options)

    def __call__(self, *operands: Array, **keywords: Any) -> Array:
        if len(operands) != len(self._slots):
            raise ValueError(
                f"the plan takes {len(self._slots)} operand(s) besides its constants, "
                f"but {len(operands)} came"
            )
        values = list(self._values)
        for slot, operand in zip(self._slots, operands):
            values[slot] = operand
            if self._folds and getattr(operand, "dtype", None) not in self._accepted:
                self._accept(operand)
        for slot, axis in self._broadcasts:
            if tuple(np.shape(operands[self._slots.index(slot)]))[axis : axis + 1] != (1,):
                raise ValueError(
                    f"the constants were folded for extent 1 on axis {axis} of operand "
                    f"{self._slots.index(slot)}: plan with the extent that calls will have"
                )
        result = super().__call__(*values, **keywords)
        return (result[0], result[1] + self._exponent) if self._exponent else result

    def _fold(
        self, part: Part, constants: Mapping[int, Array], whole: Signature, options: Any
    ) -> Array | None:
        if part.operands[0] not in constants:
            return None
        values = [_copy(constants[i], whole, part.tree is None) for i in part.operands]
        if part.tree is None:
            return values[0]
        arguments = join_arguments(_subscripts(part.tree.network), values)
        path = merges_to_linear(part.tree.merges)
        value = einsum(*arguments, optimize=path, dtype=self._dtype, **options)
        if whole.options.strip_exponent:
            value, exponent = value
            self._exponent += exponent
        return np.asarray(value) if whole.library.NAME == "numpy" else value

    def _accept(self, operand: Array) -> None:
        """Refuse an operand whose precision the folded constants lack."""
        dtype, folded = getattr(operand, "dtype", None), self._dtype
        if dtype is not None and not str(folded).endswith(("float64", "complex128")):
            library = self._signature.library
            if library.promote([folded, library.as_dtype(dtype)]) != folded:
                raise TypeError(
                    f"the constants were folded in {folded}, too narrow for an operand of {dtype}: "
                    "give plan() the dtype, or such an operand"
                )
        self._accepted.add(dtype)


def _check(whole: Signature, constants: Mapping[int, Array]) -> None:
    if len(constants) == len(whole.operands):
        raise ValueError("every operand is constant: call einsum instead")
    for position, value in constants.items():
        if getattr(value, "requires_grad", False):
            raise ValueError(f"constant {position} requires a gradient, which would be lost")


def _tree(whole: Signature, constants: Collection[int]) -> Tree:
    """A tree in which, if it is ours to choose, constants first meet where they do not grow."""
    network, options = whole.network, whole.options.path
    forest = Forest(network)
    if options.optimize in SEARCHES and not options.sliced:
        fixed = sorted(constants)
        among = Forest(forest.subnetwork(fixed))
        among.merge_neighbours(shrinkage)
        for a, b in among.merges:
            fixed.append(forest.merge(fixed[a], fixed[b]))
    if not forest.merges:
        return find_tree(network, options, *target(whole))
    rest = find_tree(forest.remainder(), options, *target(whole))
    return Tree(network, forest.completed(rest.merges), rest.blocks)


def _copy(value: Array, whole: Signature, needed: bool) -> Array:
    """`value` as an array of the plan's library, and as a copy of our own if `needed`."""
    if whole.library.NAME == "numpy":
        return np.array(value, copy=needed or None)
    import torch

    dtype = result_dtype(whole) if isinstance(value, float) else None
    return torch.asarray(value, dtype=dtype, device=whole.device, copy=needed or None)


def _subscripts(network: Network) -> Subscripts:
    terms = [tuple([network.names[c] for c in term]) for term in (*network.inputs, network.output)]
    return tuple(terms[:-1]), terms[-1]
