"""Lowers a job's tree to a program: orders the steps, and lays out every intermediate."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from ..job import Job
from ..program import Program, Step, View
from ..tree import Tree
from .axes import dense_strides

#: Orders the labels of a step's result, fastest first. It is given the step's inputs, those labels
#: with the longest-lived first, and the labels that the next step to read the result sums.
Layout = Callable[[tuple[View, ...], list[int], frozenset[int]], Sequence[int]]


def longest_lived_first(
    inputs: tuple[View, ...], labels: list[int], summed_next: frozenset[int]
) -> Sequence[int]:
    """The layout whose fastest axes stay in place for the most steps."""
    return labels


def lower(job: Job, layout: Layout = longest_lived_first) -> Program:
    """The program for an unsliced job. Transposes and diagonals become strides, never copies."""
    tree, network = job.tree, job.tree.network
    sizes, legs, count = network.sizes, tree.legs, len(network.inputs)
    root = len(legs) - 1
    order = _depth_first(tree)
    summed_next = {root: frozenset[int]()}
    death: dict[int, int] = {}
    for time, node in enumerate(order):
        left, right = tree.merges[node - count]
        summed = summed_next[left] = summed_next[right] = (legs[left] & legs[right]) - legs[node]
        death.update(dict.fromkeys(summed, time))
    speed = [abs(s) for s in job.result_strides or range(len(network.output), 0, -1)]
    death.update({c: len(order) + max(speed) - s for c, s in zip(network.output, speed)})

    steps: list[Step] = []
    intermediates: dict[int, int] = {}

    def emit(inputs: tuple[View, ...], node: int) -> View:
        if node == root and job.result_strides is not None:
            strides = label_strides(network.output, job.result_strides, sizes)
        else:
            labels = sorted(sorted(legs[node]), key=death.__getitem__, reverse=True)
            strides = dense_strides(layout(inputs, labels, summed_next[node]), sizes)
        target = View(count if node == root else count + 1 + len(intermediates), strides)
        if node != root:
            intermediates[target.buffer] = network.size(strides)
        steps.append(Step(inputs, target, node == root and job.accumulate))
        return target

    def operand(node: int) -> View:
        view = View(node, label_strides(network.inputs[node], job.strides[node], sizes))
        return emit((view,), node) if node == root or len(view.strides) > len(legs[node]) else view

    views: dict[int, View] = {}
    for node in order:
        pair = [operand(i) if i < count else views.pop(i) for i in tree.merges[node - count]]
        views[node] = emit(tuple(pair), node)
    result = views[root] if order else operand(root)
    result_strides = tuple([result.strides.get(c, 1) for c in network.output])
    return Program(tuple(steps), sizes, count, intermediates, job.result_strides or result_strides)


def label_strides(
    labels: Iterable[int], strides: Iterable[int], sizes: Sequence[int]
) -> dict[int, int]:
    merged: dict[int, int] = {}
    for label, stride in zip(labels, strides):
        if sizes[label] != 1:
            merged[label] = merged.get(label, 0) + stride
    return merged


def _depth_first(tree: Tree) -> list[int]:
    """The merge nodes, children first, and of two children the one that lowers peak memory."""
    count = len(tree.network.inputs)
    held, peak = [0] * count, [0] * count
    children = []
    for node, (a, b) in enumerate(tree.merges, count):
        if peak[a] - held[a] < peak[b] - held[b]:
            a, b = b, a
        children.append((a, b))
        held.append(tree.network.size(tree.legs[node]))
        peak.append(max(peak[a], held[a] + peak[b], held[a] + held[b] + held[node]))
    order, stack = [], [len(held) - 1]
    while stack:
        node = stack.pop()
        if node >= count:
            order.append(node)
            stack.extend(children[node - count])
    return order[::-1]
