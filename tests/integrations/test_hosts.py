"""Other libraries, run for real on the engine."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import opt_einsum
import pytest
from support.libraries import both, cases, torch
from support.operands import draw, host, make
from support.oracle import agree, expect, near

import strided_einsum as se
from strided_einsum.frontend.cache import FORMS

BACKEND = "strided_einsum"
NETWORK = "abx,bcx,cdd,dey->yea", [(3, 4, 2), (4, 5, 2), (5, 6, 6), (6, 7, 3)]


def uses_engine(action):
    """Whether `action` plans any call of ours, and its result."""
    se.release_memory()
    result = action()
    return bool(FORMS), result


def on_engine(action):
    used, result = uses_engine(action)
    assert used
    return result


@both
def test_opt_einsum(rng, lib):
    eq, shapes = NETWORK
    operands = make(rng, lib, shapes)
    want = expect(eq, operands)
    agree(on_engine(lambda: opt_einsum.contract(eq, *operands, backend=BACKEND)), *want)
    expression = opt_einsum.contract_expression(eq, *operands[:2], *shapes[2:], constants=[0, 1])
    agree(on_engine(lambda: expression(*operands[2:], backend=BACKEND)), *want)


@both
@cases("strip", [False, True])
@cases("sliced", ["", "c", "ye"])
def test_cotengra(rng, lib, sliced, strip):
    cotengra = pytest.importorskip("cotengra")
    eq, shapes = NETWORK
    operands = make(rng, lib, shapes)
    tree = cotengra.einsum_tree(eq, *shapes, canonicalize=False)
    for label in sliced:
        tree.remove_ind_(label)
    for how in [{"backend": BACKEND}, {"implementation": (se.einsum, se.tensordot)}]:
        got = on_engine(lambda how=how: tree.contract(operands, strip_exponent=strip, **how))
        near(got[0] * 10 ** got[1] if strip else got, expect(eq, operands)[0], operands[0])


def test_torch_gradients_through_a_host(rng):
    eq, shapes = NETWORK
    operands = [x.requires_grad_() for x in make(rng, "torch", shapes)]
    results = opt_einsum.contract(eq, *operands, backend=BACKEND), torch.einsum(eq, *operands)
    for got, want in zip(*[torch.autograd.grad(y.square().sum(), operands) for y in results]):
        near(got, host(want), want)


def test_helper_names_stay_out_of_the_public_ones():
    assert not {"max", "abs"} & {*se.__all__, *dir(se)}
    with pytest.raises(AttributeError, match="nonesuch"):
        se.nonesuch  # noqa: B018


def test_xarray(rng):
    xarray = pytest.importorskip("xarray")
    a = xarray.DataArray(draw(rng, (30, 4, 5)), dims=["time", "x", "y"])
    b = xarray.DataArray(draw(rng, (5, 4, 20)), dims=["y", "x", "z"])
    for dim in ["x", ["x", "y"], ...]:
        got = on_engine(lambda dim=dim: xarray.dot(a, b, dim=dim, backend=BACKEND))
        xarray.testing.assert_allclose(got, xarray.dot(a, b, dim=dim))


@cases("routed", [False, True])
def test_quimb_dmrg(routed):
    qtn = pytest.importorskip("quimb.tensor")
    hamiltonian = qtn.MPO_ham_heis(8)
    exact = np.linalg.eigvalsh(hamiltonian.to_dense())[0]
    start = qtn.MPS_rand_state(8, 4, seed=0)
    with se.route_quimb() if routed else qtn.contract_backend(BACKEND):
        dmrg = qtn.DMRG2(hamiltonian, bond_dims=16, p0=start)
        dmrg.opts["local_eig_ham_dense"] = not routed
        on_engine(lambda: dmrg.solve(tol=1e-8))
    assert dmrg.energy == pytest.approx(exact, abs=1e-6)
    assert qtn.get_contract_backend() is qtn.get_tensor_linop_backend() is None


def test_quimb_circuit():
    qtn = pytest.importorskip("quimb.tensor")
    circuit = lambda: qtn.circ_ansatz_1D_brickwork(6, 4, seed=0)
    want = circuit().to_dense()[0b010011, 0]
    with qtn.contract_backend(BACKEND):
        assert on_engine(lambda: circuit().amplitude("010011")) == pytest.approx(want)
        assert len(list(circuit().sample(2, seed=0))) == 2
    with se.route_quimb():
        assert circuit().amplitude("010011") == pytest.approx(want)


@cases("output", ["ad", "abd"])
def test_quimb_routing_takes_large_pairs(rng, output):
    qtn = pytest.importorskip("quimb.tensor")
    for side, taken in [(8, False), (64, True)]:
        a, b = make(rng, "np", [(side, side, side), (side, side, 3)])
        network = qtn.Tensor(a, tuple("abc")) & qtn.Tensor(b, tuple("cbd"))
        with se.route_quimb():
            used, got = uses_engine(partial(network.contract, output_inds=tuple(output)))
        assert used == taken
        agree(got.data, *expect(f"abc,cbd->{output}", [a, b]))


@cases("fermionic", [False, True])
def test_quimb_keeps_block_sparse_arrays(fermionic):
    symmray = pytest.importorskip("symmray")
    pytest.importorskip("quimb")
    make_state = symmray.PEPS_fermionic_rand if fermionic else symmray.PEPS_abelian_rand
    state = make_state("Z2", 2, 3, bond_dim=4, seed=0)
    norms = lambda: [state.make_norm().contract(), state.make_norm().contract_boundary(max_bond=64)]
    want = norms()
    with se.route_quimb():
        assert norms() == pytest.approx(want)


def test_quimb_keeps_lazy_arrays(rng):
    qtn, da = pytest.importorskip("quimb.tensor"), pytest.importorskip("dask.array")
    a, b = make(rng, "np", [(4, 5), (5, 6)])
    network = qtn.Tensor(da.from_array(a), "ab") & qtn.Tensor(da.from_array(b), "bc")
    with se.route_quimb():
        got = network.contract(output_inds="ca").data
        product = network.aslinearoperator("a", "c")._matvec(np.ones(6))
    near(got.compute(), (a @ b).T, a)
    near(product.compute(), (a @ b).sum(1), a)


def test_pyscf_keeps_other_arrays(rng, tmp_path):
    lib, da = pytest.importorskip("pyscf.lib"), pytest.importorskip("dask.array")
    a, b = make(rng, "np", [(60, 50), (50, 70)])
    with se.route_pyscf(), lib.H5TmpFile(str(tmp_path / "a.h5")) as file:
        file["a"] = a
        near(on_engine(lambda: lib.einsum("ab,bc->ac", file["a"], b)), a @ b, a)
        near(on_engine(lambda: lib.einsum("ab,bc->ac", lib.tag_array(a, tag=1), b)), a @ b, a)
        near(lib.einsum("ab,bc->ac", da.from_array(a), b).compute(), a @ b, a)
        near(lib.einsum("ab,bc->ac", np.ma.array(a), b), a @ b, a)


@cases("method", ["CCSD", "UCCSD", "GCCSD"])
def test_pyscf(method):
    pytest.importorskip("pyscf")
    from pyscf import cc, gto, lib

    water = gto.M(atom="O 0 0 0; H 0 0.76 0.59; H 0 -0.76 0.59", basis="sto-3g", verbose=0)
    with lib.with_omp_threads(1):
        field = water.RHF().run()
        field = {"UCCSD": field.to_uhf, "GCCSD": field.to_ghf}.get(method, lambda: field)()
        energy = lambda: getattr(cc, method)(field).run().e_corr
        with se.route_pyscf():
            got = on_engine(energy)
        assert uses_engine(energy) == (False, pytest.approx(got, abs=1e-9))


def test_pyscf_accumulates_and_keeps_views(rng):
    lib = pytest.importorskip("pyscf.lib")
    a, b, c = make(rng, "np", [(60, 50), (50, 70), (70, 60)])
    want = 2 * a @ b + 3 * c.T
    with se.route_pyscf():
        on_engine(lambda: lib.contract("ab,bc->ac", a, b, alpha=2, beta=3, out=c.T))
        assert np.shares_memory(lib.einsum("ab->ba", a), a)
    near(c.T, want, a)


def test_dask(rng):
    da = pytest.importorskip("dask.array")
    a, b = make(rng, "np", [(6, 8, 4), (8, 4, 5)])
    x, y = da.from_array(a, chunks=3), da.from_array(b, chunks=3)
    want = expect("abc,bcd->ad", [a, b])
    masked = da.ma.masked_less(y, 0)
    want_masked = da.tensordot(x, masked).compute()
    actions = [da.einsum("abc,bcd->ad", x, y).compute, da.tensordot(x, y).compute]
    routing = se.route_dask()
    for action in actions:
        agree(on_engine(action), *want)
    agree(da.einsum("abc,bcd->ad", x, y).compute(), *want)
    assert np.ma.allclose(da.tensordot(x, masked).compute(), want_masked)
    da.einsum("abc,bcd->ad", x, masked).compute()
    routing.close()
    assert not any(uses_engine(action)[0] for action in actions)


def test_torch_einsum_is_routed(rng):
    einsum = torch.einsum  # bound before routing, as `from torch import einsum` does
    a, b = make(rng, "torch", [(3, 4), (4, 5)])
    want = expect("ab,bc->ca", [a, b])
    calls = [
        lambda: einsum("ab,bc->ca", a, b),
        lambda: einsum("ab,bc->ca", [a, b]),
    ]
    with se.route_torch(engine="compiled"):
        for call in calls:
            agree(on_engine(call), *want)
        agree(einsum(a, [0, 1], b, [1, 2], [2, 0]), *want)
        einsum("ab,bc->", a.requires_grad_(), b).backward()
    near(a.grad, host(b.sum(1).expand(3, 4)), a)
    assert not any(uses_engine(call)[0] for call in calls)


def test_torch_routing_under_compile(rng):
    a, b = make(rng, "torch", [(3, 4), (4, 5)])
    call = torch.compile(
        lambda: torch.einsum("ab,bc->ca", a, b), backend="aot_eager", fullgraph=True
    )
    with se.route_torch(engine="compiled"):
        agree(call(), *expect("ab,bc->ca", [a, b]))
    torch.compiler.reset()


def test_torch_routing_reaches_one_thread_and_ends_in_any_order(rng):
    a, code = make(rng, "torch", [(3, 3)])[0], torch.einsum.__code__
    is_routed = lambda: uses_engine(lambda: torch.einsum("ab,bc,cd", a, a, a))[0]
    first, second = se.route_torch(), se.route_torch()
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(is_routed).result()
    first.close()
    assert is_routed()
    second.close()
    assert not is_routed() and torch.einsum.__code__ is code


FORGOTTEN = """
import functools, torch, strided_einsum as se
from strided_einsum.frontend.cache import FORMS
torch.einsum = (lambda f: functools.wraps(f)(lambda *x: f(*x)))(torch.einsum)
se.route_torch()
print(torch.einsum("a,a,a", *torch.ones(3, 5)).item(), len(FORMS))
"""


def test_torch_routing_that_is_never_closed_reaches_a_wrapped_einsum():
    done = subprocess.run([sys.executable, "-c", FORGOTTEN], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["5.0", "1"], "")


def test_torch_routing_keeps_errors_and_traces(rng):
    a = make(rng, "torch", [(4, 4)])[0]
    cube = lambda a, b=None: torch.einsum("ab,bc,cd", a, a, a if b is None else b)
    with se.route_torch():
        with pytest.raises(RuntimeError, match="3"):
            cube(a, a[:3])
        assert "aten::einsum" in str(torch.jit.trace(cube, a).graph)


@pytest.mark.filterwarnings("error::UserWarning")
def test_torch_routing_in_a_frame_that_is_not_compiled(rng):
    def square(a):
        for _ in range(2):
            torch._dynamo.graph_break()
            result = torch.einsum("ab,bc->ac", a, a)
        return result

    with se.route_torch():
        for a in make(rng, "torch", [(4, 4), (200, 200)]):
            near(torch.compile(square, backend="aot_eager")(a), host(a @ a), a)
    torch.compiler.reset()


def test_torch_routing_under_a_mode(rng):
    a = make(rng, "torch", [(3, 3)])[0]
    with se.route_torch(), torch.device("cpu"):
        near(on_engine(lambda: torch.einsum("ab,bc,cd", a, a, a)), host(a @ a @ a), a)


@cases("reentrant", [False, True])
def test_torch_routing_reaches_a_checkpoint(rng, reentrant):
    from torch.utils.checkpoint import checkpoint

    a = make(rng, "torch", [(90, 90)])[0].requires_grad_()
    loss = lambda a: torch.einsum("ab,bc,cd,da", a, a, a, a)
    with se.route_torch():
        checkpoint(loss, a, use_reentrant=reentrant).backward()
    near(a.grad, host(4 * (a @ a @ a).T), a)


def test_torch_bad_option_is_refused_at_once():
    with pytest.raises(TypeError, match="thread"):
        se.route_torch(thread=1)


@cases("wanted", [["a"], ["c", "a"]])
def test_pgmpy(wanted):
    models = pytest.importorskip("pgmpy.models")
    from pgmpy.inference import VariableElimination

    model = models.DiscreteBayesianNetwork([("a", "b"), ("b", "c"), ("a", "d"), ("c", "d")])
    model.get_random_cpds(n_states=3, inplace=True, seed=0)
    query = partial(VariableElimination(model).query, wanted, {"d": 1}, show_progress=False)
    want = query()
    with se.route_pgmpy():
        assert on_engine(query) == want
    assert uses_engine(query) == (False, want)
