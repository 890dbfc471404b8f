"""Small steps side by side: drawn graphs in which values have many readers and sums many terms."""

import numpy as np
import pytest
from support.programs import observe, watch_cpu

from strided_einsum.backends import cpu
from strided_einsum.backends.cpu import assembly
from strided_einsum.backends.cpu.tuning import host_tuning
from strided_einsum.ir.axes import c_strides
from strided_einsum.ir.binding import Binding, Target
from strided_einsum.ir.graph import Add, Contract, Graph, Input, Output, Read


def draw(rng):
    """Products and sums of matrices, whose labels 0 to 3 have other extents."""
    sizes = tuple(rng.integers(2, 40, 4).tolist())
    labels = [(a, b) for a in range(4) for b in range(4) if a != b]
    inputs, nodes = tuple(Input(x, "int64") for x in labels), []
    values = [rng.integers(-9, 9, [sizes[c] for c in x]) for x in labels]

    def read(*wanted):
        found = [i for i, x in enumerate(labels) if x == wanted]
        return Read(found[-1 if rng.random() < 0.3 else rng.integers(len(found))], wanted)

    for _ in range(rng.integers(20, 90)):
        a, b, c = rng.permutation(4)[:3].tolist()
        if rng.random() < 0.7:
            nodes.append(Contract(reads := (read(a, b), read(b, c)), (a, c)))
            values.append(values[reads[0].value] @ values[reads[1].value])
        else:
            nodes.append(Add(reads := (read(a, c), read(a, c), read(a, c)), (a, c)))
            values.append(sum([values[x.value] for x in reads]))
        labels.append((a, c))
    kept = [i for i in range(len(inputs), len(values)) if rng.random() < 0.3] or [len(values) - 1]
    graph = Graph(inputs, tuple(nodes), tuple(Output(i, "int64") for i in kept), "int64")
    return graph, sizes, values[: len(inputs)], [values[i] for i in kept]


def check_tasks_are_independent(stages, builder, program, *_):
    for stage in stages:
        steps = [[program.steps[i] for i in task] for task in stage.tasks]
        writers = {x.target.buffer: n for n, task in enumerate(steps) for x in task}
        for n, task in enumerate(steps):
            assert all(writers.get(y.buffer, n) == n for x in task for y in (*x.inputs, x.target))


@pytest.mark.parametrize("threads", [2, 3, 8])
def test_waves_give_the_serial_result(rng, threads, monkeypatch):
    waves = []
    cpu.prepare(draw(rng)[0], Target())  # compiles the planner before it is watched
    watch_cpu(monkeypatch)
    observe(monkeypatch, assembly, "stages_of", check_tasks_are_independent)
    observe(monkeypatch, assembly, "wave_op", lambda op, *_: waves.append(op))
    for _ in range(12):
        graph, sizes, inputs, wanted = draw(rng)
        l2_bytes = 1 << int(rng.integers(12, 21))
        tuning = host_tuning()._replace(seconds_per_thread=1e-7, l2_bytes=l2_bytes)
        prepared = cpu.prepare(graph, Target(), tuning)
        strides = tuple([c_strides(x.shape) for x in inputs])
        prepared.planner = assembly.plan  # the interpreter's, which can be watched
        runner = prepared.bind(Binding(sizes, strides, (None,) * len(wanted), threads))
        for _ in range(3):
            assert all(map(np.array_equal, runner(inputs), wanted))
    assert len(waves) > 10
