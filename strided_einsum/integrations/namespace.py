"""What cotengra and quimb expect of a backend besides contractions, from the array's library."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

#: The NumPy functions that they ask for, and torch's name for each.
_TORCH_NAMES = {
    "abs": "abs",
    "array": "as_tensor",
    "asarray": "as_tensor",
    "empty_like": "empty_like",
    "log10": "log10",
    "max": "max",
    "stack": "stack",
}


def lookup(name: str) -> Callable[..., Any]:
    """The package's `__getattr__`, which keeps `max` and `abs` out of its public names."""
    if name not in _TORCH_NAMES:
        raise AttributeError(f"module 'strided_einsum' has no attribute {name!r}")
    return partial(_call, name)


def _call(name: str, first: Any, *args: Any, **keywords: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch and isinstance(first[0] if name == "stack" else first, torch.Tensor):
        return getattr(torch, _TORCH_NAMES[name])(first, *args, **keywords)
    return getattr(np, name)(first, *args, **keywords)
