"""Searches for slices and a tree together."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from ..ir.tree import Tree
from ..system import progress
from .budget import Budget
from .costs import Costs, Objective
from .forest import Forest, simplified
from .linear import Merges
from .optimal import optimal_merges
from .slicing import MAX_SLICES, Limits, TooLarge, reslice, slice_to_fit
from .strategy import FEW, WORTH_SECONDS, Search
from .workers import Stop, count_workers, run_all

#: Python's nominal time per node and per leg, for one round of pricing, cutting and reshaping.
_NODE_SECONDS, _LEG_SECONDS = 12e-6, 0.5e-6
_SUBSET_SECONDS = 0.5e-6
#: Sweeps of annealing after each cut, at least and at most.
_SWEEPS = 100, 3000
#: Joint annealing's share of a chain, and the sweeps of one run per cut, at least and at most.
_JOINT_SHARE, _JOINT_SWEEPS = 0.7, (100, 1500)
#: From so many cuts on, no other way comes near it, and it takes this share. It then gives the
#: first answer too, with so many sweeps per cut.
_DEEP_CUTS, _DEEP_SHARE, _FIRST_SWEEPS = 20, 0.95, 300
#: This part of its runs start afresh. Each of the others goes on from one of the best few.
_FRESH_RUNS, _PARENTS = 0.45, 3
_MAX_ROUNDS_UNANNEALED, _HOPELESS_SLICES = 8, 2**128
#: A narrower tree is sought if this many bits would do, and slices multiply the cost by this much.
_NARROWING_BITS, _DEAR_SLICES = 10, 16
#: Without an explicit budget: the least effort, the first round's, and all for a kept pairing.
_LEAST_EFFORT, _FIRST_EFFORT, _KEPT_EFFORT = 0.01, 0.5, 0.1


def fit(search: Search, tree: Tree, limits: Limits, reshapes: bool) -> Tree:
    """`tree` sliced to fit `limits`. Its pairing is kept unless `reshapes`."""
    unlimited_seconds = Costs(tree).seconds(search.machine)
    if reshapes and search.anneals:
        tree = _narrowed(search, tree, limits)
    if limits.target(Costs(tree)) is None:
        return tree
    objective, network = search.objective, tree.network
    anneals = reshapes and search.anneals
    forest = _without_small_tensors(tree, limits) if anneals else None
    start = Tree(forest.remainder(), forest.restricted(tree.merges)) if forest else tree

    began = time.perf_counter()
    # Annealing can save dozens of bits, so this first answer may have any number of slices.
    first, most = (
        (_cut_deep(search, start, limits), _HOPELESS_SLICES) if anneals else (start, MAX_SLICES)
    )
    best = slice_to_fit(first, limits, objective, most=most)
    # A round that is under way at the deadline needs about as long to finish as that one took.
    reserve = time.perf_counter() - began
    anneals = anneals and best.seconds(search.machine) > WORTH_SECONDS
    exact = reshapes and 2 < len(network.inputs) <= FEW
    chain = partial(_Chain, start, limits, objective, anneals, exact)
    budget = search.budget(best.seconds(search.machine))
    if not anneals:
        effort = min(max(budget.effort, _LEAST_EFFORT), _FIRST_EFFORT if exact else _KEPT_EFFORT)
        best = _improved(search, chain, best, Budget(effort, budget.seconds - reserve))
    elif search.is_explicit:
        best = _improved(
            search, chain, best, Budget(budget.effort, 0.97 * budget.seconds - reserve)
        )
    else:
        floor = min(unlimited_seconds, Costs(start).seconds(search.machine))
        best = _in_proportion(search, chain, best, floor)
    if forest:
        whole = Tree(network, forest.completed(best.tree.merges), best.tree.blocks)
        best = Costs(whole)
    return slice_to_fit(best.tree, limits, objective).tree


def _narrowed(search: Search, tree: Tree, limits: Limits) -> Tree:
    """A long network that is a little too wide all along needs a narrower tree, not slices."""
    whole, objective = Costs(tree), search.objective
    target = limits.target(whole) or 1

    def sliced_total(tree: Tree) -> float:
        with suppress(TooLarge):
            return slice_to_fit(tree, limits, objective).total(objective)
        return math.inf

    if whole.width > target << _NARROWING_BITS:
        return tree
    total = sliced_total(tree)
    if total < _DEAR_SLICES * whole.total(objective):
        return tree
    budget = search.budget(_DEAR_SLICES * whole.seconds(search.machine)).share(0.5)
    narrow = replace(tree, merges=search.narrowed(tree.merges, budget))
    return narrow if sliced_total(narrow) < total else tree


def _cuts_needed(whole: Costs, target: int) -> int:
    return 2 + max(whole.width // target, 1).bit_length()


def _cut_deep(search: Search, tree: Tree, limits: Limits) -> Tree:
    """With many cuts, a short joint annealing is quicker than greedy cuts, and far cheaper."""
    target = limits.target(whole := Costs(tree)) or 1
    if (cuts := _cuts_needed(whole, target)) < _DEEP_CUTS or limits.slices > 1:
        return tree
    from .joint import anneal_sliced
    from .trials import Board, Schedule

    board, objective = Board(tree.network), replace(search.objective, limit=target)
    if (sweeps := _FIRST_SWEEPS * cuts) * board.sweep_seconds > _FIRST_EFFORT:
        return tree
    return anneal_sliced(
        board, tree, objective, Schedule(1.5, 9, sweeps), search.draw.getrandbits(63)
    )


def _in_proportion(
    search: Search, chain: Callable[..., _Chain], best: Costs, unsliced_seconds: float
) -> Costs:
    """Ever longer rounds, while they pay and the time that slicing adds deserves them."""
    before, spent, most = math.inf, 0.0, _FIRST_EFFORT
    while (seconds := best.seconds(search.machine)) < 0.9 * before or not spent:
        added = seconds - unsliced_seconds if seconds < math.inf else seconds
        effort = min(max(search.budget(added).effort, _LEAST_EFFORT) - spent, most)
        if effort < spent:
            break
        best = _improved(search, chain, best, Budget(effort))
        before, spent, most = seconds, spent + effort, 4 * most
    return best


def _improved(search: Search, chain: Callable[..., _Chain], best: Costs, budget: Budget) -> Costs:
    """The best tree of a few independent chains."""
    workers = count_workers(search.threads, budget) if budget.effort > _FIRST_EFFORT else 1
    count = workers if budget.effort == math.inf else 2 if budget.effort > _FIRST_EFFORT else 1
    each, stop = Budget(budget.effort / count, budget.seconds / -(-count // workers)), Stop()
    draws = [random.Random(search.draw.getrandbits(63)) for _ in range(count)]
    try:
        with progress.watching("slicing", budget.wall_seconds(workers), search.options.progress):
            found = run_all([chain(best.tree, each, stop, draw) for draw in draws], workers)
    finally:
        stop.request()
    return min(map(Costs, found), key=lambda costs: costs.total(search.objective))


def _without_small_tensors(tree: Tree, limits: Limits) -> Forest | None:
    """Tensors far below the limit play no part in slicing, and would only slow each round."""
    bits = math.log2(limits.target(Costs(tree)) or 1) - 6
    forest = simplified(tree.network, min(bits, 12))
    worthwhile = 3 < len(forest.open_nodes()) < len(tree.network.inputs) / 2
    return forest if worthwhile and not tree.blocks else None


@dataclass
class _Chain:
    """Cuts a tree to fit, and then keeps undoing some cuts and redoing them."""

    start: Tree  # without cuts
    limits: Limits
    objective: Objective
    anneals: bool
    exact: bool
    known: Tree  # that fits
    budget: Budget
    stop: Stop
    draw: random.Random
    _spent: float = 0.0
    _deadline: float = math.inf
    _cuts: int = 1
    _went_jointly: bool = False

    def __call__(self) -> Tree:
        self._deadline = time.perf_counter() + self.budget.seconds
        reshape = self._reshape if self.anneals or self.exact else None
        best, rounds = Costs(self.known), 0
        with suppress(TooLarge):  # an attempt ran out of slices, where `known` did not
            for other in self._openings() if reshape else ():
                best = self._better(best, other)
            while not self._over() and (self.anneals or rounds < _MAX_ROUNDS_UNANNEALED):
                rounds += 1
                self._charge(best.tree)
                other = reslice(best, self.limits, self.objective, reshape, self.draw)
                best = self._better(other, best)
        return best.tree

    def _better(self, first: Costs, second: Costs) -> Costs:
        return first if first.total(self.objective) <= second.total(self.objective) else second

    def _openings(self) -> Iterator[Costs]:
        tree, whole = self.start, Costs(self.start)
        target = self.limits.target(whole) or 1
        self._cuts = _cuts_needed(whole, target)
        narrow = Costs(replace(tree, merges=self._reshape(tree, target)))
        if self.limits.target(narrow) is None:
            yield narrow
        if self.anneals and not self._over():
            yield from self._jointly(target)
        for start in (narrow.tree, tree):
            if not self._over() and not (self._went_jointly and self._cuts >= _DEEP_CUTS):
                yield slice_to_fit(start, self.limits, self.objective, self._reshape)

    def _jointly(self, target: int) -> Iterator[Costs]:
        """Trees annealed together with their slices, in part of the budget that is left."""
        from .joint import anneal_sliced
        from .trials import Board, Schedule

        board = Board(self.start.network)
        left = Budget(self.budget.effort - self._spent, self._deadline - time.perf_counter())
        budget = left.share(_JOINT_SHARE if self._cuts < _DEEP_CUTS else _DEEP_SHARE)
        sweeps = budget.wall_seconds(1) / board.sweep_seconds
        if sweeps < _JOINT_SWEEPS[0] * self._cuts or self.limits.slices > 1:
            return
        runs = math.ceil(sweeps / (_JOINT_SWEEPS[1] * self._cuts))
        each = budget.share(1 / runs)
        objective = replace(self.objective, limit=target)
        found, self._went_jointly = list[Costs](), True
        for run in range(runs):
            tree, hot, aim = self.start, self.draw.choice([1, 1.5, 2.5]), objective
            if run <= _FRESH_RUNS * runs and self._cuts >= _DEEP_CUTS and runs > 2:
                aim = Objective(limit=target)  # without traffic, more runs find the best shape
            elif run > _FRESH_RUNS * runs:
                tree, hot = self.draw.choice(found[:_PARENTS]).tree, self.draw.choice([1.5, 2.5, 4])
            schedule = Schedule(hot, 9, each.effort / board.sweep_seconds, each.seconds, self.stop)
            tree = anneal_sliced(board, tree, aim, schedule, self.draw.getrandbits(63))
            yield (fitted := slice_to_fit(tree, self.limits, self.objective, most=_HOPELESS_SLICES))
            found = sorted([*found, fitted], key=lambda costs: costs.total(self.objective))
            self._spent += min(each.effort, each.seconds)
            if self._over():
                break

    def _over(self) -> bool:
        late = time.perf_counter() > self._deadline
        return late or self._spent > self.budget.effort or self.stop.requested

    def _charge(self, tree: Tree) -> None:
        self._spent += _NODE_SECONDS * len(tree.legs) + _LEG_SECONDS * sum(map(len, tree.legs))

    def _reshape(self, tree: Tree, limit: int) -> Merges:
        if self._over():
            return tree.merges
        tree = tree.one_slice()
        if self.exact:
            self._spent += 3 ** len(tree.network.inputs) * _SUBSET_SECONDS
            objective = Objective(self.objective.traffic, limit=limit)
            return optimal_merges(tree.network, objective) or tree.merges
        from .trials import Board, Candidate, Schedule, anneal

        board = Board(tree.network)
        affordable = self.budget.wall_seconds(1) / (24 * self._cuts) / board.sweep_seconds
        sweeps = min(max(affordable, _SWEEPS[0]), _SWEEPS[1])
        self._charge(tree)
        self._spent += sweeps * board.sweep_seconds
        schedule = Schedule(self.draw.choice([3, 4, 6]), 20, sweeps, stop=self.stop)
        objective = replace(self.objective, limit=limit)
        start, seed = Candidate.of(tree.merges), self.draw.getrandbits(63)
        return anneal(board, start, objective, schedule, seed).merges()
