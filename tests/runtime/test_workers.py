"""Slices and trials spread over joblib's workers, a Dask cluster and devices."""

import itertools
import os

import joblib
import numpy as np
import psutil
import pytest
from joblib.externals.loky import get_reusable_executor, reusable_executor
from support.libraries import DEVICE, cases
from support.operands import host, make, put
from support.oracle import near

import strided_einsum as se
from strided_einsum.instances import generate
from strided_einsum.runtime import cluster, slice_loop, spread

LATTICE = generate("lattice:rows=5,cols=5,bond=3")


@pytest.fixture
def lattice():
    operands = [np.asfortranarray(x) for x in LATTICE.operands()]
    return se.plan(LATTICE.equation, *operands, slices=200, threads=1), operands


@pytest.fixture
def client():
    distributed = pytest.importorskip("distributed")
    options = dict(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with distributed.LocalCluster(**options) as local, distributed.Client(local) as client:
        yield client


@cases("backend", ["threading", "loky", "multiprocessing"])
def test_workers_do_not_change_a_sum(lattice, backend):
    p, operands = lattice
    with joblib.parallel_config(backend=backend, n_jobs=2):
        first, second = p(*operands), p(*operands)
    assert first == second
    near(first, se.einsum(LATTICE.equation, *operands), operands[0])


def test_torch_operations_run_in_forked_workers(rng):
    a, b = make(rng, "torch", [(400, 4), (4, 400)])
    want = a.cpu() @ b.cpu() + 0  # starts torch's threads, which a forked child lacks
    with joblib.parallel_config(backend="multiprocessing", n_jobs=2):
        got = se.einsum("ab,bc", a.cpu(), b.cpu(), sliced="b", engine="array")
    near(got.to(DEVICE), host(want), a)


def test_a_loky_pool_that_cotengra_has_made_is_replaced(lattice):
    get_reusable_executor().shutdown()
    assert get_reusable_executor(max_workers=2).submit(abs, -1).result() == 1
    p, operands = lattice
    with joblib.parallel_config(backend="loky", n_jobs=2):
        got = p(*operands)
    near(got, p(*operands), operands[0])


def test_workers_fill_blocks_of_out(rng):
    a, b = make(rng, "np", [(300, 20), (20, 300)])
    out = np.ones((300, 300))
    with joblib.parallel_config(backend="threading", n_jobs=3):
        se.einsum("ab,bc->ac", a, b, sliced={"a": 70, "b": 8}, out=out, beta=2)
        value, exponent = se.einsum("ab,bc", a * 1e200, b * 1e200, slices=5, strip_exponent=True)
    near(out, a @ b + 2, a)
    near(value * 10 ** (exponent - 400), a @ b, a)


def count_arrivals():
    """On a worker: count how often a cargo arrives."""
    spread.arrivals, build = 0, spread.Shipment.__init__

    def counting(self, *args):
        spread.arrivals += 1
        build(self, *args)

    spread.Shipment.__init__ = counting


def test_dask_gets_the_inputs_once_and_runs_trials_too(lattice, client):
    p, operands = lattice
    client.run(count_arrivals)
    search = dict(effort=0.3, threads=1)
    with joblib.parallel_config(backend="dask"):
        got = p(*operands)
        path = se.contract_path(LATTICE.equation, *LATTICE.shapes, **search)[0]
    near(got, p(*operands), operands[0])
    assert max(client.run(lambda: spread.arrivals).values()) == 1
    assert not client.list_datasets() and not any(client.run(lambda: cluster._fetched).values())
    assert path == se.contract_path(LATTICE.equation, *LATTICE.shapes, **search)[0]


def test_dask_runs_the_slices_of_a_circuit_on_torch_s_device(client):
    circuit = generate("circuit:rows=3,cols=4,depth=8")
    arrays = circuit.operands(dtype="complex128")
    gates = [put("torch", x) for x in arrays]
    p = se.plan(circuit.equation, *gates, slices=16)
    with joblib.parallel_config(backend="dask"):
        got = p(*gates)
    assert got.device == gates[0].device
    near(got, se.einsum(circuit.equation, *arrays), gates[0])


def kill_midway(monkeypatch, doomed):
    batches = itertools.count()

    def killing(*args, add=slice_loop._Sums.add):
        if next(batches) == 3:
            while doomed:
                psutil.Process(doomed.pop()).kill()
        add(*args)

    monkeypatch.setattr(slice_loop._Sums, "add", killing)


@cases("victims", [1, 2])
def test_dask_workers_killed_midway(lattice, client, monkeypatch, victims):
    p, operands = lattice
    with joblib.parallel_config(backend="dask"):
        want = p(*operands)
        doomed = list(client.run(os.getpid).values())[:victims]
        kill_midway(monkeypatch, doomed)
        assert p(*operands) == want and not doomed


def test_a_pool_s_process_killed_midway(lattice, monkeypatch):
    p, operands = lattice
    monkeypatch.setattr(reusable_executor, "_executor", None)  # another test's library may hold it
    with joblib.parallel_config(backend="loky", n_jobs=2):
        want = p(*operands)
        doomed = joblib.Parallel()([joblib.delayed(os.getpid)()])
        assert doomed != [os.getpid()]
        kill_midway(monkeypatch, doomed)
        assert p(*operands) == want and not doomed


def test_torch_devices_share_slices(rng):
    a, b, c = make(rng, "torch", [(40, 30), (30, 50), (50, 20)])
    p = se.plan("ab,bc,cd->ad", a, b, c, devices=[DEVICE] * 3)
    assert p.info.slices >= 3
    near(p(a, b, c), host(a @ b @ c), a)
    with pytest.raises(TypeError, match="torch tensors"):
        se.einsum("a,a", np.ones(3), np.ones(3), devices=["cpu"])


@pytest.mark.parametrize("backend", ["loky", "multiprocessing"])
def test_workers_see_views_of_a_mapped_file_as_they_are(tmp_path, rng, backend):
    x = rng.random((60, 60))
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="c")
    mapped[0] = 5  # which the file does not hold
    with joblib.parallel_config(backend=backend, n_jobs=2):
        for view in (mapped, mapped.T, mapped[::-1], mapped[1::2].T[:, :20].T):
            np.testing.assert_allclose(se.einsum("ij,jk", view, x, slices=4), view @ x)


def test_workers_move_slices_of_half_precision():
    a = np.arange(24, dtype="f2").reshape(4, 6)
    with joblib.parallel_config(backend="threading", n_jobs=2):
        assert np.array_equal(se.einsum("ij->ji", a, sliced={"i": 2}, order="C"), a.T)
