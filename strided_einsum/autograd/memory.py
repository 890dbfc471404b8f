"""Keeps a backward pass small. It holds every intermediate at once, where a forward holds a few."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from ..planning.subtrees import Part, split
from ..tree import Tree

#: What one more slice costs beside its arithmetic, in multiplications.
_SLICE_MULTIPLICATIONS = 1 << 21
#: A tree is cut in two only if its intermediates and its gradients both have this many elements.
_HALVING_ELEMENTS = 1 << 18


def held_elements(tree: Tree) -> int:
    """The elements of all intermediates of one slice."""
    one = tree.one_slice()
    return sum(map(one.network.size, one.legs[len(one.network.inputs) : -1]))


def sliced_further(tree: Tree, elements: float) -> Tree:
    """`tree` with blocks halved until one slice's intermediates together have at most `elements`.

    Each cut is the one that frees the most for the work that it repeats.
    """
    count, sizes = len(tree.network.inputs), tree.network.sizes
    while held_elements(tree) > elements:
        one = tree.one_slice()
        size, legs = one.network.size, one.legs
        freed, divided, work = Counter[int](), Counter[int](), _SLICE_MULTIPLICATIONS
        for node, (a, b) in enumerate(one.merges, count):
            work += (step := size(legs[a] | legs[b]))
            divided.update(dict.fromkeys(legs[a] | legs[b], step))
            if node < len(legs) - 1:
                freed.update(dict.fromkeys(legs[node], size(legs[node])))
        if not freed:
            break
        label = max(sorted(freed), key=lambda c: freed[c] / (work - divided[c]))
        pieces = -(-sizes[label] // -(-one.network.sizes[label] // 2))
        block = min(-(-sizes[label] // pieces), one.network.sizes[label] - 1)
        tree = replace(tree, blocks=tuple({**dict(tree.blocks), label: block}.items()))
    return tree


def halves(tree: Tree, wanted: Collection[int]) -> tuple[list[Part], Tree] | None:
    """A subtree and the rest, if the rest's intermediates had better die before all gradients live.

    That is so where neither total is small beside the other, as in a matrix product state.
    """
    network, count = tree.network, len(tree.network.inputs)
    below = [0] * count
    for node, (a, b) in enumerate(tree.merges, count):
        below.append(below[a] + below[b] + network.size(tree.legs[node]))
    held = below[-1] - network.size(tree.legs[-1])
    gradients = sum([network.size(network.inputs[i]) for i in wanted])
    if count < 8 or min(held, gradients) < max(_HALVING_ELEMENTS, (held + gradients) / 16):
        return None
    top = min(range(count, len(below) - 1), key=lambda node: abs(below[node] - held / 2))
    inside = {top}
    for node in range(top, count - 1, -1):
        if node in inside:
            inside.update(tree.merges[node - count])
    return split(tree, [node not in inside for node in range(len(below))])
