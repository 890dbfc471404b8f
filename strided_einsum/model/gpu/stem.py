"""Predicts the time of the kernel that takes a large tensor through several small matrices."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...ir.dtypes import ITEM_BYTES
from .costs import norm
from .hardware import Gpu
from .loops import LAUNCH_SECONDS, traffic_seconds

#: What `Gpu.unfit` holds once such a kernel has not fitted.
STEM_BLOCKS = (0, 0, 0)
#: The least and the greatest side of a gate.
SIDES = 4, 64
#: The fewest columns in the result of a matrix instruction.
LEAST_WIDTH = 8

#: The most elements of a tile that a lane can hold.
_LANE_ELEMENTS = 32
#: The rows and the terms of a matrix instruction.
_WARP_ROWS, _DEPTH = 16, 16


class StemConstants(NamedTuple):
    """Fitted to drawn passes on an H100. Those that are no ratios are in cycles of a unit."""

    maths: float = 1.0  # cycles taken per cycle at the peak rate
    exchange: float = 0.0299  # per word of a tile that passes between lanes
    rounding: float = 0.0133  # per word that is rounded to float32, and widened again
    barrier: float = 8.11  # per warp and gate
    spill: float = 0.0649  # more than those, where a lane holds the most elements
    idle: float = 0.399  # more, with four warps on a unit
    lone: float = 0.234  # and for a program that has a unit to itself
    start: float = 7.31  # tiles' worth of time that a program takes to start
    read_burst: float = 8.73  # bytes that a run costs memory beyond its own
    write_burst: float = 55.0
    bound: float = 5.2  # the norm in which the units' time and memory's add up


CONSTANTS = StemConstants()


class Pass(NamedTuple):
    """One crossing of memory."""

    dtype: str
    gates: tuple[tuple[int, int], ...]  # each one's k and n
    tile: int  # elements, as it is read
    tiles: int
    read_run: int  # elements of a tile that lie side by side
    written_run: int


class Team(NamedTuple):
    """How a pass is shared out, and its time."""

    seconds: float
    warps: int
    turns: int  # tiles that a program takes
    registers: int  # the most for a lane


def has_stems(gpu: Gpu, dtype: str) -> bool:
    """Whether the kernel serves `dtype` on this card. It needs float64 matrix units."""
    served = dtype in ("float32", "float64", "complex64")
    return served and gpu.reached.double > 0 and STEM_BLOCKS not in gpu.unfit


def stem_speedup(gpu: Gpu, dtype: str) -> float:
    """What path search may divide the price of a stem's traffic by. Only circuits were timed."""
    return 4.0 if dtype == "complex64" and has_stems(gpu, dtype) else 1.0


def stages(gpu: Gpu) -> int:
    """Asynchronous copies keep two tiles on their way."""
    return 3 if gpu.vendor == "nvidia" else 1


def _tile_sizes(p: Pass) -> list[int]:
    """The elements of a tile before each gate, and after the last."""
    sizes = [p.tile]
    for k, n in p.gates:
        sizes.append(sizes[-1] // k * n)
    return sizes


def shared_bytes(gpu: Gpu, p: Pass) -> int:
    """The gates in float64, the tiles on their way, and one that passes between lanes."""
    item, parts = ITEM_BYTES[p.dtype], 1 + ("complex" in p.dtype)
    gates = sum([8 * parts * max(k, _DEPTH) * n for k, n in p.gates])
    return gates + item * ((stages(gpu) - 1) * p.tile + max(_tile_sizes(p)))


def best_team(gpu: Gpu, p: Pass, c: StemConstants = CONSTANTS) -> Team | None:
    """The fastest team that has room for the tile, if any has."""
    teams = [team(gpu, p, warps, c) for warps in (2, 4, 8)]
    return min(filter(None, teams), default=None)


def team(gpu: Gpu, p: Pass, warps: int, c: StemConstants = CONSTANTS) -> Team | None:
    """So many warps on each tile, or None if it does not suit them."""
    item, sizes, lanes = ITEM_BYTES[p.dtype], _tile_sizes(p), warps * gpu.wave
    held, shared = max(sizes) // lanes, shared_bytes(gpu, p)
    if held > _LANE_ELEMENTS or shared > gpu.shared_bytes:
        return None
    for size, (k, n) in zip(sizes, p.gates):
        # Triton gives each warp its own rows only if they outnumber the columns.
        if size // max(k, LEAST_WIDTH) < max(k, n, _WARP_ROWS * warps):
            return None
    registers = 128 if held * item <= 64 else 256
    by_registers = gpu.register_bytes // (4 * lanes * registers)
    occupancy = min(by_registers, (gpu.shared_bytes + 1024) // (shared + 1024))
    cycles = _tile_cycles(gpu, p, c) + c.barrier * warps * len(p.gates)
    cycles *= 1 + c.spill * (held == _LANE_ELEMENTS)
    cycles *= 1 + c.idle * (4 / (occupancy * warps)) ** 2 + c.lone * (occupancy == 1)

    def busy(turns: int) -> float:
        waves = math.ceil(p.tiles / turns / (gpu.units * occupancy))
        return waves * occupancy * (turns + c.start) * cycles / (1e9 * gpu.ghz)

    turns = min([x for x in (32, 16, 8, 4, 2, 1) if p.tiles % x == 0], key=busy)
    moved = sizes[0] * (item + c.read_burst / p.read_run)
    moved += sizes[-1] * (item + c.write_burst / p.written_run)
    seconds = norm(traffic_seconds(gpu, p.tiles * moved), busy(turns), c.bound)
    return Team(LAUNCH_SECONDS + seconds, warps, turns, min(registers, 255))


def _tile_cycles(gpu: Gpu, p: Pass, c: StemConstants) -> float:
    """A gate too small for a matrix instruction costs as much as one that fills it."""
    parts, sizes = 1 + ("complex" in p.dtype), _tile_sizes(p)
    results = [x // k * max(n, LEAST_WIDTH) * parts for x, (k, n) in zip(sizes, p.gates)]
    flops = sum([2 * x * max(parts * k, _DEPTH) for x, (k, _) in zip(results, p.gates)])
    cycles = c.maths * flops * gpu.units * gpu.ghz / (1e3 * gpu.reached.double)
    cycles += c.rounding * sum(results) * (p.dtype != "float64")
    return cycles + c.exchange * sum(sizes) * ITEM_BYTES[p.dtype] / 4
