"""Chooses the backend for a job."""

from __future__ import annotations

from importlib import import_module

from .backends import array
from .job import ITEM_BYTES, Job, Runner

#: Library calls predicted to take less than this are not worth lowering and compiling.
_SMALL_SECONDS = 30e-6
_SMALL_OPERANDS = 16


def compile_job(job: Job) -> Runner:
    """A runner for `job`, on the backend that suits its device, dtype and size."""
    backend = {"cpu": "cpu", "cuda": "gpu", "xpu": "gpu"}.get(job.device.partition(":")[0])
    if job.engine == "array" or backend is None or job.dtype not in ITEM_BYTES:
        return array.compile_job(job)
    if backend == "cpu" and job.engine == "auto" and len(job.strides) <= _SMALL_OPERANDS:
        # torch has no matmul for bool or the wide unsigned integers.
        if job.library == "numpy" or not job.dtype.startswith(("bool", "uint")):
            runner = array.compile_job(job)
            if runner.predicted_seconds < _SMALL_SECONDS:
                return runner
    return import_module(f"{__package__}.backends.{backend}").compile_job(job)
