"""The cost of our paths beside cotengra's and sesum's, with or without slicing.

python -m benches.paths SOURCES... --max-time 10 --peers cotengra,sesum
python -m benches.paths SOURCES... --effort 2 --shrink 64
python -m benches.paths SOURCES... --defaults
"""

from __future__ import annotations

import argparse
import fnmatch
import math
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import joblib

import strided_einsum as se

from .harness.cases import read_instances
from .harness.report import table

#: No gain counts for more than this many bits in the mean, so that one network cannot carry it.
_MAX_GAIN_BITS = 4


def _ours(instance: se.Instance, args: argparse.Namespace, **options: Any) -> Any:
    budget = dict(max_time=args.max_time, effort=args.effort, seed=args.seed, threads=args.threads)
    options = {"optimize": "anneal", "minimize": "flops", **budget, **options}
    return se.contract_path(instance.equation, *instance.shapes, **options)[1]


def _cotengra_tree(instance: se.Instance, optimize: Any) -> Any:
    import cotengra

    return cotengra.einsum_tree(instance.equation, *instance.shapes, optimize=optimize)


def _cotengra(instance: se.Instance, args: argparse.Namespace) -> int:
    import cotengra

    optimizer = cotengra.HyperOptimizer(
        max_time=args.max_time, max_repeats=10**6, reconf_opts={}, parallel=args.threads
    )
    path = _cotengra_tree(instance, optimizer).get_path()
    return int(_ours(instance, args, optimize=path).multiplications)


def _sesum(instance: se.Instance, args: argparse.Namespace) -> int:
    """The better of its two searches, each of which gets the whole time."""
    from sesum import sr

    options = dict(minimize="flops", max_repeats=0, max_time=args.max_time, threads=args.threads)
    paths = [
        sr.compute_path(instance.equation, *instance.shapes, algorithm=name, **options)[0]
        for name in ("greedy", "kahypar")
    ]
    return min(int(_ours(instance, args, optimize=path).multiplications) for path in paths)


_PEERS: dict[str, Callable[[se.Instance, argparse.Namespace], int]] = {
    "cotengra": _cotengra,
    "sesum": _sesum,
}


def _search_row(instance: se.Instance, args: argparse.Namespace) -> dict[str, float]:
    began = time.perf_counter()
    info = _ours(instance, args)
    row = {"seconds": time.perf_counter() - began, "ours": math.log2(info.multiplications)}
    return row | {name: math.log2(_PEERS[name](instance, args)) for name in args.peers}


def _slicing_row(instance: se.Instance, args: argparse.Namespace) -> dict[str, float]:
    """cotengra slices our unsliced tree. Its cost is also given with shared subtrees run once."""
    whole = _ours(instance, args)
    limit = max(int(whole.largest_intermediate) // args.shrink, 1)
    began = time.perf_counter()
    info = _ours(instance, args, memory_limit=limit)
    row = {"seconds": time.perf_counter() - began, "unsliced": math.log2(whole.multiplications)}
    row["ours"] = math.log2(info.multiplications)
    if "cotengra" in args.peers:
        tree = _cotengra_tree(instance, whole.path).slice_and_reconfigure(limit)
        spelling = dict(zip("".join(map("".join, tree.inputs)), instance.equation.replace(",", "")))
        sliced = [spelling[label] for label in tree.sliced_inds]
        shared = _ours(instance, args, optimize=tree.get_path(), sliced=sliced).multiplications
        row["cotengra's count"] = math.log2(tree.contraction_cost())
        row["cotengra"] = math.log2(shared)
    return row


def _defaults_row(instance: se.Instance, args: argparse.Namespace) -> dict[str, float]:
    """The time of `contract_path` with no options, and in a second run its peak memory."""
    search = partial(se.contract_path, instance.equation, *instance.shapes, dtype=instance.dtype)
    began = time.perf_counter()
    cost = math.log2(search()[1].multiplications)
    row = {"seconds": time.perf_counter() - began, "ours": cost}
    tracemalloc.start()
    search()
    row["MB"] = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sources", nargs="+", help="instance files, folders or generators")
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help="names to keep")
    add("--max-time", type=float, metavar="SECONDS", help="for each search (default: 10)")
    add("--effort", type=float, help="a repeatable effort for ours, in place of --max-time")
    add("--shrink", type=int, metavar="N", help="slice the largest intermediate to 1/N")
    add("--defaults", action="store_true", help="the time and memory of the default search")
    add("--peers", type=lambda text: text.split(","), default=[], help="cotengra,sesum")
    add("--seed", type=int, default=0)
    add("--threads", type=int, default=joblib.cpu_count())
    args = parser.parse_args()
    args.max_time = args.max_time or (None if args.effort else 10)

    warm = se.instances.lattice()
    se.contract_path(warm.equation, *warm.shapes, effort=0.01)  # loads the kernels
    rows = {}
    measure = _defaults_row if args.defaults else _slicing_row if args.shrink else _search_row
    for instance in read_instances(args.sources):
        if any(fnmatch.fnmatch(instance.name, pattern) for pattern in args.only):
            rows[instance.name] = measure(instance, args)
            print(instance.name, rows[instance.name], file=sys.stderr)
    if not rows:
        parser.error("no instance matches")
    print("Costs are log2 of the multiplications.")
    cells = [[name, *[f"{value:.2f}" for value in row.values()]] for name, row in rows.items()]
    print(table(["network", *next(iter(rows.values()))], cells))
    if args.peers:
        gains = [min(row[name] for name in args.peers) - row["ours"] for row in rows.values()]
        mean = statistics.mean(min(gain, _MAX_GAIN_BITS) for gain in gains)
        print(f"Cheaper by {2**mean:.2f}x in the geometric mean; at worst {2 ** min(gains):.2f}x.")


if __name__ == "__main__":
    main()
