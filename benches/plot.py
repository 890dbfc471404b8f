"""Draw the speed ratios of runs that `benches.run --save` wrote, one row for each file."""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

INK, ACCENT = "#57606a", "#0969da"


def draw(summaries: Sequence[dict]) -> Figure:
    """A bar for each run's geometric mean, and a dot for each of its instances."""
    figure = Figure(figsize=(8, 1 + 0.45 * len(summaries)), layout="constrained")
    axes = figure.subplots()
    for row, summary in enumerate(summaries):
        ratios = list(summary["ratios"].values())
        mean = statistics.geometric_mean(ratios)
        axes.barh(row, mean - 1, left=1, height=0.62, color=ACCENT, alpha=0.3)
        offsets = np.random.default_rng(row).uniform(-0.18, 0.18, len(ratios))
        axes.scatter(ratios, row + offsets, s=13, color=ACCENT, linewidths=0, zorder=3)
        axes.annotate(
            f"{mean:.1f}x",
            (1.01, row),
            xycoords=("axes fraction", "data"),
            va="center",
            weight="bold",
        )
    axes.axvline(1, color=INK, linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set_xlim(left=min(0.8, axes.get_xlim()[0]), right=max(2.2, axes.get_xlim()[1]))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("speed over the fastest peer (dots: instances; bars: geometric mean)")
    axes.set_yticks(range(len(summaries)), [s["label"] for s in summaries], parse_math=False)
    axes.tick_params(axis="y", length=0)
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.25)
    axes.spines[["top", "right", "left"]].set_visible(False)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.plot", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", metavar="JSON")
    parser.add_argument("--out", type=Path, default=Path("docs/speed.svg"), help="SVG, PNG or PDF")
    args = parser.parse_args(argv)
    summaries = [json.loads(file.read_bytes())["summary"] for file in args.results]
    for file, summary in zip(args.results, summaries):
        if not summary.get("ratios"):
            parser.error(f"{file} has no case on which both strided_einsum and a peer ran")
    with matplotlib.rc_context({"svg.hashsalt": "strided-einsum"}):  # the same ids on each run
        draw(summaries).savefig(args.out, dpi=160)


if __name__ == "__main__":
    main()
