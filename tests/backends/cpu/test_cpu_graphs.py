"""Drawn graphs on every route through the CPU backend, between guard pages.

The planner is told that the cache is tiny, so that small cases have many ragged blocks, fused
loops, split sums, prefetching and streaming. Values are small integers, so results are exact.
`EINSUM_ROUTE_SEEDS=first:end` runs other cases than the quick share.
"""

import dataclasses
import math
import os

import numpy as np
import pytest
from strided_einsum_kernels.cpu.variants import ADDRESSES
from support.memory import Layout, guarded, laid_out
from support.programs import watch_cpu

from strided_einsum.backends import cpu
from strided_einsum.backends.cpu import assembly
from strided_einsum.backends.cpu.tuning import Tuning, host_tuning
from strided_einsum.ir.binding import Binding, Target
from strided_einsum.ir.graph import Add, Contract, Graph, Input, Output, Read
from strided_einsum.system import workspace

DTYPES = ["f8", "f8", "f4", "c8", "c16", "i8", "i4", "u2", "i1", "?"]
STEPS = [1, 1, 1, 1, 1, -1, 2, 2, -3]
FIRST, END = map(int, os.environ.get("EINSUM_ROUTE_SEEDS", "0:600").split(":"))
BATCH = 100


class GuardedWorkspace:
    def __init__(self, size_bytes):
        self.memory = guarded(size_bytes, at_end=True)
        self.address, self.size_bytes = self.memory.ctypes.data, size_bytes


def draw_tuning(rng):
    """Another machine, and mostly lanes drawn from all the candidates rather than the cheapest."""
    vector_bytes, registers = [(64, 32), (32, 16), (16, 32)][rng.integers(3)]
    return Tuning(
        min(vector_bytes, host_tuning().vector_bytes),
        registers,
        l2_bytes=1 << int(rng.integers(11, 17)),
        tiny_multiplications=int(rng.choice([32, 2048])),
        seconds_per_thread=1e-8,
        memcpy_bytes=128,
        huge_page_bits=10,
        sum_blocks=int(rng.choice([2, 64])),
        forced_lanes=int(rng.integers(1, 1000)) * (rng.random() < 0.7),
        wave_steps=2,
    )


def draw_network(rng):
    count = rng.integers(1, 8) if rng.random() < 0.8 else rng.integers(8, 15)
    shares = rng.dirichlet(np.full(count, rng.choice([0.5, 2, 50])))
    work = 10 ** rng.uniform(2, 5.3)
    sizes = [max(1 + (rng.random() < 0.9), int(work**share)) for share in shares]
    if rng.random() < 0.25:  # whole vectors and cache lines
        sizes = [2 ** round(math.log2(extent)) for extent in sizes]

    def some(labels):
        density = rng.choice([0.3, 0.6, 0.9])
        return tuple(c for c in rng.permutation(labels).tolist() if rng.random() < density)

    terms = [some(range(count)) for _ in range(rng.choice([1, 2, 2, 2, 3, 4, 6, 12]))]
    return terms, some(sorted({*sum(terms, ())})), sizes


def draw_chain(rng):
    """One large tensor and many small ones, which mostly sum nothing."""
    extents = rng.choice([2, 2, 3, 4, 5, 17, 64, 150], 16)
    sizes = extents[np.cumprod(extents, dtype="f8") < 5e4].tolist()
    whole = tuple(range(len(sizes)))
    factors = [tuple(rng.permutation(whole)[: rng.integers(3)].tolist()) for _ in range(8)]
    terms = [[*factors, whole][i] for i in rng.integers(9, size=rng.integers(2, 12))]
    terms = [whole[rng.integers(2) :], *terms]
    kept = [c for c in whole if c in sum(terms, ()) and rng.random() < 0.9]
    return terms, tuple(kept), sizes


def draw_graph(rng, dtype):
    """A tree, or the sum of two over the same inputs, with some of its values as outputs too."""
    chain = rng.random() < 0.15
    terms, output, sizes = draw_chain(rng) if chain else draw_network(rng)
    labels, nodes = list(terms), []

    def read(value):
        return Read(value, labels[value], dtype.kind == "c" and rng.random() < 0.2)

    def append(node):
        nodes.append(node)
        labels.append(node.labels)
        return len(labels) - 1

    def tree():
        live = list(range(len(terms)))
        while True:
            pair = [live.pop(0 if chain else rng.integers(len(live))) for _ in live[:2]]
            needed = {*output, *[c for value in live for c in labels[value]]}
            kept = sorted({c for value in pair for c in labels[value]} & needed)
            live.insert(0, append(Contract(tuple(map(read, pair)), tuple(kept))))
            if len(live) == 1:
                nodes[-1] = nodes[-1]._replace(labels=output)
                labels[-1] = output
                return live[0]

    results = [tree()]
    if rng.random() < 0.25:
        results = [append(Add((read(results[0]), read(tree())), output))]
    extra = int(rng.integers(len(terms), len(labels)))
    narrower = [x for x in DTYPES if np.can_cast(x, dtype) and x != "u2"]  # 65535 would round
    narrower = narrower if rng.random() < 0.3 else [dtype]
    inputs = tuple(Input(term, np.dtype(rng.choice(narrower)).name) for term in terms)
    wider = [x for x in ("f8", "c16") if dtype.kind in "fc" and np.can_cast(dtype, x)]
    stored = np.dtype(rng.choice(wider) if wider and rng.random() < 0.2 else dtype)
    accumulates = stored == dtype and rng.random() < 0.3
    outputs = [Output(results[0], stored.name, accumulates)]
    if extra != results[0] and rng.random() < 0.2:
        outputs.append(Output(extra, dtype.name))
    return Graph(inputs, tuple(nodes), tuple(outputs), dtype.name), tuple(sizes)


def draw_array(rng, shape, dtype, writable=False, special=None):
    """With infinity as the `special` entry all others are 1, so that no order of sums gives NaN."""
    values = np.asarray(rng.integers(1 if special == np.inf else -1, 2, shape)).astype(dtype)
    if values.dtype.kind == "c":
        values += 1j * rng.integers(-1, 2, shape)
    if special and values.dtype.kind in "fc" and rng.random() < 0.5:
        values.flat[rng.integers(values.size)] = special
    rank, odd = len(shape), rng.random() < 0.3
    layout = Layout(
        tuple(rng.permutation(rank)) if rng.random() < 0.5 else tuple(range(rank))[::-1],
        tuple(rng.choice(STEPS + [0] * (not writable), rank)) if odd else (1,) * rank,
        tuple(rng.choice([0, 0, 0, 1] + [-1] * (not writable), rank)) if odd else (0,) * rank,
        misaligned=rng.random() < 0.1,
        guard_at_end=rng.random() < 0.5,
    )
    if np.abs(layout.strides(shape)) @ np.array(shape) > 1 << 26:  # too sparse to allocate
        layout = dataclasses.replace(layout, steps=(1,) * rank)
    return laid_out(values, layout)


def evaluate(graph, arrays):
    values = [x.astype(graph.dtype) for x in arrays]
    for node in graph.nodes:
        reads = [(values[x.value], x.labels, x.conjugated) for x in node.reads]
        terms = [(np.conj(x) if conjugated else x, labels) for x, labels, conjugated in reads]
        if node.adds:
            values.append(np.add(*[np.einsum(*term, node.labels) for term in terms]))
        else:
            values.append(np.einsum(*sum(terms, ()), node.labels))
    return [values[x.value] for x in graph.outputs]


def strides_of(array):
    return tuple(stride // array.itemsize for stride in array.strides)


def as_tuples(value):
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value


def check_planners_agree(prepared, binding):
    """The interpreter's run is also watched for buffers that overlap."""
    prepared.bind(binding)  # which loads the kernels
    got = prepared.planner(prepared.graph, binding, prepared.setting, ADDRESSES, True)
    with pytest.MonkeyPatch.context() as patch:
        watch_cpu(patch)
        want = assembly.plan(prepared.graph, binding, prepared.setting, ADDRESSES, True)
    assert type(got) is tuple, "the compiled planner gave up"
    assert got[:5] + got[6:-1] == as_tuples(want[:5] + want[6:-1])
    assert got[-1] == pytest.approx(want.figures)


def check_case(seed):
    rng = np.random.default_rng(seed)
    dtype = np.dtype(rng.choice(DTYPES))
    graph, sizes = draw_graph(rng, dtype)
    special = [np.nan, np.inf if dtype.kind == "f" else None, *[None] * 6][rng.integers(8)]

    def draw(labels, dtype, **options):
        return draw_array(rng, [sizes[c] for c in labels], dtype, **options)

    inputs = [draw(x.labels, x.dtype, special=special)[0] for x in graph.inputs]
    wanted, outputs, memories, beta = evaluate(graph, inputs), None, [], None
    if graph.outputs[0].accumulates or rng.random() < 0.5:
        pairs = [draw(graph.labels_of(x.value), x.dtype, writable=True) for x in graph.outputs]
        outputs, memories = zip(*pairs)
    olds, before = [x.copy() for x in outputs or ()], [x.tobytes() for x in memories]
    if graph.outputs[0].accumulates:
        beta = 2 if dtype.kind in "fc" and rng.random() < 0.5 else None
        wanted[0] = np.add(wanted[0], olds[0] * beta if beta else olds[0])
    given = tuple(map(strides_of, outputs)) if outputs else (None,) * len(wanted)
    threads = int(rng.choice([1, 2, 3, 7, 12]))
    binding = Binding(sizes, tuple(map(strides_of, inputs)), given, threads)
    prepared = cpu.prepare(graph, Target(), draw_tuning(rng))
    check_planners_agree(prepared, binding)
    results = prepared.bind(binding)(inputs, outputs, beta)
    for got, want, output in zip(results, wanted, graph.outputs, strict=True):
        assert got.dtype == output.dtype
        if np.isfinite(want).all() and np.abs(want).max() > 2**22 and dtype.kind in "fc":
            np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())
        else:
            assert np.array_equal(got, want, equal_nan=True)
    for got, old, memory, was in zip(results, olds, memories, before):
        got[...] = old
        assert memory.tobytes() == was, "written between the elements of an output"


@pytest.mark.parametrize("first", range(FIRST, END, BATCH))
def test_forced_routes(first, monkeypatch):
    monkeypatch.setattr(workspace, "borrow", GuardedWorkspace)
    monkeypatch.setattr(workspace, "give_back", lambda memory: None)
    for seed in range(first, first + BATCH):
        try:
            with np.errstate(all="ignore"):
                check_case(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
