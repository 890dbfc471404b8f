"""Which array libraries the tests run on. `EINSUM_DEVICE` places the tensors (default "cpu")."""

import os

import pytest

try:
    import torch
except ModuleNotFoundError:
    if "EINSUM_DEVICE" in os.environ:
        raise
    torch = None

DEVICE = torch and torch.device(os.environ.get("EINSUM_DEVICE", "cpu"))

cases = pytest.mark.parametrize
on_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, timers or resource limits")
both = cases("lib", ["np", "torch"])


def table(names, /, **rows):
    """Parametrize over rows whose keyword is the case id."""
    return cases(names, list(rows.values()), ids=list(rows))


def is_tensor(x):
    return torch is not None and isinstance(x, torch.Tensor)


def is_torch_dtype(dtype):
    return torch is not None and isinstance(dtype, torch.dtype)
