"""A call that machine code plans gives what a first call gives, bit for bit."""

from importlib.util import find_spec

import numpy as np
import pytest
from strided_einsum_kernels.native import compiled
from support.libraries import both, cases, torch
from support.operands import make
from support.oracle import agree, expect

import strided_einsum as se
from strided_einsum.api import dispatch
from strided_einsum.frontend import cache

EQUATIONS = [
    "abc,cd->abd",
    "acd,db->cba",
    "zab,zbc->zac",
    "ab,ab->",
    "aab,bc->ca",
    "abc->cb",
    "ab,bc,cd->ad",
    "awb,asc,wstv,btd->cvd",
]


@pytest.fixture(autouse=True)
def in_machine_code():
    tiers = [dispatch.ON_ARRAYS]
    if find_spec("torch"):
        from strided_einsum.autograd import eager, tensors

        tiers += tensors._AGAIN, eager._FORWARD, eager._BACKWARD
    for tier in tiers:
        tier.run = compiled(tier._function)


def drawn(rng, equation, dtype):
    """Operands in any order of axes, with some extents of 1, broadcast or not."""
    sizes = {c: int(rng.choice([1, 2, 5, 12, 23, 40])) for c in equation}
    for term in equation.partition("->")[0].split(","):
        lone = rng.choice(list(term)) if rng.random() < 0.15 else ""
        shape, order = (
            np.array([1 if c == lone else sizes[c] for c in term]),
            rng.permutation(len(term)),
        )
        yield rng.normal(size=shape[order]).astype(dtype).transpose(np.argsort(order))


def facts(x):
    x = np.asarray(x)
    return x.dtype, x.shape, [s for n, s in zip(x.shape, x.strides) if n > 1], x.tobytes()


@both
@cases("options", [{}, {"order": "F"}, {"order": "A", "threads": 1}], ids=str)
@cases("equation", EQUATIONS)
def test_later_extents_give_a_first_call_s_bits(rng, lib, equation, options):
    convert = np.asarray if lib == "np" else pytest.importorskip("torch").from_numpy
    calls = [list(map(convert, drawn(rng, equation, "f8"))) for _ in range(12)]
    later = [[facts(se.einsum(equation, *x, **options)) for _ in range(3)] for x in calls]
    for operands, got in zip(calls, later):
        cache.clear()
        assert got == [facts(se.einsum(equation, *operands, **options))] * 3
        want = np.einsum(equation, *map(np.asarray, operands), optimize=True)
        np.testing.assert_allclose(np.frombuffer(got[0][3]), want.ravel(), atol=1e-9)


def test_new_extents_of_a_known_form_make_no_call(rng, monkeypatch):
    se.einsum("ab,bc,cd->ad", *rng.random((3, 30, 30)))
    monkeypatch.setattr(cache.Request, "call", None)
    a = rng.random((41, 41))
    np.testing.assert_allclose(se.einsum("ab,bc,cd->ad", a, a, a), a @ a @ a)


def test_a_known_tensordot_still_refuses_to_broadcast(rng):
    for n in (70, 71, 72):
        se.tensordot(rng.random((n, n)), rng.random((n, n)), 1)
    with pytest.raises(ValueError, match="do not match"):
        se.tensordot(rng.random((70, 1)), rng.random((70, 70)), 1)


@cases("equation", [x for x in EQUATIONS if "aa" not in x])
def test_torch_gradients_are_those_of_the_general_function(rng, monkeypatch, equation):
    import torch

    from strided_einsum.autograd import eager

    def gradients(operands, cotangent):
        result = se.einsum(equation, *operands, engine="compiled")
        cotangent = torch.randn_like(result) if cotangent is None else cotangent
        wanted = [x for x in operands if x.requires_grad]
        return cotangent, [facts(x) for x in torch.autograd.grad(result, wanted, cotangent)]

    calls = [list(map(torch.from_numpy, drawn(rng, equation, "c16"))) for _ in range(8)]
    for operands in calls:
        for i, x in enumerate(operands):
            x.requires_grad_(i == 0 or bool(rng.integers(2)))
    found = [gradients(operands, None) for operands in calls]
    cache.clear()
    monkeypatch.setattr(eager._BACKWARD, "run", lambda *arguments: None)
    assert [gradients(x, g)[1] for x, (g, _) in zip(calls, found)] == [x for _, x in found]


def test_torch_a_known_tensordot_refuses_to_broadcast(rng):
    a, b = make(rng, "torch", [(3, 4), (4, 5)])
    for _ in range(3):
        agree(se.tensordot(a, b, 1), *expect("ab,bc->ac", [a, b]))
    with pytest.raises(ValueError, match="do not match"):
        se.tensordot(a, b[:1], 1)


def test_torch_a_known_call_follows_each_autocast(rng):
    for dtype, terms in [
        (torch.bfloat16, 4),
        (torch.float16, 5),
        (None, 6),
        (torch.bfloat16, 1),
    ] * 2:
        a, b = make(rng, "torch", [(3, terms), (terms, 5)], "f4")
        with torch.autocast(a.device.type, dtype, enabled=bool(dtype)):
            got, want = se.einsum("ab,bc->ac", a, b), torch.einsum("ab,bc->ac", a, b)
        if terms > 1 or a.is_cpu:
            torch.testing.assert_close(got, want, rtol=0.02, atol=0.02)


def test_a_small_out_of_large_operands(rng):
    a, b = make(rng, "np", [(20, 300), (300, 20)])
    want, out = a @ b, a[:1].reshape(15, 20)  # which overlaps an operand
    assert se.einsum("ab,bc->ac", a[:15], b, out=out) is out
    np.testing.assert_allclose(out, want[:15])
    with pytest.raises(ValueError, match="out has shape"):
        se.einsum("ab,bc->ac", a, b, out=np.empty((2, 20, 20)))
    with pytest.raises(ValueError, match="out has shape"):
        se.einsum("a,b->ab", np.ones(10**6), np.ones(10**6), out=np.ones(3))
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        se.einsum("ab,bc->ac", a[:15], b, out=out)
