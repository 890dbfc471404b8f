"""Look for slow corners: time drawn calls against the fastest peer, and list the worst first."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence

from .harness import session
from .harness.cases import Case
from .harness.drawn import draw_case
from .harness.engines import ENGINES, ROUTES
from .harness.report import Comparison, compare, figure, summarize
from .harness.session import Session

SHORTEST = 50e-6  # seconds; below this a call measures Python's overhead, not the engine
CLOSE = 2.0  # a ratio above this is decided, whatever the host does


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benches.sweep", description=__doc__)
    add = parser.add_argument
    add("--calls", type=int, default=300, help="how many to draw (default: %(default)s)")
    add("--seed", type=int, default=0)
    add("--largest", type=float, default=1e8, help="the most elements in a tensor")
    add("--routes", nargs="+", choices=ROUTES, default=ROUTES, help="default: all")
    add("--worst", type=int, default=20, help="how many calls to list for each route")
    add("--first-call", action="store_true", help="compare first calls, as when shapes change")
    session.add_arguments(parser, budget=0.02, rounds=3)
    return parser.parse_args(argv)


def reproducer(case: Case) -> str:
    """The call as a line of Python, with `se` for strided_einsum."""
    i = case.instance
    fields = f"'', {i.equation!r}, {i.shapes}" + (f", strides={i.strides}" if i.strides else "")
    instance = f"se.Instance({fields})"
    operands = f"{instance}.operands(dtype={case.dtype!r})"
    if case.dtypes:
        operands = f"[{instance}.operands(dtype=t)[n] for n, t in enumerate({case.dtypes})]"
    out = ""
    if case.beta is not None:
        out = f", out=np.ones({i.network.result_shape}, {case.dtype!r}), beta={case.beta}"
    return f"ops = {operands}; se.einsum({i.equation!r}, *ops{out})"


def print_report(engine: str, comparisons: list[Comparison], worst: int) -> None:
    timed = list(filter(counts, comparisons))
    ratios = sorted(c.ratio for c in timed if c.ratio)
    print(f"\n{engine}: {summarize(comparisons)}")
    if ratios:
        level = sum(ratio >= 0.9 for ratio in ratios) / len(ratios)
        print(
            f"Of {len(ratios)} calls over {SHORTEST * 1e6:.0f} µs, {level:.1%} reach 0.9x "
            f"and {sum(ratio < 0.5 for ratio in ratios)} are under 0.5x."
        )
    failed = [c for c in comparisons if c.fault]
    for c in failed + sorted(timed, key=lambda c: c.ratio or 0)[:worst]:
        times = f"{figure(c.ours, 1e-3)} ms against {figure(c.theirs, 1e-3)} ms for {c.peer}"
        print(f"{c.fault or figure(c.ratio) + 'x'}  {c.case.instance.name}: {times}")
        print(f"    {reproducer(c.case)}")


def finals(
    cases: list[Case], results: Session, ours: list[str]
) -> Iterator[tuple[Case, list[str]]]:
    """Each call that counts, with our routes that are close to its fastest peer, and that peer."""
    for case in cases:
        runs = results.runs.get(case.key, {})
        first = {route: compare(case, runs, route, session.peers(results.args)) for route in ours}
        close = {route: c for route, c in first.items() if counts(c) and (c.ratio or 0) < CLOSE}
        if peers := {c.peer for c in close.values() if c.peer}:
            yield case, [*close, *peers]


def counts(c: Comparison) -> bool:
    return bool(c.ratio) and max(c.ours or 0, c.theirs or 0) > SHORTEST


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    drawn = (
        draw_case(args.seed, number, args.device, args.threads, args.largest)
        for number in range(args.calls)
    )
    cases = session.select(args, drawn)
    results = Session(args)
    ours = [] if args.peers_only else [session.on_library(args, route) for route in args.routes]
    for engine in [*ours, *session.peers(args)]:
        results.run(engine, cases)
    if ours and args.rounds and not args.first_call:
        results.alternate(finals(cases, results, ours), args.rounds)

    faults, metric = 0, "first_seconds" if args.first_call else "seconds"
    for engine in ours:
        comparisons = [
            compare(case, results.runs.get(case.key, {}), engine, session.peers(args), metric)
            for case in cases
            if ENGINES[engine].applies(case)
        ]
        print_report(engine, comparisons, args.worst)
        faults += sum(c.fault is not None for c in comparisons)
    return results.finish(faults)


if __name__ == "__main__":
    sys.exit(main())
