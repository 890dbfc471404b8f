"""The backend that `route_quimb` names. Arrays that are not ours go to their own library."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from autoray import do
from cotengra.contract import einsum as _host_einsum
from cotengra.contract import tensordot as _host_tensordot

from ..api import functions as api
from .handover import or_else

#: From this size on, an operand takes NumPy as long to permute as us to plan (benches.programs).
_LARGE_ELEMENTS = 1 << 17

_einsum = or_else(api.einsum, partial(do, "einsum"))
_tensordot = or_else(api.tensordot, partial(do, "tensordot"))


def einsum(equation: str, *operands: Any) -> Any:
    return (_host_einsum if _small(*operands) else _einsum)(equation, *operands)


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    return (_host_tensordot if _small(a, b) else _tensordot)(a, b, axes)


def _small(*operands: Any) -> bool:
    return all(
        [isinstance(x, np.ndarray | np.generic) and x.size < _LARGE_ELEMENTS for x in operands]
    )


def __getattr__(name: str) -> Callable[..., Any]:
    """Any other function, such as `transpose` or `stack`, is that of its arguments' library."""
    if name.startswith("_"):
        raise AttributeError(name)
    return partial(do, name)
