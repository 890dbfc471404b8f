"""One annealing trial: a network in the kernels' form, a starting tree and a cooling schedule."""

from __future__ import annotations

import math
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from strided_einsum_kernels.search import BIT, LANES, call

from ...network import Network
from ..costs import Objective
from ..linear import Merges
from .workers import Stop

_NEVER = 1 << 60
#: Each distinct extent needs words of its own. Past this many, similar extents share a weight.
_MAX_CLASSES = 128
#: Covers the rounding of weights, so that a tensor exactly at the limit is within it.
_SLACK = 64
#: A kernel call lasts about this long at most, and a trial can be stopped between calls.
_CALL_SECONDS = 0.02
_COOLING_STEPS = 24


class Board:
    """A network of two or more tensors as rows of bits."""

    def __init__(self, network: Network) -> None:
        self.count = len(network.inputs)
        uses = Counter([c for term in network.terms for c in term])
        uses.update(network.output)
        position, self.weights = _pack({c: network.sizes[c] for c in sorted(uses) if uses[c] > 1})
        self.words = len(self.weights)
        pins = [
            (t, position[c]) for t, term in enumerate(network.terms) for c in term if uses[c] > 1
        ]
        self.tensors, self.labels = np.array(sorted(pins), np.int64).reshape(-1, 2).T.copy()
        self.output = np.array([position[c] for c in network.output if c in position], np.int64)
        #: What one proposal at each merge takes on a current core. It only meters effort.
        self.sweep_seconds = self.count * (11 + 0.35 * self.words) * 1e-9

    @cached_property
    def leaves(self) -> np.ndarray:
        """A row for each tensor, and then one for the output."""
        rows = np.zeros((self.count + 1, self.words), np.int64)
        labels = np.concatenate([self.labels, self.output])
        row = np.concatenate([self.tensors, np.full_like(self.output, self.count)])
        np.bitwise_or.at(rows.reshape(-1), row * self.words + (labels >> 6), 1 << (labels & 63))
        return rows

    def rows(self, count: int) -> np.ndarray:
        """Empty rows that start on cache lines."""
        flat = np.zeros(count * self.words + LANES, np.int64)
        start = -flat.ctypes.data // 8 % LANES
        return flat[start : start + count * self.words].reshape(count, self.words)


class Candidate(NamedTuple):
    """A tree as the kernels hold it, with the log2 of its largest intermediate and its cost."""

    kids: np.ndarray
    width: float = math.inf
    total: float = math.inf
    #: How much colder than usual the annealing was that made it. Networks differ in what they need.
    chill: float = 1.0

    @staticmethod
    def of(merges: Merges) -> Candidate:
        return Candidate(np.array([(0, 0)] * (len(merges) + 1) + list(merges), np.int64))

    def merges(self) -> Merges:
        kids = self.kids.tolist()
        count = (len(kids) + 1) // 2
        order = [len(kids) - 1]
        for node in order:
            order.extend([kid for kid in kids[node] if kid >= count])
        order.reverse()
        name = {node: new for new, node in enumerate(order, count)}
        return tuple([(name.get(a, a), name.get(b, b)) for a, b in map(kids.__getitem__, order)])

    def rank(self, objective: Objective) -> tuple[float, float]:
        return max(self.width, _limit(objective) / BIT), self.total


@dataclass(frozen=True)
class Schedule:
    """Cooling between two inverse temperatures, which ends after `sweeps` or `seconds`."""

    hot: float
    cold: float
    sweeps: float
    seconds: float = math.inf
    stop: Stop = field(default_factory=Stop)


def anneal(
    board: Board, start: Candidate, objective: Objective, schedule: Schedule, seed: int
) -> Candidate:
    """The best tree seen on the way from `start`, which is never worse than it."""
    began, count = time.perf_counter(), board.count
    kids, best = start.kids.copy(), start.kids.copy()
    best[0] = _NEVER
    rows = board.rows(len(kids))
    rows[:count], rows[-1] = board.leaves[:-1], board.leaves[-1]
    cost, size, order = np.zeros((3, len(kids)), np.int64)
    state: Any = [x.ctypes.data for x in (board.weights, kids, rows, cost, size)]
    call("anneal", "measure", count, board.words, *state, order)
    traffic = round(BIT * math.log2(2 * objective.traffic)) if objective.traffic else -_NEVER
    state += [best.ctypes.data, traffic, _limit(objective)]

    longest = min(_CALL_SECONDS, schedule.seconds / _COOLING_STEPS) / board.sweep_seconds
    sweeps = math.ceil(min(longest, max(schedule.sweeps / _COOLING_STEPS, 8)))
    done, progress = 0, 0.0
    while progress < 1 and not schedule.stop.requested:
        temperature = round(BIT / (schedule.hot + progress * (schedule.cold - schedule.hot)))
        seed = call("anneal", "anneal", count, board.words, *state, temperature, sweeps, seed)
        done += sweeps
        progress = max(done / schedule.sweeps, (time.perf_counter() - began) / schedule.seconds)
    return Candidate(best, best[0, 0] / BIT, best[0, 1] / BIT)


def measured(board: Board, tree: Candidate, objective: Objective) -> Candidate:
    """`tree` with its width and total, after a few sweeps that only go downhill."""
    return anneal(board, tree, objective, Schedule(BIT, BIT, 1), 0)


def _limit(objective: Objective) -> int:
    return _NEVER if objective.limit is None else round(BIT * math.log2(objective.limit)) + _SLACK


def _pack(sizes: dict[int, int]) -> tuple[dict[int, int], np.ndarray]:
    """Each label's bit, and each word's weight."""
    weight = {size: round(BIT * math.log2(size or 1)) for size in set(sizes.values())}
    grain = BIT >> 6
    while len(set(weight.values())) > _MAX_CLASSES:
        weight = {size: round(w / grain) * grain for size, w in weight.items()}
        grain *= 2
    classes: dict[int, list[int]] = {}
    for label, size in sizes.items():
        classes.setdefault(weight[size], []).append(label)
    position: dict[int, int] = {}
    weights: list[int] = []
    for bits, labels in classes.items():
        position.update(zip(labels, range(64 * len(weights), _NEVER)))
        weights += [bits] * -(-len(labels) // 64)
    return position, np.array(
        weights + [0] * (-len(weights) % LANES if weights else LANES), np.int64
    )
