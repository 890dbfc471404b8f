"""`fuse(f)` equals `f`, or names what it cannot trace."""

import collections
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.libraries import both, cases, torch
from support.operands import host, put

import strided_einsum as se


def swapped(x):
    return x.swapaxes(0, -1)


def updated(operation):
    def step(x, y, c):
        own = x * 1.0 + 0 * y
        operation(own, y)
        return own

    return step


#: Each takes two square matrices and a number, and gives a square matrix.
OPERATIONS = [
    lambda x, y, c: x + y,
    lambda x, y, c: x - swapped(y),
    lambda x, y, c: c * x,
    lambda x, y, c: -x / c + 1,
    lambda x, y, c: x * y,
    lambda x, y, c: x / (2 + y * y.conj()),
    lambda x, y, c: x.conj(),
    lambda x, y, c: swapped(x),
    lambda x, y, c: se.einsum("ab,bc->ac", x, y),
    lambda x, y, c: se.einsum("ab,cb->ca", x, y, conj=[1], alpha=c),
    lambda x, y, c: se.einsum("ab,bc,cd,de,ef,fg->ag", x, y, x, y, y, x),
    lambda x, y, c: se.einsum("aa,bc->bc", x, y),
    lambda x, y, c: se.tensordot(x, y, ([0], [1])),
    lambda x, y, c: se.ncon([x, y], [[-2, 1], [1, -1]]),
    lambda x, y, c: x @ x.T + x @ swapped(x),
    lambda x, y, c: x + y.sum(0),
    lambda x, y, c: x - y.sum(1, keepdims=True),
    lambda x, y, c: x * y.sum(),
    lambda x, y, c: x[:1] * y[:, 0, None],
    lambda x, y, c: x.reshape(-1).reshape(y.shape),
    lambda x, y, c: sum([x, y, x]),
    updated(lambda own, y: own.__isub__(y.conj() * y if own.dtype == y.dtype else 1)),
    updated(lambda own, y: own.__imul__(3)),
]
STEPS = st.tuples(st.sampled_from(range(len(OPERATIONS))), st.integers(0, 99), st.integers(0, 99))


def close(got, want):
    for a, b in zip(got, want, strict=True):
        assert a.dtype == b.dtype and a.shape == b.shape
        np.testing.assert_allclose(host(a), host(b), 1e-9, 1e-9 * abs(host(b)).max())


@both
@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(st.lists(STEPS, min_size=1, max_size=8), st.sampled_from(["ff", "fc", "cc"]), st.booleans())
def test_drawn_functions(lib, steps, kinds, aliased):
    rng, closure = np.random.default_rng(0), {}

    def function(arrays):
        values = [*arrays, closure["array"]]
        for number, i, j in steps:
            x, y = values[-1 - i % len(values)], values[j % len(values)]
            values.append(OPERATIONS[number](x, y, closure["number"]))
        return values[-3:]

    def matrix(kind, side):
        x = rng.uniform(-1, 1, (side, side)) / side**0.5
        return put(lib, x * np.exp(1j * rng.random(x.shape)) if kind == "c" else x)

    fused = se.fuse(function)
    for side in (3, 3, 20):
        arrays = [matrix(kind, side) for kind in kinds]
        arrays[1] = arrays[0] if aliased else swapped(arrays[1])
        closure.update(array=matrix("f", side), number=rng.uniform(0.5, 2))
        try:
            want = function(arrays)
        except RuntimeError:  # torch's matmul promotes nothing
            continue
        close(fused(arrays), want)


def densities(state):
    name, count = (lambda kind, i: chr(0x4E00 + 100 * kind + i)), len(state)
    ket = [name(0, i) + name(1, i) + name(0, i + 1) for i in range(count)]

    def density(k):
        bra = [name(2, i) + name(3 if i == k else 1, i) + name(2, i + 1) for i in range(count)]
        return se.einsum(f"{','.join(ket + bra)}->{name(1, k)}{name(3, k)}", *state, *state)

    return [density(k) for k in range(count)]


def multiplications(plan):
    return sum(
        float(x.split(", ")[2].split()[0].replace(",", ""))
        for x in str(plan).splitlines()
        if x.startswith("graph")
    )


def chain(rng, count):
    return [rng.random((8 if i else 1, 2, 8 if i < count - 1 else 1)) / 5 for i in range(count)]


def test_networks_that_differ_in_one_site_share_their_environments(rng):
    state = chain(rng, 24)
    close(se.fuse(densities)(state), densities(state))
    one = multiplications(se.plan(lambda x: densities(x)[0], state))
    assert multiplications(se.plan(densities, state)) < 4.5 * one


def test_equal_products_are_computed_once_and_a_shared_factor_is_taken_out(rng):
    a, x, y = rng.random((3, 50, 50))
    one = multiplications(se.plan(lambda a, x: a @ x, a, x))
    assert multiplications(se.plan(lambda a, x, y: a @ x - 2 * (a @ y), a, x, y)) < 1.1 * one
    twice = lambda a, x: (a @ x, se.einsum("jk,ij->ki", x, a))
    assert multiplications(se.plan(twice, a, x)) < 1.1 * one
    first, second = se.fuse(twice)(a, x)
    assert np.allclose(first, second.T) and not np.shares_memory(first, second)


def test_torch_gradients(rng):
    leaves = [put("torch", x).requires_grad_() for x in rng.random((2, 4, 4))]
    function = lambda a, b: (
        (torch.einsum("ab,bc->ac", a, b) - 2 * b.T @ a @ a @ b + a * b).sum(0) / b[0]
    )
    fused = se.fuse(function)
    close([fused(*leaves)], [function(*leaves)])
    assert torch.autograd.gradcheck(fused, leaves) and torch.autograd.gradgradcheck(fused, leaves)
    close(torch.func.jacrev(fused)(*leaves), torch.func.jacrev(function)(*leaves))


def test_containers_scalars_integers_and_numpy_s_own_functions(rng):
    Pair = collections.namedtuple("Pair", "left right")

    def function(blocks, *, shift):
        a, b = blocks["pair"].left, blocks["pair"].right
        product = np.einsum("ab,bc", a, b) + np.tensordot(np.transpose(b), a, 1) * np.float64(shift)
        return {"trace": se.einsum("aa", product), "rest": (product[1:], a * 2 - b, "text")}

    blocks = {"pair": Pair(*rng.integers(9, size=(2, 3, 3)))}
    got, want = se.fuse(function)(blocks, shift=0.5), function(blocks, shift=0.5)
    assert type(got["trace"]) is np.float64 and got["rest"][2] == "text"
    close([got["trace"], *got["rest"][:2]], [want["trace"], *want["rest"][:2]])


def stale_view(x):
    own = x + x
    view = own.T
    own += x
    return view


def rewritten_closure(x, buffer=np.ones((3, 3))):  # noqa: B008
    first = x @ buffer
    buffer += 1
    return first


@cases(
    "function, words",
    [
        (lambda x: x if x.sum() > 0 else -x, "comparison"),
        (lambda x: x if x.sum() else -x, "branch on a value"),
        (np.exp, "numpy.exp"),
        (lambda x: x.max(), "attribute max"),
        (lambda x: x[[0, 1]], "indexing by list"),
        (lambda x: x.__iadd__(1), "did not compute"),
        (lambda x: x.T.__iadd__(1), "did not compute"),
        (lambda x: np.ones((3, 3)).__iadd__(x), "write a = a"),
        (lambda x: se.einsum("ab->ba", x, out=np.ones((3, 3))), "out"),
        (stale_view, "in-place update"),
        (rewritten_closure, "a write to an array"),
    ],
)
def test_what_cannot_be_traced_is_named(function, words):
    with pytest.raises(se.TraceError, match=words):
        se.fuse(function)(np.ones((3, 3)))


def test_a_plan_freezes_its_function(rng):
    weights, a = rng.random((2, 5, 5))
    want, plan = 2 * a.T @ weights, se.plan(lambda x, c: c * x @ weights, a, 2)
    weights[...] = 0
    assert np.allclose(plan(a.T, 2), want) and "1 graph(s)" in str(plan)
    for arguments in [(a, 3), (a[:4], 2)]:
        with pytest.raises(ValueError, match="use fuse"):
            plan(*arguments)


def peak_bytes(call):
    se.release_memory()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_memory_limit_holds(rng):
    a = rng.random((1500, 2))
    function = lambda a: se.einsum("ax,bx,ay,by->", a, a, a, a, optimize=[(0, 1), (0, 1), (0, 1)])
    assert peak_bytes(lambda: se.fuse(function, memory_limit="4MB")(a)) < 8e6
    assert np.isclose(se.fuse(function, memory_limit="4MB")(a), function(a))


def same(f, *args):
    got, want = se.fuse(f)(*args), f(*args)
    assert type(got) is type(want) and got.dtype == want.dtype and got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=1e-4)
    return got


def power_iteration(a, x):
    for _ in range(60):
        x = a @ x / 8
    return x


def rescaled(a):
    c = a @ a
    c *= np.sqrt(2)
    return c


@pytest.mark.parametrize(
    "f, args",
    [
        (lambda a, s: ((a / s) * (a / s)).sum(), (np.float32([3e19, 4e19]), 1e19)),
        (lambda a, s: ((a / s) * (a / s)).sum(), (np.float32([3e-24, 4e-24]), 1e-24)),
        (lambda a: (a / 1e200) @ (a / 1e200), (np.full((2, 2), 1e200),)),
        (lambda a: a * 1e-25 * 1e-25, (np.float32([1e30]),)),
        (lambda a: a / -0.0, (np.ones(2),)),
        (lambda a: a.copy(), (np.array([complex(np.inf, 1)]),)),
        (power_iteration, (np.ones((8, 8), "f"), np.ones(8, "f"))),
        (rescaled, (np.ones((2, 2), "f"),)),
    ],
)
@np.errstate(divide="ignore")
def test_scaling_stays_where_it_keeps_values_in_range(f, args):
    same(f, *args)


@pytest.mark.parametrize(
    "f",
    [
        lambda a: a * 2 if isinstance(a, np.ndarray) else a,
        lambda a: np.moveaxis(a, 0, -1) * np.size(a),
        lambda a: np.expand_dims(a, -1).squeeze(1),
        lambda a: a.transpose(np.array([2, 0, 1])) + 0,
        lambda a: (a * a[0]).sum((0, 1)),
        lambda a: (a * a[0]).sum(2, keepdims=True),
        lambda a: a.flatten(),
        lambda a: sum([a]),
    ],
)
def test_numpy_spellings(rng, f):
    a = rng.random((3, 1, 4))
    assert np.shares_memory(same(f, a), a) == np.shares_memory(f(a), a)


@pytest.mark.parametrize(
    "f",
    [
        lambda a: a.flatten(1).unsqueeze(-1).squeeze() * a.numel() * a.dim() / a.shape.numel(),
        lambda a: torch.transpose(a, dim0=0, dim1=2).sum(0, True),
        lambda a: (a * a).permute(2, 1, 0).contiguous().view(-1),
        lambda a: (a * a).mT.contiguous(),
    ],
)
def test_torch_spellings(f):
    a = torch.rand(3, 2, 4)
    assert same(f, a).is_contiguous() or not f(a).is_contiguous()


def test_containers_keep_their_class(rng):
    def f(blocks):
        assert type(blocks) is collections.OrderedDict and type(blocks["a"]) is list
        sums = collections.defaultdict(int)
        sums["b"] += blocks["a"][0] @ blocks["a"][0]
        return collections.deque([sums])

    a = rng.random((2, 2))
    (sums,) = se.fuse(f)(collections.OrderedDict(a=[a]))
    assert type(sums) is collections.defaultdict and np.allclose(sums["b"], a @ a)
    for hiding in (lambda a: SimpleNamespace(c=[a @ a]), lambda a: {"c": a @ a}.values()):
        with pytest.raises(se.TraceError, match="a result of the type"):
            se.fuse(hiding)(a)


def test_a_plan_refuses_arguments_that_it_would_misread():
    plan = se.plan(lambda d: d["x"] - d["y"], dict(x=np.ones(2), y=np.ones(2)))
    with pytest.raises(ValueError, match="order"):
        plan(dict(y=np.ones(2), x=np.ones(2)))
    with pytest.raises(TypeError, match="SimpleNamespace has changed"):
        se.plan(lambda a, own: a @ own.w, np.ones(2), SimpleNamespace(w=np.ones(2)))


def test_torch_modes_are_refused():
    x = torch.ones(2, 2, requires_grad=True)
    for f in [
        torch.no_grad()(lambda x: x * x),
        torch.autocast("cpu")(lambda x: x @ x),
        lambda x: x * x if getattr(x, "requires_grad", False) else x,
        lambda x: se.marginals("ab->", x),
    ]:
        with pytest.raises(se.TraceError):
            se.fuse(f)(x)


def test_only_torch_results_that_depend_on_a_gradient_need_one():
    a, b, c = torch.ones(3, 3), torch.ones(3, 3, requires_grad=True), torch.ones(3, 3)
    results = se.fuse(lambda a, b, c: (a @ b, c.sum(1), c.sum(0)[:, None] * c.sum(1)))(a, b, c)
    assert [x.requires_grad for x in results] == [True, False, False]
