"""Differentiates a graph. Its gradient is a graph again, so this one rule serves every order.

For `C = einsum("ab,bc->ac", A, B)` and a cotangent `dC`, the gradients are the same product with
the roles swapped: `dA = einsum("ac,bc->ab", dC, B)` and `dB = einsum("ac,ab->bc", dC, A)`. That
holds in any semiring, where it gives each input's environment.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ..ir.graph import Add, Contract, Graph, Input, Node, Output, Read
from .rewriting import numbered, read_values

Labels = tuple[int, ...]


class Derivative(NamedTuple):
    """A graph whose inputs are the values `saved` of another, and then the changes `given`.

    For a gradient, `given` counts the other graph's outputs and `found` its inputs. For a tangent
    it is the reverse. `found` has an entry for each output, and leaves out what is always zero.
    """

    graph: Graph
    saved: tuple[int, ...]
    given: tuple[int, ...]
    found: tuple[int, ...]


def gradient(
    graph: Graph,
    wanted: tuple[int, ...],
    given: tuple[int, ...] = (0,),
    tape: tuple[int, ...] = (),
    conjugates: bool = True,
) -> Derivative:
    """The gradients of the inputs `wanted`, from cotangents of the outputs `given`.

    It reads the nodes in `tape` as `with_tape` writes them, and computes the others again. Each
    gradient has its input's axes and dtype: of a complex one, a real input gets the real part.
    `conjugates` is torch's convention, `dA = dC * conj(B)`. No read may take a diagonal: see
    `passes.diagonals`.
    """
    sweep = _Sweep(graph, wanted, tape, conjugates)
    seeds = {position: sweep.seed(graph.outputs[position]) for position in given}
    for value in reversed(range(len(graph.inputs), len(graph.inputs) + len(graph.nodes))):
        if value in sweep.terms:
            sweep.pull_back(value)
    found = tuple([i for i in wanted if i in sweep.terms])
    outputs = [sweep.output(i) for i in found]
    live = read_values(sweep.nodes, outputs)
    inputs = {value: x for value, x in sweep.inputs.items() if value in live}
    saved = tuple([value for value in inputs if value not in seeds.values()])
    used = tuple([position for position in given if seeds[position] in live])
    return Derivative(numbered(inputs, sweep.nodes, outputs, graph), saved, used, found)


def tangent(graph: Graph, varied: tuple[int, ...], tape: tuple[int, ...] = ()) -> Derivative:
    """The outputs' tangents, from those of the inputs `varied`. It reads the nodes in `tape`.

    A gradient is linear in its cotangents, and its own gradient by them is the tangent.
    """
    first = gradient(graph, varied, tuple(range(len(graph.outputs))), tape)
    cotangents = tuple(range(len(first.saved), len(first.graph.inputs)))
    second = gradient(first.graph, cotangents, tuple(range(len(first.found))))
    return Derivative(
        second.graph,
        tuple([first.saved[i] for i in second.saved]),
        tuple([first.found[i] for i in second.given]),
        tuple([first.given[i - len(first.saved)] for i in second.found]),
    )


def with_tape(graph: Graph, tape: Iterable[int]) -> Graph:
    """`graph` with the nodes `tape` as further outputs."""
    nodes, outputs, dtype = list(graph.nodes), list(graph.outputs), tape_dtype(graph)
    results = {output.value for output in outputs}
    for value in tape:
        if value in results or dtype != graph.dtype:  # a copy, which no node reads or user changes
            labels = graph.labels_of(value)
            nodes.append(Contract((Read(value, labels),), labels))
            value = len(graph.inputs) + len(nodes) - 1
        outputs.append(Output(value, dtype))
    return graph._replace(nodes=tuple(nodes), outputs=tuple(outputs))


def tape_dtype(graph: Graph) -> str:
    """That of the arithmetic, but a graph from bfloat16 to bfloat16 stays one."""
    dtypes = {x.dtype for x in graph.inputs} | {x.dtype for x in graph.outputs}
    return "bfloat16" if dtypes == {"bfloat16"} else graph.dtype


def dependants(graph: Graph, inputs: Iterable[int]) -> set[int]:
    """The values that depend on one of `inputs`."""
    found = set(inputs)
    for value, node in enumerate(graph.nodes, len(graph.inputs)):
        if not found.isdisjoint([read.value for read in node.reads]):
            found.add(value)
    return found


def is_linear(graph: Graph, inputs: Iterable[int]) -> bool:
    """Whether no product has `inputs` in both factors, so that their gradient never reads them."""
    found, products = dependants(graph, inputs), [x.reads for x in graph.nodes if not x.adds]
    return not any([sum([x.value in found for x in reads]) > 1 for reads in products])


class _Term(NamedTuple):
    """One part of a value's cotangent, and the labels that it gives that value's axes."""

    read: Read
    axes: Labels
    is_shared: bool = True  # a sum hands one cotangent to all its terms

    def labelled(self, labels: Labels) -> Read:
        names = dict(zip(self.axes, labels))
        return self.read._replace(labels=tuple([names[c] for c in self.read.labels]))


class _Sweep:
    """Walks a graph backwards. Its values keep their numbers, and new ones follow them."""

    def __init__(
        self, graph: Graph, wanted: Iterable[int], tape: Collection[int], conjugates: bool
    ) -> None:
        self._graph, self._active = graph, dependants(graph, wanted)
        self._conjugates = conjugates and "complex" in graph.dtype
        self._last = len(graph.inputs) + len(graph.nodes)
        stored = tape_dtype(graph)
        self.inputs = dict(enumerate(graph.inputs))
        self.inputs.update({value: Input(graph.labels_of(value), stored) for value in tape})
        self.nodes: dict[int, Node] = {}
        self.terms: dict[int, list[_Term]] = defaultdict(list)

    def seed(self, output: Output) -> int:
        """Add an input for the cotangent of `output`."""
        self._last += 1
        labels = self._graph.labels_of(output.value)
        self.inputs[self._last] = Input(labels, output.dtype)
        self.terms[output.value].append(_Term(Read(self._last, labels), labels))
        return self._last

    def pull_back(self, value: int) -> None:
        """Hand the cotangent of a node on to the values that it reads."""
        count = len(self._graph.inputs)
        node = self._graph.nodes[value - count]
        cotangent = self._total(value, node.labels)
        # The smaller factor goes first, so that the larger is dead before its cotangent lives.
        reads = sorted(node.reads, key=lambda read: (read.value >= count, len(read.labels)))
        for position, read in enumerate(reads):
            if read.value not in self._active:
                continue
            term = _conjugated(cotangent, read.conjugated)
            if not node.adds:
                others = [self._factor(x, read) for x in reads[:position] + reads[position + 1 :]]
                term = self._new(Contract((term, *others), read.labels))
            self.terms[read.value].append(_Term(term, read.labels, node.adds))

    def output(self, position: int) -> Output:
        """The gradient of an input, as a node that nothing else reads."""
        terms = self.terms[position]
        labels = terms[0].axes
        total = self._total(position, labels)
        if len(terms) == 1 and terms[0].is_shared:
            total = self._new(Contract((total,), labels))
        return Output(total.value, self._graph.inputs[position].dtype)

    def _total(self, value: int, labels: Labels) -> Read:
        reads = tuple([term.labelled(labels) for term in self.terms[value]])
        return reads[0] if len(reads) == 1 else self._new(Add(reads, labels))

    def _factor(self, other: Read, read: Read) -> Read:
        """`other` as the gradient of `read` takes it. What the tape lacks is computed again."""
        count, missing, stack = len(self._graph.inputs), set[int](), [other.value]
        while stack:
            value = stack.pop()
            if not (value in self.inputs or value in self.nodes or value in missing):
                missing.add(value)
                stack += [x.value for x in self._graph.nodes[value - count].reads]
        self.nodes.update({value: self._graph.nodes[value - count] for value in sorted(missing)})
        if other.value < count and "complex" not in self._graph.inputs[other.value].dtype:
            return other
        return _conjugated(other, self._conjugates != read.conjugated)

    def _new(self, node: Node) -> Read:
        self._last += 1
        self.nodes[self._last] = node
        return Read(self._last, node.labels)


def _conjugated(read: Read, flips: bool) -> Read:
    return read._replace(conjugated=not read.conjugated) if flips else read
