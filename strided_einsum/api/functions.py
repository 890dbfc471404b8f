"""`einsum`, and the other spellings of a contraction: `tensordot` and `ncon`."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from functools import lru_cache
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

import numpy as np
from numpy import ndarray
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import NDArray

from ..frontend.cache import clear
from ..frontend.calls import Call
from ..frontend.options import CallOptions, freeze
from ..frontend.plain import AGAIN
from ..ir.binding import Array
from ..system import workspace
from .dispatch import (
    ON_ARRAYS,
    PER_CALL,
    contract,
    contract_arrays,
    is_compiling,
    plan_arrays,
    recorder,
)

if TYPE_CHECKING:
    from torch import Tensor

_C_ORDER: dict[str, Any] = {"order": "C"}
_C_ORDER_KEY = freeze(_C_ORDER)


class EinsumOptions(CallOptions, total=False):
    out: Array | None
    alpha: complex
    beta: complex
    simplify: bool


@overload
def einsum(
    *args: Any, strip_exponent: Literal[True], **options: Unpack[EinsumOptions]
) -> tuple[Any, Any]: ...
@overload
def einsum(
    equation: str, /, *operands: NDArray[Any], **options: Unpack[EinsumOptions]
) -> NDArray[Any]: ...
@overload
def einsum(equation: str, /, *operands: Tensor, **options: Unpack[EinsumOptions]) -> Tensor: ...
@overload
def einsum(*args: Any, strip_exponent: bool = ..., **options: Unpack[EinsumOptions]) -> Any: ...
def einsum(*args: Any, **options: Any) -> Any:
    """Contract arrays or tensors, as `numpy.einsum` and `torch.einsum` do.

    Call it as `einsum("ij,jk->ik", a, b)` or `einsum(a, [0, 1], b, [1, 2], [0, 2])`.

    Args:
        out: Where to write the result. It may be strided, and may overlap an operand.
        alpha, beta: `out = alpha * result + beta * out`. With `beta=0`, `out` is never read.
        conj: The positions of operands that are read conjugated, without a copy.
        semiring: "sum-product", or "log", "max-plus", "min-plus" or "max-product".
        dtype: The dtype of the arithmetic and the result. By default the operands and `out` are
            promoted by their library's rule.
        order: "C" or "F"; "A" for "F" if every operand is; "K", the default, for "C" wherever
            NumPy or torch would give that.
        casting: Which casts to `dtype` and `out` are allowed, as in NumPy. Default "safe".
        optimize: A path finder's name, an opt_einsum `PathOptimizer` or a path. Default "auto".
        memory_limit: The largest intermediate in elements, or the workspace as in "2GB".
        threads: How many CPU threads to use. Default: as many as this process may use.
        engine: "compiled" or "array" forces our kernels or the operands' own library.
        gemm: On a GPU, "triton" or "vendor" forces whose GEMM runs.
        strip_exponent: Return `(mantissa, exponent)` for a result `mantissa * 10**exponent` that
            would overflow or underflow.
        devices: torch devices that share the slices.
        checkpoint: A file in which a sliced run saves its sums, and from which it resumes.
        simplify: Read the values of small operands, to find zeros, diagonals and low ranks.

    The other options of `contract_path` are accepted too.
    """
    if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
        from ..autograd.dynamo import trace

        return trace(einsum, *args, **options)
    if len(args) > 1 and type(args[0]) is str:
        if (kind := type(args[1])) is ndarray:
            return contract_arrays(args, options)
        if (again := AGAIN.get(kind)) and (not options or PER_CALL.isdisjoint(options)):
            site = args[0], options and freeze(options) or None
            if (result := again.run(site, args[1:])) is not None:
                return result
    return contract(args, options)


@overload
def tensordot(
    a: NDArray[Any], b: NDArray[Any], axes: Any = ..., **options: Unpack[EinsumOptions]
) -> NDArray[Any]: ...
@overload
def tensordot(
    a: Tensor, b: Tensor, axes: Any = ..., *, dims: Any = ..., **options: Unpack[EinsumOptions]
) -> Tensor: ...
@overload
def tensordot(
    a: Any, b: Any, axes: Any = ..., *, dims: Any = ..., strip_exponent: bool = ...,
    **options: Unpack[EinsumOptions],
) -> Any: ...  # fmt: skip
def tensordot(a: Any, b: Any, axes: Any = 2, **options: Any) -> Any:
    """Sum products over `axes` of `a` and `b`, as `numpy.tensordot` does.

    `axes` is a count, for the last axes of `a` and the first of `b`, or a pair of axis lists.
    torch's name for it, `dims`, works too. Takes the options of `einsum`.
    """
    if "dims" in options:
        if not (type(axes) is int and axes == 2):
            raise TypeError("tensordot takes axes or dims, not both")
        axes = options.pop("dims")
    if not options and not is_compiling():
        if type(a) is ndarray and type(b) is ndarray:
            return ON_ARRAYS.run((_hashable(axes), "tensordot"), (a, b), _plan_tensordot, _C_ORDER)
        if (again := AGAIN.get(type(a))) and type(b) in AGAIN:
            site = tensordot_equation(a.shape, b.shape, _hashable(axes)), _C_ORDER_KEY
            if (result := again.run(site, (a, b))) is not None:
                return result
    for x in (a, b):
        if hasattr(type(x), "__tensordot__"):  # a stand-in of `fuse`
            return x.__tensordot__(a, b, _hashable(axes), options)
    if record := recorder(a, b):
        return record(tensordot, a, b, axes, **options)
    equation = tensordot_equation(_shape(a), _shape(b), _hashable(axes))
    result = einsum(equation, a, b, **{**_C_ORDER, **options})
    return np.asarray(result) if isinstance(result, np.generic) else result


def _plan_tensordot(site: Any, operands: Sequence[Array], options: Any, threads: int) -> Call:
    equation = tensordot_equation(operands[0].shape, operands[1].shape, site[0])
    return plan_arrays(site, operands, options, threads, None, equation)


def tensordot_equation(a_shape: Sequence[int], b_shape: Sequence[int], axes: Hashable) -> str:
    equation, a_axes, b_axes = _spelled(len(a_shape), len(b_shape), axes)
    for i, j in zip(a_axes, b_axes):
        if a_shape[i] != b_shape[j]:
            raise ValueError(
                f"axes {a_axes} of shape {tuple(a_shape)} do not match "
                f"axes {b_axes} of shape {tuple(b_shape)}"
            )
    return equation


def _shape(a: Array) -> Sequence[int]:
    return a.shape if hasattr(a, "shape") else np.shape(a)  # type: ignore[no-any-return]


def _hashable(axes: Any) -> Hashable:
    """A count or two tuples. An array or a tensor may hold either."""
    if type(axes) is not tuple and hasattr(axes, "tolist"):
        axes = axes.tolist()
        axes = axes[0] if isinstance(axes, list) and len(axes) == 1 else axes
    if isinstance(axes, int):
        return axes
    first, second = axes
    if type(first) is list and type(second) is list:
        return tuple(first), tuple(second)
    return (first, second) if type(first) is type(second) is int else (_side(first), _side(second))


def _side(axes: Any) -> Hashable:
    axes = axes.tolist() if hasattr(axes, "tolist") else axes
    return axes if isinstance(axes, int) else tuple(axes)


@lru_cache(maxsize=4096)
def _spelled(a_rank: int, b_rank: int, axes: Any) -> tuple[str, Any, Any]:
    """The equation of a `tensordot`, and the summed axes of each operand."""
    if isinstance(axes, int):
        if not 0 <= axes <= min(a_rank, b_rank):
            raise ValueError(f"cannot sum {axes} axes of operands that have {a_rank} and {b_rank}")
        axes = range(-axes, 0), range(axes)
    a_axes, b_axes = axes
    a_axes = normalize_axis_tuple(a_axes, a_rank, "axes of a")
    b_axes = normalize_axis_tuple(b_axes, b_rank, "axes of b")
    if len(a_axes) != len(b_axes):
        raise ValueError(f"axes {a_axes} of a do not match axes {b_axes} of b")
    shared = dict(zip(b_axes, a_axes))
    left, right = range(a_rank), [shared.get(axis, a_rank + axis) for axis in range(b_rank)]
    output = [c for c in (*left, *right) if c not in a_axes]
    words = ["".join([chr(0x100 + c) for c in term]) for term in (left, right, output)]
    return "{},{}->{}".format(*words), a_axes, b_axes


def ncon(
    operands: Sequence[Array], labels: Sequence[Sequence[int]], **options: Unpack[EinsumOptions]
) -> Array:
    """Contract by the physicists' convention: `ncon([a, b], [[-1, 1], [1, -2]])` is `a @ b`.

    Positive labels are summed, and the result's axes are those labelled -1, -2, ... in that order.
    Takes the options of `einsum`, which finds the order of the sums.
    """
    if len(operands) != len(labels):
        raise ValueError(f"ncon got {len(operands)} operand(s), but {len(labels)} lists of labels")
    terms = tuple([tuple(term.tolist() if hasattr(term, "tolist") else term) for term in labels])
    equation, bonds = _ncon_equation(terms)
    shapes = list(map(_shape, operands))
    for label, (i, first), (j, second) in bonds:
        if shapes[i][first : first + 1] != shapes[j][second : second + 1]:  # nothing is broadcast
            raise ValueError(
                f"label {label} joins shapes {tuple(shapes[i])} and {tuple(shapes[j])}"
            )
    return einsum(equation, *operands, **options)


@lru_cache(maxsize=4096)
def _ncon_equation(terms: tuple[tuple[Any, ...], ...]) -> tuple[str, list[Any]]:
    """The equation, and each label with two of its places, as `(operand, axis)`."""
    places: dict[int, list[tuple[int, int]]] = {}
    for i, term in enumerate(terms):
        for axis, label in enumerate(term):
            if not isinstance(label, Integral) or not label:
                raise ValueError(f"ncon's labels are positive or negative integers, not {label!r}")
            places.setdefault(int(label), []).append((i, axis))
    if lone := [label for label, own in places.items() if label > 0 and len(own) == 1]:
        raise ValueError(
            f"the positive label {lone[0]} is on one axis only: an open one is negative"
        )
    letters = {label: chr(0x10000 + i) for i, label in enumerate(places)}
    output = sorted([label for label in places if label < 0], reverse=True)
    *inputs, result = ["".join(map(letters.__getitem__, term)) for term in (*terms, output)]
    bonds = [(label, own[0], other) for label, own in places.items() for other in own[1:]]
    return f"{','.join(inputs)}->{result}", bonds


def release_memory() -> None:
    """Forget every plan, and free the workspaces and dead results that are kept between calls."""
    clear()
    workspace.release()
