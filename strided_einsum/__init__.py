"""A fast einsum engine for tensor networks."""

from typing import TYPE_CHECKING

from .api.environments import environments
from .api.functions import einsum, ncon, release_memory, tensordot
from .api.inference import argmax, marginals, sample
from .api.permutations import permute, transpose
from .api.plans import Plan, contract_path, plan
from .api.stored import load_plan  # noqa: F401
from .instances import Instance, load_instance, save_instance
from .integrations import route_dask, route_pgmpy, route_pyscf, route_quimb, route_torch
from .integrations.optimizers import PathOptimizer, register_cotengra
from .model.gpu.gemm import select_gemm
from .tracing import TraceError, fuse

if not TYPE_CHECKING:
    from .integrations.namespace import lookup as __getattr__  # noqa: F401

__version__ = "0.2.0"
__all__ = [
    "Instance",
    "PathOptimizer",
    "Plan",
    "TraceError",
    "argmax",
    "contract_path",
    "einsum",
    "environments",
    "fuse",
    "load_instance",
    "marginals",
    "ncon",
    "permute",
    "plan",
    "register_cotengra",
    "release_memory",
    "route_dask",
    "route_pgmpy",
    "route_pyscf",
    "route_quimb",
    "route_torch",
    "sample",
    "save_instance",
    "select_gemm",
    "tensordot",
    "transpose",
]
