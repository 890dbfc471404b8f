"""A device as path search sees it: three rates and the memory that is free."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from ..ir.dtypes import ITEM_BYTES
from ..ir.network import Network
from ..system import workspace
from . import cpu

#: Python's time to cut the operands of one slice and to start its runner.
SLICE_SECONDS = 15e-6
#: Less memory than this is taken to be there, without asking the system.
SURELY_FREE_BYTES = 64 << 20


class Machine(NamedTuple):
    """A step takes `step_seconds`, plus its arithmetic, plus its reads and writes."""

    multiplications_per_second: float
    elements_per_second: float
    step_seconds: float
    item_bytes: int
    #: How much faster elements move where a stem's steps share their passes over memory.
    stem_speedup: float = 1.0

    def on(self, network: Network) -> Machine:
        """The rates for `network`. Its steps share passes if it is made of wires of qubits."""
        if self.stem_speedup == 1 or not {*network.sizes} <= {1, 2, 4}:
            return self
        ends = Counter([c for term in (*network.terms, network.output) for c in term])
        if max(ends.values(), default=0) > 2:
            return self
        moving = self.elements_per_second * self.stem_speedup
        return self._replace(elements_per_second=moving, stem_speedup=1.0)


@lru_cache(maxsize=64)
def machine(dtype: str, device: str, threads: int) -> Machine:
    """The rates of `device`: torch's name for one, or a card's such as "h100"."""
    item = ITEM_BYTES.get(dtype, 16)
    if device.partition(":")[0] in ("cpu", "meta", "mps", "xla", "hpu", "mtia"):
        rate = cpu.multiplications_per_second(dtype, threads)
        # Most intermediates are still in cache when they are read.
        return Machine(rate, 1.5 * cpu.bytes_per_second(threads) / item, cpu.STEP_SECONDS, item)
    from .gpu.hardware import find_gpu, gpu_rates
    from .gpu.stem import stem_speedup

    rates = gpu_rates(device, dtype)
    rate = rates.flops_per_second / (8 if dtype.startswith("complex") else 2)
    speedup = stem_speedup(find_gpu(device), dtype)
    return Machine(rate, rates.bytes_per_second / item, rates.seconds_per_step, item, speedup)


def free_bytes(device: str) -> int | None:
    """What this process can still allocate on `device`, or None where that is unknown."""
    kind = device.partition(":")[0]
    if kind in ("cuda", "xpu"):
        import torch

        api = getattr(torch, kind)
        idle = api.memory_reserved(device) - api.memory_allocated(device)
        try:
            return int(api.mem_get_info(device)[0] + idle)
        except RuntimeError:  # as on Intel's integrated GPUs, and under WSL2
            return int(
                api.get_device_properties(device).total_memory - api.memory_allocated(device)
            )
    return workspace.free_bytes() if kind == "cpu" else None
