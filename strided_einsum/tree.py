"""A contraction tree: the order in which a network's operands are paired."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from .network import Network


@dataclass(frozen=True)
class Tree:
    """A binary tree over the operands of `network`.

    Nodes `0 .. n-1` are the operands, and `merges[i]` makes node `n + i` from two earlier nodes.
    There are `n - 1` merges, and the last node is the result. The tree is run once for each value
    of the `sliced` labels; the figures below ignore slicing.
    """

    network: Network
    merges: tuple[tuple[int, int], ...]
    sliced: frozenset[int] = frozenset()

    @cached_property
    def legs(self) -> tuple[frozenset[int], ...]:
        """The labels that each node hands to its parent.

        An operand's legs leave out the labels that it alone carries: those are summed first.
        """
        uses = Counter(c for term in self.network.terms for c in term)
        uses.update(self.network.output)
        legs = [frozenset([c for c in term if uses[c] > 1]) for term in self.network.terms]
        for left, right in self.merges:
            summed = []
            for c in legs[left] & legs[right]:
                uses[c] -= 1
                if uses[c] == 1:
                    summed.append(c)
            legs.append((legs[left] | legs[right]).difference(summed))
        return tuple(legs)

    @cached_property
    def multiplications(self) -> int:
        """The scalar multiplications of all merges."""
        return sum(self.network.size(self.legs[a] | self.legs[b]) for a, b in self.merges)
