"""Runs jobs on AMD, Intel and NVIDIA GPUs, with Triton kernels."""

from __future__ import annotations

from ...job import Job, Runner
from ...model.gpu.gemm import require_dtype
from ...model.gpu.hardware import Gpu, find_gpu
from ...program import Program
from .runner import GpuRunner
from .steps import lower_job

__all__ = ["compile_job", "compile_program", "lower_job"]


def compile_job(job: Job, gpu: Gpu | None = None) -> Runner:
    """A runner for `job`, planned for its device or for the record `gpu`."""
    return compile_program(lower_job(job), job, gpu)


def compile_program(program: Program, job: Job, gpu: Gpu | None = None) -> Runner:
    """A runner for `program`. Of `job` it reads the dtype, device, `gemm` and result shape."""
    gpu = gpu or find_gpu(job.device)
    require_dtype(gpu, job.dtype)
    return GpuRunner(program, job, gpu)
