"""`plan`: reuse, explanation and constants."""

import pickle
import re
import weakref
from pathlib import Path

import numpy as np
import pytest
from support.libraries import both, cases, table, torch
from support.networks import random_net
from support.operands import draw, embedded, host, make, put
from support.oracle import agree, expect, near

import strided_einsum as se
from strided_einsum.frontend import cache

EQ, SHAPES = "ab,bc,cd->ad", [(4, 50), (50, 6), (6, 70)]


@both
@cases("limit", [None, 7])
def test_a_plan_takes_any_operands_of_its_equation(rng, lib, limit):
    p = se.plan(EQ, *SHAPES, memory_limit=limit)
    for shapes, dtype in [(SHAPES, "f8"), (SHAPES, "c8"), ([(9, 2), (2, 8), (8, 3)], "f8")]:
        operands = make(rng, lib, shapes, dtype)
        agree(p(*operands), *expect(EQ, operands))
    assert pickle.loads(pickle.dumps(p)).path == p.path


@table(
    "options, slices",
    sliced=(dict(sliced={"b": 10}), 9),
    numpy_limit=(dict(optimize=("greedy", 4)), 2),
    both=(dict(sliced={"b": 10}, memory_limit=10**6), 9),
)
def test_slices_and_limits_hold_at_other_extents(rng, options, slices):
    operands, p = make(rng, "np", [(5, 90), (90, 7), (7, 8)]), se.plan(EQ, *SHAPES, **options)
    se.release_memory()
    for _ in range(2):
        agree(p(*operands), *expect(EQ, operands))
    assert [loop._windows.count >= slices for loop in cache.CALLS.values()] == [True]


def test_a_given_tree_takes_more_slices_and_other_extents():
    tree = se.contract_path(EQ, *SHAPES, sliced={"b": 10})[1].tree
    assert se.contract_path(EQ, *SHAPES, optimize=tree, sliced="a")[1].sliced == {"b": 10, "a": 1}
    assert se.contract_path(EQ, *[(30, 30)] * 3, optimize=tree)[1].sliced == {"b": 10}


def test_other_layouts_and_out(rng):
    a, b, c = make(rng, "np", SHAPES)
    p = pickle.loads(pickle.dumps(se.plan(EQ, a, b, c)))
    near(p(embedded(a, step=2), np.asfortranarray(b), c.tolist()), a @ b @ c, a)
    near(p(a, b, weakref.proxy(c)), a @ b @ c, a)
    out = np.ones((4, 70))
    assert p(a, b, c, out=out, alpha=2, beta=3) is out
    near(out, 2 * a @ b @ c + 3, a)
    with pytest.raises(ValueError, match="takes 3 operand"):
        p(a, b)
    with pytest.raises(ValueError, match="extent"):
        p(a, b, c[:2])


def test_sublists(rng):
    a, b = make(rng, "np", [(2, 3, 4), (4, 5)])
    p = se.plan(a.shape, [..., "i"], b.shape, ["i", ("j", 1)], [..., ("j", 1)])
    near(p(a, b), a @ b, a)
    near(p(a[0], b), a[0] @ b, a)


def test_printing_explains_every_step():
    p = se.plan(EQ, *SHAPES, dtype="float32", optimize=[(0, 1), (0, 1)])
    assert [s.batch * s.m * s.n * s.k for s in p.steps()] == [4 * 50 * 6, 4 * 6 * 70]
    lines = str(p).splitlines()
    assert "float32" in lines[0] and all(s.kernel in x for s, x in zip(p.steps(), lines[2:]))


def test_a_card_that_is_not_here_prices_a_path():
    big = [(4000, 4000)] * 3
    here, there = [se.contract_path(EQ, *big, device=d, threads=2)[1] for d in ("cpu", "h100")]
    assert there.predicted_seconds < here.predicted_seconds / 20


def test_torch_gradients_pass_through_a_plan(rng):
    a, b, c = make(rng, "torch", SHAPES)
    a.requires_grad_()
    se.plan(EQ, a, b, c, constants=[1, 2])(a).sum().backward()
    torch.testing.assert_close(a.grad, (b @ c).sum(1).expand(4, 50))
    with pytest.raises(ValueError, match="constant 0 requires a gradient"):
        se.plan(EQ, a, b, c, constants=[0])


def test_the_manual_s_examples():
    page = (Path(__file__).parents[2] / "docs" / "paths.md").read_text("utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert "assert " in code
    exec(code, {})


class TestConstants:
    @both
    @cases("limit", [None, 3])
    def test_random_networks(self, rng, lib, limit):
        for _ in range(30):
            net = random_net(rng, int(rng.integers(2, 7)), 6)
            eq = "".join(c if c in ",->" else chr(ord(c) - 0x4E00 + 97) for c in net.equation)
            operands = make(rng, lib, net.shapes)
            fixed = rng.permutation(len(operands))[: rng.integers(1, len(operands))].tolist()
            given = [x if i in fixed else tuple(x.shape) for i, x in enumerate(operands)]
            p = se.plan(eq, *given, constants=fixed, memory_limit=limit)
            got = p(*[x for i, x in enumerate(operands) if i not in fixed])
            agree(got, *expect(eq, operands))

    @both
    def test_they_are_folded_once_and_copied(self, rng, lib):
        a, b, c, v = make(rng, lib, [(30, 30)] * 3 + [(30,)])
        p = se.plan("ab,bc,cd,d->a", a, b, c, (30,), constants=[0, 1, 2])
        lone = se.plan("ab,b->a", a, v, constants=[0])
        want = expect("ab,bc,cd,d->a", [a, b, c, v]), expect("ab,b->a", [a, v])
        a[...] = 0
        assert p.info.multiplications == 30 * 30
        agree(pickle.loads(pickle.dumps(p))(v), *want[0])
        agree(lone(v), *want[1])

    def test_they_are_folded_in_the_plan_s_dtype(self, rng):
        a, v = draw(rng, (9, 9), "i1"), draw(rng, 9)
        near(se.plan("ab,bc,c", a, a, v, constants=[0, 1])(v), a @ (a @ v), v)
        near(se.plan("ab,bc,c", a, a, (9,), constants=[0, 1])(v), a @ (a @ v), v)

    @both
    @cases("dtype", ["f4", "f8", "c8", "c16", "i2"])
    @cases("shape", [(5, 4), (4,), (2, 3, 4), (5, 1)], ids=str)
    def test_they_serve_any_operand(self, rng, lib, dtype, shape):
        (a, b), x = make(rng, "np", [(4, 4), (4, 3)], "f4"), put(lib, draw(rng, shape, dtype))
        p = se.plan("...i,ij,jk->...k", (5, 4), a, b, constants=[1, 2])
        agree(p(x), *expect("...i,ij,jk->...k", [x, put(lib, a), put(lib, b)]))

    def test_arrays_and_numbers_among_torch_tensors(self, rng):
        a, v = draw(rng, (4, 4), "c16"), put("torch", draw(rng, 4, "f4"))
        got = se.plan("ab,bc,,c", a, a, 0.1, v, constants=[0, 1, 2])(v)
        near(got, 0.1 * a @ a @ host(v), put("torch", a))
        assert se.plan("a,,", v, 0.1, 2j, constants=[1, 2])(v).dtype == torch.complex64

    def test_a_wider_out_gets_its_precision(self, rng):
        a, v = make(rng, "np", [(9, 9), (9,)], "f4")
        out = se.plan("ab,bc,c", a, a, v, constants=[0, 1])(v, out=np.empty(9))
        near(out, a.astype(float) @ a @ v, out)

    def test_with_strip_exponent(self):
        a = put("np", np.eye(2) * 2e200)
        p = se.plan("ab,bc,c,a", a, a, (2,), (2,), constants=[0, 1], strip_exponent=True)
        assert p(np.ones(2), np.ones(2)) == pytest.approx((8, 400))

    @cases("constants", [[3], ["a"], [0, 1, 2]], ids=str)
    def test_bad_positions(self, rng, constants):
        with pytest.raises(ValueError, match="constant"):
            se.plan(EQ, *make(rng, "np", SHAPES), constants=constants)

    def test_they_pass_through_torch_compile(self, rng):
        a, x = make(rng, "torch", [(4, 4), (5, 4)], "f4")
        p = se.plan("ni,ij,jk->nk", x, a, a, constants=[1, 2])
        compiled = torch.compile(lambda y: p(y), fullgraph=True, dynamic=True, backend="eager")
        for y in (x, x[:3].double()):
            agree(compiled(y), *expect("ni,ij,jk->nk", [y, a, a]))
