"""Time `se.einsum` beside `jax.numpy.einsum` under `jax.jit` on the CPU, on the same path.

A backward pass gives the result and every operand's gradient for a given cotangent. Each figure is
the least median of the rounds, in which the two sides take turns.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

import strided_einsum as se

from .harness.cases import Case, read_instances
from .harness.measure import median_seconds
from .harness.report import figure, table


def with_gradients(einsum: Callable[..., Any], cotangent: Any, *operands: Any) -> Any:
    result, pull_back = jax.vjp(einsum, *operands)
    return result, pull_back(cotangent)


def compare(case: Case, backward: bool, budget: float, rounds: int) -> tuple[float, float]:
    """Our seconds and JAX's. The results must agree."""
    operands, calls = list(map(jax.numpy.asarray, case.operands("numpy"))), []
    cotangent = jax.numpy.ones(case.instance.network.result_shape, case.dtype)
    for einsum in (se.einsum, jax.numpy.einsum):
        function = partial(einsum, case.instance.equation, optimize=case.path)
        jitted = jax.jit(partial(with_gradients, function) if backward else function)
        call = partial(jitted, *[cotangent] * backward, *operands)
        calls.append(lambda call=call: jax.block_until_ready(call()))
    for got, want in zip(*[jax.tree.leaves(call()) for call in calls], strict=True):
        error, scale = abs(np.asarray(got) - want).max(), abs(np.asarray(want)).max()
        assert error <= scale * np.finfo(case.dtype).eps ** 0.5, case.instance.name
    times = [[median_seconds(call, budget) for call in calls] for _ in range(rounds)]
    ours, theirs = map(min, zip(*times))
    return ours, theirs


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.jit", description=__doc__)
    parser.add_argument("sources", nargs="+", help="files, folders or generators")
    parser.add_argument("--backward", action="store_true")
    parser.add_argument("--budget", type=float, default=0.2, help="seconds for each timing")
    parser.add_argument("--rounds", type=int, default=2)
    args, rows, ratios = parser.parse_args(argv), [], []
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        for instance in read_instances(args.sources):
            ours, theirs = compare(Case(instance), args.backward, args.budget, args.rounds)
            ratios.append(theirs / ours)
            rows.append(
                [instance.name, figure(ours * 1e3), figure(theirs * 1e3), figure(ratios[-1])]
            )
    rows.append(["geometric mean", "", "", figure(statistics.geometric_mean(ratios))])
    print(table(["instance", "ours ms", "JAX ms", "ratio"], rows))


if __name__ == "__main__":
    main()
