"""A fused function follows changes to all that it can reach, and notices writes to its arrays."""

import collections
import dataclasses
import functools
import gc
import sys
import weakref
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from support.libraries import DEVICE, both, cases, torch
from support.operands import put

import strided_einsum as se
from strided_einsum.tracing import writes

SCALE = 1.0
settings = ModuleType("settings")


def scaled(x, depth=2):
    return scaled(x, depth - 1) if depth else SCALE * x


def runs(f, call):
    """How many times `call` runs the code of `f`."""
    codes = []
    sys.setprofile(lambda frame, event, _: event == "call" and codes.append(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(None)
    return codes.count(f.__code__)


@both
def test_a_closed_function_runs_once_for_new_values(lib, rng):
    inner = se.fuse(lambda a, b: se.tensordot(a, b, 1))
    f = lambda d, c: {k: scaled(inner(x, d[0])) * np.sqrt(c).item() for k, x in d.items()}
    fused = se.fuse(f)
    for count in (1, 0, 0):
        blocks = {i: put(lib, rng.random((3, 3))) for i in range(3)}
        assert runs(f, functools.partial(fused, blocks, 2.0)) == count
        got, want = fused(blocks, 2.0), f(blocks, 2.0)
        assert all(np.allclose(got[k].tolist(), want[k].tolist()) for k in want)


def test_named_tuples_and_other_dictionaries_are_replayed_too():
    fused = se.fuse(f := lambda pair: pair.first["a"] - pair.second["a"])
    for n, count in (2, 1), (3, 0):
        parts = collections.defaultdict(int, a=np.full(1, n)), collections.OrderedDict(a=np.ones(1))
        assert runs(f, functools.partial(fused, Pair(*parts))) == count
        assert fused(Pair(*parts))[0] == n - 1
    assert fused(collections.namedtuple("Pair", "second first")(*parts))[0] == -2


def test_a_change_to_anything_in_reach_shows(monkeypatch):
    cell, table, own = 1.0, {"a": [1.0]}, SimpleNamespace(c=1.0)
    monkeypatch.setattr(settings, "c", 1.0, raising=False)

    def helper(x, c=1.0):
        return c * x * helper.c

    def set_cell():
        nonlocal cell
        cell = 2.0

    helper.c, bound, weights = 1.0, functools.partial(helper, c=1.0), np.ones(1)
    for f, change in [
        (scaled, lambda: monkeypatch.setitem(globals(), "SCALE", 2.0)),
        (lambda x: [x * cell for _ in "a"][0], set_cell),
        (lambda x: x * table["a"][-1], lambda: table["a"].append(2.0)),
        (lambda x: x * settings.c, lambda: setattr(settings, "c", 2.0)),
        (lambda x: x * own.c, lambda: setattr(own, "c", 2.0)),
        (lambda x: x * float(weights[0]), lambda: weights.fill(2)),
        (lambda x: helper(x), lambda: setattr(helper, "c", 2.0)),
        (lambda x: helper(x), lambda: setattr(helper, "__defaults__", (2.0,))),
        (bound, lambda: bound.keywords.update(c=2.0)),
        (
            bound,
            lambda: setattr(helper, "__code__", (lambda x, c: 8 * x if helper else c).__code__),
        ),
        (lambda x: x * abs(-1), lambda: monkeypatch.setitem(globals(), "abs", lambda _: 2)),
    ]:
        fused = se.fuse(f)
        before = [fused(np.ones(1))[0] for _ in range(3)][-1]
        change()
        assert fused(np.ones(1))[0] == 2 * before


@dataclasses.dataclass(frozen=True)
class Step:
    size: float


Pair = collections.namedtuple("Pair", "first second")


class Slotted:
    __slots__ = ("size",)


class Solver:
    damping = 1.0

    def __init__(self):
        self._step, self.pair, self.slotted = Step(1.0), Pair(1.0, None), Slotted()
        self.unused, self.slotted.size, self.calls = sys.stdout, 1.0, 0

    @property
    def size(self):
        return self._step.size * self.pair.first * self.slotted.size

    def __rmul__(self, other):
        return other * self.damping

    def update(self, x):
        return x * (self.size * self)

    def counted(self, x):
        self.calls += 1
        return x * self.calls


def test_objects_are_followed_as_far_as_code_names_them(monkeypatch):
    solver, x = Solver(), np.ones(1)
    fused, unbound = se.fuse(solver.update), se.fuse(Solver.update)
    for power, (owner, name, value) in enumerate(
        [
            (solver, "_step", Step(2.0)),
            (solver, "pair", Pair(2.0, None)),
            (solver.slotted, "size", 2.0),
            (Solver, "damping", 2.0),
            (solver, "damping", 4.0),
        ],
        1,
    ):
        monkeypatch.setattr(owner, name, value)
        assert [runs(Solver.update, lambda: fused(x)) for _ in range(2)] == [1, 0]
        assert fused(x)[0] == unbound(solver, x)[0] == 2**power
    counted = se.fuse(solver.counted)
    assert [counted(x)[0] for _ in range(3)] == [1, 2, 3]


@both
def test_only_arguments_with_another_name_are_checksummed(lib, monkeypatch):
    sealed, seal = [], writes._seal
    monkeypatch.setattr(writes, "_seal", lambda x: sealed.append(id(x)) or seal(x))
    monkeypatch.setattr(writes, "_is_torch_s_alone", lambda device: False)
    a, b = [put(lib, np.ones((2, 2))) + 0 for _ in "ab"]
    own = SimpleNamespace(view=b[:1], draw=np.random.default_rng(0))
    se.fuse(lambda x, y: x @ y * np.linalg.norm([own.draw.random(), len(own.view)]))(a, b)
    assert id(b) in sealed and id(a) not in sealed


@cases("way", ["attribute", "method", "import", "bound", "base", "argument"])
def test_a_write_is_seen_however_the_array_is_reached(way, monkeypatch):
    base = np.ones((2, 2, 2))
    array, other, fill = base[0], base[1], base.fill
    monkeypatch.setitem(sys.modules, "settings", settings)
    monkeypatch.setattr(settings, "array", base, raising=False)

    def imported():
        import settings

        settings.array.fill(2)

    class Holder:
        def write(self):
            base.fill(2)

    own, holder = SimpleNamespace(array=base), Holder()
    write = {
        "attribute": lambda _: np.copyto(own.array, 2),
        "method": lambda _: holder.write(),
        "import": lambda _: imported(),
        "bound": lambda _: fill(2),
        "base": lambda _: other.base.fill(2),
        "argument": lambda given: given.array.fill(2),
    }[way]
    with pytest.raises(se.TraceError, match="a write"):
        se.fuse(lambda x, given: (x @ x, write(given))[0])(
            array, own if way == "argument" else None
        )


def test_arguments_that_compare_equal_are_told_apart():
    fused = se.fuse(f := lambda d, c: [k * x * c for k, x in d.items()][0])
    x = np.ones(1, int)
    for key, c in [
        (1, 1),
        (1.0, 1),
        (1, 1.0),
        (1, 0.0),
        (1, -0.0),
        (1, np.float32(0)),
        (1, 1j),
    ] * 2:
        assert repr(fused({key: x}, c)) == repr(f({key: x}, c))
    fused, y = se.fuse(lambda a, b: a + a if a is b else a - b), np.ones(1, int)
    assert [fused(*pair)[0] for pair in [(x, x), (x, y), (y, y), (y, x)]] == [2, 0, 2, 0]


def test_effects_happen_at_each_call(capsys):
    log, count, draw = [], 0, np.random.default_rng(0).random

    def counting(x):
        nonlocal count
        count += 1
        return x

    for f in [counting, lambda x: log.append(1), lambda x: print(end="a")]:
        fused = se.fuse(f)
        for _ in range(3):
            fused(np.ones(1))
    assert count == len(log) == len(capsys.readouterr().out) == 3
    noisy, fresh = se.fuse(lambda x: x * draw()), se.fuse(lambda x: (x + x, np.zeros(1), []))
    assert len({noisy(np.ones(1))[0] for _ in range(3)}) == 3
    results = [fresh(np.ones(1)) for _ in range(3)]
    assert len({id(part) for result in results for part in result}) == 9


def test_arrays_that_no_kernel_reads_are_converted_at_each_call():
    fused = se.fuse(lambda a, b: a @ b)
    for n in range(1, 4):
        a, b = np.full((2, 2), n, ">f8"), np.ones((2, 2), "f8,i1")["f0"]
        assert fused(a, b).tolist() == [[2 * n] * 2] * 2


VIEWS = {
    "itself": lambda x: x,
    "transposed": lambda x: x.T,
    "strided": lambda x: np.lib.stride_tricks.as_strided(x, x.shape, x.strides),
    "buffer": lambda x: np.asarray(memoryview(x)),
    "torch": lambda x: torch.from_numpy(x),
}
WRITES = {
    "one element": lambda x: x.__setitem__((-2, -2), 5),
    "signs": lambda x: x.__imul__(-1),
    "order": lambda x: x.__setitem__(..., x.T + 0),
}


@cases("side", [4, 200])
@cases("write", WRITES)
@cases("view", VIEWS)
def test_a_write_after_a_read_is_refused(rng, view, write, side):
    for step in (1, 2):
        base = rng.random((side, side))
        array, other = base[::step], VIEWS[view](base)
        for f in [lambda x: x @ x.T, lambda x: array @ x.T[:, 0], lambda x: x.T[1:] * 2]:  # noqa: B023
            with pytest.raises(se.TraceError, match="a write to an array"):
                se.fuse(lambda x: (f(x), WRITES[write](other))[0])(array)  # noqa: B023
            base[...] = rng.random((side, side))


@pytest.fixture(params=["checksums", "observed"])
def watching(request, monkeypatch):
    """The second is how a GPU's tensors are watched."""
    if request.param == "observed":
        monkeypatch.setattr(writes, "_is_torch_s_alone", lambda device: True)


@cases("dtype", ["float32", "complex128"])
@cases("side", [3, 300])
@cases("is_argument", [True, False])
def test_a_write_through_the_data_of_a_torch_tensor(watching, is_argument, side, dtype):
    weight = torch.ones(side, side, dtype=getattr(torch, dtype), device=DEVICE).requires_grad_()
    x, data = weight if is_argument else weight.detach().clone(), weight.data

    def undone(x):
        first = x @ weight
        data.add_(1)
        second = x @ weight
        data.sub_(1)
        return second - first

    assert se.fuse(lambda x: x @ weight)(x)[0, 0] == side
    with pytest.raises(se.TraceError, match="a write"):
        se.fuse(undone)(x)
    for write in (data.neg_, lambda: weight.data.add_(1), lambda: torch.add(data, 1, out=data)):
        with pytest.raises(se.TraceError, match="a write"):
            se.fuse(lambda x, write=write: (x @ (x if is_argument else weight), write())[0])(x)


def test_a_torch_write_before_the_first_read_counts(watching):
    weight = torch.ones(3, 3, device=DEVICE)
    assert se.fuse(lambda x: (weight.data.add_(1), x @ x + weight * 2)[1])(weight)[0, 0] == 16


def test_a_write_beside_a_slice_that_was_read_is_harmless():
    a = np.ones((2, 3))
    got = se.fuse(lambda x: (x[0] * 2, a[1].fill(5), x[1] * 2)[::2])(a)
    assert np.array_equal(got, [[2] * 3, [10] * 3])


def test_a_change_to_an_argument_s_container_or_shape_is_refused():
    blocks = [np.ones((2, 2))]
    with pytest.raises(se.TraceError, match="a change to a list"):
        se.fuse(lambda x: blocks.append(1))(blocks)
    with pytest.raises(se.TraceError, match="the shape"):
        se.fuse(lambda x: blocks[0].resize(4, refcheck=False) or x + x)(blocks[0])


def test_attributes_of_the_fused_function_count():
    @se.fuse
    def f(x):
        f.calls += 1
        return x * f.calls

    f.calls = 0
    assert [f(np.ones(1))[0] for _ in range(3)] == [1, 2, 3]


def test_attributes_that_no_instruction_names_count():
    class Own:
        out, names = "ij", ["c"]

        def keys(self):
            return Own.names

        def __getitem__(self, name):
            return 2.0

    lazy, values, own = ModuleType("lazy"), {"c": 1.0}, Own()
    lazy.__getattr__ = values.get
    functions = [
        lambda x: x * lazy.c,
        lambda x: np.einsum("ij->{0.out}".format(own), x) + x,  # noqa: UP030, UP032
        lambda x: x * len({**own}),
    ]
    fused, x = list(map(se.fuse, functions)), np.arange(4.0).reshape(2, 2)
    for values["c"], own.out, Own.names in (1.0, "ij", ["c"]), (5.0, "ji", ["c", "d"]):
        assert [f(x).tolist() for f in fused] == [f(x).tolist() for f in functions]


def test_identities_count():
    ring, x = [type("Site", (), {})()] * 2, np.ones(1)
    ring[1] = type(first := ring[0])()
    turn = se.fuse(lambda x: ring.reverse() or 2 * x)
    assert [turn(x) is not None and ring[0] is first for _ in range(4)] == [False, True] * 2
    assert se.fuse(lambda y: 2 * y if y is x else 3 * y)(x) == 2


def test_the_modes_of_torch_count():
    fused = se.fuse(f := lambda x: (x / 2) @ (x / 2) * torch.Tensor([0.1]))
    whole, real = torch.arange(9).reshape(3, 3), torch.ones(3, 3)
    with torch.inference_mode():
        fused(real)
    fused(real.requires_grad_()).sum().backward()
    fused(whole)
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(fused(whole), f(whole), rtol=1e-12, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_dead_function_frees_what_it_closed_over():
    def step():
        matrix = np.ones((300, 300))
        assert se.fuse(lambda x: matrix @ x)(np.ones(300))[0] == 300
        return weakref.ref(matrix)

    references = [step() for _ in range(3)]
    gc.collect()
    assert [x() for x in references] == [None] * 3
