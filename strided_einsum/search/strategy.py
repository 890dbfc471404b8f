"""Decides which searches a network gets and for how long, before slicing and during it."""

from __future__ import annotations

import math
import random
import time
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from strided_einsum_kernels.native import compiled

from ..ir.network import Network
from ..ir.tree import Tree
from ..model.machine import Machine
from .budget import Budget
from .costs import HOPELESS_SECONDS, Costs, Objective
from .first import ALL_PAIRS, Wishes, first_tree
from .linear import Merges
from .optimal import TooHard, optimal_merges
from .settings import PathOptions

if TYPE_CHECKING:
    from .population import Population

#: Networks this small are always solved exactly, and those up to `FEW` are never annealed.
_TINY, FEW = 5, 9
#: "auto" anneals only if the greedy tree has this much time to save, in all and per operand. Up to
#: the third figure it anneals that one tree briefly, since a population takes ten times as long.
WORTH_SECONDS, _WORTH_PER_OPERAND, _POPULATION_PER_OPERAND = 4e-4, 1.5e-6, 1.5e-5
#: That one annealing's inverse temperatures and sweeps.
_BRIEF = 3.5, 14, 100
#: "auto" spends this share of the predicted run time, within these bounds on the effort.
_SHARE, _EFFORT_PER_OPERAND, _MAX_EFFORT, _HOPELESS_EFFORT = 0.7, 4e-5, 30.0, 1.5
#: Where the first round gains this much, trees differ widely, and the least effort is multiplied.
#: That is still less time than compiling the plan takes.
_RUGGED_GAIN, _RUGGED_EFFORT = 4, 4
#: The effort of "anneal" when none is given, per operand and at most.
_ANNEAL_PER_OPERAND, _ANNEAL_EFFORT = 5e-3, 2.0
#: Annealing holds a bit per node and label. Larger networks keep their greedy tree.
_MAX_BITS = 1 << 31

#: Setting up to anneal takes about this long, and so does the caller's work around the search,
#: which counts towards `max_time`.
_PASS_SECONDS_PER_OPERAND = 3e-5


def wishes_for(name: str, minimize: str, objective: Objective) -> Wishes:
    """How the search with this name finds its first tree."""
    if name == "greedy":
        return Wishes(objective.traffic)
    return Wishes(objective.traffic, _TINY if (name, minimize) == ("auto", "time") else FEW, FEW)


def worth_annealing(count: int) -> float:
    """The least predicted seconds at which "auto" goes on from the first tree."""
    return math.inf if count <= FEW else max(WORTH_SECONDS, _WORTH_PER_OPERAND * count)


class Search:
    """The search for one network's tree."""

    def __init__(self, network: Network, options: PathOptions, machine: Machine, threads: int):
        machine = machine.on(network)
        self.network, self.options, self.machine, self.threads = network, options, machine, threads
        self.objective = Objective.time(machine) if options.minimize == "time" else Objective()
        self._began = time.perf_counter()
        self._spent = 0.0
        self._pass_seconds = _PASS_SECONDS_PER_OPERAND * len(network.inputs)
        self._name = options.optimize
        if self._name == "auto" and (options.max_time or options.effort):
            self._name = "anneal"

    @property
    def anneals(self) -> bool:
        """Whether the options and the network's size allow annealing."""
        count = len(self.network.inputs)
        fits = 2 * count * len(self.network.sizes) <= _MAX_BITS
        return self._name in ("auto", "anneal", "optimal") and count > FEW and fits

    @property
    def is_explicit(self) -> bool:
        """Whether the caller, rather than the predicted run time, sets the length of the search."""
        return self._name == "anneal" or bool(self.options.effort or self.options.max_time)

    def merges(self, share: float = 1.0) -> Merges:
        """The best tree without slices, found with `share` of an explicit budget."""
        network = self.network
        count, options = len(network.inputs), self.options
        wishes = wishes_for(str(self._name), options.minimize, self.objective)
        first = compiled(first_tree)(network.inputs, network.output, network.sizes, wishes)
        best, is_final = tuple(first[0]), first[1] < math.inf and options.minimize != "size"
        if 0 in network.sizes:
            return best
        if count <= wishes.exact:
            return best if is_final else self._exact(best)
        if self._name == "optimal":
            return self._optimal(best, share)
        if not self.anneals:
            return best
        if self._name == "auto":
            return self._in_proportion(best)
        return self.annealed(best, self.budget(math.inf).share(share))

    def budget(self, run_seconds: float) -> Budget:
        """What is left of the explicit budget, or else what a run of this length deserves."""
        options, count = self.options, len(self.network.inputs)
        effort = options.effort or math.inf
        if self._name == "anneal" and not options.effort and not options.max_time:
            effort = min(_ANNEAL_PER_OPERAND * count, _ANNEAL_EFFORT)
        elif not options.effort and not options.max_time:
            most = _MAX_EFFORT if run_seconds < HOPELESS_SECONDS else _HOPELESS_EFFORT
            return Budget(min(_SHARE * run_seconds, most))
        passed = time.perf_counter() - self._began + self._pass_seconds
        seconds = (options.max_time or math.inf) - passed
        return Budget(max(effort - self._spent, 1e-4), max(seconds, 1e-4))

    def annealed(self, best: Merges, budget: Budget, limit: int | None = None) -> Merges:
        """A tree no worse than `best`."""
        if self.options.minimize == "size":
            return self.narrowed(best, budget)
        return self._improved(best, replace(self.objective, limit=limit), budget)

    def narrowed(self, best: Merges, budget: Budget) -> Merges:
        """A tree no wider than `best`."""

        def width(merges: Merges) -> int:
            return Costs(Tree(self.network, merges)).width

        # The fewest multiplications often need the least width, and pressing on the width from
        # the start tends to freeze the tree.
        best = min(self._improved(best, Objective(), budget.share(0.5)), best, key=width)
        for squeeze in (4, 1):
            objective = Objective(limit=max(width(best) // squeeze, 1))
            best = self._improved(best, objective, budget.share(0.25))
        return best

    def _improved(self, best: Merges, objective: Objective, budget: Budget) -> Merges:
        # Under a limit, slicing a greedy tree would take longer still, and might fail.
        if budget.seconds < self._pass_seconds / 2 and not self.options.limits_memory:
            return best
        self._spent += budget.effort if budget.effort < math.inf else 0
        return self._population.improve(best, objective, budget)

    @cached_property
    def draw(self) -> random.Random:
        return random.Random(self.options.seed)

    @cached_property
    def _population(self) -> Population:
        from .population import Population

        seed = self.draw.getrandbits(64)
        return Population(self.network, self.threads, seed, self.options.progress)

    def _gain(self, merges: Merges) -> float:
        """The predicted seconds of a tree, less the overhead that every tree has."""
        costs = Costs(Tree(self.network, merges))
        return costs.seconds(self.machine) - len(merges) * self.machine.step_seconds

    def _in_proportion(self, best: Merges) -> Merges:
        """Search in ever longer rounds, while the run is long enough and the rounds still pay."""
        seconds = self._gain(best)
        if seconds < worth_annealing(len(self.network.inputs)) and self.options.minimize == "time":
            return best
        is_short = seconds < _POPULATION_PER_OPERAND * len(self.network.inputs)
        if is_short and self.options.minimize == "time":
            from .trials import Board, Candidate, Schedule, anneal

            board, seed = Board(self.network), self.draw.getrandbits(63)
            return anneal(
                board, Candidate.of(best), self.objective, Schedule(*_BRIEF), seed
            ).merges()
        effort, idle = _EFFORT_PER_OPERAND * len(self.network.inputs), 0
        least = 0.0
        while True:
            best = self.annealed(best, Budget(effort))
            before, seconds = seconds, self._gain(best)
            idle = idle + 1 if seconds > 0.93 * before else 0
            if not least:
                least = self._spent * (_RUGGED_EFFORT if seconds < before / _RUGGED_GAIN else 1)
            left = max(self.budget(seconds).effort, min(least, _HOPELESS_EFFORT)) - self._spent
            if left < 1.5 * effort or (idle >= 2 and self._spent > seconds / 50):
                return best
            effort = min(4 * effort, left)

    def _optimal(self, best: Merges, share: float) -> Merges:
        if len(self.network.inputs) > ALL_PAIRS and self.anneals:
            best = self.annealed(best, Budget(0.05))
        try:
            return self._exact(best, self._began + (self.options.max_time or math.inf) * share / 2)
        except TooHard:
            if not self.options.max_time:
                raise
            return self.annealed(best, self.budget(math.inf).share(share)) if self.anneals else best

    def _exact(self, known: Merges, deadline: float = math.inf) -> Merges:
        network, objective = self.network, Objective(self.objective.traffic)
        bound = Costs(Tree(network, known)).total(objective)
        best = optimal_merges(network, objective, bound, deadline) or known
        while self.options.minimize == "size":
            width = max(Costs(Tree(network, best)).held[len(network.inputs) :])
            limited = Objective(limit=width - 1)
            if width <= 1 or not (narrower := optimal_merges(network, limited, deadline=deadline)):
                break
            best = narrower
        return best
