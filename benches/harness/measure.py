"""Timing one engine on one case. This runs in the engine's own process."""

from __future__ import annotations

import ctypes
import gc
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import strided_einsum as se

from .cases import Case
from .command import run_command
from .engines import ENGINES, YARDSTICKS, is_ours

#: What one measurement found; saved as JSON.
Run = dict[str, Any]

SAMPLES = 32  # entries of a result that are compared between engines
SHORTEST_TIMING = 2e-4  # seconds; faster calls are timed in batches
HOPELESS = 2.5  # a peer this many times slower than the best is timed only once


def measure(
    engine: str, case: Case, budget: float, best: float, started: Callable[[], None]
) -> Run:
    """Make one warm call, then time calls for about `budget` seconds.

    `best` is the fastest peer's time so far, or infinity. `started` is called around the first
    call, which tells the parent how long that takes.
    """
    library, build = ENGINES[engine].library, ENGINES[engine].build
    if build is None:
        return run_command(case, library == "torch", budget)
    operands = case.operands(library)
    out = None
    if case.beta is not None:
        ones = np.ones(case.instance.network.result_shape, case.dtype)
        out = case.place(ones, library, case.dtype)
    call = build(case, operands, out)
    call = _synchronized(
        _with_gradients(call, operands, case) if case.backward else call, case.device
    )

    started()
    start = time.perf_counter()
    result = call()
    run: Run = {"first_seconds": time.perf_counter() - start}
    started()
    if case.backward:
        run["fingerprint"] = [float(gradient.abs().mean().log()) for gradient in result]
    elif engine not in YARDSTICKS:
        run["fingerprint"] = fingerprint(result, case)
    del result

    if is_ours(engine):
        se.release_memory()  # so that the workspace kept between calls is counted
    peak_bytes = _watch_memory(case.device)
    if is_ours(engine):
        call()
    foreign_load = _watch_load(case.device)
    times = _timings(call, budget, best, batch=case.device == "cpu")
    run |= {"seconds": statistics.median(times), "calls": len(times)}
    return run | {"load": foreign_load(), "peak": peak_bytes()}


def _with_gradients(call: Callable[[], Any], operands: list[Any], case: Case) -> Callable[[], Any]:
    """`call` and its backward pass, from a random C-order cotangent."""
    import torch

    shape = case.instance.network.result_shape
    weights = np.asarray(np.random.default_rng(1).random(shape, np.float32) + 0.5)
    cotangent = case.place(weights, "torch", case.dtype)
    for x in operands:
        x.requires_grad_()
    return lambda: torch.autograd.grad(call(), operands, cotangent)


def _timings(call: Callable[[], Any], budget: float, best: float, batch: bool) -> list[float]:
    times: list[float] = []
    repeats = 1
    deadline = time.perf_counter() + budget
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        elapsed = time.perf_counter() - start
        if batch and elapsed < SHORTEST_TIMING and not times:
            repeats *= 4
            continue
        times.append(elapsed / repeats)
        if min(times) > HOPELESS * best and (len(times) >= 5 or sum(times) > budget / 3):
            break
    return times


def _synchronized(call: Callable[[], Any], device: str) -> Callable[[], Any]:
    if device == "cpu":
        return call
    import torch

    synchronize = torch.get_device_module(torch.device(device)).synchronize
    synchronize(device)

    def call_and_wait() -> Any:
        result = call()
        synchronize(device)
        return result

    return call_and_wait


def _watch_load(device: str) -> Callable[[], float]:
    """Return a function that gives the share of the CPUs that others used from now on."""
    if sys.platform != "linux" or device != "cpu":
        return lambda: 0.0

    def foreign_seconds() -> float:
        user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
        return (user + nice + system) / os.sysconf("SC_CLK_TCK") - time.process_time()

    before, start = foreign_seconds(), time.perf_counter()
    cores = os.cpu_count() or 1
    # The kernel counts in ticks of 10 ms, so one tick on each core is forgiven.
    return lambda: max(
        0.0, ((foreign_seconds() - before) / cores - 0.01) / (time.perf_counter() - start)
    )


def _watch_memory(device: str) -> Callable[[], int | None]:
    """Return a function that gives the most memory held from now on, beyond what is held now."""
    gc.collect(1)
    if device != "cpu":
        import torch

        module = torch.get_device_module(torch.device(device))
        module.reset_peak_memory_stats(device)
        held = module.memory_allocated(device)
        return lambda: module.max_memory_allocated(device) - held
    if sys.platform != "linux":
        return lambda: None
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    resident = _high_water_bytes()
    return lambda: _high_water_bytes() - resident


def _high_water_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def fingerprint(result: Any, case: Case) -> list[float]:
    """A few numbers that stand for a result: sampled entries, and its extremes.

    The extremes show an entry that was left out or is garbage, wherever it is.
    """
    shape = case.instance.network.result_shape
    if tuple(result.shape) != shape:
        raise ValueError(f"the result has shape {tuple(result.shape)}, not {shape}")
    if 0 in shape:
        return []
    if case.device == "cpu" and case.dtype != "bfloat16":
        result = np.asarray(result).astype(case.dtype, copy=False)
    # Entries are read one by one, since torch cannot gather from a tensor of high rank.
    where = np.random.default_rng(0).integers(0, shape, (SAMPLES, len(shape))).tolist()
    entries = [complex(result[tuple(index)]) for index in where]
    real = result.real
    if not isinstance(real, np.ndarray):
        real = real.permute(sorted(range(real.ndim), key=real.stride, reverse=True)).reshape(-1)
    parts = [z.real for z in entries] + [z.imag for z in entries if "complex" in case.dtype]
    return [*parts, float(real.min()), float(real.max())]


def agree(a: list[float], b: list[float], dtype: str) -> bool:
    """Whether two fingerprints differ by no more than rounding explains."""
    tolerances = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 3e-4, "complex64": 1e-3}
    tolerance = tolerances.get(dtype, 1e-9 if dtype in ("float64", "complex128") else 0)
    return bool(np.allclose(a, b, rtol=0, atol=tolerance * np.max(np.abs(b), initial=0)))


def median_seconds(call: Callable[[], Any], budget: float) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times[-999:]) < budget and len(times) < 999:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
