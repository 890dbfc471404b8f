"""The GEMM tiles that a card can run, and the registers and shared memory that each one takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from ...job import ITEM_BYTES
from .hardware import Gpu

HALVES = ("float16", "bfloat16")
SINGLES = ("float32", "complex64")
GEMM_DTYPES = (*HALVES, *SINGLES, "float64", "complex128")


class Tile(NamedTuple):
    """A GEMM kernel's shape. `math` is `tl.dot`'s input precision, or "float64" to widen."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    math: str = "ieee"
    descriptors: bool = False
    persistent: bool = False


def arithmetic(gpu: Gpu, dtype: str, method: str) -> tuple[float, bool]:
    """The peak FLOP/s of `dtype` products by `method`, and whether the matrix units do them."""
    peaks = gpu.peaks
    if dtype in HALVES:
        matrix = peaks.half
    elif method == "float64" or dtype not in SINGLES:
        return 1e12 * (peaks.double or peaks.vector_double), peaks.double > 0
    else:
        matrix = {
            "ieee": peaks.single,
            "tf32": peaks.tf32,
            "bf16x6": peaks.half / 6,
            "tf32x3": peaks.tf32 / 3,
        }[method]
    return 1e12 * (matrix or peaks.vector_single), matrix > 0


def methods(gpu: Gpu, dtype: str, tf32: bool) -> list[str]:
    """The ways to multiply `dtype` that are as exact as the caller asks."""
    if dtype not in SINGLES:
        return ["ieee"]
    if tf32 and gpu.peaks.tf32:
        return ["tf32"]
    if gpu.vendor == "nvidia" and gpu.peaks.double >= gpu.peaks.vector_single:
        return ["float64"]
    return ["ieee"]


@cache
def candidates(gpu: Gpu, dtype: str, tf32: bool = False) -> tuple[Tile, ...]:
    """Every tile that fits the card's registers and shared memory."""
    return tuple(
        tile
        for method in methods(gpu, dtype, tf32)
        for tile in _shapes(gpu, dtype, method)
        if registers(gpu, dtype, tile) <= 255 and shared_bytes(gpu, dtype, tile) <= gpu.shared_bytes
    )


def _shapes(gpu: Gpu, dtype: str, method: str) -> Iterator[Tile]:
    for m, n in itertools.product((16, 32, 64, 128, 256), repeat=2):
        if n > 2 * m or m > 8 * n:
            continue
        words = m * n * _sum_words(dtype, method)
        warps = 8 if words > 128 * 128 else 4 if m * n > 512 else 2
        for k in (32, 64) if dtype in HALVES else (16, 32):
            yield Tile(m, n, k, warps, 3, method)


def _sum_words(dtype: str, method: str) -> int:
    """32-bit registers that one element of the accumulator takes."""
    wide = method == "float64" or dtype in ("float64", "complex128")
    return (2 if wide else 1) * (2 if "complex" in dtype else 1)


def registers(gpu: Gpu, dtype: str, tile: Tile) -> int:
    """32-bit registers per lane."""
    lanes = tile.num_warps * gpu.wave
    words = _sum_words(dtype, tile.math)
    total = tile.block_m * tile.block_n * words / lanes
    fragments = 2 * math.sqrt(tile.block_m * tile.block_n / tile.num_warps) * 8 * words / gpu.wave
    return int(40 + total + fragments)


def shared_bytes(gpu: Gpu, dtype: str, tile: Tile) -> int:
    """Shared memory per program."""
    block = (tile.block_m + tile.block_n) * tile.block_k * ITEM_BYTES[dtype]
    return block * tile.num_stages


def occupancy(gpu: Gpu, dtype: str, tile: Tile) -> int:
    """How many programs a unit holds at once."""
    lanes = tile.num_warps * gpu.wave
    by_registers = gpu.register_bytes // (4 * lanes * min(registers(gpu, dtype, tile), 255))
    by_memory = gpu.shared_bytes // max(1, shared_bytes(gpu, dtype, tile))
    return max(1, min(by_registers, by_memory, 2048 // lanes))
