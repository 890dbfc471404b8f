"""Searches for slices and a tree together."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from ... import progress
from ...tree import Tree
from ..costs import Costs, Objective
from ..linear import Merges
from ..slicing import Limits, TooLarge, reslice, slice_to_fit
from .budget import Budget
from .greedy import Forest, simplified
from .optimal import optimal_merges
from .strategy import FEW, WORTH_SECONDS, Search
from .workers import Stop, count_workers, run_all

#: Python's nominal time per node and per leg, for one round of pricing, cutting and reshaping.
_NODE_SECONDS, _LEG_SECONDS = 12e-6, 0.5e-6
_SUBSET_SECONDS = 0.5e-6
#: Sweeps of annealing after each cut, at least and at most.
_SWEEPS = 100, 3000
#: Joint annealing's share of a chain, and the sweeps of one run per cut, at least and at most.
_JOINT_SHARE, _JOINT_SWEEPS = 0.7, (100, 5000)
_MAX_ROUNDS_UNANNEALED = 8
#: The least effort where the tree may change, and the most where it may not.
_LEAST_EFFORT, _KEPT_EFFORT = 0.01, 0.1


def fit(search: Search, tree: Tree, limits: Limits, reshapes: bool) -> Tree:
    """`tree` sliced to fit `limits`. Its pairing is kept unless `reshapes`."""
    objective, network = search.objective, tree.network
    anneals = reshapes and search.anneals
    forest = _without_small_tensors(tree, limits) if anneals else None
    start = Tree(forest.remainder(), forest.restricted(tree.merges)) if forest else tree

    began = time.perf_counter()
    plain = slice_to_fit(start, limits, objective)
    budget = search.budget(plain.seconds(search.machine))
    effort = max(budget.effort, _LEAST_EFFORT) if reshapes else min(budget.effort, _KEPT_EFFORT)
    # A round that is under way at the deadline needs about as long to finish as that one took.
    budget = Budget(effort, 0.95 * budget.seconds - (time.perf_counter() - began))
    anneals = anneals and plain.seconds(search.machine) > WORTH_SECONDS
    exact = reshapes and 2 < len(network.inputs) <= FEW

    workers = count_workers(search.threads, budget) if anneals else 1
    chains = workers if effort == math.inf else 2 if effort > 0.5 else 1
    each = Budget(effort / chains, budget.seconds / -(-chains // workers))
    stop = Stop()
    draws = [random.Random(search.draw.getrandbits(63)) for _ in range(chains)]
    tasks = [
        _Chain(plain.tree, start, limits, objective, each, anneals, exact, stop, d) for d in draws
    ]
    try:
        with progress.watching("slicing", budget.wall_seconds(workers), search.options.progress):
            best = min(run_all(tasks, workers), key=lambda found: Costs(found).total(objective))
    finally:
        stop.requested = True
    if forest:
        whole = Tree(network, forest.completed(best.merges), best.blocks)
        return slice_to_fit(whole, limits, objective).tree
    return best


def _without_small_tensors(tree: Tree, limits: Limits) -> Forest | None:
    """Tensors far below the limit play no part in slicing, and would only slow each round."""
    bits = math.log2(limits.target(Costs(tree)) or 1) - 6
    forest = simplified(tree.network, min(bits, 12))
    worthwhile = 3 < len(forest.legs) < len(tree.network.inputs) / 2
    return forest if worthwhile and not tree.blocks else None


@dataclass
class _Chain:
    """Cuts a tree to fit, and then keeps undoing some cuts and redoing them."""

    plain: Tree  # cut without reshaping
    start: Tree
    limits: Limits
    objective: Objective
    budget: Budget
    anneals: bool
    exact: bool
    stop: Stop
    draw: random.Random
    _spent: float = 0.0
    _deadline: float = math.inf
    _cuts: int = 1

    def __call__(self) -> Tree:
        self._deadline = time.perf_counter() + self.budget.seconds
        reshape = self._reshape if self.anneals or self.exact else None
        best, rounds = Costs(self.plain), 0
        with suppress(TooLarge):  # an attempt ran out of slices, where `plain` did not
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
        self._cuts = 2 + max(whole.width // target, 1).bit_length()
        if self.anneals and not self._over():
            yield from self._jointly(target)
        for narrows in (True, False):  # a narrower tree may need fewer cuts, or none
            if not self._over():
                start = replace(tree, merges=self._reshape(tree, target)) if narrows else tree
                yield slice_to_fit(start, self.limits, self.objective, self._reshape)

    def _jointly(self, target: int) -> Iterator[Costs]:
        """Trees annealed together with their slices, in part of the budget that is left."""
        from .joint import anneal_sliced
        from .trials import Board, Schedule

        board = Board(self.start.network)
        left = Budget(self.budget.effort - self._spent, self._deadline - time.perf_counter())
        budget = left.share(_JOINT_SHARE)
        sweeps = budget.wall_seconds(1) / board.sweep_seconds
        if sweeps < _JOINT_SWEEPS[0] * self._cuts or self.limits.slices > 1:
            return
        runs = math.ceil(sweeps / (_JOINT_SWEEPS[1] * self._cuts))
        each = budget.share(1 / runs)
        objective = replace(self.objective, limit=target)
        for _ in range(runs):
            hot = self.draw.choice([0.7, 1, 1.4])
            schedule = Schedule(hot, 9, each.effort / board.sweep_seconds, each.seconds, self.stop)
            tree = anneal_sliced(board, self.start, objective, schedule, self.draw.getrandbits(63))
            tree = replace(tree, merges=self._reshape(tree, target))
            yield slice_to_fit(tree, self.limits, self.objective, self._reshape)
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
