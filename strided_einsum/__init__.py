"""A fast einsum engine for tensor networks."""

from .api import einsum, permute, release_memory, tensordot, transpose
from .instances import Instance, load_instance

__all__ = [
    "Instance",
    "einsum",
    "load_instance",
    "permute",
    "release_memory",
    "tensordot",
    "transpose",
]
