"""Time each feature beside what it replaces, or beside the plain call.

Each row gives the least median of three rounds, in which the two sides take turns.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import strided_einsum as se

from .harness.measure import median_seconds
from .harness.report import figure, table

Row = tuple[str, Callable[[], Any], str, Callable[[], Any]]
rng = np.random.default_rng(0)


def tiny() -> Iterator[Row]:
    a, single, out = np.ones((2, 2)), np.ones((2, 2), "f"), np.empty((2, 2))
    for name, b, own in ("", a, {}), (" with out", a, {"out": out}), (", mixed dtypes", single, {}):
        yield (
            f"2x2 product{name}", lambda b=b, own=own: se.einsum("ab,bc->ac", a, b, **own),
            "numpy.einsum", lambda b=b, own=own: np.einsum("ab,bc->ac", a, b, **own),
        )  # fmt: skip


def casts() -> Iterator[Row]:
    psi = rng.random(1 << 21).view(complex)
    yield "conj=", lambda: se.einsum("a,a->", psi, psi, conj=[0]), "vdot", lambda: np.vdot(psi, psi)
    a, z = rng.random((500, 500)), rng.random((500, 1000)).view(complex)
    yield (
        "real times complex", lambda: se.einsum("ab,bc->ac", a, z),
        "the real product", lambda: se.einsum("ab,bc->ac", a, z.view(float)),
    )  # fmt: skip
    m, x = rng.random((1, 96, 96)), rng.random((64, 96, 96))
    wide, equation = np.broadcast_to(m, x.shape), "bij,bjk,bkl->bil"
    yield (
        "axes of stride 0", lambda: se.einsum(equation, wide, wide, x),
        "unexpanded", lambda: se.einsum(equation, m, m, x),
    )  # fmt: skip
    g = rng.random((2000, 600))
    yield "Gram matrix", lambda: se.einsum("ki,kj->ij", g, g), "NumPy's", lambda: g.T @ g


def networks() -> Iterator[Row]:
    net = se.instances.lattice(8, 8, 3)
    equation, arrays = net.equation, net.operands()
    plain = lambda: se.einsum(equation, *arrays)  # noqa: E731
    stripped = lambda: se.einsum(equation, *arrays, strip_exponent=True)  # noqa: E731
    yield "strip_exponent", stripped, "the plain call", plain
    yield "environments", lambda: se.environments(equation, *arrays), "the plain call", plain
    leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
    value = lambda tensors: se.einsum(equation, *tensors)  # noqa: E731
    yield (
        "torch.func.grad", lambda: torch.func.grad(value)(leaves),
        "autograd.grad", lambda: torch.autograd.grad(value(leaves), leaves),
    )  # fmt: skip


def chains() -> Iterator[Row]:
    moves, seen = rng.dirichlet(np.ones(16), 16), list(rng.random((1000, 16)))
    words = [chr(0x100 + t) for t in range(1000)]
    equation = ",".join(words + [a + b for a, b in zip(words, words[1:])]) + "->"
    operands = seen + [moves] * 999

    def forward() -> float:
        alpha, total = seen[0], 0.0
        for likelihoods in seen[1:]:
            alpha = alpha @ moves * likelihoods
            alpha, total = alpha / (scale := alpha.sum()), total + np.log(scale)
        return total

    ours = lambda: se.einsum(equation, *operands, strip_exponent=True)  # noqa: E731
    yield "1,000-step HMM", ours, "a NumPy loop", forward

    scores, pairs = [torch.randn(x, requires_grad=True) for x in [(50, 32, 20), (20, 20)]]
    crf = ",".join(["z" + c for c in words[:50]] + [a + b for a, b in zip(words, words[1:50])])

    def by_einsum() -> Any:
        return se.einsum(crf + "->z", *scores, *[pairs] * 49, semiring="log")

    def by_loop() -> Any:
        alpha, *later = scores
        for own in later:
            alpha = torch.logsumexp(alpha[:, :, None] + pairs, 1) + own
        return torch.logsumexp(alpha, 1)

    yield (
        "CRF, forward and backward", lambda: by_einsum().sum().backward(),
        "a logsumexp loop", lambda: by_loop().sum().backward(),
    )  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.features", description=__doc__)
    parser.add_argument("--budget", type=float, default=0.15, help="seconds for each timing")
    budget, rows = parser.parse_args().budget, []
    for group in (tiny, casts, networks, chains):
        for name, ours, other, theirs in group():
            rounds = [[median_seconds(call, budget) for call in (ours, theirs)] for _ in range(3)]
            a, b = map(min, zip(*rounds))
            rows.append([name, figure(a * 1e6), other, figure(b * 1e6), figure(a / b)])
    print(table(["call", "us", "beside", "us", "time ratio"], rows))


if __name__ == "__main__":
    main()
