"""Reverse mode in eager torch, on every route that a tensor can take."""

import functools
import tracemalloc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.gradients import drawn_equations, leaves, same_gradients, verify_gradients
from support.libraries import DEVICE, cases, table
from support.operands import host, lattice, letters, make
from support.oracle import near, verify

import strided_einsum as se
from strided_einsum.system import workspace

torch = pytest.importorskip("torch")

engines = cases("engine", ["auto", "compiled", "array"])
CHAIN = "ab,bc,cd,de->ae", [(3, 4), (4, 5), (5, 6), (6, 2)]


@engines
@cases("dtype", ["f8", "c16"])
@table(
    "eq, shapes",
    batched=("anb,cbn->nca", [(33, 3, 40), (35, 40, 3)]),
    diagonal=("aab,bc->ca", [(3, 3, 4), (4, 2)]),
    one_sided_sum=("axb,b->a", [(3, 4, 5), (5,)]),
    broadcast=("nab,nbc->nac", [(1, 3, 1), (4, 5, 2)]),
    network=("za,ab,zb,->z", [(4, 3), (3, 5), (4, 5), ()]),
    empty=("ab,bc->ac", [(3, 0), (0, 2)]),
)
def test_gradients(rng, eq, shapes, dtype, engine):
    call = functools.partial(se.einsum, eq, engine=engine)
    verify_gradients(rng, eq, make(rng, "torch", shapes, dtype), call)


def test_expanded_leaf(rng):
    a, b = make(rng, "torch", [(1, 5), (5, 3)])
    verify_gradients(rng, "ab,bc->ac", [a.expand(4, 5), b])


def test_second_derivative_with_one_tensor_twice(rng):
    x, m = make(rng, "torch", [4, (4, 4)])
    hessian = torch.autograd.functional.hessian(lambda v: se.einsum("a,ab,b->", v, m, v), x)
    near(hessian, host(m + m.T), x)


def test_operand_changed_before_backward(rng):
    a, b = make(rng, "torch", [(3, 4), (4, 5)])
    want = np.broadcast_to(host(b).sum(1), (3, 4))
    loss = se.einsum("ab,bc->ac", a.requires_grad_(), b).sum()
    b.mul_(2)
    try:
        loss.backward()
    except RuntimeError as error:
        assert "inplace" in str(error)
    else:
        near(a.grad, want, a)


def test_result_changed_in_place(rng):
    call = lambda a, b: se.einsum("ab,bc->ca", a, b).mul_(2).div_(2)
    verify_gradients(rng, "ab,bc->ca", make(rng, "torch", [(3, 4), (4, 5)]), call)


@cases("mode", ["no_grad", "inference_mode"])
def test_gradients_return_after(rng, mode):
    operands = [x.requires_grad_() for x in make(rng, "torch", [(7, 4), (4, 6)])]
    with getattr(torch, mode)():
        assert not verify("ab,bc->ac", *operands).requires_grad
    verify_gradients(rng, "ab,bc->ac", operands)


@cases("engine", ["auto", "compiled"])
@settings(max_examples=40 if DEVICE.type == "cpu" else 6, deadline=None, derandomize=True)
@given(drawn_equations(), st.sampled_from(["f8", "c16"]), st.data())
def test_gradcheck_on_drawn_equations(engine, problem, dtype, data):
    eq, shapes = problem
    operands = make(np.random.default_rng(0), "torch", shapes, dtype)
    for i in data.draw(st.sets(st.integers(0, len(shapes) - 1), min_size=1)):
        operands[i].requires_grad_()
    call = functools.partial(se.einsum, eq, engine=engine)
    checks = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(call, operands, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(call, operands, check_fwd_over_rev=True, **checks)


@engines
@table(
    "ours, theirs",
    alpha=(lambda e, *x, **k: se.einsum(e, *x, alpha=-2.5, **k), lambda r: -2.5 * r),
    complex_alpha=(lambda e, *x, **k: se.einsum(e, *x, alpha=2j, **k), lambda r: 2j * r),
    fortran=(lambda e, *x, **k: se.einsum(e, *x, order="F", **k), lambda r: r),
    wider=(lambda e, *x, **k: se.einsum(e, *x, dtype=torch.complex128, **k), lambda r: r + 0j),
    out=(lambda e, *x, **k: se.einsum(e, *x, out=x[0].new_empty(2, 3).T, **k), lambda r: r),
    number=(lambda e, *x, **k: se.einsum("," + e, 3, *x, **k), lambda r: 3 * r),
    plan=(lambda e, *x, **k: se.plan(e, *x, **k)(*x), lambda r: r),
    plan_of_shapes=(
        lambda e, *x, **k: se.plan(e, *CHAIN[1], shapes=True, **k)(*x),
        lambda r: r,
    ),
    sliced=(lambda e, *x, **k: se.einsum(e, *x, sliced="ac", **k), lambda r: r),
)
def test_keywords_keep_gradients(rng, ours, theirs, engine):
    eq, shapes = CHAIN
    operands = leaves(rng, shapes)
    for _ in range(2):
        same_gradients(
            ours(eq, *operands, engine=engine), theirs(torch.einsum(eq, *operands)), operands
        )


@engines
def test_beta_passes_gradient_to_what_out_held(rng, engine):
    a, b, c = operands = leaves(rng, [(3, 4), (4, 5), (3, 5)])
    got = se.einsum("ab,bc->ac", a, b, out=c * 1, alpha=2, beta=3, engine=engine)
    same_gradients(got, 2 * a @ b + 3 * c, operands)
    got = se.einsum("ab,bc->ac", a.detach(), b.detach(), out=c * 1, beta=3, engine=engine)
    same_gradients(got, (a @ b).detach() + 3 * c, [c])


def test_transpose_onto_itself(rng):
    (a,) = leaves(rng, [(4, 4)])
    x = a * 1
    same_gradients(se.einsum("ab->ba", x, out=x), a.T, [a])


def test_hooks_may_change_the_layout_of_what_is_saved(rng):
    a, b, c = operands = leaves(rng, [(4, 3), (1, 5), (5, 2)])
    views = a.T, b.expand(4, 5), c
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        got = se.einsum("ab,bc,cd->ad", *views, engine="compiled")
    same_gradients(got, views[0] @ views[1] @ c, operands)


def test_changing_one_gradient_leaves_the_others_valid(rng):
    operands = leaves(rng, [(2, 2)] * 20, "c16")
    got = se.einsum(letters([(i, (i + 1) % 20) for i in range(20)]), *operands)
    first, second, *_ = torch.autograd.grad(got.real, operands)
    product = (first * operands[0]).sum().real
    second.zero_()
    near(torch.autograd.grad(product, operands[0])[0], host(first.conj()), first)


def test_numbers_are_rounded_only_to_the_result(rng):
    a, b, c = (
        torch.ones(1, dtype=t, device=DEVICE) for t in (torch.int64, torch.double, torch.half)
    )
    assert se.einsum("i,i,->", a, b, 0.1).item() == 0.1
    assert se.einsum("i,i,->", c, b, 1e5).item() == 1e5
    assert se.einsum("i,->", c, 0.1, dtype=torch.double).item() == 0.1
    assert se.einsum("i,->", c, 0.5).dtype == torch.half


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a warm call on a GPU leaves this to the device")
def test_freed_storage_is_refused(rng):
    a, b = (x.clone() for x in leaves(rng, [(300, 300), (301, 300)]))
    view = b[1:]
    loss = se.einsum("ab,bc->ac", a, view).sum()
    b.untyped_storage().resize_(0)
    for call in [
        loss.backward,
        *[functools.partial(se.einsum, e, a, view) for e in ("ab,bc->ac", "ab,cb")],
    ]:
        with pytest.raises(RuntimeError, match="no memory"):
            call()


def test_out_that_autograd_saved_is_caught(rng):
    a, b, c = make(rng, "torch", [(3, 3)] * 3)
    loss = (a.requires_grad_() * c).sum()
    se.einsum("ab,bc->ac", b, b, out=c)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_other_functions_keep_gradients(rng):
    a, b = operands = leaves(rng, [(3, 40, 50), (50, 40, 20)])
    axes = [1, 2], [1, 0]
    same_gradients(se.tensordot(a, b, axes), torch.tensordot(a, b, axes), operands)
    same_gradients(se.transpose(a, [2, 0, 1]), a.permute(2, 0, 1), [a])
    copy = se.permute(a, [2, 0, 1])
    assert copy.is_contiguous()
    same_gradients(copy, a.permute(2, 0, 1), [a])


@cases("scale", [1, 1e-30, 0])
def test_stripped_exponent_keeps_gradients(rng, scale):
    eq, shapes = CHAIN
    operands = leaves(rng, shapes)
    operands[:2] = operands[0] * scale, operands[1] * 1e20
    mantissa, exponent = se.einsum(eq, *operands, strip_exponent=True)
    same_gradients(mantissa * 10.0**exponent, torch.einsum(eq, *operands), operands)


@engines
def test_conjugate_negative_and_real_operands(rng, engine):
    a, b, c = operands = leaves(rng, [(3, 4), (4, 5), (5, 2)], "c16")
    views = a.conj(), b.conj().imag, c
    assert views[1].is_neg()
    got = se.einsum("ab,bc,cd->ad", *views, engine=engine)
    same_gradients(got.conj(), (views[0] @ (views[1] + 0j) @ c).conj(), operands)


@engines
@cases("dtype", ["float16", "bfloat16", "float32"])
def test_gradients_have_the_operands_dtype(rng, dtype, engine):
    eq, shapes = CHAIN
    exact = leaves(rng, shapes)
    operands = [x.detach().to(getattr(torch, dtype)).requires_grad_() for x in exact]
    se.einsum(eq, *operands, engine=engine).sum().backward()
    torch.einsum(eq, *exact).sum().backward()
    for x, y in zip(operands, exact):
        near(x.grad, host(y.grad), x, rtol=8 * torch.finfo(x.dtype).eps)


@cases("dtype", ["f8", "c16"])
@cases("step", [1, 3, 100])
def test_network_with_some_operands_wanted(rng, step, dtype):
    terms = lattice(4, 4)
    operands = make(rng, "torch", [(3,) * len(term) for term in terms], dtype)
    wanted = [x.requires_grad_() for x in operands[::step]]
    eq = letters(terms, [0, 9])
    same_gradients(
        se.einsum(eq, *operands, engine="compiled"),
        se.einsum(eq, *operands, engine="array"),
        wanted,
    )


def test_large_intermediates_that_are_computed_again(rng):
    operands = leaves(rng, [(1 << 14, 4), *[(4, 4)] * 5])
    path = [(0, 1), (0, 4), (0, 3), (0, 2), (0, 1)]
    got = se.einsum("za,ab,bc,cd,de,ef->zf", *operands, optimize=path)
    same_gradients(got, functools.reduce(torch.matmul, operands), operands)


def test_only_the_gradient_asked_for(rng):
    a, b, c = leaves(rng, [(300, 300)] * 3)
    got = se.einsum("ab,bc,cd->ad", a, b, c)
    same_gradients(got, a @ b @ c, [b])
    got.sum().backward(inputs=[c])
    assert a.grad is None and b.grad is None
    near(c.grad, host((a @ b).sum(0)[:, None].expand(300, 300)), c)


def test_calls_in_flight_keep_their_own_tapes(rng):
    eq, shapes = CHAIN
    batches = [leaves(rng, shapes) for _ in range(3)]
    results = [se.einsum(eq, *operands, engine="compiled") for operands in batches]
    for got, operands in [*zip(results, batches)] * 2:
        same_gradients(got, torch.einsum(eq, *operands), operands)


def test_sole_wanted_operand_is_not_kept(rng):
    a, b = make(rng, "torch", [(3, 4), (4, 5)])
    x = a.requires_grad_() * 2
    got, alive = se.einsum("ab,bc->ac", x, b, engine="compiled"), weakref.ref(x)
    del x
    assert alive() is None
    same_gradients(got, 2 * a @ b, [a])


def test_repeated_call_notices_every_change(rng):
    a, b = make(rng, "torch", [(4, 4), (4, 4)], "c16")
    variants = [(a, a), (a, b), (a, b.T), (a, b.conj()), (a, b.real), (a, b[:, :2]), (b, b)]
    for operands in variants * 2:
        assert not verify("ab,bc->ac", *operands, engine="compiled").requires_grad
    a.requires_grad_()
    same_gradients(se.einsum("ab,bc->ac", a, a, engine="compiled"), a @ a, [a])


@cases("reentrant", [False, True])
def test_checkpoint(rng, reentrant):
    from torch.utils.checkpoint import checkpoint

    eq, shapes = CHAIN
    operands = leaves(rng, shapes)
    call = functools.partial(se.einsum, eq, engine="compiled")
    checkpoint(call, *operands, use_reentrant=reentrant).sum().backward()
    for x, want in zip(operands, torch.autograd.grad(torch.einsum(eq, *operands).sum(), operands)):
        near(x.grad, host(want), x)


@cases("dtype", ["f8", "c16"])
@cases("limit", [60, "6KB"])
def test_gradients_under_a_memory_limit(rng, limit, dtype):
    eq, shapes = "ab,bcz,cd,deez,ea->az", [(11, 12), (12, 13, 3), (13, 9), (9, 10, 10, 3), (10, 11)]
    operands = leaves(rng, shapes, dtype)
    call = functools.partial(se.einsum, eq, memory_limit=limit, engine="compiled")
    same_gradients(call(*operands), torch.einsum(eq, *operands), operands)


def test_second_derivatives_of_slices(rng):
    eq, shapes = CHAIN
    call = functools.partial(se.einsum, eq, sliced="ec", engine="compiled")
    assert torch.autograd.gradgradcheck(call, leaves(rng, shapes), fast_mode=True)


def test_chain_whose_backward_pass_runs_in_stages(rng):
    operands = leaves(rng, [(200, 200)] * 16)
    eq = letters([(i, i + 1) for i in range(16)], [16, 0])
    path = [(0, 1), *[(0, i) for i in range(14, 0, -1)]]
    for _ in range(2):
        got = se.einsum(eq, *operands, optimize=path, order="C")
        assert got.is_contiguous()
        same_gradients(got, functools.reduce(torch.matmul, operands).T, operands)
    want = torch.autograd.grad(functools.reduce(torch.matmul, operands).sum(), operands)
    for gradient, right in zip(torch.autograd.grad(got.sum(), operands), want):  # frees the tape
        near(gradient, host(right), right)


def test_backward_pass_keeps_to_a_limit_in_bytes(rng):
    """The forward pass fits unsliced, but its intermediates together take 40 MB."""
    operands = leaves(rng, [(1 << 14, 32), *[(32, 32)] * 10, (32,)])
    eq = letters([(99, 0), *[(i, i + 1) for i in range(10)], (10,)], [99])
    path = [(0, 1), *[(0, i) for i in range(10, 0, -1)]]
    call = lambda: se.einsum(eq, *operands, optimize=path, memory_limit="12MB")
    same_gradients(call(), functools.reduce(torch.matmul, operands), operands)

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        loss = call().sum()
    assert len(saved) == len(operands)
    if DEVICE.type == "cpu":
        call().sum().backward()  # compiles the pass
        workspace.release()
        tracemalloc.start()  # it sees the workspace, which NumPy allocates
        loss.backward()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert 1e6 < peak < 12e6 + (4 << 20)  # the workspace is aligned to a huge page


def test_large_operand_with_a_label_of_its_own(rng):
    """Its gradient is a broadcast of an intermediate that is large enough to be fused."""
    operands = leaves(rng, [(200, 64, 17, 3), (64, 17)])
    eq = "dabc,ab->d"
    same_gradients(se.einsum(eq, *operands), torch.einsum(eq, *operands), operands)


@cases("seed", range(50 if DEVICE.type == "cpu" else 10))
def test_drawn_networks_large_enough_to_be_fused(seed):
    rng = np.random.default_rng(seed)
    while True:
        sizes = rng.choice([1, 2, 3, 5, 16, 17, 64, 200, 3000], 7).tolist()
        terms = [rng.permutation(7)[: rng.integers(5)].tolist() for _ in range(rng.integers(2, 8))]
        used = sorted({c for term in terms for c in term})
        eq = letters(terms, [c for c in used if rng.random() < 0.25])
        shapes = [[sizes[c] for c in term] for term in terms]
        path, info = se.contract_path(eq, *shapes, shapes=True, optimize="greedy")
        largest = max(info.largest_intermediate, *map(np.prod, shapes))
        if 3e4 < largest < 1e6 and info.opt_cost < 1e8:
            break
    operands = make(rng, "torch", shapes, rng.choice(["f8", "c16"]))
    wanted = [x.requires_grad_() for i, x in enumerate(operands) if not i or rng.random() < 0.7]
    got, want = (se.einsum(eq, *operands, optimize=path, engine=e) for e in ("compiled", "array"))
    same_gradients(got, want, wanted)


@pytest.mark.parametrize("side", [6, 100])
def test_a_cotangent_may_be_zeros_without_memory(side):
    operands = [torch.randn(side, side, device=DEVICE, requires_grad=True) for _ in range(3)]
    for _ in range(3):
        total = se.einsum("ij,jk,kl->il", *operands, engine="compiled").sgn().sum()
        assert not any([x.any() for x in torch.autograd.grad(total, operands)])
