"""`transpose` and `permute`: an array with its axes in another order, as a view and as a copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from strided_einsum_kernels.loading import load

from ..arrays.numpy import as_array
from ..ir.binding import Array
from .dispatch import checked_out, recorder
from .functions import einsum


def transpose(a: Array, axes: Sequence[int] | None = None) -> Array:
    """A view of `a` with its axes permuted, as `numpy.transpose` gives; reversed by default."""
    if record := recorder(a):
        return record(transpose, a, axes)
    if hasattr(type(a), "__einsum__"):
        return a._permuted(axes)
    if type(a) is np.ndarray or not hasattr(a, "new_empty"):
        return as_array(a, "a").transpose(axes)
    return einsum(a, range(np.ndim(a)), _permutation(a, axes))


def permute(
    a: Array,
    axes: Sequence[int] | None = None,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """Copy `a` with its axes permuted, into a new C-order array or into `out`."""
    if record := recorder(a):
        return record(permute, a, axes, out=out, threads=threads)
    order = _permutation(a, axes)
    if out is None:
        if hasattr(a, "new_empty"):
            return load("strided_einsum.autograd.tensors").permuted(a, order, threads)
        a = as_array(a, "a")
        if _has_kernel(a.dtype) and not a.transpose(order).flags.c_contiguous:  # or it is a view
            copy = einsum(a, range(a.ndim), order, order="C", threads=threads)
            same = (copy.dtype.char, copy.dtype.metadata) == (a.dtype.char, a.dtype.metadata)
            return copy if same else copy.view(a.dtype)
        out = np.empty([a.shape[axis] for axis in order], a.dtype)
    source, target = a, out
    if isinstance(a, np.ndarray) and isinstance(out, np.ndarray) and a.dtype == out.dtype:
        if out.shape != (shape := tuple([a.shape[axis] for axis in order])):
            raise ValueError(f"out has shape {out.shape}, not the result's {shape}")
        if a.dtype.hasobject or not a.itemsize:
            checked_out(out)[...] = as_array(a, "a").transpose(order)
            return out
        if not _has_kernel(a.dtype):
            # Items without arithmetic are moved as words, along one more axis.
            word = np.dtype(f"u{math.gcd(a.itemsize, 8)}")
            source, target = [x[..., None].view(word) for x in (as_array(a, "a"), checked_out(out))]
            order = [*order, a.ndim]
    einsum(source, range(len(order)), order, out=target, threads=threads)
    return out


def _has_kernel(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.isnative and dtype.char not in "gG"


def _permutation(a: Array, axes: Sequence[int] | None) -> Sequence[int]:
    rank = np.ndim(a)
    if axes is None:
        return range(rank - 1, -1, -1)
    if len(axes) != rank:
        raise ValueError(f"axes {tuple(axes)} do not match an array with {rank} axes")
    return normalize_axis_tuple(axes, rank, "axes")
