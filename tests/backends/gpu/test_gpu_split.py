"""The GEMM on float16 parts is at least as exact as torch's float32, on any values."""

import pytest
import torch
from on_gpu import GPU, INTERPRETED, plan_for
from support.libraries import DEVICE, cases

import strided_einsum as se
from strided_einsum.backends.gpu import fallback, general, matrices, split
from strided_einsum.model.gpu.hardware import GPUS

pytestmark = [
    pytest.mark.skipif(not (INTERPRETED or GPU.hopper), reason="only Hopper uses it"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
Z, M, K, N = (1, 130, 280, 40) if INTERPRETED else (2, 1030, 2100, 700)
KINDS = "normal positive wide spread sparse infinite subnormal".split()
singles = cases("dtype", [torch.float32, torch.complex64], ids=str)


def drawn(kind, shape, dtype):
    x = torch.randn(shape, dtype=dtype, device=DEVICE)
    parts = torch.view_as_real(x) if dtype.is_complex else x
    if kind == "positive":
        parts.uniform_()
    elif kind in ("spread", "wide"):
        reach = 10 if kind == "spread" else 60
        parts *= torch.exp2(torch.randint_like(parts, -reach, reach))
    elif kind == "sparse":
        parts *= torch.rand_like(parts) < 0.03
    elif kind == "infinite":
        parts.view(-1)[5], parts.view(-1)[-77] = torch.inf, torch.nan
    elif kind == "subnormal":
        parts *= 1e-40 if shape[-1] == K else 1e30
    return x


@singles
@cases("turn, kind", list(enumerate(KINDS)))
def test_torch_is_no_more_exact(turn, kind, dtype):
    torch.manual_seed(turn)
    a, b = drawn(kind, (Z, M, K), dtype), drawn(kind, (Z, K, N), dtype)
    c = torch.empty(Z, M, N, dtype=dtype, device=DEVICE)
    if turn % 3 == 1:
        a = a.mT.contiguous().mT.conj()
    elif turn % 3 == 2:
        b, c = b.mT.contiguous().mT.conj(), c.mT.contiguous().mT
    split.multiply(a, b, c, False)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    want, bound = a.to(wide) @ b.to(wide), a.abs().double() @ b.abs().double() + 1e-300
    assert torch.equal(c.isfinite(), want.isfinite())
    ours, theirs = [((x - want).abs() / bound)[want.isfinite()].max() for x in (c, a @ b)]
    assert ours <= theirs


def test_torch_identity_loses_no_bit():
    a = torch.randn(1, M, K, device=DEVICE)
    split.multiply(a, torch.eye(K, N, device=DEVICE)[None], c := a.new_empty(1, M, N), False)
    assert torch.equal(c, a[..., :N])


@singles
@cases("beta", [0, 1, -2])
def test_torch_steps_reach_it(monkeypatch, dtype, beta):
    plan_for(monkeypatch, GPU)
    monkeypatch.setattr(matrices, "split_seconds", lambda *problem: 0.0)
    monkeypatch.setattr(matrices, "_VENDOR_CALL_SECONDS", 0.0)
    monkeypatch.setattr(general.General, "bind", lambda *binding: None)
    se.release_memory()
    a, b, out = [drawn("normal", x, dtype) for x in [(K // 10, M, 10), (N, 10, K // 10), (N, M)]]
    want = torch.einsum("kml,nlk->nm", a.conj(), b) + beta * out
    assert "split" in se.plan("kml,nlk->nm", a, b).steps()[0].kernel
    se.einsum("kml,nlk->nm", a, b, conj=[0], out=out, beta=beta)
    se.release_memory()
    torch.testing.assert_close(out, want, atol=1e-3, rtol=1e-4)


@cases(
    "card, dtype, k, splits",
    [
        ("h100", torch.float32, 4096, True),
        ("h100", torch.complex64, 2048, True),
        ("h100", torch.float32, 256, False),
        ("h100", torch.float64, 4096, False),
        ("mi300x", torch.float32, 4096, False),
    ],
)
def test_the_model_splits_only_long_single_sums(monkeypatch, card, dtype, k, splits):
    plan_for(monkeypatch, GPUS[card])
    se.release_memory()
    a = torch.empty(4096, k, dtype=dtype, device=DEVICE)
    plan = se.plan("ak,bk->ab", a, a)
    se.release_memory()
    assert (plan.steps()[0].kernel == "split") == splits
    assert not splits or plan.info.peak_bytes >= 2 * a.nbytes


@cases("adds", [False, True])
@cases("kernel", ["measure", "product", "exact"])
def test_torch_a_kernel_that_fails_gives_way_to_the_vendor(monkeypatch, kernel, adds):
    monkeypatch.setattr(split, "_failures", [])
    monkeypatch.setattr(split.kernels, kernel, None)
    fallback.warn.cache_clear()
    a, b, c = [drawn("normal", x, torch.float32) for x in [(1, M, K), (1, K, N), (1, M, N)]]
    want = a @ b + adds * c
    with pytest.warns(RuntimeWarning, match="split GEMM cannot be used"):
        split.multiply(a, b, c, adds)
    torch.testing.assert_close(c, want, atol=1e-3, rtol=1e-4)
