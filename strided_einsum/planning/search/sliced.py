"""Searches for slices and a tree together."""

from __future__ import annotations

import math
import random
import time
from dataclasses import dataclass, replace
from functools import partial

from ... import progress
from ...tree import Tree
from ..costs import Costs, Objective
from ..linear import Merges
from ..slicing import Limits, reslice, slice_to_fit
from .budget import Budget
from .greedy import simplified
from .optimal import optimal_merges
from .strategy import FEW, WORTH_SECONDS, Search
from .workers import Stop, count_workers, run_all

#: Python's nominal time per node and per leg, for one round of pricing, cutting and reshaping.
_NODE_SECONDS, _LEG_SECONDS = 12e-6, 0.5e-6
#: Sweeps of annealing after each cut, at least and at most.
_SWEEPS = 100, 3000
_MAX_ROUNDS_UNANNEALED = 8


def fit(search: Search, tree: Tree, limits: Limits, reshapes: bool) -> Tree:
    """`tree` sliced to fit `limits`. Its pairing is kept unless `reshapes`."""
    objective, network = search.objective, tree.network
    plain = slice_to_fit(tree, limits, objective)
    seconds = plain.seconds(search.machine)
    budget = search.budget(seconds)
    if not reshapes:
        budget = Budget(min(budget.effort, 0.1), budget.seconds)
    anneals = reshapes and search.anneals and budget.wall_seconds(1) > WORTH_SECONDS
    exact = reshapes and 2 < len(network.inputs) <= FEW

    # Tensors far below the limit play no part, and would only slow every round.
    bits = min(math.log2(plain.width or 1) - 6, 12)
    forest = simplified(network, bits) if anneals and not tree.blocks else None
    start = tree
    if forest and 3 < len(forest.legs) < len(network.inputs) / 2:
        start = Tree(forest.remainder(), forest.restricted(tree.merges))
    workers = count_workers(search.threads, budget) if anneals else 1
    chains = workers if budget.effort == math.inf else 2 if budget.effort > 0.5 else 1
    each = Budget(budget.effort / chains, budget.seconds * 0.95 / -(-chains // workers))
    stop, expected = Stop(), budget.wall_seconds(workers)
    chain = partial(_Chain, limits, objective, each, anneals, exact, stop)
    try:
        with progress.watching("slicing", expected, search.options.progress):
            seeds = [search.draw.getrandbits(63) for _ in range(chains)]
            found = run_all([partial(chain(random.Random(s)).run, start) for s in seeds], workers)
    finally:
        stop.requested = True
    if forest and start is not tree:
        found = [Tree(network, forest.completed(t.merges), t.blocks) for t in found]
    candidates = [plain, *[slice_to_fit(t, limits, objective) for t in found]]
    return min(candidates, key=lambda costs: costs.total(objective)).tree


@dataclass
class _Chain:
    """Cuts a tree to fit, and then keeps undoing some cuts and redoing them."""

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

    def run(self, tree: Tree) -> Tree:
        self._deadline = time.perf_counter() + self.budget.seconds
        limits, objective = self.limits, self.objective
        reshape = self._reshape if self.anneals or self.exact else None
        costs = Costs(tree)
        target = limits.target(costs) or 1
        self._cuts = 2 + max(costs.width // target, 1).bit_length()
        best = slice_to_fit(tree, limits, objective, reshape)
        if reshape:  # another tree may need fewer cuts, or none
            narrow = replace(tree, merges=reshape(tree.one_slice(), target))
            other = slice_to_fit(narrow, limits, objective, reshape)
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
        if self.exact:
            objective = Objective(self.objective.traffic, limit=limit)
            return optimal_merges(tree.network, objective) or tree.merges
        if self._over():
            return tree.merges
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
