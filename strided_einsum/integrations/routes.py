"""One function for each host. A host is imported only when it is routed."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..api.functions import einsum, tensordot
from ..frontend.options import Options
from .handover import or_else


def route_torch(**options: Any) -> ExitStack:
    """Send this thread's calls of `torch.einsum` to the engine, however it was imported."""
    from .torch_einsum import begin

    stack = _new_stack(options)
    stack.callback(begin(options))
    return stack


def route_pyscf(**options: Any) -> ExitStack:
    """Send `pyscf.lib.einsum` and `pyscf.lib.contract` to the engine.

    PySCF's modules bind those functions as they are imported. Both look pytblis up on each call,
    so standing in for it reaches every module, and undoing that leaves nothing behind.
    """
    from h5py import Dataset
    from pyscf.lib import numpy_helper

    def contract(subscripts: str, *operands: Any, **keywords: Any) -> Any:
        # PySCF's C routines and in-place sums want C order, but transposes must stay views.
        layout = {"order": "C"} if len(operands) > 1 else {}
        return einsum(subscripts, *operands, **{**layout, **options, **keywords})

    def routed(subscripts: str, *operands: Any, **keywords: Any) -> Any:
        # PySCF passes HDF5 datasets as operands, and reads them whole.
        arrays = [x[()] if isinstance(x, Dataset) else x for x in operands]
        return either(subscripts, *arrays, **keywords)

    either = or_else(contract, numpy_helper._numpy_einsum)
    stack = _new_stack(options)
    _replace(stack, numpy_helper, "pytblis", SimpleNamespace(einsum=routed, contract=routed))
    _replace(stack, numpy_helper, "EINSUM_BACKEND", "pytblis")
    return stack


def route_dask(**options: Any) -> ExitStack:
    """Send dask.array's `einsum` and `tensordot` on NumPy chunks in this process to the engine."""
    from dask.array import dispatch

    stack = _new_stack(options)
    ours: Any
    for lookup, ours in [(dispatch.einsum_lookup, einsum), (dispatch.tensordot_lookup, tensordot)]:
        theirs = lookup.dispatch(np.ndarray)
        # dask dispatches on one chunk's class, so masked and sparse chunks arrive here too.
        lookup.register(np.ndarray, or_else(partial(ours, **options), theirs))
        stack.callback(lookup.register, np.ndarray, theirs)
    return stack


def route_pgmpy(**options: Any) -> ExitStack:
    """Send the contractions of pgmpy's variable elimination and factor sums to the engine."""
    from pgmpy.factors import base
    from pgmpy.inference import ExactInference

    def contract(*args: Any, optimize: Any = None, **keywords: Any) -> Any:
        # pgmpy asks for a greedy path, and normalizes the result in place, so it must be no view.
        result = einsum(*args, **options, **keywords)
        return result if len(args) > 3 else result * 1

    stack = _new_stack(options)
    for module in (base, ExactInference):
        _replace(stack, module, "contract", or_else(contract, module.contract))
    return stack


def route_quimb() -> ExitStack:
    """Make the engine quimb's backend for large contractions and for the operators of DMRG."""
    import quimb.tensor

    stack = ExitStack()
    stack.enter_context(
        quimb.tensor.contract_backend(f"{__package__}.quimb_backend", set_globally=True)
    )
    stack.enter_context(quimb.tensor.tensor_linop_backend("strided_einsum", set_globally=True))
    return stack


def _new_stack(options: dict[str, Any]) -> ExitStack:
    Options.of(**options)  # a bad option is refused here, and not deep inside the host
    return ExitStack()


def _replace(stack: ExitStack, module: Any, name: str, value: Any) -> None:
    if hasattr(module, name):
        stack.callback(setattr, module, name, getattr(module, name))
    else:
        stack.callback(delattr, module, name)
    setattr(module, name, value)
