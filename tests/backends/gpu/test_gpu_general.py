"""The kernel whose loop nest comes in its arguments, and what stands in when kernels fail."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from on_gpu import GPU, INTERPRETED, plan_for, tensor, tensors
from support.libraries import DEVICE, cases
from support.oracle import agree, expect

import strided_einsum as se
from strided_einsum.backends.gpu import fallback, general, loaded
from strided_einsum.backends.gpu.errors import KernelError

CALLS = [
    ("ab,bc->ac", dict(a=70, b=37, c=67)),
    ("ba,cb->ca", dict(a=70, b=19, c=5)),
    ("zab,zcb->azc", dict(z=3, a=9, b=5, c=40)),
    ("iajb,kcjb->iakc", dict(i=3, a=7, j=2, b=9, k=5, c=3)),
    ("lar,rbs,cdab->lcds", dict(l=9, r=7, s=11, a=2, b=2, c=2, d=2)),
    ("zui,zj,ijk->zuk", dict(z=5, u=9, i=3, j=5, k=5)),
    ("ab,ab->a", dict(a=3, b=300)),
    ("ab,ab->", dict(a=70, b=71)),
    ("ka,kb->ab", dict(k=700, a=9, b=5)),
    ("abc,c,d->dba", dict(a=5, b=7, c=3, d=9)),
    ("aab,bce->ca", dict(a=5, b=7, c=6, e=3)),
]


@pytest.fixture(autouse=True)
def on_the_gpu_backend(monkeypatch):
    plan_for(monkeypatch, GPU)
    monkeypatch.setattr(general, "_SHORT_SECONDS", 1.0)
    general._launchers.cache_clear()
    se.release_memory()
    yield
    general._launchers.cache_clear()
    se.release_memory()


def kernels_of(equation, operands, **options):
    return {step.kernel.split()[0] for step in se.plan(equation, *operands, **options).steps()}


@cases("dtype", ["float32", "complex128", "int32"] + ["float64", "complex64"] * (not INTERPRETED))
@cases("equation, sizes", CALLS, ids=[equation for equation, _ in CALLS])
def test_torch_values(rng, equation, sizes, dtype):
    operands = tensors(rng, equation, sizes, dtype)
    assert kernels_of(equation, operands) == {"general"}
    agree(se.einsum(equation, *operands), *expect(equation, operands))


@cases("equation, sizes", CALLS[:1] + CALLS[7:9])
def test_torch_conjugates_and_accumulation(rng, equation, sizes):
    a, b = tensors(rng, equation, sizes, "complex128")
    out = torch.einsum(equation, a, b).contiguous()
    want = (2 - 1j) * out + torch.einsum(equation, a.conj(), b)
    assert torch.allclose(se.einsum(equation, a, b, conj=[0], out=out, beta=2 - 1j), want)


@pytest.mark.skipif(INTERPRETED, reason="needs a card")
@cases("dtype", ["float16", "float32", "float64", "complex64", "complex128"])
def test_torch_drawn_ragged_extents(rng, dtype):
    for equation, sizes in CALLS * 6:
        grown = {
            c: int(n * rng.uniform(0.3, 9 if len(sizes) < 5 else 3)) + 1 for c, n in sizes.items()
        }
        operands = [
            x.permute(*range(x.ndim)[::-1]).contiguous().permute(*range(x.ndim)[::-1])
            if rng.random() < 0.3
            else x
            for x in tensors(rng, equation, grown, dtype)
        ]
        agree(se.einsum(equation, *operands), *expect(equation, operands))


def test_torch_runs_where_triton_cannot(rng, monkeypatch):
    monkeypatch.setattr(fallback, "_why_not_triton", lambda device: "Triton is on holiday")
    a = tensor(rng, (40, 40))
    with pytest.warns(RuntimeWarning, match="on holiday") as caught:
        for equation in ("ab,bc->ac", "ab,bc->ca"):
            assert torch.allclose(se.einsum(equation, a, a), torch.einsum(equation, a, a))
    assert len(caught) == 1


def test_torch_plans_again_without_a_tile_that_does_not_fit(rng, monkeypatch):
    refused, load = [], loaded.binaries

    def binaries(variants, device):
        for spec in [x.spec for x in variants if x.kernel == "gemm"]:
            blocks = spec.block_m, spec.block_n + spec.extra_n, spec.block_k
            if refused[:1] in ([], [blocks]):
                refused.append(blocks)
                raise KernelError("too large", blocks)
        return load(variants, device)

    monkeypatch.setattr(loaded, "binaries", binaries)
    a = tensor(rng, (64, 64))
    assert torch.allclose(se.einsum("ab,bc->ac", a, a, gemm="triton"), a @ a)
    assert len(refused) == 1


def test_torch_an_untried_card_catches_a_broken_kernel(rng, monkeypatch, tmp_path):
    start, load = fallback.Guarded.__init__, general.binaries

    def untried(guarded, *arguments):
        start(guarded, *arguments)
        guarded.is_tried = False

    def broken(variants, device):
        def without_the_last_tile(launch):
            return lambda programs, *rest: launch(programs - 1, *rest)

        found = load(variants, device)
        return {v: x._replace(launch=without_the_last_tile(x.launch)) for v, x in found.items()}

    monkeypatch.setattr("strided_einsum.backends.gpu.trial.cache_folder", lambda: tmp_path)
    monkeypatch.setattr("strided_einsum.backends.gpu.trial._PASSED", defaultdict(set))
    monkeypatch.setattr(fallback.Guarded, "__init__", untried)
    a = tensor(rng, (70, 70))
    assert torch.allclose(se.einsum("ab,bc->ac", a, a), a @ a)
    assert [path.suffix for path in tmp_path.glob("*/*")] == [".right"]

    monkeypatch.setattr(general, "binaries", broken)
    a = a.to(DEVICE, torch.float32)
    with pytest.warns(RuntimeWarning, match="differs from torch's"):
        got = se.einsum("ab,bc->ac", a, a)
    assert np.allclose(got.cpu(), (a @ a).cpu(), atol=1e-4)
    assert len(list(tmp_path.glob("*/*.wrong"))) == 1
