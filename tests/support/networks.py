"""Random networks, and costs of paths counted independently of the package."""

import itertools
import math
from functools import cache
from typing import NamedTuple

from support.operands import letters


class Net(NamedTuple):
    terms: list
    output: list
    sizes: dict

    @property
    def equation(self):
        return letters(self.terms, self.output)

    @property
    def shapes(self):
        return [tuple(self.sizes[c] for c in term) for term in self.terms]

    @property
    def args(self):
        return self.equation, *self.shapes

    def legs(self, group):
        outside = [term for i, term in enumerate(self.terms) if i not in group]
        return {c for i in group for c in self.terms[i]} & set(self.output).union(*outside)

    def size(self, labels):
        return math.prod(self.sizes[c] for c in labels)

    def walk(self, path):
        """The multiplications and the largest intermediate of a pairwise path."""
        live = [({i}, self.legs({i})) for i in range(len(self.terms))]
        cost = largest = 0
        for step in path:
            (a, a_legs), (b, b_legs) = [live.pop(i) for i in sorted(step, reverse=True)]
            legs = (a_legs | b_legs) & set(self.output).union(*[legs for _, legs in live])
            cost += self.size(a_legs | b_legs)
            largest = max(largest, self.size(legs) if live else 0)
            live.append((a | b, legs))
        assert len(live) == 1
        return cost, largest

    def best(self, price):
        """The least `price(left, right, step's multiplications, its intermediate)` of any tree."""

        @cache
        def solve(group):
            if len(group) == 1:
                return 0
            held = self.size(self.legs(group)) if len(group) < len(self.terms) else 0
            halves = [
                frozenset(half)
                for count in range(1, len(group) // 2 + 1)
                for half in itertools.combinations(group, count)
            ]
            return min(
                price(
                    solve(h), solve(group - h), self.size(self.legs(h) | self.legs(group - h)), held
                )
                for h in halves
            )

        return solve(frozenset(range(len(self.terms))))

    def cheapest(self):
        return self.best(lambda left, right, step, held: left + right + step)

    def narrowest(self):
        return self.best(lambda left, right, step, held: max(left, right, held))


def spelled(equation, **sizes):
    left, right = equation.split("->")
    terms = [[ord(c) for c in term] for term in left.split(",")]
    return Net(terms, [ord(c) for c in right], {ord(c): n for c, n in sizes.items()})


def closed(terms, extent=2):
    return Net(terms, [], {c: extent for term in terms for c in term})


def random_net(rng, count, labels, extents=(1, 2, 3, 5), rank=3):
    """With hyper-indices, diagonals, scalars, labels of one operand and disconnected parts."""
    terms = [rng.integers(labels, size=rng.integers(rank + 1)).tolist() for _ in range(count)]
    used = sorted({c for term in terms for c in term})
    output = [int(c) for c in rng.permutation(used)[: rng.integers(4)]]
    return Net(terms, output, {c: int(rng.choice(extents)) for c in used})


def ascii_equation(net):
    return "".join(c if c in ",->" else chr(ord(c) - 0x4E00 + 97) for c in net.equation)


def random_cut(rng, eq):
    labels = sorted(set(eq) - set(",->"))
    return {str(c): int(rng.integers(1, 4)) for c in rng.permutation(labels)[: rng.integers(4)]}
