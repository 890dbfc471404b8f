"""Large plain products on the library's BLAS, as if that had a matrix unit."""

import numpy as np
import pytest
from support.libraries import both
from support.operands import make
from threadpoolctl import threadpool_limits

import strided_einsum as se
from strided_einsum.backends import blas


@pytest.fixture(autouse=True)
def faster_blas(monkeypatch):
    monkeypatch.setattr(blas, "gain", lambda library: 2.0)
    se.release_memory()
    yield
    se.release_memory()


def on_blas(equation, *operands, **options):
    return {"matmul" in x.kernel for x in se.plan(equation, *operands, **options).steps()} == {True}


@both
@pytest.mark.parametrize(
    "equation, shapes, suits",
    [
        ("abk,kn->abn", [(10, 40, 300), (300, 310)], True),
        ("ij,kj,kl->il", [(330, 340), (350, 340), (350, 360)], True),
        ("akb,kn->anb", [(10, 300, 40), (300, 310)], False),
        ("ik,kj->ij", [(2000, 16), (16, 1000)], False),
        ("ik,kj->ij", [(130, 130), (130, 130)], False),
    ],
)
def test_only_large_products_without_copies_go_to_it(rng, lib, equation, shapes, suits):
    operands = make(rng, lib, shapes)
    assert on_blas(equation, *operands) == suits
    results = [np.asarray(se.einsum(equation, *operands)) for _ in range(4)]
    assert len({x.tobytes() for x in results}) == 1
    want = np.einsum(equation, *map(np.asarray, operands), optimize=True)
    np.testing.assert_allclose(results[0], want, atol=1e-9 * abs(want).max())


@pytest.mark.parametrize(
    "options",
    [dict(threads=99), dict(memory_limit="1GB"), dict(engine="compiled")],
)
def test_options_that_it_cannot_keep_stay_on_our_kernels(options):
    assert not on_blas("ik,kj->ij", (400, 400), (400, 400), **options)


def test_torch_a_cap_on_threads_and_a_fork_keep_off_torch_s_threads(monkeypatch):
    import torch

    a = torch.ones(20, 20, 400)
    with torch.no_grad():
        result = se.einsum("abj,cdj->abcd", a, a + 1)
    result += torch.ones(20, requires_grad=True)
    assert (result == 801).all()

    monkeypatch.setattr(blas.Interpreted, "__call__", None)
    with threadpool_limits(1, user_api="blas"):
        assert torch.get_num_threads() == 1 or (se.einsum("abj,cdj->abcd", a, a + 1) == 800).all()
    monkeypatch.setattr(blas, "_is_fork", lambda process: True)
    assert torch.get_num_threads() == 1 or (se.einsum("abj,cdj->abcd", a, a + 1) == 800).all()


def test_an_out_is_written_in_place(monkeypatch):
    monkeypatch.setattr(blas.Interpreted, "__call__", None)
    a = np.ones((400, 400))
    assert (se.einsum("ik,kj->ij", a, a + 1, out=np.empty_like(a)) == 800).all()
