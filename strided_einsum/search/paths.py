"""Finds the tree along which a network is contracted, and its slices."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from strided_einsum_kernels.loading import load
from strided_einsum_kernels.native import Object, compiled

from ..ir.dtypes import ITEM_BYTES
from ..ir.network import Network
from ..ir.tree import Blocks, Tree
from ..model.machine import SURELY_FREE_BYTES, free_bytes, machine
from ..system.bounded import Bounded
from .costs import HOPELESS_SECONDS, Costs, Objective
from .first import Wishes, first_tree
from .forest import Forest
from .linear import Merges, linear_to_groups
from .seeds import global_generators_kept
from .settings import SEARCHES, Chosen, PathOptions
from .sliced import fit
from .slicing import Limits
from .spelling import scientific, spell_bytes, spell_seconds
from .strategy import Search, wishes_for, worth_annealing

__all__ = ["Finder", "PathOptions", "check_result_fits", "find_tree", "search_tree"]

_ONLY_MERGES: tuple[Merges, ...] = ((), ((0, 1),))
#: No device takes years over this many multiplications.
_SURELY_QUICK = 1 << 45
#: The share of free memory that intermediates may fill: an arena has gaps, and kernels scratch.
_USABLE = 0.75

#: How many operands the trees that are remembered may have in all.
_REMEMBERED_OPERANDS = 1 << 18

#: Searched trees, by their finder and extents. They outlive plans, which are quickly made again.
_TREES = Bounded[tuple[Merges, Blocks]](_REMEMBERED_OPERANDS)


class Finder:
    """`finder(sizes)` gives the merges and blocks of `find_tree`, for `network` at any extents.

    Where the first tree is final and needs little memory, that takes one call of compiled code.
    """

    def __init__(
        self, network: Network, options: PathOptions, dtype: str, device: str, threads: int
    ) -> None:
        self._network, self._setting = network, (options, dtype, device, threads)
        self._inputs, self._output = network.inputs, network.output
        count, optimize = len(network.inputs), options.optimize
        self._only = _ONLY_MERGES[count - 1] if count <= 2 and options.is_free else None
        self._wishes: Wishes | None = None
        if count <= 2 or options.sliced or options.limits_memory or options.minimize == "size":
            return
        rates = machine(dtype, device, threads)
        objective = Objective.time(rates) if options.minimize == "time" else Objective()
        self._most_cost, self._first = float(_SURELY_QUICK), compiled(first_tree)
        self._most_written = SURELY_FREE_BYTES / rates.item_bytes
        if isinstance(optimize, Chosen) and not optimize.tree.blocks:
            if len(optimize.tree.merges) == count - 1:
                self._wishes = Wishes(given=optimize.tree.merges)
        elif isinstance(optimize, tuple) and all([len(step) == 2 for step in optimize]):
            self._wishes = Wishes(given=_follow(optimize, Search(network, options, rates, threads)))
        elif optimize in ("auto", "greedy") and not (options.max_time or options.effort):
            self._wishes = wishes_for(str(optimize), options.minimize, objective)
            if optimize == "auto" and (worth := worth_annealing(count)) < math.inf:
                self._most_cost = worth * rates.multiplications_per_second
                self._most_cost *= options.minimize == "time"  # the others are always annealed

    def quick(self, sizes: Object) -> Object:
        """The merges if they need no search and no slices, and else None. This compiles."""
        if self._only is not None:
            is_quick = math.prod([float(n) for n in sizes]) < _SURELY_QUICK
            return self._only if is_quick else None
        if self._wishes is not None:
            merges, cost, written = self._first(self._inputs, self._output, sizes, self._wishes)
            if cost < self._most_cost and written < self._most_written:
                return merges
        return None

    def __call__(self, sizes: tuple[int, ...]) -> tuple[Merges, Blocks]:
        if (merges := self.quick(sizes)) is not None:
            return merges, ()
        network = self._network
        key = network.inputs, network.output, sizes, self._setting
        if (found := _TREES.get(key)) is None:
            tree = find_tree(replace(network, sizes=sizes), *self._setting)
            found = tree.merges, tree.blocks
            if not tree.blocks:  # slices depend on what is free, and on the labels' names
                _TREES.keep(key, found, len(network.inputs))
        return found


def forget_trees() -> None:
    _TREES.empty()


def find_tree(
    network: Network, options: PathOptions, dtype: str, device: str, threads: int
) -> Tree:
    """The tree to run on `device`: within the caller's limits, and within its free memory.

    Raises `RuntimeError` if running it would take many years.
    """
    count = len(network.inputs)
    volume = math.prod(network.sizes) if count <= 8 else math.inf
    search = Search(network, options, machine(dtype, device, threads), threads)
    tree = _unsliced(search)
    small = volume < SURELY_FREE_BYTES // (16 * count)
    if 0 in network.sizes or (small and not options.limits_memory) or device == "meta":
        return tree
    costs = Costs(tree)
    _check_time(costs, search)
    limits = _limits(search)
    room = _free_elements(costs, search.machine.item_bytes, device)
    fitted = _within(search, costs, replace(limits, peak=min(limits.peak, room)))
    if fitted is not tree:
        _check_time(Costs(fitted), search)
    return fitted


def search_tree(
    network: Network, options: PathOptions, dtype: str, device: str, threads: int
) -> Tree:
    """The tree within the caller's limits alone, whether or not this machine could run it."""
    search = Search(network, options, machine(dtype, device, threads), threads)
    tree = _unsliced(search)
    if 0 in network.sizes or not options.limits_memory:
        return tree
    return _within(search, Costs(tree), _limits(search))


def check_result_fits(sizes: Sequence[int], output: Sequence[int], dtype: str, device: str) -> None:
    """Raise `MemoryError` now, rather than be killed while a new result is being written."""
    elements = math.prod(map(sizes.__getitem__, output))
    needed = elements * ITEM_BYTES.get(dtype, 8)
    if needed > SURELY_FREE_BYTES and (free := free_bytes(device)) is not None and needed > free:
        raise MemoryError(
            f"the result, {scientific(elements)} elements of {dtype}, takes "
            f"{spell_bytes(needed)}, but {device} has {spell_bytes(free)} free"
        )


def _unsliced(search: Search) -> Tree:
    """The tree before any limit applies, with the slices that the caller has named."""
    network, options = search.network, search.options
    count, optimize = len(network.inputs), options.optimize
    if isinstance(optimize, Chosen):
        return _adopted(optimize.tree, network, options)
    if isinstance(optimize, tuple) and (optimize or count > 1):
        merges = _follow(optimize, search)
    elif count <= 2:
        merges = _ONLY_MERGES[count - 1]
    elif optimize in SEARCHES or 0 in network.sizes:
        merges = search.merges(0.15 if options.limits_memory else 1.0)
    else:
        merges = _follow(_external_path(optimize, network), search)
    return Tree(network, merges, _named_blocks(network, options.sliced))


def _adopted(tree: Tree, network: Network, options: PathOptions) -> Tree:
    """A given tree on `network`. Its slices stay, unless a limit chooses them for new extents."""
    if len(tree.merges) != len(network.inputs) - 1:
        raise ValueError(f"the tree given as optimize is not one of {len(network.inputs)} operands")
    blocks = dict(tree.blocks)
    if tree.network != network:
        names = () if options.limits_memory else tree.network.names
        own = [(names[c], n) for c, n in tree.blocks if names and names[c] in network.names]
        blocks = dict(_named_blocks(network, own))
    elif not options.sliced:
        return tree
    # An axis under the planned operands' ellipsis may be missing from these.
    gone = {*map(str, tree.network.names)} - {*map(str, network.names)}
    sliced = [(name, block) for name, block in options.sliced if str(name) not in gone]
    for label, block in _named_blocks(network, sliced):
        blocks[label] = min(block, blocks.get(label, block))
    return Tree(network, tree.merges, tuple(blocks.items()))


def _within(search: Search, costs: Costs, limits: Limits) -> Tree:
    tree, options = costs.tree, search.options
    reshapes = options.optimize in SEARCHES and options.optimize != "greedy" and not options.sliced
    if limits.target(costs) is not None:
        return fit(search, tree, limits, reshapes)
    if reshapes and search.anneals and options.limits_memory and search.is_explicit:
        # It fits as it is, so the time that was set aside for slicing goes to the tree.
        merges = search.annealed(tree.merges, search.budget(math.inf), max(costs.width, 1))
        better = Costs(Tree(tree.network, merges))
        return tree if limits.target(better) is not None else better.tree
    return tree


def _limits(search: Search) -> Limits:
    network, options = search.network, search.options
    width = options.max_elements or math.inf
    if isinstance(width, str):
        width = max(map(network.size, (*network.inputs, network.output)))
    peak = (
        math.inf
        if options.usable_bytes is None
        else options.usable_bytes // search.machine.item_bytes
    )
    return Limits(width, peak, options.slices)


def _free_elements(costs: Costs, item_bytes: int, device: str) -> float:
    """A limit on the peak if the tree would not fit in the device's free memory."""
    needed = costs.peak * item_bytes
    if needed < SURELY_FREE_BYTES or (free := free_bytes(device)) is None:
        return math.inf
    result = math.prod(costs.tree.network.result_shape) * item_bytes
    room = int(_USABLE * (free - result if result < free else free))
    # A power of two, so that the plan does not follow each small change in what is free.
    return math.inf if needed <= room else (1 << (room.bit_length() - 1)) // item_bytes


def _check_time(costs: Costs, search: Search) -> None:
    if (seconds := costs.seconds(search.machine)) > HOPELESS_SECONDS:
        raise RuntimeError(
            f"refusing a contraction that would take about {spell_seconds(seconds)}: "
            f"{scientific(costs.multiplications)} multiplications in "
            f"{scientific(costs.tree.slices)} slice(s), with intermediates of up to "
            f"{spell_bytes(costs.width * search.machine.item_bytes)}; "
            "contract_path with a long max_time may find a cheaper path"
        )


def _named_blocks(
    network: Network, sliced: Sequence[tuple[Hashable, int]]
) -> tuple[tuple[int, int], ...]:
    if not sliced:
        return ()
    # Reversed, because a broadcast axis comes later and shares the name of its label.
    labels = {name: label for label, name in reversed(list(enumerate(network.names)))}
    # An axis under an ellipsis has no spelling of the caller's, and a saved file has its text.
    labels = {str(name): label for name, label in labels.items()} | labels
    for name, _ in sliced:
        if name not in labels:
            raise ValueError(f"the sliced label {name!r} is in no operand")
    blocks = [(labels[name], block) for name, block in sliced]
    return tuple([(label, block) for label, block in blocks if block < network.sizes[label]])


def _external_path(optimize: Any, network: Network) -> Iterable[Sequence[int]]:
    """The path of one of opt_einsum's finders. It gets no memory limit: we meet that by slicing."""
    get_symbol, paths = load("opt_einsum").get_symbol, load("opt_einsum").paths
    finder: Callable[..., Any] = optimize if callable(optimize) else paths.get_path_fn(optimize)
    inputs = [frozenset(map(get_symbol, term)) for term in network.inputs]
    sizes = {get_symbol(c): size for c, size in enumerate(network.sizes)}
    with global_generators_kept():
        return list(finder(inputs, frozenset(map(get_symbol, network.output)), sizes, None))


def _follow(path: Iterable[Sequence[int]], search: Search) -> Merges:
    """The merges of a given path. Within a step of three or more, the order is searched for."""
    network = search.network
    count = len(network.inputs)
    groups = linear_to_groups(path, count)
    if all(len(group) == 2 for group in groups):
        return tuple([(min(pair), max(pair)) for pair in groups])
    forest, nodes = Forest(network), list(range(count))
    for group in groups:
        members = sorted([nodes[i] for i in group])
        merges = _ONLY_MERGES[len(group) - 1] if len(group) <= 2 else None
        if merges is None:
            options = PathOptions(minimize=search.options.minimize, seed=search.options.seed)
            inner = Search(forest.subnetwork(members), options, search.machine, search.threads)
            merges = inner.merges()
        for a, b in merges:
            members.append(forest.merge(members[a], members[b]))
        nodes.append(members[-1])
    return tuple(forest.merges)
