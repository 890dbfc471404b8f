"""Sends a call to the front end for its operands' library. That for NumPy's is here."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from math import gcd
from operator import attrgetter
from typing import Any

import numpy as np
from numpy import ndarray
from numpy._core.multiarray import c_einsum  # type: ignore[attr-defined]
from strided_einsum_kernels.loading import load
from strided_einsum_kernels.native import Object, Tiered, dtype_of, shape_of, strides_of

from ..arrays import library
from ..arrays.foreign import namespace_of
from ..arrays.numpy import as_array, describe, kind_of
from ..frontend import plain
from ..frontend.cache import CALLS, Request, keep, scaling_key, scaling_of
from ..frontend.calls import Call
from ..frontend.options import freeze
from ..ir.binding import Array
from ..ir.equation import Subscripts, split_arguments
from ..system.threads import array_threads
from . import guests

_NUMPY = library("numpy")
#: With its exact type, all that a plan depends on. Proxies fake `__class__`, so that is no part.
_layout = attrgetter("shape", "strides", "dtype")
#: If the operands' sizes multiply to no more, NumPy's loops end before a plan is looked up.
_TINY = 4096
#: If they multiply to no more, no `out` of a wrong shape can hide a large result.
_MODEST = 1 << 26
#: The options with which a call may be more than one plan.
PER_CALL = frozenset(["out", "alpha", "beta", "simplify", "memory_limit"])
#: The dtypes in which those loops compute what we do.
_LOOPED = frozenset(map(np.dtype, "?bBhHiIlLqQfdFD"))

_keep: Object = keep
_threads: Object = array_threads


def contract_arrays(args: Sequence[Any], options: dict[str, Any]) -> Any:
    """`einsum` for an equation and operands that are probably all NumPy arrays."""
    operands, points = args[1:], 1
    for x in operands:
        if type(x) is not ndarray:
            return contract(args, options)
        points *= x.size
    if points <= _TINY and points and (result := _tiny(args, options)) is not None:
        return result
    if options and not PER_CALL.isdisjoint(options):
        out = _sole_out(options) if points <= _MODEST else None
        if out is not None and out.size <= _TINY and all([x.dtype is out.dtype for x in operands]):
            if out.dtype.kind in "fc" and _stored(_plain(args[0], operands, {}), out):
                return out
        return contract(args, options)
    return _plain(args[0], operands, options)


def _plain(subscripts: Subscripts, operands: Sequence[Array], options: dict[str, Any]) -> Any:
    site = subscripts, options and freeze(options) or None
    result = ON_ARRAYS.run(site, operands, plan_arrays, options)
    return result[()] if type(result) is ndarray and not result.ndim else result


def _on_arrays(site: Object, operands: Object, plan: Object, options: Object) -> Object:
    """The result as an array. `site` stands for the equation and options. This compiles.

    `plan(site, operands, options, threads)` gives the `Call`, if one is needed.
    """
    shapes, strides = [shape_of(x) for x in operands], [strides_of(x) for x in operands]
    dtypes, threads = [dtype_of(x) for x in operands], int(_threads())
    key: Object = site, plain.layout_key(shapes, strides, threads), *dtypes
    job = plain.look_up(key)
    if job is None:
        items = [int(dtype.itemsize) or 1 for dtype in dtypes]
        if not any([s % item for own, item in zip(strides, items) for s in own]):
            steps = [tuple([s // item for s in own]) for own, item in zip(strides, items)]
            request = site, tuple([len(shape) for shape in shapes]), *dtypes
            job = plain.bound(request, shapes, steps, threads)
        if job is None:
            job = plan(site, operands, options, threads).job
        _keep(key, job, len(shapes), True)
    return plain.run(job, operands)


ON_ARRAYS = Tiered(_on_arrays)


def _tiny(args: Sequence[Any], options: dict[str, Any]) -> Any:
    """The result by NumPy's loops, or None if they cannot give it."""
    for x in args[1:]:
        if x.dtype not in _LOOPED:
            return None
    try:
        if not options:
            return c_einsum(*args)
        if (out := _sole_out(options)) is not None:
            return out if _stored(c_einsum(*args, dtype=out.dtype), out) else None
    except (ValueError, TypeError):  # our language is wider, and our messages say more
        pass
    return None


def _sole_out(options: dict[str, Any]) -> Any:
    """`out`, if it is the only option, and a dense array of an ordinary dtype."""
    out = options.get("out")
    is_plain = type(out) is ndarray and out.dtype in _LOOPED and out.flags.forc
    return out if is_plain and len(options) == 1 else None


def _stored(result: Any, out: Any) -> bool:
    """Copy a small result to `out`, if it fits. That takes less than to plan for `out` does."""
    if fits := result.shape == out.shape and out.flags.writeable:
        out[...] = result if result.base is None else result.copy()
    return bool(fits)


def contract(args: Sequence[Any], options: dict[str, Any]) -> Any:
    """`einsum` for any arguments. `options` is changed."""
    subscripts, operands = split_arguments(args)
    if operands and hasattr(type(operands[0]), "__einsum__"):  # a stand-in of `fuse`
        return operands[0].__einsum__(subscripts, operands, options)
    out, alpha, beta = None, 1, 0
    if options:
        out = options.pop("out", None)
        alpha, beta = (
            _number(options.pop("alpha", 1), "alpha"),
            _number(options.pop("beta", 0), "beta"),
        )
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    if operands and isinstance(operands[0], tensor):
        result = _tensors().contract_again(subscripts, operands, out, alpha, beta, options)
        if result is not None:
            return result
    if len(args) == 2 and isinstance(args[0], str) and isinstance(args[1], list | tuple):
        if any(
            [isinstance(x, tensor) or hasattr(type(x), "__einsum__") for x in args[1]]
        ) or recorder(*args[1]):
            operands = args[1]  # as `torch.einsum` allows
    others = [x for x in operands if type(x) is not tensor and type(x) is not ndarray]
    for x in others:
        if hasattr(type(x), "__einsum__"):
            return x.__einsum__(
                subscripts, operands, {**options, "out": out, "alpha": alpha, "beta": beta}
            )
    if others and (record := recorder(*others)):
        einsum = load("strided_einsum").einsum
        return record(einsum, *args, out=out, alpha=alpha, beta=beta, **options)
    if options and options.pop("simplify", False):
        simplify = load(f"{__package__}.simplified").simplify
        subscripts, operands = simplify(subscripts, operands, options, out)
    for x in operands:
        if isinstance(x, tensor):
            return _tensors().contract(subscripts, operands, out, alpha, beta, options)
    for x in others:
        if type(x).__module__ == "cupy" and _has_torch_on_gpus():
            front_end = load(f"{__package__}.cupy_arrays")
            return front_end.contract(subscripts, operands, out, alpha, beta, options)
        if (xp := namespace_of(x)) is not None:
            if out is not None or beta != 0:
                raise TypeError(f"out needs NumPy arrays or torch tensors, not {type(x).__name__}")
            return guests.contract(xp, subscripts, operands, alpha, options)

    if options and options.get("memory_limit"):
        datasets, einsum = load(f"{__package__}.datasets"), load("strided_einsum").einsum
        if any(map(datasets.is_unreadable, operands)):
            if (whole := datasets.contract(einsum, subscripts, operands, options)) is not None:
                kept = {name: options[name] for name in options.keys() & {"order", "casting"}}
                return einsum("...->...", whole, out=out, alpha=alpha, beta=beta, **kept)

    operands = [
        x if type(x) is ndarray else as_array(x, f"operand {i}") for i, x in enumerate(operands)
    ]
    if out is None and alpha == 1 and beta == 0:
        return _plain(subscripts, operands, options)
    site, threads = (subscripts, options and freeze(options) or None), array_threads()
    target = None if out is None else checked_out(out)
    scaling = scaling_key(alpha, beta), None if out is None else _layout(target)
    call: Any = CALLS.get(key := (site, threads, scaling, *map(_layout, operands)))
    if call is None:
        call = plan_arrays(site, operands, options, threads, (target, alpha, beta))
        keep(key, call, len(operands), True)
    result = call.scaled(operands, target, alpha, beta)
    return result if out is None else out


def plan_arrays(
    site: tuple[Any, Hashable],
    operands: Sequence[Array],
    options: Any,
    threads: int,
    scaling: Any = None,
    subscripts: Subscripts | None = None,
) -> Call:
    """`scaling` is `(out, alpha, beta)` if the call has any. The subscripts are first in `site`."""
    kinds, shapes, strides, out = list[Hashable](), [], [], None
    for x in operands:
        item, steps = x.itemsize or 1, x.strides
        shapes.append(x.shape)
        if gcd(item, *steps) == item:
            strides.append((*map(item.__rfloordiv__, steps),))
            kinds.append(x.dtype)
        else:  # some strides are no whole number of elements
            strides.append((own := describe(x)).strides)
            kinds.append(own.kind)
    described = partial(_described, operands, tuple(kinds), scaling)
    if scaling:
        out = None if scaling[0] is None else describe(scaling[0])
        kinds += scaling_key(*scaling[1:]), out and out.kind
    key = site, (*map(len, shapes),), *kinds
    request = Request(key, _NUMPY, subscripts or site[0], options, described)
    return request.call(shapes, tuple(strides), threads, out)


def _described(operands: Sequence[Array], keys: Sequence[Hashable], scaling: Any) -> Any:
    """Operands with equal keys are of one kind."""
    kinds = {key: kind_of(x) for key, x in dict(zip(keys, operands)).items()}
    return "cpu", list(map(kinds.__getitem__, keys)), scaling_of(*scaling or (None, 1, 0))


def _tensors() -> Any:
    return load("strided_einsum.autograd.tensors")


@cache
def _has_torch_on_gpus() -> bool:
    """Our GPU kernels take their memory and streams from torch."""
    return find_spec("torch") is not None and bool(load("torch").cuda.is_available())


if "torch" in sys.modules:
    _tensors()


def is_compiling() -> bool:
    """Whether Dynamo is tracing the caller."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def recorder(*values: Any) -> Callable[..., Any] | None:
    """What records a call of a public function, if Dynamo or `torch.fx` is tracing the caller."""
    if is_compiling():
        from ..autograd.dynamo import trace

        return trace
    if proxy := getattr(sys.modules.get("torch.fx"), "Proxy", None):
        for x in values:
            if isinstance(x, proxy):
                return lambda f, *args, **options: x.tracer.create_proxy(  # noqa: B023
                    "call_function", f, args, options
                )
    return None


def checked_out(out: Any) -> Array:
    if not isinstance(out, ndarray):
        raise TypeError(f"out must be a NumPy array, as the operands are, not {type(out).__name__}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    return as_array(out, "out")


def _number(value: Any, name: str) -> Any:
    """`value` as a Python number, so that it widens the result's kind but not its precision."""
    if isinstance(value, np.generic | ndarray) and not value.ndim:
        value = value.item()
    if not isinstance(value, int | float | complex):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return value
