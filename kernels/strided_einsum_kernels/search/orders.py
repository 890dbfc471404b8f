"""Orders of tensors and of labels, from which starting trees are built.

A pin is one label on one tensor: pin `i` puts label `labels[i]` on tensor `tensors[i]`. Labels are
named by their position in a row of bits.
"""

from __future__ import annotations

from .bitsets import Floats, Ints, assign, members, next_random, weigh


def diffuse(
    n: int,
    pins: int,
    tensors: Ints,
    labels: Ints,
    to_label: Floats,
    to_tensor: Floats,
    field: Floats,
    at_label: Floats,
    rounds: int,
) -> int:
    """Smooth `field`, a value per tensor, by averaging through the labels with the pins' shares.

    What survives varies slowly along the network's long directions. It is kept from vanishing by
    being stretched over [0, 1] after each round.
    """
    for _ in range(rounds):
        for i in range(pins):
            at_label[labels[i]] = 0.0
        for i in range(pins):
            at_label[labels[i]] += to_label[i] * field[tensors[i]]
        low = high = field[0]
        for t in range(n):
            low = field[t] if field[t] < low else low
            high = field[t] if field[t] > high else high
            field[t] = 0.0
        scale = 1.0 / (high - low + 1e-30)
        for i in range(pins):
            field[tensors[i]] += to_tensor[i] * (at_label[labels[i]] - low) * scale
    return 0


def eliminate(
    count: int,
    order: Ints,
    words: int,
    weights: Ints,
    rows: Ints,
    row_of: Ints,
    score: Ints,
    near: Ints,
    far: Ints,
    by_fill: int,
    noise: int,
    ceiling: int,
    work: int,
    random: int,
) -> int:
    """Sort the `count` labels in `order` by when to sum them, and return how many were placed.

    Row `row_of[label]` holds the label and those that share a tensor with it. The next label is
    the one with the lightest such row or, `by_fill`, the one that joins the fewest labels anew.
    Scores grow at random by up to `noise` / 1024. It stops at a row heavier than `ceiling`, or
    after about `work` operations on rows.
    """
    stale = count
    for i in range(count):
        near[i] = order[i]
    for placed in range(count):
        for i in range(stale):
            row = row_of[near[i]]
            rank = weigh(rows, words, weights, row, row, row, row)
            if by_fill:
                joined = members(rows, words, row, far)
                work -= joined
                for j in range(joined):
                    other = row_of[far[j]]
                    rank += 8 * weigh(rows, words, weights, row, other, row, other)
                    rank -= 8 * weigh(rows, words, weights, other, other, other, other)
            random = next_random(random)
            draw = (random >> 50) & 1023
            score[near[i]] = rank + ((rank * noise * draw) >> 20) + draw
        pick = placed
        for i in range(placed, count):
            if score[order[i]] < score[order[pick]]:
                pick = i
        label = order[pick]
        order[pick] = order[placed]
        order[placed] = label
        row = row_of[label]
        work -= 2 * stale
        if work < 0 or weigh(rows, words, weights, row, row, row, row) > ceiling:
            return placed
        stale = members(rows, words, row, near)
        for i in range(stale):
            other = row_of[near[i]]
            if other != row:
                assign(rows, words, other, other, row, other, row)
                rows[other * words + (label >> 6)] ^= 1 << (label & 63)
    return count
