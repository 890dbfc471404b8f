"""The right values, from NumPy's plain nested loops in higher precision.

Floating-point results may be off by a few roundings of the sum of the absolute values of the
terms, so any summation order is accepted.
"""

import functools

import numpy as np
import pytest

import strided_einsum as se
from support.libraries import DEVICE, is_tensor, is_torch_dtype, torch
from support.operands import host


def result_dtype(operands):
    if is_tensor(operands[0]):
        return functools.reduce(torch.promote_types, [x.dtype for x in operands])
    return np.result_type(*[np.asarray(x).dtype for x in operands])


def numpy_dtype(dtype):
    return host(torch.zeros((), dtype=dtype)).dtype if is_torch_dtype(dtype) else dtype


def expect(eq, operands, dtype=None):
    """The right values, the error allowed on each, and the result dtype."""
    dtype = result_dtype(operands) if dtype is None else dtype
    plain = numpy_dtype(dtype)
    arrays = [host(x) for x in operands]
    if plain.kind in "biu":
        exact = np.einsum(eq, *[a.astype(np.int64) for a in arrays], optimize=False)
        return np.asarray(exact).astype(plain), 0, dtype
    eps = float((torch.finfo if is_torch_dtype(dtype) else np.finfo)(dtype).eps)
    wide = np.result_type(plain, np.longdouble if eps < 1e-10 else np.float64)
    arrays = [a.astype(wide) for a in arrays]
    exact = np.einsum(eq, *arrays, optimize=False)
    scale = np.einsum(eq, *[np.abs(a).astype(float) for a in arrays], optimize=False)
    roundings = len(arrays) * (1 if eps > 1e-4 else 8)
    floor = 2.0**-24 if plain == np.float16 else 0
    return np.asarray(exact), roundings * (eps * scale + floor), dtype


def require(condition, message):
    """An assertion that does not print its (possibly huge) arrays."""
    __tracebackhide__ = True
    if not condition:
        raise AssertionError(message)


def agree(got, want, slack, dtype):
    __tracebackhide__ = True
    tensor = is_torch_dtype(dtype)
    require(isinstance(got, torch.Tensor if tensor else (np.ndarray, np.generic)), type(got))
    require(not tensor or got.device.type == DEVICE.type, "result on another device")
    require(got.dtype == dtype, f"dtype {got.dtype}, expected {dtype}")
    got, want = host(got), np.asarray(want)
    require(got.shape == want.shape, f"shape {got.shape}, expected {want.shape}")
    with np.errstate(all="ignore"):
        good = got == want
        if want.dtype.kind in "fc":
            good = good | (np.isnan(got) & np.isnan(want))
            good = good | (np.isfinite(want) & (np.abs(got - want) <= slack))
    bad = ~np.asarray(good)
    require(not bad.any(), f"{bad.sum()} of {bad.size} wrong: {got[bad][:3]} for {want[bad][:3]}")


def verify(eq, *operands, same_as=None, gives=None, **options):
    """Check library, dtype, shape and values, and that operands are untouched."""
    __tracebackhide__ = True
    before = [host(x) for x in operands]
    expected = expect(same_as or eq, operands, gives)
    got = se.einsum(eq, *operands, **options)
    agree(got, *expected)
    if options.get("out") is not None:
        require(got is options["out"], "out was not returned")
    for x, old in zip(operands, before):
        require(np.array_equal(host(x), old, equal_nan=True), "an operand was modified")
    return got


def near(got, want, like, rtol=1e-10):
    """Compare with a closed form, relative to its largest entry."""
    agree(got, want, rtol * np.max(np.abs(want), initial=0), like.dtype)


def refused(lib):
    errors = (ValueError, TypeError) + ((RuntimeError,) if lib == "torch" else ())
    return pytest.raises(errors)
