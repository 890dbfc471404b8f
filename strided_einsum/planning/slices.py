"""Enumerates the slices of a tree."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ..tree import Tree


def windows(tree: Tree) -> Iterator[dict[int, slice]]:
    """For each slice in turn, the range of every sliced label."""
    sizes = tree.network.sizes
    ranges = [
        [slice(start, min(start + block, sizes[c])) for start in range(0, sizes[c], block)]
        for c, block in tree.blocks
    ]
    labels = [c for c, _ in tree.blocks]
    return (dict(zip(labels, window)) for window in itertools.product(*ranges))
