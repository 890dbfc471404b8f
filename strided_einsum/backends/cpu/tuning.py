"""What the planner knows of the processor, and the thresholds that choose among its routes."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from strided_einsum_kernels.cpu.host import host


class Tuning(NamedTuple):
    """Set on `benches.run` and `benches.changing`. Tests pass others to force a route."""

    vector_bytes: int
    registers: int
    l2_bytes: int
    #: A step of up to this many multiplications runs sooner without vectors than it is planned.
    tiny_multiplications: int = 2048
    #: The least work that repays one more thread.
    seconds_per_thread: float = 3e-6
    #: A tensor of up to so many blocks is not fetched ahead.
    cached_blocks: float = 4.0
    #: From this length on, `memcpy` writes whole lines without fetching them.
    memcpy_bytes: int = 4096
    huge_page_bits: int = 21
    #: A sum over more blocks than this is added up in groups, which keeps its rounding small.
    sum_blocks: int = 64
    #: Unless it is 0, this picks each step's lanes among the candidates, whatever they cost.
    forced_lanes: int = 0
    #: From so many steps on, small ones run side by side. That may keep so many more blocks of
    #: intermediates alive for each thread.
    wave_steps: int = 16
    wave_blocks: int = 48


@cache
def host_tuning() -> Tuning:
    return Tuning(host().vector_bytes, host().registers, host().l2_bytes)
