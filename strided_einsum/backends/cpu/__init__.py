"""Compiled CPU kernels."""

from ..array import compile_job

__all__ = ["compile_job"]
