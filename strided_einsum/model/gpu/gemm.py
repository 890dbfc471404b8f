"""Chooses a GEMM's tile and split by predicting the time of every candidate."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...job import ITEM_BYTES
from .hardware import Gpu
from .tiles import HALVES, Tile, arithmetic, candidates, occupancy

SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 512)


class Matrix(NamedTuple):
    """How a GEMM's operand or result lies in memory."""

    transposed: bool = False  # it runs fastest down its columns
    vector: int = 1  # elements that one lane can move at once
    spread: float = 1.0  # bytes of the sectors that a warp touches, over the bytes that it uses
    plain: bool = False  # a single aligned pitch, which a tensor descriptor can express


class Problem(NamedTuple):
    m: int
    n: int
    k: int
    batch: int
    dtype: str
    a: Matrix
    b: Matrix
    c: Matrix
    tf32: bool = False
    folded: bool = False
    common: bool = False  # keep to a few tiles, so that small steps share binaries and launches


@dataclass(frozen=True)
class GemmChoice:
    tile: Tile
    split_k: int
    predicted_seconds: float


@cache
def _table(gpu: Gpu, dtype: str, tf32: bool, common: bool, folded: bool) -> Any:
    tiles = candidates(gpu, dtype, tf32)
    if common:
        keep = {(16, 16), (32, 32), (64, 16), (64, 64)}
        tiles = tuple(
            t
            for t in tiles
            if t[:2] in keep and t.block_k == (32 if dtype in HALVES or t.block_m < 64 else 16)
        )
    if folded:
        tiles = tuple(t for t in tiles if t.block_m >= 128)
    rows = [(t, s) for t in tiles for s in SPLITS]
    columns = [
        (*t[:5], s, occupancy(gpu, dtype, t), arithmetic(gpu, dtype, t.math)[0]) for t, s in rows
    ]
    return rows, np.array(columns, float).T.copy()


@lru_cache(4096)
def choose(p: Problem, gpu: Gpu) -> GemmChoice:
    rows, (bm, bn, bk, warps, stages, split, occ, rate) = _table(
        gpu, p.dtype, p.tf32, p.common, p.folded
    )
    item = ITEM_BYTES[p.dtype]
    hz = gpu.ghz * 1e9
    steps = np.ceil(p.k / (bk * split))
    programs = np.ceil(p.m / bm) * np.ceil(p.n / bn) * p.batch * split
    per_unit = np.ceil(programs / gpu.units)
    maths = (8 if "complex" in p.dtype else 2) * bm * bn * bk / (0.85 * rate / gpu.units / hz)
    l2 = (np.minimum(bm, p.m) * p.a.spread + np.minimum(bn, p.n) * p.b.spread) * bk * item / 32
    issue = (bm / p.a.vector + bn / p.b.vector) * bk / 32 * 3
    busy = np.sqrt(maths**2 + l2**2 + issue**2)
    store = np.minimum(bm, p.m) * np.minimum(bn, p.n) * item * p.c.spread / 24
    work = steps * busy + store + 150
    alone = work + steps * 250 + 2500
    seconds = np.hypot(per_unit * work, np.ceil(per_unit / occ) * (alone - work)) / hz
    dram = p.batch * (p.m * p.k + p.n * p.k + p.m * p.n) * item / (0.85 * gpu.bytes_per_second)
    extra = (split > 1) * (2e-6 + split * (2 * p.batch * p.m * p.n * max(4, item) / 2e12 + 2e-8))
    seconds = 1e-6 + (seconds**3 + dram**3) ** (1 / 3) + extra
    best = int(seconds.argmin())
    return GemmChoice(*rows[best], float(seconds[best]))


def vendor_seconds(p: Problem, gpu: Gpu) -> float:
    """The time of the vendor's GEMM on plain matrices, with its call."""
    rate, _ = arithmetic(gpu, p.dtype, "tf32" if p.tf32 and gpu.peaks.tf32 else "ieee")
    flops = (8 if "complex" in p.dtype else 2) * p.batch * max(p.m, 64) * max(p.n, 64) * p.k
    moved = p.batch * (p.m * p.k + p.n * p.k + p.m * p.n) * ITEM_BYTES[p.dtype]
    return 15e-6 + flops / (0.8 * rate) + moved / gpu.bytes_per_second
