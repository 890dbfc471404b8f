"""Time every GEMM candidate on drawn shapes: the model's pick against the best and the vendor's.

Times are device times. The model's constants were fitted on seeds below 100.
"""

from __future__ import annotations

import argparse
import json
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from strided_einsum.backends.gpu import arrangements, binaries, matrices
from strided_einsum.backends.gpu.loaded import Loaded
from strided_einsum.backends.gpu.schedule import Schedule, schedule
from strided_einsum.backends.gpu.tasks import Nest, Setting
from strided_einsum.model.gpu.gemm import candidates, choose, select_gemm
from strided_einsum.model.gpu.hardware import Gpu, find_gpu
from strided_einsum.model.gpu.tiles import Tile

from .harness.report import table

KINDS = ("square", "skinny", "deep", "batched", "shallow", "ragged")


@dataclass(frozen=True)
class Shape:
    kind: str
    dtype: str
    batch: int
    m: int
    n: int
    k: int
    layout: str  # of A and B, as `select_gemm` spells it

    def operands(self, device: Any) -> list[torch.Tensor]:
        """A, B and C."""
        new = partial(torch.randn, dtype=getattr(torch, self.dtype), device=device)
        sides = ((self.m, self.k), (self.k, self.n), (self.m, self.n))
        return [
            new(self.batch, *side) if letter == "N" else new(self.batch, *side[::-1]).mT
            for side, letter in zip(sides, self.layout + "N")
        ]


def draw_shapes(dtype: str, count: int, seed: int) -> Iterator[Shape]:
    """Extents are log-uniform. Ragged ones are odd, and the others multiples of 8 or more."""
    rng = random.Random(f"{dtype} {seed}")
    most_products = 2e11 if dtype.endswith("float16") else 4e10

    def extent(low: int, high: int) -> int:
        return int(math.exp(rng.uniform(math.log(low), math.log(high))))

    for i in range(count):
        kind, sizes = KINDS[i % len(KINDS)], (math.inf,)
        while math.prod(sizes) > most_products:
            side = extent(256, 6000)
            sizes = {
                "square": (1, side, side, side),
                "skinny": (1, extent(2000, 400_000), extent(16, 128), extent(16, 512)),
                "deep": (1, extent(32, 1500), extent(16, 400), extent(1000, 50_000)),
                "batched": (extent(4, 1000), extent(24, 512), extent(24, 512), extent(16, 512)),
                "shallow": (1, extent(500, 12_000), extent(200, 6000), extent(24, 1500)),
                "ragged": (1, extent(100, 6000), extent(100, 6000), extent(100, 6000)),
            }[kind]
        unit = rng.choice([8, 64, 128])
        rounded = [
            x | 1 if kind == "ragged" else x - x % (unit if x > 4 * unit else 8) for x in sizes[1:]
        ]
        layout = "NN" if kind == "ragged" else rng.choice(["NN", "NT"])
        yield Shape(kind, dtype, int(sizes[0]), *map(int, rounded), layout)


class Sweep:
    """Every candidate for one step, on the arrangement that the planner picks."""

    def __init__(self, gpu: Gpu, nest: Nest) -> None:
        setting = partial(Setting, gpu, nest.source, gemm="triton")
        nest, groups = arrangements.as_matrices(nest)
        _, arrangement, self.problem = matrices.best_arrangement(setting(), groups)
        self.copy_seconds = arrangement.copy_seconds(setting(many_steps=True))
        choice = choose(self.problem, gpu)
        self.pick = choice.tile, choice.split_k
        self.schedules: dict[tuple[Tile, int], Schedule] = {}
        for tile, split in candidates(self.problem, gpu):
            if (tile, split) == self.pick or self._can_help(gpu, tile, split):
                fresh = setting()
                tasks = matrices.gemm_tasks(fresh, nest, arrangement, self.problem, tile, split)
                self.schedules[tile, split] = schedule(fresh, tasks, 2)

    def _can_help(self, gpu: Gpu, tile: Tile, split: int) -> bool:
        """Leave out splits into empty slices, or into over 32 programs for each unit."""
        p = self.problem
        tiles = p.batch * math.ceil(p.m / tile.block_m) * math.ceil(p.n / tile.block_n)
        return split == 1 or split * tile.block_k <= p.k and tiles * split <= 32 * gpu.units


def nest_of(shape: Shape) -> Nest:
    a, b, c = (x.stride() for x in shape.operands("meta"))
    kept = [(shape.batch, a[0], b[0], c[0]), (shape.m, a[1], 0, c[1]), (shape.n, 0, b[2], c[2])]
    summed = [(shape.k, a[2], b[1], 0)]
    return Nest([x for x in kept if x[0] > 1], summed, (0, 1, 2), shape.dtype, shape.dtype)


def compile_all(schedules: Sequence[Schedule], device: torch.device) -> None:
    """Compile the kernels of all `schedules` together, which keeps every core busy."""
    variants = {launch.variant for each in schedules for launch in each.launches}
    print(f"Compiling {len(variants)} kernels", flush=True)
    binaries.binaries(variants, device)


class Stopwatch:
    """Device times. A long fill goes first, so that the host gets ahead and no launch waits."""

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._plug = torch.empty(1 << 28, dtype=torch.int32, device=device)

    def seconds(
        self, calls: Sequence[Callable[[], Any]], estimate: float, rounds: int
    ) -> list[float]:
        """Each call's median over `rounds`. `estimate` sets how many calls are timed together."""
        repeats = max(1, min(8, int(200e-6 / estimate)))
        events = []
        for call in list(calls) * rounds:
            start, end = (self._module.Event(enable_timing=True) for _ in range(2))
            self._plug.zero_()
            call()
            start.record()
            for _ in range(repeats):
                call()
            end.record()
            events.append((start, end))
        self._module.synchronize()
        times = [start.elapsed_time(end) * 1e-3 / repeats for start, end in events]
        return [statistics.median(times[i :: len(calls)]) for i in range(len(calls))]


def bound_call(each: Schedule, tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
    loaded, addresses = Loaded(each, tensors[0].device), [x.data_ptr() for x in tensors]
    return lambda: loaded.run(list(tensors), list(addresses))


def measure(shape: Shape, sweep: Sweep, device: torch.device, watch: Stopwatch) -> dict[str, Any]:
    """Time all candidates once, and then the fastest few, the pick and the vendor's nine times."""
    a, b, c = tensors = shape.operands(device)
    calls = {key: bound_call(each, tensors) for key, each in sweep.schedules.items()}
    calls[sweep.pick]()
    want = torch.matmul(a, b)
    if not (c - want).abs().max() <= 100 * torch.finfo(c.dtype).eps * want.abs().max():
        raise AssertionError(f"wrong result for {shape}")
    estimate = choose(sweep.problem, find_gpu(str(device))).predicted_seconds
    times = dict(zip(calls, watch.seconds(list(calls.values()), estimate, 1)))
    finalists = list({*sorted(times, key=times.__getitem__)[:5], sweep.pick})
    vendor = (
        partial(torch.bmm, a, b, out=c)
        if shape.batch > 1
        else partial(torch.mm, a[0], b[0], out=c[0])
    )
    *again, theirs = watch.seconds([*[calls[key] for key in finalists], vendor], estimate, 9)
    times.update(zip(finalists, again))
    return {
        "shape": vars(shape),
        "problem": sweep.problem,
        "copy_seconds": sweep.copy_seconds,
        "timings": [(*key, seconds) for key, seconds in times.items()],
        "pick": times[sweep.pick],
        "best": min(again),
        "vendor": theirs,
    }


def selection_seconds(shapes: Sequence[Shape], gpu: Gpu) -> float:
    """The median time of `select_gemm` on `shapes`, which it must not have seen."""
    times = []
    for x in shapes:
        start = time.perf_counter()
        select_gemm(x.m, x.n, x.k, batch=x.batch, dtype=x.dtype, device=gpu, layout=x.layout)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def summarize(cases: Sequence[dict[str, Any]]) -> str:
    rows = []
    groups = {"all": list(cases)}
    for field in ("dtype", "kind"):
        for case in cases:
            groups.setdefault(case["shape"][field], []).append(case)
    for name, group in groups.items():
        row = [name, str(len(group))]
        for rival in ("best", "vendor"):
            shares = [case[rival] / case["pick"] for case in group]
            row += [f"{statistics.geometric_mean(shares):.3f}", f"{min(shares):.2f}"]
        rows.append(row)
    return table(["shapes", "count", "of the best", "lowest", "of the vendor's", "lowest"], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.gpu_sweep", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtypes", nargs="+", default=["float16", "float32", "float64"])
    parser.add_argument("--shapes", type=int, default=108, help="per dtype; default: %(default)s")
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--save", type=Path, metavar="JSON", help="every timing, for gpu_fit")
    args = parser.parse_args(argv)
    gpu, device = find_gpu(args.device), torch.empty(0, device=args.device).device
    shapes = [x for dtype in args.dtypes for x in draw_shapes(dtype, args.shapes, args.seed)]
    sweeps = [Sweep(gpu, nest_of(shape)) for shape in shapes]
    compile_all([each for sweep in sweeps for each in sweep.schedules.values()], device)
    watch = Stopwatch(device)
    cases = [measure(shape, sweep, device, watch) for shape, sweep in zip(shapes, sweeps)]
    if args.save:
        args.save.write_text(json.dumps({"gpu": gpu.name, "cases": cases}))
    print(f"{gpu.name}: the speed of the model's pick, as a geometric mean")
    print(summarize(cases))
    fresh = [x for dtype in args.dtypes for x in draw_shapes(dtype, args.shapes, args.seed + 1)]
    print(f"A selection takes {selection_seconds(fresh, gpu) * 1e6:.0f} us")


if __name__ == "__main__":
    main()
