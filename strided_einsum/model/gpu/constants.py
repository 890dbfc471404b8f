"""The GEMM model's constants: the same for every shape, dtype and layout."""

from __future__ import annotations

from typing import NamedTuple

from .hardware import Gpu


class Constants(NamedTuple):
    """In cycles, unless they are ratios. Fitted on an H100 and an H200 by `benches/gpu_fit.py`."""

    wgmma: float = 1.0  # cycles taken per cycle at the peak rate, by kind of instruction
    mma: float = 5.84  # which only tiles too small to fill the matrix units use
    double: float = 1.19
    uneven: float = 1.13  # times those, for two blocks whose warps take different rows
    spill: float = 1.04  # and for a tile that leaves no registers spare
    fragment: float = 0.697  # per 128 bytes that matrix instructions read from shared memory
    wgmma_fragment: float = 1.16
    conflict: float = 2.72  # times that, for 8-byte elements that do not run along K
    widen: float = 2.68  # times that, for fragments that are widened to float64
    load: float = 4.43  # per load instruction of a warp
    staged_load: float = 3.61  # the same, through registers
    gather: float = 1.81  # times those, when K is looked up
    read_sector: float = 0.519
    read_line: float = 0.771
    read_partial: float = 0.905  # per sector that lanes read only in part
    hot: float = 18.4  # more, for reading a B so small that all units ask for the same lines
    hot_bytes: float = 549.0  # the size at which that has halved
    write_sector: float = 0.214
    write_line: float = 0.104
    write_partial: float = 1.48  # per sector that is written only in part
    store: float = 2.67  # per store instruction of a warp
    exchange: float = 3.16  # per 128 bytes of results passed between lanes
    start: float = 21.2  # per warp of a program
    program: float = 2.31  # per program
    fill: float = 1.88  # the share of its loads that filling the pipeline costs
    barrier: float = 188.0  # per block of K
    solo: float = 1.34  # how much of a block's other work a lone program cannot hide
    idle: float = 0.648  # the share of its time that it loses, with two warps for four schedulers
    latency: float = 864.0  # of a load from L2
    far_latency: float = 638.0  # more, from memory
    ends: float = 149.0  # from a program's start to its first block, and its last to its end
    persistent_write: float = 1.3  # times the cost of writing, which holds up the next tile
    describe: float = 9250.0  # making the descriptors
    blend: float = 9.52  # the norm in which a unit's resources add up
    crowd: float = 1.34  # the norm in which throughput and latency add up
    wgmma_barrier: float = 52.8  # those four for `wgmma`, which runs beside its warps
    wgmma_solo: float = 1.24
    wgmma_blend: float = 3.06
    wgmma_crowd: float = 1.57
    bound: float = 4.58  # the norm in which the units' time and memory's add up
    lone_bound: float = 3.8  # how much lower it is for programs that have a unit to themselves
    memory: float = 1.0  # time taken per time at the peak bandwidth
    read_burst: float = 23.6  # bytes that a run costs memory beyond its own
    write_burst: float = 13.7
    read_waste: float = 0.438  # times a byte that is used, for one that only shares its sector
    write_waste: float = 2.73
    reread: float = 0.0459  # the share of what L2 cannot keep that does come from memory again
    cache: float = 0.371  # the share of L2 that keeps a GEMM's matrices between calls
    launch: float = 3220.0
    add_launch: float = 2500.0  # of the kernel that adds the slices
    add_sector: float = 2.31
    add_slice: float = 36.5


CONSTANTS = Constants()

#: For AMD and Intel, where nothing has been timed. Their loads pass through registers into a single
#: buffer, with a barrier on each side, so less overlaps; and L2 gets no benefit of the doubt.
_UNTIMED = CONSTANTS._replace(blend=2, crowd=1.3, barrier=2 * CONSTANTS.barrier, reread=1)

#: Cycles taken per cycle at the peak rate, where no timings have been fitted.
MATRIX_UNITS, VECTOR_UNITS = 1.15, 1.5

#: The least time per time at the peak rate of `wgmma`, which draws more power than a card has.
THROTTLED = 1.4

#: The bandwidth of a cache behind L2, over that of memory.
LAST_LEVEL_SPEED = 1.5


def constants_for(gpu: Gpu) -> Constants:
    return CONSTANTS if gpu.vendor == "nvidia" else _UNTIMED
