"""A stand-in answers questions about its type as the real value does, and shares memory alike."""

import copy
import functools
import itertools
import numbers
from collections.abc import Hashable, Iterable, Sized

import numpy as np
import pytest
from support.libraries import both, cases, torch
from support.operands import put

import strided_einsum as se

#: Each makes a value without axes from a vector.
SOURCES = [
    lambda v: v.sum(),
    lambda v: v @ v,
    lambda v: (v * v)[0],
    lambda v: (v * v)[0, ...],
    lambda v: (v * v)[:1].reshape(()),
    lambda v: (v * v)[:1].squeeze(),
    lambda v: np.einsum("a,a", v, v),
    lambda v: se.einsum("a,a", v, v, alpha=2),
    lambda v: np.tensordot(v, v, 1),
    lambda v: se.tensordot(v, v, 1, threads=1),
    lambda v: se.tensordot(np.ones(3), v, 1),
]
CHANGES = [
    lambda x: x,
    lambda x: x.copy(),
    lambda x: x.conj(),
    lambda x: np.conj(x),
    lambda x: x.T,
    lambda x: x.reshape(()),
    lambda x: x.squeeze(),
    lambda x: x[()],
    lambda x: x[...],
    lambda x: x[None],
    lambda x: +x,
    lambda x: sum([x]),
    lambda x: x * 2,
    lambda x: np.einsum("->", x),
]


def answers(x):
    classes = np.ndarray, np.generic, float, complex, numbers.Number, Iterable, Sized, Hashable
    names = "mT", "__iadd__", "clone", "dim", "permute", "unsqueeze", "mask", "conj"
    has = [name in ("mT", "conj") and x.ndim < 2 or hasattr(x, name) for name in names]
    return np.isscalar(x), np.iterable(x), [isinstance(x, kind) for kind in classes], has


@cases("dtype", ["float32", "complex128"])
def test_values_without_axes_are_scalars_or_arrays_as_in_numpy(dtype):
    v, refused = np.arange(1, 4).astype(dtype), 0
    for source, change in itertools.product(SOURCES, CHANGES):

        def update(v, source=source, change=change):
            first = source(v)
            second = other_name = change(first)
            seen = answers(second)
            second += 1
            return seen, second, other_name, first

        functions = [lambda v, f=update: f(v)[:3], update]
        for f in functions:
            try:
                got, want = se.fuse(f)(v), f(v)
            except se.TraceError as error:
                assert f is update and "shares its memory" in str(error)
                assert f(v)[3] != source(v)  # the update did reach the other name
                refused += 1
                continue
            assert got == want and list(map(type, got)) == list(map(type, want))
    assert refused < len(SOURCES) * len(CHANGES) / 4


def test_an_update_of_an_argument_s_element():
    def by_scalar(v):
        x = v[0]
        x += 1
        return x

    assert se.fuse(by_scalar)(v := np.ones(2)) == 2 and v[0] == 1
    with pytest.raises(se.TraceError, match="did not compute"):
        se.fuse(lambda v: v[0, ...].__iadd__(1))(v)


def test_a_result_of_numpy_s_optimize_may_be_updated_under_one_name():
    def f(v):
        total = earlier = np.einsum("a,a", v, v, optimize=True)
        total += 1
        return np.multiply(total, v), earlier

    assert se.fuse(lambda v: f(v)[0])(np.ones(3)).tolist() == [4, 4, 4]
    for g in f, lambda v: np.isscalar(np.einsum("a,a", v, v, optimize=True)):
        with pytest.raises(se.TraceError):
            se.fuse(g)(np.ones(3))


@both
def test_a_matrix_product_in_place_is_in_place_for_numpy_alone(lib):
    def f(a):
        own = earlier = a + a
        own @= a
        return earlier

    a = put(lib, np.arange(4.0).reshape(2, 2))
    assert se.fuse(f)(a).tolist() == f(a).tolist()


def test_numpy_s_conjugate_of_a_real_array_is_a_copy():
    assert not np.shares_memory(se.fuse(np.conj)(a := np.ones(3)), a)


def by_match(x):
    match x:
        case torch.Tensor() | np.ndarray():
            return True
    return False


@functools.singledispatch
def by_dispatch(x):
    return "other"


by_dispatch.register(np.ndarray, lambda x: "array")


@both
def test_numpy_and_torch_type_tests_have_their_real_answers(lib):
    kinds, weight = (list, torch.Tensor), put(lib, np.ones((2, 2)))

    def f(x):
        y = weight @ x if isinstance(x, kinds) else x.swapaxes(0, 1)
        names = [hasattr(x, name) for name in ("clone", "copy", "dim", "other")]
        device = x.device == weight.device
        return y, (torch.is_tensor(x), by_match(x), by_dispatch(x), x.__class__, names, device)

    x = put(lib, np.arange(4.0).reshape(2, 2))
    got, want = se.fuse(f)(x), f(x)
    assert got[0].tolist() == want[0].tolist() and got[1] == want[1]


def is_exactly_an_array(x):
    return type(x) is np.ndarray


def swallowing(x):
    try:
        return x * float(x.sum())
    except Exception:
        return x


@both
@cases(
    "f, words",
    [
        (lambda x: is_exactly_an_array(x), "use isinstance"),
        (lambda x: hasattr(x, "tolist"), "attribute tolist"),
        (lambda x: f"{x.sum():.2f}", "as text"),
        (lambda x: str(x), "as text"),
        (lambda x: copy.copy(x), "copy"),
        (lambda x: 1 in x, "comparison"),
        (lambda x: x % 2, "%"),
        (swallowing, "conversion to a number"),
    ],
)
def test_a_question_without_an_answer_is_refused(lib, f, words):
    with pytest.raises(se.TraceError, match=words):
        se.fuse(f)(put(lib, np.ones(3)))


def test_whether_a_torch_tensor_is_a_parameter_is_refused():
    with pytest.raises(se.TraceError, match="parameter"):
        se.fuse(lambda x: isinstance(x, torch.nn.Parameter))(torch.ones(2))


def test_a_stand_in_is_of_no_use_after_its_call():
    kept = []
    se.fuse(lambda x: kept.append(x + x))(np.ones(2))
    with pytest.raises(se.TraceError, match="another call"):
        kept[0] * 2
