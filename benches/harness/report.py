"""Comparing runs, and printing tables."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from .cases import Case
from .measure import Run, agree


@dataclass(frozen=True)
class Comparison:
    """One of our runs beside the fastest peer on that case. What was not measured is None."""

    case: Case
    ours: float | None
    peer: str | None
    theirs: float | None
    #: Why our run does not count: its error, or that no peer agrees with it.
    fault: str | None

    @property
    def ratio(self) -> float | None:
        """How many times faster we are."""
        return self.theirs / self.ours if self.ours and self.theirs and not self.fault else None


def compare(
    case: Case, runs: dict[str, Run], engine: str, peers: Sequence[str], metric: str = "seconds"
) -> Comparison:
    """Compare `engine` with the fastest of the `peers` that give its result."""
    ours = runs.get(engine, {})
    finished = [name for name in peers if metric in runs.get(name, {})]
    fault = ours.get("error")
    if "fingerprint" in ours and finished:
        mine = ours["fingerprint"]
        same = [name for name in finished if agree(mine, runs[name]["fingerprint"], case.dtype)]
        fault = None if same else "WRONG: agrees with no peer"
        # A peer that differs is still a rival: it may only have rounded more coarsely.
    finished = [name for name in finished if runs[name].get("alternated")] or finished
    peer = min(finished, key=lambda name: runs[name][metric], default=None)
    return Comparison(case, ours.get(metric), peer, runs[peer][metric] if peer else None, fault)


def summarize(comparisons: Sequence[Comparison]) -> str:
    rated = {c.case.instance.name: c.ratio for c in comparisons if c.ratio}
    faults = sum(c.fault is not None for c in comparisons)
    text = f"{len(rated)} of {len(comparisons)} agree with a peer, {faults} failed"
    if rated:
        worst = min(rated, key=rated.__getitem__)
        mean = statistics.geometric_mean(rated.values())
        text += f"; geometric mean {mean:.2f}x, worst {rated[worst]:.2f}x ({worst})"
    return text


def figure(value: float | None, unit: float = 1) -> str:
    """`value / unit` to three digits, without an exponent for large values."""
    if value is None:
        return "-"
    return f"{value / unit:.0f}" if value >= 100 * unit else f"{value / unit:.3g}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table that also lines up in a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows)]

    def line(cells: Sequence[str]) -> str:
        first, *rest = zip(cells, widths)
        return "| " + " | ".join([first[0].ljust(first[1]), *(c.rjust(w) for c, w in rest)]) + " |"

    return "\n".join(map(line, [header, ["-" * width for width in widths], *rows]))
