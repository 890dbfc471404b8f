"""Time the Davidson step of a two-site DMRG with a U(1) charge: fused, unfused, and in TeNPy.

The fused function is a loop over dictionaries of blocks. A first call follows `release_memory`, so
it includes all planning, but no compiling.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from tenpy.linalg import np_conserved

import strided_einsum as se

from .harness.measure import median_seconds
from .harness.report import figure, table

Blocks = dict[tuple[int, ...], Any]


def blockwise(x: Blocks, y: Blocks, axes: tuple[list[int], list[int]]) -> Blocks:
    """`tensordot` of two block-sparse tensors."""
    partners: dict[tuple[int, ...], list[Any]] = {}
    for key, block in y.items():
        free = tuple([q for axis, q in enumerate(key) if axis not in axes[1]])
        partners.setdefault(tuple([key[axis] for axis in axes[1]]), []).append((free, block))
    result: Blocks = {}
    for key, block in x.items():
        own = tuple([q for axis, q in enumerate(key) if axis not in axes[0]])
        for free, other in partners.get(tuple([key[axis] for axis in axes[0]]), ()):
            term = se.tensordot(block, other, axes)
            result[own + free] = result[own + free] + term if own + free in result else term
    return result


def step(tensordot: Callable[..., Any], left: Any, state: Any, *others: Any) -> Any:
    x = tensordot(left, state, ([2], [0]))
    for other, axes in zip(others, [([1, 2], [0, 3]), ([3, 1], [0, 3]), ([1, 3], [0, 1])]):
        x = tensordot(x, other, axes)
    return x


def draw(bond: int) -> list[Any]:
    """The two environments, the state and two operators of a Heisenberg chain, as TeNPy's."""

    def leg(sizes: dict[int, int]) -> Any:
        slices, charges = np.cumsum([0, *sizes.values()]), [[q] for q in sizes]
        return np_conserved.LegCharge.from_qind(np_conserved.ChargeInfo([1]), slices, charges)

    weights = {q: np.exp(-q * q / 18) for q in range(-10, 11, 2)}
    v = leg({q: max(1, round(bond * x / sum(weights.values()))) for q, x in weights.items()})
    p, m, rng = leg({-1: 1, 1: 1}), leg({-2: 1, 0: 3, 2: 1}), np.random.default_rng(0)
    site = m, m.conj(), p, p.conj()
    legs = (v, m.conj(), v.conj()), (v, p, p, v.conj()), site, site, (v, m, v.conj())
    return [np_conserved.Array.from_func(rng.standard_normal, own) for own in legs]


def blocks_of(tensor: Any) -> Blocks:
    return {tuple(key.tolist()): block for block, _, _, key in tensor}


def first(call: Callable[[], Any]) -> None:
    se.release_memory()
    call()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.fused", description=__doc__)
    parser.add_argument("bonds", nargs="*", type=int, default=[256, 1024])
    parser.add_argument("--budget", type=float, default=0.2, help="seconds for each timing")
    args, rows = parser.parse_args(argv), []
    for bond in args.bonds:
        tensors = draw(bond)
        theirs, blocks = partial(step, np_conserved.tensordot, *tensors), [*map(blocks_of, tensors)]
        fused, unfused = [partial(f, blockwise, *blocks) for f in (se.fuse(step), step)]
        got, want = fused(), blocks_of(theirs())
        assert got.keys() == want.keys() and all([np.allclose(got[k], want[k]) for k in want])
        calls = fused, unfused, theirs, partial(first, fused), partial(first, unfused)
        rounds = [[median_seconds(call, args.budget) for call in calls] for _ in range(3)]
        a, b, c, d, e = map(min, zip(*rounds))
        rows.append([str(bond), *[figure(x) for x in (a * 1e3, b / a, c / a, d / e)]])
    print(table(["bond", "fused ms", "over unfused", "over TeNPy", "first calls' ratio"], rows))


if __name__ == "__main__":
    main()
