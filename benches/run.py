"""Time strided_einsum beside its peers on instance files, folders of them, or generators."""

from __future__ import annotations

import argparse
import dataclasses
import statistics
import sys
from collections.abc import Iterator, Sequence

from .harness import session
from .harness.cases import Case, limit_cases, read_instances
from .harness.engines import GPU_PEERS
from .harness.report import Comparison, compare, figure, summarize, table
from .harness.session import Session

MS, MIB = 1e-3, 2**20


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benches.run", description=__doc__)
    add = parser.add_argument
    add("sources", nargs="+", help="files, folders, or generators such as mps or pair:seed=0..11")
    add("--dtype", help="default: each instance's own")
    add("--no-path", action="store_true", help="call each engine with its default path search")
    add("--first-call", action="store_true", help="compare first calls rather than repeated ones")
    add("--backward", action="store_true", help="time the call and every operand's gradient")
    add("--no-limits", action="store_true", help="skip the plain GEMMs and the copy")
    add("--all-peers", action="store_true", help="print every peer's time, and why any failed")
    add("--label", help="what benches.plot calls this run")
    session.add_arguments(parser, budget=0.5, rounds=0)
    args = parser.parse_args(argv)
    if args.backward:
        args.tensors = args.no_limits = True
        args.peers = GPU_PEERS if args.peers is None else args.peers
    return args


def make_cases(args: argparse.Namespace) -> Iterator[Case]:
    for instance in read_instances(args.sources):
        shapes = instance.gpu_shapes if args.device != "cpu" else None
        instance = dataclasses.replace(
            instance, shapes=shapes or instance.shapes, dtype=args.dtype or instance.dtype
        )
        path_for = "none" if args.no_path else "all"
        yield Case(instance, args.device, args.threads, path_for, backward=args.backward)


def limit_rates(case: Case, results: Session, gemm: str) -> tuple[float | None, float | None]:
    """The measured operations per second and bytes per second that bound `case`."""

    def rate(kind: str, engine: str) -> float | None:
        limit = limit_cases(case).get(kind)
        seconds = limit and results.runs.get(limit.key, {}).get(engine, {}).get("seconds")
        if not limit or not seconds:
            return None
        return (limit.flops if kind == "gemm" else limit.least_bytes) / seconds

    return rate("gemm", gemm), rate("copy", "copy")


def row(c: Comparison, results: Session, ours: str, gemm: str) -> list[str]:
    runs = results.runs.get(c.case.key, {})
    flops = None if results.args.no_path else c.case.flops
    rates = limit_rates(c.case, results, gemm)
    bounds = [
        work / rate for work, rate in zip((flops, c.case.least_bytes), rates) if rate and work
    ]
    peaks = [runs.get(name, {}).get("peak") for name in session.peers(results.args)]
    return [
        c.case.instance.name,
        figure(c.ours, MS),
        figure(c.theirs, MS),
        c.peer or "-",
        "FAILED" if c.fault else figure(c.ratio),
        figure(flops / c.ours if flops and c.ours else None, 1e9),
        figure(max(bounds, default=None), MS),
        figure(runs.get(gemm, {}).get("seconds"), MS),
        figure(runs.get(ours, {}).get("first_seconds"), MS),
        figure(runs.get(ours, {}).get("peak"), MIB),
        figure(min((peak for peak in peaks if peak is not None), default=None), MIB),
    ]


HEADER = [
    *("instance", "ours ms", "peer ms", "fastest peer", "ratio", "GFLOP/s", "limit ms"),
    *("GEMM ms", "first ms", "ours MiB", "leanest MiB"),
]


def print_report(comparisons: list[Comparison], results: Session, ours: str, gemm: str) -> None:
    print(f"{results.machine['hardware']}, {results.args.threads} threads, {ours}")
    print(table(HEADER, [row(c, results, ours, gemm) for c in comparisons]))
    for dtype, case in {c.case.dtype: c.case for c in comparisons}.items():
        flops, bandwidth = limit_rates(case, results, gemm)
        if flops or bandwidth:
            print(f"Limits in {dtype}: {figure(flops, 1e9)} GFLOP/s, {figure(bandwidth, 1e9)} GB/s")
    shares = [
        seconds / c.ours
        for c in comparisons
        if c.ours and (seconds := results.runs[c.case.key].get(gemm, {}).get("seconds"))
    ]
    if shares:
        print(f"Pairs run at {statistics.geometric_mean(shares):.2f} of a plain GEMM's speed")
    for c in comparisons:
        if c.fault:
            print(f"{c.case.instance.name}: {c.fault}")
    print(summarize(comparisons))


def print_peers(cases: list[Case], results: Session) -> None:
    peers = session.peers(results.args)
    rows, errors = [], []
    for case in cases:
        runs = [results.runs.get(case.key, {}).get(name, {}) for name in peers]
        rows.append([case.instance.name, *(figure(run.get("seconds"), MS) for run in runs)])
        for name, run in zip(peers, runs):
            if "error" in run:
                errors.append(f"{name} on {case.instance.name}: {run['error']}")
    print(table(["ms", *peers], rows), *errors, sep="\n")


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    cases = session.select(args, make_cases(args))
    results = Session(args)
    ours = session.on_library(args, "einsum")
    gemm = "gemm" if args.device == "cpu" else "gemm+torch"
    for engine in ([] if args.peers_only else [ours]) + list(session.peers(args)):
        results.run(engine, cases)
    if args.rounds:
        first = [compare(x, results.runs.get(x.key, {}), ours, session.peers(args)) for x in cases]
        results.alternate([(c.case, [ours, c.peer]) for c in first if c.ratio], args.rounds)
    if not args.no_limits:
        limits = [limit_cases(case) for case in cases]
        results.run(gemm, cases + [limit["gemm"] for limit in limits if "gemm" in limit])
        results.run("copy", [limit["copy"] for limit in limits])

    metric = "first_seconds" if args.first_call else "seconds"
    comparisons = [
        compare(case, results.runs.get(case.key, {}), ours, session.peers(args), metric)
        for case in cases
    ]
    results.summary = {
        "label": args.label or " ".join(args.sources),
        "ratios": {c.case.instance.name: c.ratio for c in comparisons if c.ratio},
    }
    if args.all_peers or args.peers_only:
        print_peers(cases, results)
    if not args.peers_only:
        print_report(comparisons, results, ours, gemm)
    return results.finish(faults=sum(c.fault is not None for c in comparisons))


if __name__ == "__main__":
    sys.exit(main())
