"""Semirings, marginals, best assignments, samples and environments, against brute force."""

import functools

import numpy as np
import pytest
from support.libraries import DEVICE, both, cases, torch
from support.operands import host, put

import strided_einsum as se

SEMIRINGS = {
    "log": (np.add, np.logaddexp),
    "max-plus": (np.add, np.maximum),
    "min-plus": (np.add, np.minimum),
    "max-product": (np.multiply, np.maximum),
    "sum-product": (np.multiply, np.add),
}
LETTERS = "abcdefg"


def network(rng, largest=4):
    """A drawn equation, with diagonals, lone labels and batches, and its operands."""
    sizes = {c: int(rng.integers(1, largest + 1)) for c in LETTERS}
    terms = ["".join(rng.choice(list(LETTERS), rng.integers(4))) for _ in range(rng.integers(1, 7))]
    output = "".join(rng.permutation(sorted({*"".join(terms)}))[: rng.integers(3)])
    arrays = [np.asarray(rng.uniform(0.1, 3, [sizes[c] for c in term])) for term in terms]
    return f"{','.join(terms)}->{output}", arrays


def joint(equation, arrays, multiply):
    """The product of all operands, with the output's axes first; and its labels."""
    terms, output = equation.split("->")
    labels = output + "".join(sorted({*terms} - {*output, ","}))
    spread = []
    for term, x in zip(terms.split(","), arrays):
        own = "".join(c for c in labels if c in term)
        spread.append(
            np.einsum(f"{term}->{own}", x)[
                (*[slice(None) if c in own else None for c in labels], ...)
            ]
        )
    return np.asarray(functools.reduce(multiply, spread)), labels, len(output)


def brute(equation, arrays, semiring):
    multiply, add = SEMIRINGS[semiring]
    whole, _, kept = joint(equation, arrays, multiply)
    return add.reduce(whole.reshape(*whole.shape[:kept], -1), -1)


@both
@cases("semiring", list(SEMIRINGS)[:4])
@cases("options", [{}, {"engine": "array"}, {"memory_limit": 2}], ids=str)
def test_semirings_on_drawn_networks(rng, lib, semiring, options):
    for _ in range(25):
        equation, arrays = network(rng)
        for x in arrays if "product" not in semiring else ():
            x[rng.random(x.shape) < 0.15] = np.inf if semiring == "min-plus" else -np.inf
        got = se.einsum(equation, *[put(lib, x) for x in arrays], semiring=semiring, **options)
        np.testing.assert_allclose(host(got), brute(equation, arrays, semiring), 1e-12, 1e-12)


@both
@cases("semiring, dtype", [("log", "f8"), ("log", "f4"), ("max-plus", "f4"), ("min-plus", "i4")])
@cases("spread", [1, 1e4])
@cases("equation", ["ab,bc->ac", "ab,cb->ca", "ab,ab->a", "ab,bc->"])
def test_large_products(rng, lib, semiring, dtype, spread, equation):
    sizes = dict(a=67, b=301, c=45)
    terms = equation.partition("->")[0].split(",")
    arrays = [(9 * spread * rng.normal(size=[sizes[c] for c in x])).astype(dtype) for x in terms]
    got = host(se.einsum(equation, *[put(lib, x) for x in arrays], semiring=semiring))
    want = brute(equation, [x.astype("f8") for x in arrays], semiring)
    assert got.dtype == dtype
    np.testing.assert_allclose(got, want, *[{"f8": 1e-12, "f4": 1e-5, "i4": 0}[dtype]] * 2)


@both
@cases("semiring", ["log", "max-plus", "min-plus"])
@cases("side", [3, 200])
def test_nan_reaches_its_entries_alone(rng, lib, semiring, side):
    a, b = rng.random((2, side, side))
    a[1, 1] = np.nan
    got = host(se.einsum("ab,bc->ac", put(lib, a), put(lib, b), semiring=semiring))
    assert np.isnan(got[1]).all() and np.isnan(got).sum() == side


def test_an_empty_sum_is_the_zero_and_bad_calls_are_refused():
    assert se.einsum("a->", np.ones(0), semiring="log") == -np.inf
    a = np.ones((2, 2))
    for error, options in [
        (ValueError, dict(semiring="tropical")),
        (ValueError, dict(semiring="log", alpha=2)),
        (TypeError, dict(semiring="max-plus", dtype="complex128")),
    ]:
        with pytest.raises(error, match="semiring|log"):
            se.einsum("ab,bc", a, a, **options)


@both
@cases(
    "semiring, scale",
    [("sum-product", 1), ("sum-product", 1e-200), ("sum-product", 1e200), ("log", 1)],
)
def test_marginals(rng, lib, semiring, scale):
    for _ in range(20):
        equation, arrays = network(rng)
        whole, labels, kept = joint(equation, arrays, np.multiply)
        given = [np.log(x) if semiring == "log" else x * scale for x in arrays]
        got = se.marginals(equation, *[put(lib, np.asarray(x)) for x in given], semiring=semiring)
        assert got.keys() == {*labels[kept:]}
        for c, marginal in got.items():
            want = np.einsum(f"{labels}->{labels[:kept]}{c}", whole)
            np.testing.assert_allclose(host(marginal), want / want.sum(-1, keepdims=True), 1e-10)


@cases("function", [se.marginals, se.sample])
def test_an_impossible_model_and_negative_weights_raise(function):
    with pytest.raises(ValueError, match="impossible"):
        function("a,a->", np.array([1.0, 0]), np.array([0, 1.0]))
    with pytest.raises(ValueError, match="negative"):
        function("a->", np.array([1.0, -1]))


@both
@cases("semiring", ["max-plus", "min-plus", "max-product"])
def test_the_best_assignment_reaches_the_value_in_spite_of_ties(rng, lib, semiring):
    for _ in range(25):
        equation, arrays = network(rng)
        arrays = [np.asarray(x.round()) for x in arrays]
        value, best = se.argmax(equation, *[put(lib, x) for x in arrays], semiring=semiring)
        whole, labels, kept = joint(equation, arrays, SEMIRINGS[semiring][0])
        index = *np.indices(whole.shape[:kept]), *[host(best[c]) for c in labels[kept:]]
        assert np.array_equal(host(value), brute(equation, arrays, semiring))
        assert np.array_equal(whole[index], host(value))


@both
def test_samples_pass_a_chi_squared_test(rng, lib):
    arrays = [rng.uniform(0.2, 1, shape) for shape in [(2, 3), (3, 2), (2, 2), (2, 2), (3,)]]
    equation, count = "ab,bc,ca,za,d->z", 20_000
    draws = se.sample(equation, *[put(lib, x * 1e-150) for x in arrays], count=count, seed=1)
    whole, labels, _ = joint(equation, arrays, np.multiply)
    for z, weights in enumerate(whole):
        seen = np.zeros(weights.shape)
        np.add.at(seen, tuple(host(draws[c])[z] for c in labels[1:]), 1)
        expected = count * weights / weights.sum()
        assert ((seen - expected) ** 2 / expected).sum() < 67  # 35 degrees of freedom, p = 0.001


@both
@cases("semiring", ["sum-product", "max-plus"])
def test_environments_close_the_network(rng, lib, semiring):
    for _ in range(25):
        equation, arrays = network(rng)
        if semiring == "sum-product":
            arrays = [np.asarray(x * np.exp(1j * rng.random(x.shape))) for x in arrays]
        operands, (multiply, add) = [put(lib, x) for x in arrays], SEMIRINGS[semiring]
        for i, found in enumerate(se.environments(equation, *operands, semiring=semiring)):
            other = np.asarray(rng.random(arrays[i].shape))
            want = brute(
                equation.partition("->")[0] + "->", [*arrays[:i], other, *arrays[i + 1 :]], semiring
            )
            assert found.shape == other.shape
            assert np.isclose(add.reduce(np.ravel(multiply(host(found), other))), want)


def test_environments_follow_values_and_layouts_from_call_to_call(rng):
    for change in [np.copy, np.transpose, np.float32, lambda x: x.astype(">f8")] * 4:
        a, b = change(rng.random((3, 3))), rng.random((3, 3, 3))
        of_a, of_b = se.environments("ab,bba", a, b)
        assert np.allclose(of_a, np.einsum("bba->ab", b))
        assert np.allclose(of_b, np.einsum("ab,bc->bca", a, np.eye(3)))


def test_environments_of_some_and_of_conjugates(rng):
    a, b = rng.random((2, 3, 3)) + 1j * rng.random((2, 3, 3))
    second, first = se.environments("ab,ba", a, b, of=[1, 0], conj=[0])
    assert np.allclose(second, a.conj().T) and np.allclose(first, b.T)


@cases("semiring", ["log", "max-plus"])
def test_torch_gradients(rng, semiring):
    for _ in range(8):
        equation, arrays = network(rng, 3)
        leaves = [put("torch", x).requires_grad_() for x in arrays]
        function = functools.partial(se.einsum, equation, semiring=semiring)
        assert torch.autograd.gradcheck(function, leaves, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


@cases("semiring", ["log", "max-plus"])
@cases("transformed", [False, True])
def test_torch_gradients_have_no_nan_at_minus_infinity(semiring, transformed):
    a = torch.tensor([[0, -np.inf], [-np.inf, -np.inf]], device=DEVICE, requires_grad=True)
    total = lambda a: se.einsum("ab,bc->a", a, a, semiring=semiring).exp().sum()
    gradient = torch.func.grad(total)(a) if transformed else torch.autograd.grad(total(a), a)[0]
    assert gradient.tolist() == [[2, 0], [0, 0]]


def test_the_best_product_is_found_past_underflow():
    factors = [np.float32([0.1, 0.2])] * 70
    assert se.argmax(",".join("b" * 70) + "->", *factors, semiring="max-product")[1] == {"b": 1}


def test_max_product_refuses_negative_values():
    with pytest.raises(ValueError, match="no negative values"):
        se.einsum("i,j->", [-3.0, 1], [-3.0, 1], semiring="max-product")
