"""The device time of `permute` on random permutations, as a share of a plain copy's bandwidth."""

from __future__ import annotations

import argparse
import math
import random
import statistics
from collections.abc import Sequence
from functools import partial

import torch

import strided_einsum as se

from .gpu_sweep import Stopwatch
from .harness.report import table


def odd_shape(rng: random.Random, rank: int) -> list[int]:
    """Odd extents with about 2^26 elements in all."""
    weights = [rng.uniform(1, 2) for _ in range(rank)]
    return [int(2 ** (26 * weight / sum(weights))) | 1 for weight in weights]


def share(
    shape: Sequence[int], axes: Sequence[int], dtype: str, device: str, watch: Stopwatch
) -> float:
    source = torch.empty(math.prod(shape), dtype=getattr(torch, dtype), device=device).normal_()
    target = torch.empty_like(source)
    out = target.view([shape[axis] for axis in axes])
    permute = partial(se.permute, source.view(shape), axes, out)
    permute()
    copying, permuting = watch.seconds([partial(target.copy_, source), permute], 1e-3, 5)
    return copying / permuting


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.gpu_permute", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtypes", nargs="+", default=["float16", "float32", "float64"])
    parser.add_argument("--most-axes", type=int, default=30, help="of extent 2; 30 takes 16 GiB")
    parser.add_argument("--seed", type=int, default=100)
    args = parser.parse_args(argv)
    rng, watch = random.Random(args.seed), Stopwatch(torch.device(args.device))
    families = {
        f"24 to {args.most_axes} axes of 2": [[2] * rank for rank in range(24, args.most_axes + 1)],
        "2 to 11 odd extents": [odd_shape(rng, rank) for rank in range(2, 12)],
    }
    rows = []
    for name, shapes in families.items():
        orders = [rng.sample(range(len(shape)), len(shape)) for shape in shapes]
        orders = [order[::-1] if order == sorted(order) else order for order in orders]
        rows.append([name])
        for dtype in args.dtypes:
            shares = [share(*case, dtype, args.device, watch) for case in zip(shapes, orders)]
            rows[-1].append(f"{statistics.geometric_mean(shares):.2f} ({min(shares):.2f})")
    print(table(["geometric mean (lowest)", *args.dtypes], rows))


if __name__ == "__main__":
    main()
