"""Builds one graph from sums of products. What is equal is computed once."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

from ..ir.graph import Add, Contract, Graph, Input, Node, Output, Read
from ..passes.rewriting import numbered, read_values

Labels = tuple[int, ...]
#: A sign, and some of the trace's numbers, each with its power.
Coefficient = tuple[int, tuple[tuple[int, int], ...]]
ONE: Coefficient = 1, ()
#: Adding an element takes about as long as so many multiplications.
_ELEMENT_MULTIPLICATIONS = 16


class Term(NamedTuple):
    """A node that is not made yet, so that it can still be scaled, transposed or added in place."""

    coefficient: Coefficient
    reads: tuple[Read, ...]
    labels: Labels

    @property
    def is_transpose(self) -> bool:
        return len(self.reads) == 1 and _is_permutation(self.reads[0].labels, self.labels)


def _is_permutation(a: Labels, b: Labels) -> bool:
    return a == b or sorted(a) == sorted(b)


def times(a: Coefficient, b: Coefficient) -> Coefficient:
    return a[0] * b[0], a[1] + b[1]


def renamed(read: Read, old: Labels, new: Labels) -> Read:
    """`read`, with each of the labels `old` replaced by that of `new` at the same position."""
    value, labels, conjugated = read
    if labels != old:
        new = tuple([new[old.index(c)] for c in labels])
    return Read(value, new, conjugated)


class Builder:
    """Values are named freely. An input is named by the trace's value, or by a coefficient."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype
        self.sizes: list[int] = []
        self._inputs: dict[int, Input] = {}
        self._sources: dict[Hashable, int] = {}
        self._nodes: dict[int, Node] = {}
        self._outputs: dict[int, Output] = {}
        #: By the values that it reads and its canonical form, a product's value and its axes.
        self._products: dict[frozenset[int], dict[Hashable, Any]] = {}
        self._sums: dict[Hashable, int] = {}

    def labels(self, shape: Iterable[int]) -> Labels:
        """New labels with these extents."""
        start = len(self.sizes)
        self.sizes += shape
        return tuple(range(start, len(self.sizes)))

    def input(self, source: Hashable, shape: Sequence[int], dtype: str) -> Read:
        if source not in self._sources:
            self._sources[source] = value = len(self._inputs) + len(self._nodes)
            self._inputs[value] = Input(self.labels(shape), dtype)
        return Read(value := self._sources[source], self._inputs[value].labels)

    def product(self, reads: Sequence[Read], labels: Labels) -> Read:
        """The read of a `Contract`. An equal, earlier one may have another order of axes."""
        if len(reads) == 1 and _is_permutation(reads[0].labels, labels):
            return reads[0]
        node = Contract(tuple(reads), labels)
        earlier = self._products.setdefault(frozenset([x.value for x in reads]), {})
        if not earlier:  # most values meet once, and then need no canonical form
            earlier[None] = node, (value := self._new(node))
            return Read(value, labels)
        if first := earlier.pop(None, None):
            key, _, axes = self._canonical(first[0])
            earlier[key] = first[1], axes
        key, names, axes = self._canonical(node)
        if key not in earlier:
            earlier[key] = self._new(node), axes
        value, axes = earlier[key]
        return Read(value, tuple([names[i] for i in axes]))

    def _canonical(self, node: Contract) -> tuple[Hashable, list[int], list[int]]:
        """What equal products share, the label that each number in it is, and those of the axes."""
        ordered = sorted(node.reads, key=lambda x: (x.value, x.conjugated))
        names = list(dict.fromkeys([*[c for x in ordered for c in x.labels], *node.labels]))
        number = {c: i for i, c in enumerate(names)}
        key: Any = (
            *[(x.value, x.conjugated, *[number[c] for c in x.labels]) for x in ordered],
            frozenset([(number[c], self.sizes[c]) for c in node.labels]),
        )
        return key, names, [number[c] for c in node.labels]

    def total(self, terms: Sequence[Term]) -> Term:
        """The sum of `terms`, as the transpose of one value."""
        values = [read.value for term in terms for read in term.reads] if terms[1:] else []
        terms = self._factored(terms) if len({*values}) < len(values) else terms
        labels, reads = terms[0].labels, [self._made(terms[0])]
        for term in terms[1:]:
            reads.append(renamed(self._made(term), term.labels, labels))
        if len(reads) > 1:
            key = tuple([(x.value, x.conjugated, *map(labels.index, x.labels)) for x in reads])
            if key not in self._sums:
                self._sums[key] = self._new(Add(tuple(reads), labels))
            reads = [Read(self._sums[key], labels)]
        return Term(ONE, (reads[0],), labels)

    def output(self, term: Term, dtype: str) -> None:
        """Make a `total` the next output, which gets an array of its own."""
        (read,), labels = term.reads, term.labels
        is_free = read.value in self._nodes and read.value not in self._outputs
        value = read.value
        if not is_free or read.conjugated or read.labels != labels or dtype != self._dtype:
            value = self._new(Contract((read,), labels))
        self._outputs[value] = Output(value, dtype)

    def finish(self) -> tuple[Graph, list[Hashable]]:
        """The graph, and the source of each of its inputs."""
        outputs = list(self._outputs.values())
        live = read_values(self._nodes, outputs)
        sources = [source for source, value in self._sources.items() if value in live]
        inputs = {value: x for value, x in self._inputs.items() if value in live}
        return numbered(inputs, self._nodes, outputs, Graph((), (), (), self._dtype)), sources

    def _new(self, node: Node) -> int:
        self._nodes[value := len(self._inputs) + len(self._nodes)] = node
        return value

    def _size(self, labels: Iterable[int]) -> int:
        return prod([self.sizes[c] for c in labels])

    def _made(self, term: Term) -> Read:
        """The coefficient multiplies the smallest of the factors and the result."""
        coefficient, reads, labels = term
        if coefficient == ONE:
            return self.product(reads, labels)
        scalar = self.input(coefficient, (), self._dtype)
        if len(reads) == 1 and self._size(labels) >= self._size(reads[0].labels):
            return self.product((reads[0], scalar), labels)
        small, *large = sorted(reads, key=lambda x: self._size(x.labels))
        if self._size(small.labels) < self._size(labels):
            return self.product((self.product((small, scalar), small.labels), *large), labels)
        return self.product((self.product(reads, labels), scalar), labels)

    def _factored(self, terms: Sequence[Term]) -> list[Term]:
        """`a @ x + a @ y` as `a @ (x + y)`, where adding `x` and `y` costs less than a product."""
        groups: dict[Hashable, list[tuple[int, Read, Term]]] = {}
        for position, term in enumerate(terms):
            for shared, other in (term.reads, term.reads[::-1]) if len(term.reads) == 2 else ():
                number = {c: i for i, c in enumerate(dict.fromkeys(term.labels + shared.labels))}
                if not number.keys() >= {*other.labels}:
                    continue
                if self._size(number) > _ELEMENT_MULTIPLICATIONS * self._size(other.labels):
                    axes = tuple(sorted(other.labels, key=number.__getitem__))
                    key = (
                        shared[::2],
                        *[tuple([number[c] for c in x]) for x in (shared.labels, axes)],
                    )
                    part = Term(term.coefficient, (other,), axes)
                    groups.setdefault(key, []).append((position, shared, part))
        left = dict(enumerate(terms))
        merged: list[Term] = []
        for group in sorted(groups.values(), key=len, reverse=True):
            members = list({x[0]: x for x in group if x[0] in left}.values())
            if len(members) > 1:
                position, shared, _ = members[0]
                inner = self.total([part for _, _, part in members])
                merged.append(Term(ONE, (shared, *inner.reads), terms[position].labels))
                for position, _, _ in members:
                    del left[position]
        return merged + list(left.values())
