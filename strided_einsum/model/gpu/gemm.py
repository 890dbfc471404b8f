"""Chooses a GEMM's tile and split by predicting the time of every candidate."""

from __future__ import annotations

import math
import operator
from functools import lru_cache
from typing import Any

import numpy as np

from ...job import ITEM_BYTES
from .costs import CONSTANTS, Costs, Shapes, costs, predict, shape_of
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
    p, hertz = problem, gpu.ghz * 1e9
    rows, shapes, tile_costs = _costed(gpu, p.dtype, p.a, p.b, p.c, *_kind(p))
    sizes = (float(p.m), float(p.n), float(p.k), float(p.batch), float(p.fold or 1))
    found = predict(gpu, sizes, ITEM_BYTES[p.dtype], shapes, tile_costs, CONSTANTS)
    i = int(found.total.argmin())
    tile, split = rows[i]
    cycles = {
        "matrix units": found.blocks[i] * shapes.maths[i],
        "shared memory": found.blocks[i] * shapes.fragments[i],
        "load issue": found.blocks[i] * shapes.loads[i],
        "L2 reads": found.cache[i],
        "writing": found.writing[i],
        "memory": found.memory[i],
        "latency": found.latency[i],
        "adding slices": found.slices[i],
        "launch": CONSTANTS.launch,
    }
    terms = {name: float(value) / hertz for name, value in cycles.items()}
    held = footprint(gpu, p.dtype, tile, p.a.vector, p.b.vector)
    seconds = float(found.total[i]) / hertz
    return GemmChoice(*tile, split, seconds, int(found.programs[i]), held, terms, gpu.units)


def candidates(problem: Problem, gpu: Gpu) -> list[tuple[Tile, int]]:
    """Every tile and number of slices of K that `choose` considers."""
    return _costed(gpu, problem.dtype, problem.a, problem.b, problem.c, *_kind(problem))[0]


def _kind(p: Problem) -> tuple[bool, int, bool, bool]:
    """What the candidates depend on, beside the dtype and the matrices."""
    return p.tf32, min(p.fold, 32), bool(p.fold) and p.k > p.n, p.common


@lru_cache(1024)
def _costed(
    gpu: Gpu, dtype: str, a: Matrix, b: Matrix, c: Matrix, *kind: Any
) -> tuple[list[tuple[Tile, int]], Shapes, Costs]:
    a_, b_ = (Matrix(x.transposed, x.vector, gathered=x.gathered, plain=x.plain) for x in (a, b))
    rows, shapes = _shapes(gpu, dtype, a_, b_, *kind)
    return rows, shapes, costs(shapes, a, b, c, ITEM_BYTES[dtype], CONSTANTS)


@lru_cache(256)
def _shapes(
    gpu: Gpu, dtype: str, a: Matrix, b: Matrix, tf32: bool, fold: int, deep: bool, common: bool
) -> tuple[list[tuple[Tile, int]], Shapes]:
    like = Problem(1, 1, 1 + deep, 1, dtype, a, b, Matrix(), tf32, fold, common)
    least_k = 32 if ITEM_BYTES[dtype] == 2 else 16
    rows, entries = [], []
    for tile in tiles(gpu, dtype, tf32):
        m, n, k = tile[:3]
        if tile.descriptors and not (a.plain and b.plain):
            continue
        if common and (m, n, k // least_k) not in _COMMON:
            continue
        shape = shape_of(gpu, like, tile)
        if shape.occupancy or not rows:  # the smallest tile runs anywhere, if need be by spilling
            for split in SPLITS[: 1 if tile.persistent else None]:
                rows.append((tile, split))
                entries.append(shape._replace(split=split, occupancy=max(1, shape.occupancy)))
    return rows, Shapes(*np.array(entries, float).T.copy())


def least_seconds(p: Problem, gpu: Gpu) -> float:
    """A time that no tile beats: the arithmetic at the peak rate, or moving each matrix once."""
    rate = arithmetic(gpu, p.dtype, method(gpu, p.dtype, p.tf32))[0]
    return LAUNCH_SECONDS + max(_flops(p, p.m, p.n) / rate, _traffic_seconds(p, gpu))


def vendor_seconds(p: Problem, gpu: Gpu) -> float:
    """The device time of the vendor's GEMM on plain matrices. Fitted to cuBLAS on an H100."""
    item = ITEM_BYTES[p.dtype]
    rate = arithmetic(gpu, p.dtype, "tf32" if p.tf32 and gpu.peaks.tf32 else "ieee")[0]
    slowness = 1.08 if p.dtype in ("float64", "complex128") else 1.3
    if min(p.a.vector, p.b.vector, p.c.vector) * item < 16:
        slowness *= 4 if item == 2 else 1.15
    if gpu.vendor != "nvidia":  # where our own kernels have not been timed, a tie goes to theirs
        slowness *= 0.85
    flops = _flops(p, p.m + -p.m % 64, p.n + -p.n % 32)
    return 4.5e-6 + math.hypot(slowness * flops / rate, 1.1 * _traffic_seconds(p, gpu))


def _flops(p: Problem, m: int, n: int) -> int:
    return (8 if "complex" in p.dtype else 2) * p.batch * m * n * p.k


def _traffic_seconds(p: Problem, gpu: Gpu) -> float:
    elements = p.batch * (p.m * p.k + p.k * p.n + p.m * p.n)
    return traffic_seconds(gpu, elements * ITEM_BYTES[p.dtype])
