"""Finds the tree along which a network is contracted."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..network import Network
from ..tree import Tree
from .linear import Merges, linear_to_groups
from .options import PathOptions

__all__ = ["PathOptions", "find_tree"]

_ONLY_MERGES: tuple[Merges, ...] = ((), ((0, 1),))


def find_tree(
    network: Network, options: PathOptions, dtype: str, device: str, threads: int
) -> Tree:
    """The tree for `network`, sliced as far as the memory limit requires."""
    count, optimize = len(network.inputs), options.optimize
    if isinstance(optimize, tuple) and (optimize or count > 1):
        return Tree(network, _follow(optimize, count))
    if count <= 2:
        return Tree(network, _ONLY_MERGES[count - 1])
    from opt_einsum import get_symbol, paths

    if isinstance(optimize, str):
        optimize = paths.get_path_fn({"anneal": "auto", "optimal": "dp"}.get(optimize, optimize))
    assert callable(optimize)
    inputs = [frozenset(map(get_symbol, term)) for term in network.inputs]
    sizes = {get_symbol(c): max(size, 1) for c, size in enumerate(network.sizes)}
    path = optimize(inputs, frozenset(map(get_symbol, network.output)), sizes, None)
    return Tree(network, _follow(path, count))


def _follow(path: Iterable[Sequence[int]], count: int) -> Merges:
    nodes = list(range(count))
    merges: list[tuple[int, int]] = []
    for group in linear_to_groups(path, count):
        node = nodes[group[0]]
        for other in group[1:]:
            merges.append((node, nodes[other]))
            node = count + len(merges) - 1
        nodes.append(node)
    return tuple(merges)
