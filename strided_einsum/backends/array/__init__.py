"""Runs a job with the operands' own library: for small calls, other dtypes and other devices.

With torch every operation here is differentiable and traceable.
"""

from .runner import ArrayRunner

compile_job = ArrayRunner

__all__ = ["ArrayRunner", "compile_job"]
