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

    wgmma: float = 1.0  # cycles taken per cycle at the peak rate, by kind of instruction
    mma: float = 6.11
    double: float = 1.21
    fragment: float = 0.757  # per 128 bytes that matrix instructions read from shared memory
    wgmma_fragment: float = 0.453
    conflict: float = 1.99  # times that, for 8-byte elements that do not run along K
    widen: float = 2.26  # times that, for fragments that are widened to float64
    load: float = 4.8  # per load instruction of a warp
    staged_load: float = 6.06  # the same, through registers
    gather: float = 1.73  # times those, when K is looked up
    read_sector: float = 0.508
    read_line: float = 0.688
    read_partial: float = 0.899  # per sector that lanes read only in part
    described_read: float = 0.982  # times the others, for a descriptor
    hot: float = 2.86  # more, for reading a B so small that all units ask for the same lines
    hot_bytes: float = 8370.0  # the size at which that has halved
    write_sector: float = 0.159
    write_line: float = 0.301
    write_partial: float = 0.954  # per sector that is written only in part
    store: float = 4.82  # per store instruction of a warp
    exchange: float = 3.1  # per 128 bytes of results passed between lanes
    start: float = 35.5  # per warp of a program
    program: float = 22.6  # per program
    fill: float = 1.32  # the share of its loads that filling the pipeline costs
    barrier: float = 98.2  # per block of K
    solo: float = 1.24  # how much of a block's other work a lone program cannot hide
    latency: float = 632.0  # of a load from L2
    far_latency: float = 1210.0  # more, from memory
    ends: float = 228.0  # from a program's start to its first block, and its last to its end
    persistent_ends: float = 227.0
    persistent_write: float = 1.46  # the share of a tile's writing that the next cannot hide
    describe: float = 6570.0  # making the descriptors
    blend: float = 3.79  # the norm in which a unit's resources add up
    crowd: float = 2.77  # the norm in which throughput and latency add up
    bound: float = 3.43  # the norm in which the units' time and memory's add up
    lone_bound: float = 2.54  # how much lower it is for programs that have a unit to themselves
    memory: float = 1.01  # time taken per time at the peak bandwidth
    read_burst: float = 29.8  # bytes that a run costs memory beyond its own
    write_burst: float = 31.3
    reread: float = 0.285  # the share of what L2 cannot keep that does come from memory again
    cache: float = 0.361  # the share of L2 that keeps a GEMM's matrices between calls
    launch: float = 3660.0
    add_launch: float = 2670.0  # of the kernel that adds the slices
    add_sector: float = 2.35
    add_slice: float = 12.7


CONSTANTS = Constants()

#: For AMD and Intel, where nothing has been timed. Their loads pass through registers into a single
#: buffer, with a barrier on each side, so less overlaps; and L2 gets no benefit of the doubt.
_UNTIMED = CONSTANTS._replace(blend=2, crowd=2, barrier=2 * CONSTANTS.barrier, reread=1)

#: Cycles taken per cycle at the peak rate, where no timings have been fitted.
_MATRIX_UNITS, _VECTOR_UNITS = 1.15, 1.5

#: The bandwidth of a cache behind L2, over that of memory.
_LAST_LEVEL_SPEED = 1.5

#: Row tiles that programs sweep together across the columns.
GROUP_ROWS = 8


def constants_for(gpu: Gpu) -> Constants:
    return CONSTANTS if gpu.vendor == "nvidia" else _UNTIMED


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


def shape_of(gpu: Gpu, p: Problem, tile: Tile, c: Constants) -> Shapes:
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
        fragments *= c.widen if tile.math == "float64" else 1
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


def traffic(
    matrix: Matrix, width: Values, item: Values, described: Values, written: bool, c: Constants
) -> Traffic:
    """The cost of a matrix whose tiles are `width` elements wide in its fast direction."""
    row = np.minimum(matrix.run, width) * item
    align = np.gcd(np.asarray(row, np.int64), matrix.align_bytes)
    sectors = (row + SECTOR_BYTES - np.minimum(align, SECTOR_BYTES)) / SECTOR_BYTES
    lines = (row + LINE_BYTES - align) / LINE_BYTES
    partial = np.minimum(sectors, 2 * (sectors - row / SECTOR_BYTES))
    if written:
        cycles = c.write_sector * sectors + c.write_line * lines + c.write_partial * partial
    else:
        cycles = c.read_sector * sectors + c.read_line * lines
        # Lanes that move less than 16 bytes go through L1, which keeps the rest of the sector.
        bypasses = matrix.vector * item == 16
        cycles = np.where(
            described, c.described_read * cycles, cycles + c.read_partial * partial * bypasses
        )
    burst = np.minimum((c.write_burst if written else c.read_burst) / row, 0.5)
    return Traffic(cycles * item / row, item * (matrix.waste + burst))


class Costs(NamedTuple):
    """What each candidate costs, whatever the sizes."""

    core: Values  # per block of K: matrix units, shared memory and issue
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
    read_a = traffic(
        a, np.where(folded, s.fold, np.where(a.transposed, s.m, s.k)), item, s.described, False, c
    )
    read_b = traffic(b, np.where(b.transposed, s.k, s.n), item, s.described, False, c)
    width = np.where(out.transposed, s.m / s.fold, s.n)
    write = traffic(out, width, item, s.described, True, c)
    size = item + 2 * (item == 2) * (s.split > 1)  # partial sums are single precision at least
    write_cycles = write.cycles * size / item * s.m * s.n
    stores = c.store / (32 * out.vector) * (1 - s.described) + c.exchange * size / LINE_BYTES
    finish = stores * s.m * s.n + c.start * s.warps + c.program + c.fill * s.loads * s.prefetched
    hidden = np.where(s.persistent, c.persistent_write, 1)
    others = c.solo * (s.fragments + s.loads)
    return Costs(
        _norm(s.fragments + s.loads, s.maths, c.blend),
        read_a.cycles * s.m * s.k,
        read_b.cycles * s.n * s.k,
        np.hypot(s.maths, others) * np.maximum(1, 4 / s.warps) + c.barrier,
        write_cycles * hidden,
        finish * hidden,
        np.where(s.persistent, c.persistent_ends, c.ends + c.describe * s.described),
        (read_a.bytes, read_b.bytes, write.bytes),
    )


class Prediction(NamedTuple):
    """Counts, and then cycles."""

    total: Values  # cycles
    programs: Values
    per_unit: Values  # programs on the busiest unit
    blocks: Values  # of K, in a program
    cache: Values  # per program, as is the next
    writing: Values
    latency: Values
    memory: Values
    slices: Values


def predict(
    gpu: Gpu, sizes: tuple[Values, ...], item: Values, s: Shapes, x: Costs, c: Constants
) -> Prediction:
    """The time of each candidate for `sizes`: m, n, k, the batch, and the extent of the fold."""
    m, n, k, batch, fold = sizes
    exact_m, exact_n, exact_k = m / s.m, n / s.n, k / (s.k * s.split)
    tiles_m = np.ceil(fold / s.fold) * np.ceil(exact_m * s.fold / fold)
    tiles_n, blocks = np.ceil(exact_n), np.ceil(exact_k)
    programs = tiles_m * tiles_n * (batch * s.split)
    per_unit = np.ceil(programs / gpu.units)  # the last wave takes its time however empty it is

    # Loads and stores past an edge are masked, and move nothing. A small B that every unit reads
    # lies in few of L2's slices, which then have to serve them all.
    full_m, full_n = exact_m / tiles_m, exact_n / tiles_n
    crowded = 1 + c.hot / (1 + batch * k * n * item / c.hot_bytes)
    cache = (x.read_a * full_m + x.read_b * full_n * crowded) * exact_k
    writing = x.write * (full_m * full_n) + x.finish
    work = _norm(x.core * blocks, cache + writing, c.blend)

    # Programs that share a unit hide each other's waits; a lone one pays for all of its own.
    size_bytes = batch * (m * k + k * n + m * n) * item
    missed = _clip(size_bytes / (c.cache * gpu.l2_bytes) - 1)
    wait = c.latency + c.far_latency * missed / tiles_n
    alone = blocks * np.maximum(x.serial, wait / s.prefetched) + writing + x.ends
    latency = np.ceil(per_unit / s.occupancy) * np.maximum(alone - work, 0)
    together, busy = np.minimum(per_unit, s.occupancy), per_unit * work
    units = np.where(together > 1, _norm(busy, latency + busy / together, c.crowd), busy + latency)

    memory: Values = 0 * units
    if isinstance(missed, np.ndarray) or missed:
        moved = _bytes_past_l2(gpu, sizes, item, tiles_m, tiles_n, together, s, x, c)
        cached = 1 - _clip(size_bytes / max(1, gpu.last_level_bytes) - 0.5)
        rate = gpu.bytes_per_second * (1 + cached * (_LAST_LEVEL_SPEED - 1))
        memory = moved * (missed * c.memory * gpu.ghz * 1e9 / rate)
        units = _norm(memory, units, 1 + (c.bound - 1) / (1 + c.lone_bound / s.occupancy))

    partials = batch * m * n * (item + 2 * (item == 2)) / SECTOR_BYTES / gpu.units
    slices = (s.split > 1) * (c.add_launch + (c.add_sector * partials + c.add_slice) * s.split)
    total = units + slices + (c.launch + c.describe * s.persistent)
    return Prediction(total, programs, per_unit, blocks, cache, writing, latency, memory, slices)


def _bytes_past_l2(
    gpu: Gpu,
    sizes: tuple[Values, ...],
    item: Values,
    tiles_m: Values,
    tiles_n: Values,
    together: Values,
    s: Shapes,
    x: Costs,
    c: Constants,
) -> Values:
    """The programs on one die cover a patch of tiles, which shares its rows of A and columns of B.

    Each patch reads those again, unless L2 has kept them since the patch before.
    """
    m, n, k, batch, _ = sizes
    patch = together * (gpu.units / gpu.dies)
    rows = np.minimum(tiles_m, np.maximum(GROUP_ROWS, patch / tiles_n))
    kept = c.cache * gpu.l2_bytes / gpu.dies / (k * item)  # rows or columns
    again_a = np.maximum(tiles_n * rows / patch - 1, 0) * _clip(rows * s.m / kept - 0.5)
    again_b = (tiles_m / rows - 1) * _clip(n / kept - 0.5)
    a, b = (1 + c.reread * again_a) * (m * k), (1 + c.reread * again_b) * (k * n)
    return batch * (x.bytes[0] * a + x.bytes[1] * b + x.bytes[2] * (m * n))


def _norm(x: Values, y: Values, power: Values) -> Values:
    """The time of two things that overlap in part: their sum at power 1, the larger at infinity."""
    return y * (1 + (x / y) ** power) ** (1 / power)


def _clip(x: Values) -> Values:
    """`x` held between 0 and 1, without NumPy's cost for a single number."""
    return (abs(x) - abs(x - 1) + 1) / 2
