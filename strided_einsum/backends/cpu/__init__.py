"""Runs a program on compiled kernels, as nested loops over cache-sized blocks."""

from .runner import CpuRunner as compile_job

__all__ = ["compile_job"]
