"""Chooses a GEMM's tile and split by predicting the time of every candidate."""

from __future__ import annotations

import math
import operator
from functools import lru_cache
from typing import Any

import numpy as np

from ...job import ITEM_BYTES
from .costs import Costs, Prediction, Shapes, constants_for, costs, predict, shape_of
from .hardware import Gpu, find_gpu
from .loops import LAUNCH_SECONDS, traffic_seconds
from .problem import GemmChoice, Matrix, Problem
from .tiles import GEMM_DTYPES, Tile, arithmetic, footprint, method, tiles

SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 512)

#: The shapes of the tiles that small steps share, with K in units of the shallowest block.
_COMMON = {(16, 16, 2), (32, 32, 2), (64, 16, 1), (64, 32, 1), (64, 64, 1)}


def select_gemm(
    m: int,
    n: int,
    k: int,
    *,
    batch: int = 1,
    dtype: Any = "float16",
    device: Gpu | str = "cuda",
    layout: str = "NN",
    tf32: bool = False,
) -> GemmChoice:
    """The kernel that the model picks for `batch` products of `m x k` by `k x n` matrices.

    Nothing is run, so with a named card this needs no GPU, torch or Triton.

    Args:
        dtype: A floating-point or complex dtype, or its name.
        device: A card's name such as "mi300x", a torch device, or a `Gpu` record.
        layout: For A and B, "N" if it is row-major and "T" if column-major. C is row-major.
        tf32: Whether float32 may be rounded to TF32.
    """
    gpu, name = find_gpu(device), _dtype_name(dtype)
    m, n, k, batch = map(operator.index, (m, n, k, batch))
    if min(m, n, k, batch) < 1:
        raise ValueError(f"sizes must be positive, not {m=}, {n=}, {k=}, {batch=}")
    if layout not in ("NN", "NT", "TN", "TT"):
        raise ValueError(f"layout must be 'NN', 'NT', 'TN' or 'TT', not {layout!r}")
    require_dtype(gpu, name)
    a, b = (letter == "T" for letter in layout)
    if swapped := m < n:  # the kernel then computes the transpose
        m, n, a, b = n, m, not b, not a
    sides = ((m, k, a), (k, n, b), (m, n, swapped))
    a_, b_, c_ = (Matrix.dense(rows, columns, name, t) for rows, columns, t in sides)
    choice = choose(Problem(m, n, k, batch, name, a_, b_, c_, tf32), gpu)
    return choice.transposed() if swapped else choice


def _dtype_name(dtype: Any) -> str:
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in GEMM_DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(GEMM_DTYPES)}, not {name!r}")
    return name


def require_dtype(gpu: Gpu, dtype: str) -> None:
    """Raise if the card cannot compute in `dtype`."""
    if dtype in ("float64", "complex128") and not gpu.peaks.vector_double:
        raise TypeError(f"this GPU ({gpu.name}) has no float64 arithmetic, which {dtype} needs")


@lru_cache(4096)
def choose(problem: Problem, gpu: Gpu) -> GemmChoice:
    """The candidate with the least predicted time."""
    p, cycle = problem, 1e-9 / gpu.ghz
    rows, shapes, tile_costs = _costed(gpu, p.dtype, p.a, p.b, p.c, *_kind(p, gpu))
    sizes = (float(p.m), float(p.n), float(p.k), float(p.batch), float(p.fold or 1))
    every = predict(gpu, sizes, ITEM_BYTES[p.dtype], shapes, tile_costs, constants_for(gpu))
    i = int(every.total.argmin())
    (tile, split), found = rows[i], Prediction(*[values.item(i) for values in every])
    program = found.per_unit * cycle
    block = found.blocks * program
    terms = {
        "matrix units": block * shapes.maths.item(i),
        "shared memory": block * shapes.fragments.item(i),
        "load issue": block * shapes.loads.item(i),
        "L2 reads": program * found.cache,
        "writing": program * found.writing,
        "memory": cycle * found.memory,
        "latency": cycle * found.latency,
        "adding slices": cycle * found.slices,
        "launch": cycle * constants_for(gpu).launch,
    }
    held = footprint(gpu, p.dtype, tile, p.a.vector, p.b.vector)
    seconds = cycle * found.total
    return GemmChoice(*tile, split, seconds, int(found.programs), held, terms, gpu.units)


def candidates(problem: Problem, gpu: Gpu) -> list[tuple[Tile, int]]:
    """Every tile and number of slices of K that `choose` considers."""
    return _costed(gpu, problem.dtype, problem.a, problem.b, problem.c, *_kind(problem, gpu))[0]


def _kind(p: Problem, gpu: Gpu) -> tuple[bool, int, bool, bool, int]:
    """What the candidates depend on, beside the dtype and the matrices."""
    # A slice needs a few blocks of K, and large tiles in many waves need no slices.
    slices = min(p.k / 32, 8 * gpu.units * 128 * 128 / (p.batch * p.m * p.n))
    most = 1 if slices < 2 else 4 if slices < 6 else 16 if slices < 32 else SPLITS[-1]
    return p.tf32, min(p.fold, 32), bool(p.fold) and p.k > p.n, p.common, most


@lru_cache(1024)
def _costed(
    gpu: Gpu, dtype: str, a: Matrix, b: Matrix, c: Matrix, *kind: Any
) -> tuple[list[tuple[Tile, int]], Shapes, Costs]:
    a_, b_ = (Matrix(x.transposed, x.vector, gathered=x.gathered, plain=x.plain) for x in (a, b))
    rows, shapes = _shapes(gpu, dtype, a_, b_, *kind)
    return rows, shapes, costs(shapes, a, b, c, ITEM_BYTES[dtype], constants_for(gpu))


@lru_cache(1024)
def _shapes(
    gpu: Gpu,
    dtype: str,
    a: Matrix,
    b: Matrix,
    tf32: bool,
    fold: int,
    deep: bool,
    common: bool,
    most_slices: int,
) -> tuple[list[tuple[Tile, int]], Shapes]:
    like = Problem(1, 1, 1 + deep, 1, dtype, a, b, Matrix(), tf32, fold, common)
    least_k = 32 if ITEM_BYTES[dtype] == 2 else 16
    found = []
    for tile in tiles(gpu, dtype, tf32):
        if tile.descriptors and not (a.plain and b.plain):
            continue
        if not common or (tile.block_m, tile.block_n, tile.block_k // least_k) in _COMMON:
            found.append((tile, shape_of(gpu, like, tile, constants_for(gpu))))
    # If nothing fits, the smallest tile still runs, by spilling.
    found = [x for x in found if x[1].occupancy] or [
        (found[0][0], found[0][1]._replace(occupancy=1))
    ]
    splits = [
        [1] if tile.persistent else [x for x in SPLITS if x <= most_slices] for tile, _ in found
    ]
    rows = [(tile, split) for (tile, _), each in zip(found, splits) for split in each]
    table = np.repeat(np.array([shape for _, shape in found], float), list(map(len, splits)), 0)
    return rows, Shapes(*table.T.copy())._replace(split=np.array([x for _, x in rows], float))


def least_seconds(p: Problem, gpu: Gpu) -> float:
    """A time that no tile beats: the arithmetic at the peak rate, or moving each matrix once."""
    rate = arithmetic(gpu, p.dtype, method(gpu, p.dtype, p.tf32))[0]
    return LAUNCH_SECONDS + max(_flops(p, p.m, p.n) / rate, _traffic_seconds(p, gpu))


def vendor_seconds(p: Problem, gpu: Gpu) -> float:
    """The device time of the vendor's GEMM on plain matrices. Fitted to cuBLAS on an H100."""
    item = ITEM_BYTES[p.dtype]
    rate = arithmetic(gpu, p.dtype, "tf32" if p.tf32 and gpu.peaks.tf32 else "ieee")[0]
    slowness = 1.1 if p.dtype in ("float64", "complex128") else 1.26 if item == 2 else 1.4
    slowness *= (1 + (80 if item == 2 else 10) / p.k) * (1 + 20 / p.n)
    if min(p.a.vector, p.b.vector, p.c.vector) * item < 16 or (p.m | p.n | p.k) * item % 16:
        slowness *= 8 if item == 2 else 1.35
    if gpu.vendor != "nvidia":  # where our own kernels have not been timed, a tie goes to theirs
        slowness *= 0.85
    flops = _flops(p, p.m + -p.m % 64, p.n + -p.n % (32 if p.n <= 32 else 64))
    return 4.5e-6 + math.hypot(slowness * flops / rate, 1.1 * _traffic_seconds(p, gpu))


def _flops(p: Problem, m: int, n: int) -> int:
    return (8 if "complex" in p.dtype else 2) * p.batch * m * n * p.k


def _traffic_seconds(p: Problem, gpu: Gpu) -> float:
    elements = p.batch * (p.m * p.k + p.k * p.n + p.m * p.n)
    return traffic_seconds(gpu, elements * ITEM_BYTES[p.dtype])
