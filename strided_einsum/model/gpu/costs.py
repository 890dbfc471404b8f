"""The GEMM model's formulas: what a tile costs a unit, and from that, a whole GEMM's time.

They work on arrays with one entry per candidate. Times are in cycles of one unit until the end.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...job import ITEM_BYTES
from .hardware import Gpu
from .loops import LINE_BYTES, SECTOR_BYTES
from .problem import Matrix, Problem
from .tiles import Tile, arithmetic, footprint, fragment_elements, is_asynchronous, uses_wgmma

#: An array with an entry per candidate, or one number for all.
Values = Any


class Constants(NamedTuple):
    """In cycles, unless they are ratios. Fitted on an H100 by `benches/gpu_fit.py`."""

    wgmma: float = 0.804  # cycles taken per cycle at the peak rate, by kind of instruction
    mma: float = 3.57
    double: float = 1.25
    fragment: float = 0.969  # per 128 bytes that matrix instructions read from shared memory
    wgmma_fragment: float = 0.66
    conflict: float = 1.51  # times that, for 8-byte elements that do not run along K
    load: float = 4.07  # per load instruction of a warp
    staged_load: float = 5.1  # the same, through registers
    gather: float = 1.3  # times those, when K is looked up
    read_sector: float = 0.383
    read_line: float = 1.06
    write_sector: float = 0.516
    write_line: float = 0.298
    write_partial: float = 1.08  # per sector that is written only in part
    store: float = 4.69  # per store instruction of a warp
    exchange: float = 3.16  # per 128 bytes of results passed between lanes
    start: float = 31.2  # per warp of a program
    program: float = 65.1  # per program
    fill: float = 1.76  # the share of its loads that filling the pipeline costs
    barrier: float = 165.0  # per block of K
    solo: float = 1.0  # how much of a block's other work a lone program cannot hide
    latency: float = 574.0  # of a load from L2
    far_latency: float = 904.0  # more, from memory
    ends: float = 326.0  # from a program's start to its first block, and its last to its end
    persistent_ends: float = 438.0
    persistent_write: float = 1.38  # the share of a tile's writing that the next cannot hide
    describe: float = 5630.0  # making the descriptors
    blend: float = 3.19  # the norm in which a unit's resources add up
    crowd: float = 2.85  # the norm in which throughput and latency add up
    bound: float = 2.43  # the norm in which the units' time and memory's add up
    memory: float = 1.11  # time taken per time at the peak bandwidth
    read_burst: float = 12.5  # bytes that a run costs memory beyond its own
    write_burst: float = 15.3
    reread: float = 0.883  # the share of the operands that each wave takes from memory again
    cache: float = 0.382  # the share of L2 that keeps a GEMM's matrices between calls
    launch: float = 3240.0
    add_launch: float = 2390.0  # of the kernel that adds the slices
    add_sector: float = 2.53
    add_slice: float = 71.6


CONSTANTS = Constants()

#: Cycles taken per cycle at the peak rate, where no timings have been fitted.
_MATRIX_UNITS, _VECTOR_UNITS = 1.15, 1.5


class Shapes(NamedTuple):
    """The candidates, and what they hold and do whatever the sizes and runs."""

    m: Values
    n: Values
    k: Values
    warps: Values
    split: Values
    fold: Values
    occupancy: Values
    prefetched: Values  # blocks in flight while one is multiplied
    persistent: Values
    described: Values
    maths: Values  # per block of K, as are the next two
    fragments: Values
    loads: Values


def fold_rows(block_m: int, problem: Problem) -> int:
    """The rows of a tile that follow A's run, while the others follow C's; 1 without a fold."""
    if not problem.fold:
        return 1
    side = 1 << (block_m.bit_length() - 1) // 2
    # The odd factor of two goes to the larger matrix, but only if its run is short of a sector.
    if problem.k > problem.n and side * ITEM_BYTES[problem.dtype] < SECTOR_BYTES:
        side = block_m // side
    return min(side, 1 << (problem.fold - 1).bit_length())


def shape_of(gpu: Gpu, p: Problem, tile: Tile, c: Constants = CONSTANTS) -> Shapes:
    """One tile's entry, for an unsplit K."""
    item, (m, n, k) = ITEM_BYTES[p.dtype], tile[:3]
    peak, on_matrix_units = arithmetic(gpu, p.dtype, tile.math)
    wgmma = uses_wgmma(gpu, p.dtype, tile)
    narrow = item == 2 or tile.math == "tf32"
    slowness = (
        c.wgmma if wgmma else _MATRIX_UNITS if not gpu.hopper else c.mma if narrow else c.double
    )
    flops = (8 if "complex" in p.dtype else 2) * m * n * k
    maths = (
        flops * gpu.units * gpu.ghz * 1e9 / peak * (slowness if on_matrix_units else _VECTOR_UNITS)
    )
    if wgmma:
        fragments = c.wgmma_fragment * (m + n * m / 64)
    elif gpu.vendor == "intel" and tile.descriptors:  # blocks go straight to registers
        fragments = 0.25 * fragment_elements(p.dtype, tile)
    else:
        crossing = (p.a.transposed + (not p.b.transposed)) / 2 if item >= 8 else 0
        fragments = c.fragment * fragment_elements(p.dtype, tile) * c.conflict**crossing
    loads, prefetched = 0.0, tile.num_stages - 1.0
    for rows, matrix in ((m, p.a), (n, p.b)) if not tile.descriptors else ():
        asynchronous = is_asynchronous(gpu, item * matrix.vector)
        each = (c.load if asynchronous else c.staged_load) * (c.gather if matrix.gathered else 1)
        loads += each * rows * k / (matrix.vector * gpu.wave) * (2 if item == 16 else 1)
        prefetched = prefetched if asynchronous else 1.0 if gpu.vendor == "amd" else 0.5
    occupancy = footprint(gpu, p.dtype, tile, p.a.vector, p.b.vector).occupancy
    traits = (prefetched, tile.persistent, tile.descriptors)
    work = (maths, fragments * k * item / LINE_BYTES, loads)
    return Shapes(m, n, k, tile.num_warps, 1, fold_rows(m, p), occupancy, *traits, *work)


class Traffic(NamedTuple):
    """What moving one element of a matrix costs."""

    cycles: Values  # of the path between a unit and L2
    bytes: Values  # of memory's bandwidth


def traffic(matrix: Matrix, width: Values, item: Values, written: bool, c: Constants) -> Traffic:
    """The cost of a matrix whose tiles are `width` elements wide in its fast direction."""
    row = np.minimum(matrix.run, width) * item
    align = np.gcd(np.asarray(row, np.int64), matrix.align_bytes)
    sectors = (row + SECTOR_BYTES - np.minimum(align, SECTOR_BYTES)) / SECTOR_BYTES
    lines = (row + LINE_BYTES - align) / LINE_BYTES
    if written:
        partial = np.minimum(sectors, 2 * (sectors - row / SECTOR_BYTES))
        cycles = c.write_sector * sectors + c.write_line * lines + c.write_partial * partial
    else:
        cycles = c.read_sector * sectors + c.read_line * lines
    burst = np.minimum((c.write_burst if written else c.read_burst) / row, 0.5)
    return Traffic(cycles * item / row, item * (matrix.waste + burst))


class Costs(NamedTuple):
    """What each candidate costs, whatever the sizes."""

    core: Values  # per block of K: matrix units, shared memory and issue, to the power `blend`
    read_a: Values  # per block of K
    read_b: Values
    serial: Values  # per block of K, for a program that has its unit to itself
    write: Values  # per tile
    finish: Values
    ends: Values
    bytes: tuple[Values, Values, Values]


def costs(s: Shapes, a: Matrix, b: Matrix, out: Matrix, item: Values, c: Constants) -> Costs:
    """Combine the candidates with the matrices' runs."""
    folded = s.fold > 1
    read_a = traffic(a, np.where(folded, s.fold, np.where(a.transposed, s.m, s.k)), item, False, c)
    read_b = traffic(b, np.where(b.transposed, s.k, s.n), item, False, c)
    # Partial sums are dense, and are single precision at least.
    split = s.split > 1
    width = np.where(out.transposed, s.m / s.fold, s.n)
    write = traffic(out, width, item, True, c)
    size = np.where(split, np.maximum(item, 4), item)
    write_cycles = np.where(split, c.write_sector * size / SECTOR_BYTES, write.cycles) * s.m * s.n
    stores = c.store / (32 * out.vector) * (1 - s.described) + c.exchange * size / LINE_BYTES
    finish = stores * s.m * s.n + c.start * s.warps + c.program + c.fill * s.loads * s.prefetched
    hidden = np.where(s.persistent, c.persistent_write, 1)
    others = c.solo * (s.fragments + s.loads)
    return Costs(
        s.maths**c.blend + (s.fragments + s.loads) ** c.blend,
        read_a.cycles * s.m * s.k,
        read_b.cycles * s.n * s.k,
        np.hypot(s.maths, others) * np.maximum(1, 4 / s.warps) + c.barrier,
        write_cycles * hidden,
        finish * hidden,
        np.where(s.persistent, c.persistent_ends, c.ends + c.describe * s.described),
        (read_a.bytes, read_b.bytes, write.bytes),
    )


class Prediction(NamedTuple):
    """Cycles, but for `programs`."""

    total: Values
    programs: Values
    blocks: Values  # of K, that the busiest unit works through
    cache: Values
    writing: Values
    latency: Values
    memory: Values
    slices: Values


def predict(
    gpu: Gpu, sizes: tuple[Values, ...], item: Values, s: Shapes, x: Costs, c: Constants
) -> Prediction:
    """The time of each candidate for `sizes`: m, n, k, the batch, and the extent of the fold."""
    m, n, k, batch, fold = sizes
    tiles_m = np.ceil(fold / s.fold) * np.ceil(m / fold * s.fold / s.m)
    tiles_n = np.ceil(n / s.n)
    programs = tiles_m * tiles_n * (batch * s.split)
    blocks = np.ceil(k / (s.k * s.split))
    per_unit = np.ceil(programs / gpu.units)  # the last wave takes its time however empty it is

    # Loads and stores past an edge are masked, and move nothing.
    full_m, full_n = m / (tiles_m * s.m), n / (tiles_n * s.n)
    cache = (x.read_a * full_m + x.read_b * full_n) * (k / (s.k * s.split))
    writing = x.write * (full_m * full_n) + x.finish
    work = (x.core * blocks**c.blend + (cache + writing) ** c.blend) ** (1 / c.blend)

    # The further the matrices are from fitting the last cache, the more comes from memory.
    capacity = c.cache * max(gpu.l2_bytes, gpu.last_level_bytes)
    size_bytes = batch * (m * k + k * n + m * n) * item
    missed = np.clip(size_bytes / capacity - 1, 0, 1)
    wait = c.latency + c.far_latency * missed * np.minimum(1, 2 / tiles_n)
    alone = blocks * np.maximum(x.serial, wait / s.prefetched) + writing + x.ends
    latency = np.ceil(per_unit / s.occupancy) * np.maximum(alone - work, 0)
    together = np.minimum(per_unit, s.occupancy)
    busy = per_unit * work
    hidden = (busy**c.crowd + (latency + busy / together) ** c.crowd) ** (1 / c.crowd)
    units = np.where(together > 1, hidden, busy + latency)

    # Programs that run together share rows of A. B comes again for each such band, unless it stays.
    bands = np.maximum(1, tiles_m * (c.reread / 8) * np.clip(k * n * item / capacity - 0.5, 0, 1))
    moved = x.bytes[0] * (m * k) + x.bytes[1] * (k * n) * bands + x.bytes[2] * (m * n)
    memory = moved * (batch * missed * c.memory * gpu.ghz * 1e9 / gpu.bytes_per_second)

    partials = s.split * (batch * m * n * np.maximum(item, 4) / SECTOR_BYTES / gpu.units)
    slices = (s.split > 1) * (c.add_launch + c.add_sector * partials + c.add_slice * s.split)
    total = (units**c.bound + memory**c.bound) ** (1 / c.bound) + slices
    total += c.launch + c.describe * s.persistent
    return Prediction(
        total,
        programs,
        per_unit * blocks,
        per_unit * cache,
        per_unit * writing,
        latency,
        memory,
        slices,
    )
