"""Time calls whose extents never repeat, with planning included, beside the fastest peer.

Each engine has a process of its own, and each family begins with five calls that are not timed.
Run it twice on a new machine: the first run compiles kernels.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from .harness.report import figure, table

#: An equation, its dtype, and each label's extent or range. On a GPU, wide ranges are tripled.
FAMILIES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "transfer matrix": ("ab,apc,bpd->cd", "complex128", dict.fromkeys("abcd", (16, 96)) | {"p": 3}),
    "PEPS corner": ("ab,bcd,aef,cegh->dgfh", "float64",
                    dict.fromkeys("abdf", (10, 48)) | dict.fromkeys("cegh", 4)),
    "density fitting": ("Pia,Pjb->iajb", "float64",
                        dict(P=(60, 200), i=(3, 9), j=(3, 9), a=(12, 48), b=(12, 48))),
    "orbital transform": ("pqrs,pi,qj->ijrs", "float64",
                          dict.fromkeys("pqrs", (10, 30)) | dict.fromkeys("ij", (4, 12))),
    "weighted values": ("bhqk,bkhd->bqhd", "float32",
                        dict(b=(1, 4), h=6, q=(16, 200), k=(16, 200), d=48)),
    "low-rank layer": ("bsd,dr,ro->bso", "float32", dict(b=(1, 6), s=(8, 160), d=384, r=16, o=384)),
    "message": ("zc,zcm,zn->zmn", "float32", dict(z=(300, 3000), c=16, m=9, n=7)),
    "Khatri-Rao": ("ijk,jr,kr->ir", "float64", dict(i=(20, 80), j=(20, 80), k=(20, 80), r=(4, 24))),
}  # fmt: skip
_UNTIMED = 5


def engine_of(name: str) -> Callable[..., Any]:
    if name == "numpy":
        return partial(np.einsum, optimize=("greedy", 2**60))
    library = __import__(name)
    return getattr(library, "einsum", None) or library.contract


def measure(name: str, args: argparse.Namespace) -> dict[str, tuple[float, float]]:
    """For each family, the seconds of all its calls, and the sum of their results."""
    on_tensors = name == "torch" or args.device != "cpu" or args.backward or args.compile
    if on_tensors:
        import torch

        wait = torch.get_device_module(torch.device(args.device)).synchronize
    found = {}
    for family, (equation, dtype, ranges) in FAMILIES.items():
        rng, seconds, total = np.random.default_rng(args.seed), [], 0.0
        einsum = engine_of(name)

        def call(*operands: Any) -> Any:
            return einsum(equation, *operands)  # noqa: B023

        if args.compile:
            torch.backends.opt_einsum.enabled = False  # its search would recompile each call
            torch.compiler.reset()
            call = torch.compile(call, dynamic=True)
        for _ in range(args.calls + _UNTIMED):
            sizes = {c: _extent(rng, own, args) for c, own in ranges.items()}
            terms = equation.partition("->")[0].split(",")
            operands = [rng.uniform(0.5, 1.5, [sizes[c] for c in x]).astype(dtype) for x in terms]
            if on_tensors:
                operands = [
                    torch.from_numpy(x).to(args.device).requires_grad_(args.backward)
                    for x in operands
                ]
                wait()
            start = time.perf_counter()
            result = call(*operands)
            if args.backward:
                result = torch.autograd.grad(result, operands, result.detach())[0]
            if on_tensors:
                wait()
            seconds.append(time.perf_counter() - start)
            total += abs(complex(result.sum()))
        found[family] = sum(seconds[_UNTIMED:]), total
    return found


def _extent(rng: np.random.Generator, given: Any, args: argparse.Namespace) -> int:
    if isinstance(given, int):
        return given
    low, high = given  # torch.compile would compile again for an extent of 1
    return int(
        rng.integers(
            max(low, 1 + args.compile), high * (3 if high > 40 and args.device != "cpu" else 1) + 1
        )
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benches.changing", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--calls", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backward", action="store_true", help="add the gradients of all operands")
    parser.add_argument("--compile", action="store_true", help="under torch.compile(dynamic=True)")
    args = parser.parse_args()
    on_arrays = args.device == "cpu" and not (args.backward or args.compile)
    peers = ["torch"] + ["opt_einsum"] * (not args.compile) + ["numpy"] * on_arrays
    results = {}
    for name in (*peers, "strided_einsum"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(measure, name, args).result()
    rows, ratios, wrong = [], [], 0
    for family, (ours, total) in results["strided_einsum"].items():
        (theirs, expected), peer = min((results[name][family], name) for name in peers)
        ratios.append(theirs / ours)
        wrong += not np.isclose(total, expected, rtol=1e-3)
        times = [seconds / args.calls * 1e6 for seconds in (ours, theirs)]
        rows.append([family, *map(figure, times), peer, figure(ratios[-1])])
    print(table(["family", "ours, us a call", "peer", "which", "ratio"], rows))
    mean = statistics.geometric_mean(ratios)
    print(f"geometric mean {mean:.2f}, lowest {min(ratios):.2f}, {wrong} wrong")
    return int(wrong > 0)


if __name__ == "__main__":
    raise SystemExit(main())
