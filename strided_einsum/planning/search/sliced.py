"""Searches for slices and a tree together."""

from __future__ import annotations

import math
import random
import time
from dataclasses import dataclass, replace

from ... import progress
from ...tree import Tree
from ..costs import Costs, Objective
from ..linear import Merges
from ..slicing import Limits, reslice, slice_to_fit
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
        limits, objective, tree = self.limits, self.objective, self.start
        reshape = self._reshape if self.anneals or self.exact else None
        best, whole = Costs(self.plain), Costs(tree)
        target = limits.target(whole) or 1
        self._cuts = 2 + max(whole.width // target, 1).bit_length()
        for narrows in (False, True):  # a narrower tree may need fewer cuts, or none
            if reshape and not self._over():
                tree = replace(tree, merges=reshape(tree, target)) if narrows else tree
                other = slice_to_fit(tree, limits, objective, reshape)
                best = min(best, other, key=lambda costs: costs.total(objective))
        rounds = 0
        while not self._over() and (self.anneals or rounds < _MAX_ROUNDS_UNANNEALED):
            rounds += 1
            self._charge(best.tree)
            other = reslice(best, limits, objective, reshape, self.draw)
            if other.total(objective) <= best.total(objective):
                best = other
        return best.tree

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
        affordable = self.budget.wall_seconds(1) / (12 * self._cuts) / board.sweep_seconds
        sweeps = min(max(affordable, _SWEEPS[0]), _SWEEPS[1])
        self._charge(tree)
        self._spent += sweeps * board.sweep_seconds
        schedule = Schedule(self.draw.choice([3, 4, 6]), 20, sweeps, stop=self.stop)
        objective = replace(self.objective, limit=limit)
        start, seed = Candidate.of(tree.merges), self.draw.getrandbits(63)
        return anneal(board, start, objective, schedule, seed).merges()
