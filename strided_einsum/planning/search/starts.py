"""Starting trees of different shapes: annealing repairs a tree's detail, but seldom its shape."""

from __future__ import annotations

import random
from collections.abc import Iterable

import numpy as np
from strided_einsum_kernels.search import BIT, call

from .trials import Board, Candidate

#: The nominal time to smooth over one pin, and the most that making a start may take.
_PIN_SECONDS, _MAX_SECONDS = 3e-9, 0.25
#: Elimination is quadratic in the labels.
_MAX_LABELS = 1 << 14


def sweep_start(board: Board, seconds: float, draw: random.Random) -> Candidate:
    """Absorb the tensors one by one along a smooth random field. It suits lattices and circuits."""
    tensors, labels = board.tensors, board.labels
    weights = board.weights[labels >> 6] + 1.0
    shares = 1 / np.bincount(labels)[labels], weights / np.bincount(tensors, weights)[tensors]
    field = np.array([draw.random() for _ in range(board.count)])
    arrays = tensors, labels, *shares, field, np.zeros(64 * board.words)
    pins = len(labels) + 1
    rounds = int(
        min(min(seconds, _MAX_SECONDS) / (pins * _PIN_SECONDS), 4 * board.count)
        * draw.uniform(0.3, 1)
    )
    call("orders", "diffuse", board.count, len(labels), *arrays, rounds)
    return _gather(board.count, [np.argsort(field, kind="stable").tolist()], smallest_first=False)


def elimination_start(
    board: Board, by_fill: bool, ceiling: float, seconds: float, draw: random.Random
) -> Candidate | None:
    """Sum the labels one by one, the least connected first. It suits graphical models.

    Gives up at a step that costs more than `ceiling` bits, or after nominal `seconds`.
    """
    labels, row = np.unique(board.labels, return_inverse=True)
    if len(labels) > _MAX_LABELS:
        return None
    row_of, score, near, far = np.zeros((4, 64 * board.words), np.int64)
    row_of[labels] = np.arange(len(labels))
    rows = board.rows(len(labels))
    np.bitwise_or.at(rows, row, board.leaves[board.tensors])
    order = np.setdiff1d(labels, board.output, assume_unique=True)
    arrays = board.weights, rows, row_of, score, near, far
    work = int(min(seconds, _MAX_SECONDS) * board.count / board.sweep_seconds * 3)
    noise = draw.choice([0, 16, 128])
    settings = int(by_fill), noise, int(ceiling * BIT), work, draw.getrandbits(63)
    placed = call("orders", "eliminate", len(order), order, board.words, *arrays, *settings)
    if placed < len(order):
        return None
    holders: dict[int, list[int]] = {label: [] for label in labels.tolist()}
    for tensor, label in zip(board.tensors.tolist(), board.labels.tolist()):
        holders[label].append(tensor)
    groups = [holders.pop(label) for label in order.tolist()]
    return _gather(board.count, [*groups, *holders.values(), range(board.count)])


def _gather(count: int, groups: Iterable[Iterable[int]], smallest_first: bool = True) -> Candidate:
    """The tree that, for each group of leaves in turn, chains the subtrees which hold them."""
    above, leaves = list(range(2 * count - 1)), [1] * count
    merges: list[tuple[int, int]] = []

    def top(node: int) -> int:
        while above[node] != node:
            above[node] = node = above[above[node]]
        return node

    for group in groups:
        tops = list(dict.fromkeys(map(top, group)))
        if smallest_first:
            tops.sort(key=leaves.__getitem__)
        node = tops[0]
        for other in tops[1:]:
            merges.append((node, other))
            above[node] = above[other] = len(leaves)
            leaves.append(leaves[node] + leaves[other])
            node = above[node]
    return Candidate.of(tuple(merges))
