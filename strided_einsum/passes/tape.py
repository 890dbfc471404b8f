"""What a forward pass keeps for its backward pass, and when the backward pass lets it go."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

from ..ir.graph import Graph, Input, Output
from .gradient import dependants
from .rewriting import numbered

#: So few multiplications take less time to repeat than an array takes to allocate and save.
_TINY_MULTIPLICATIONS = 1 << 14
#: With this many multiplications for each element, a value costs about as much to repeat as to keep
#: (`benches.run --backward`). That pays within this share of the largest, and from this size.
_CHEAP_DEPTH, _LARGE_SHARE, _LARGE_ELEMENTS = 16, 1 / 8, 1 << 15
#: Stages may hold this much more than a pass that frees every value at once.
_STAGE_SLACK = 1.05


class _Candidate(NamedTuple):
    value: int
    labels: Sequence[int]
    summed: Sequence[int]
    #: The nodes that it reads, and whether a gradient reads it.
    sources: Sequence[int]
    is_read: bool


class Tapes(NamedTuple):
    """`tapes(sizes)` lists the nodes to keep for some gradients, and counts their elements.

    The gradient of `A` in `(A B) C` reads no node, and that of `C` reads `A B`. Tiny nodes, and
    large ones that are one cheap step from kept ones, are left to be computed again.
    """

    nodes: Sequence[_Candidate]

    @staticmethod
    def of(graph: Graph, wanted: Iterable[int]) -> Tapes:
        count, active = len(graph.inputs), dependants(graph, wanted)
        products = [x.reads for x in graph.nodes if len(x.reads) == 2 and not x.adds]
        pairs = [*products, *[reads[::-1] for reads in products]]
        read = {a.value for a, b in pairs if a.value >= count and b.value in active}
        nodes = []
        for value, node in zip(range(count, max(read, default=0) + 1), graph.nodes):
            summed = {c for x in node.reads for c in x.labels}.difference(node.labels)
            sources = tuple([x.value for x in node.reads if x.value >= count])
            nodes.append(_Candidate(value, node.labels, tuple(summed), sources, value in read))
        return Tapes(tuple(nodes))

    def __call__(self, sizes: Sequence[int]) -> tuple[tuple[int, ...], float]:
        """This compiles."""
        elements = [prod([float(sizes[c]) for c in node.labels]) for node in self.nodes]
        large = max(_LARGE_SHARE * max(elements, default=0.0), _LARGE_ELEMENTS)
        tape, at_hand, total = list[int](), dict[int, bool](), 0.0
        for node, size in zip(self.nodes, elements):
            depth = prod([float(sizes[c]) for c in node.summed])
            is_near = all([value in at_hand for value in node.sources])
            if size * depth <= _TINY_MULTIPLICATIONS and is_near:
                at_hand[node.value] = True
            elif node.is_read and (size < large or depth > _CHEAP_DEPTH or not is_near):
                tape.append(node.value)
                at_hand[node.value], total = True, total + size
        return tuple(tape), total


class Stage(NamedTuple):
    """Some nodes of a graph. The values that it reads, writes and ends are numbered as there."""

    graph: Graph
    inputs: list[int]
    outputs: list[int]
    dead: list[int]


def stage_bounds(
    graph: Graph, sizes: Sequence[int], tape: Collection[int], slack: float
) -> tuple[int, ...]:
    """Between which nodes to cut a backward pass, so that the inputs `tape` die as it goes.

    A runner holds all its inputs and outputs until it ends. A cut is made where that would exceed
    by more than `slack` elements the peak of a pass that frees each value at once.
    """
    count, last = len(graph.inputs), _last_reads(graph)
    elements = [prod([sizes[c] for c in x.labels]) for x in (*graph.inputs, *graph.nodes)]
    results = {output.value for output in graph.outputs}
    dying: list[list[int]] = [[] for _ in graph.nodes]
    for value, position in last.items():
        if value in tape or (value >= count and value not in results):
            dying[position].append(value)
    held = [sum([elements[value] for value in tape])]  # before each node
    for position, dead in enumerate(dying):
        held.append(held[-1] + elements[count + position] - sum([elements[v] for v in dead]))
    goal = _STAGE_SLACK * max(map(sum, zip(held, elements[count:]))) + slack
    bounds, outer, inner, inner_peak = [0], held[0], 0, 0
    for position, dead in enumerate(dying):
        size, is_result = elements[count + position], count + position in results
        to_outer, to_inner = (size, 0) if is_result else (0, size)
        if outer + to_outer + max(inner_peak, inner + to_inner) > goal:
            bounds.append(position)
            outer, inner, inner_peak = held[position], 0, 0
        outer, inner_peak = outer + to_outer, max(inner_peak, inner + to_inner)
        inner += to_inner - sum([elements[v] for v in dead if v >= count + bounds[-1]])
    return *bounds, len(dying)


def stages(graph: Graph, bounds: Sequence[int]) -> list[Stage]:
    """`graph` in pieces, which hand on what later ones read."""
    count, last = len(graph.inputs), _last_reads(graph)
    results = {output.value: output for output in graph.outputs}
    pieces = []
    for start, end in pairwise(bounds):
        nodes = dict(enumerate(graph.nodes[start:end], count + start))
        read = sorted({x.value for node in nodes.values() for x in node.reads}.difference(nodes))
        written = [value for value in nodes if value in results or last[value] >= end]
        inputs = {
            v: graph.inputs[v] if v < count else Input(graph.labels_of(v), graph.dtype)
            for v in read
        }
        outputs = [results.get(value, Output(value, graph.dtype)) for value in written]
        dead = [value for value in read if last[value] < end and value not in results]
        pieces.append(Stage(numbered(inputs, nodes, outputs, graph), read, written, dead))
    return pieces


def _last_reads(graph: Graph) -> dict[int, int]:
    return {read.value: i for i, node in enumerate(graph.nodes) for read in node.reads}
