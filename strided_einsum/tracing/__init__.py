"""`fuse`: records what a function does to its arrays, and runs all of that as a few graphs."""

from .errors import TraceError
from .functions import FunctionPlan, fuse

__all__ = ["FunctionPlan", "TraceError", "fuse"]
