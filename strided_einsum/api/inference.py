"""What a network says beside its value: `marginals`, `argmax` and `sample`."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from numbers import Integral
from typing import Any, Unpack

import numpy as np
from strided_einsum_kernels.semirings import SEMIRINGS

from ..arrays import Library
from ..frontend.options import CallOptions
from ..ir.axes import c_strides
from ..ir.binding import Array
from ..ir.equation import split_arguments
from ..passes.beliefs import marginals_of, with_choices
from ..runtime.choices import choose
from ..runtime.shortcuts import log_floor, log_terms
from .graphs import Bound, plain, run

#: Smaller operands are looked at all together, in one copy.
_JOINED_ELEMENTS = 1 << 12


def marginals(*args: Any, **options: Unpack[CallOptions]) -> dict[Hashable, Array]:
    """Each summed label's distribution, if the product of the operands is a joint weight.

    With `semiring="log"` the operands are the logarithms of their factors. With output labels there
    is one distribution for each output entry, in leading axes. No gradient is recorded.
    """
    bound, lib = _model("marginals", args, options)
    form, xp, own = bound.form, lib.xp, dict(options)
    groups = None
    if form.options.semiring == "sum-product":
        # The usual algebra will do, unless a total may have left the range.
        floor, groups = _least_safe_total(bound), _unnormalized(bound)
        totals = [values.sum(-1, keepdims=True) for _, values in groups]
        if not all(
            [
                floor < float(x.min()) <= float(x.max()) < math.inf
                for x in totals
                if 0 not in x.shape
            ]
        ):
            bound, groups = _in_logarithms(bound, split_arguments(args)[0], own), None
    if groups is None:
        groups = _unnormalized(bound)
        for _, values in groups:
            values -= _checked(xp.amax(values, axis=-1, keepdims=True), xp)
            xp.exp(values, out=values)
    found: dict[int, Array] = {}
    for labels, values in groups:
        found.update(zip(labels, lib.cast(values / values.sum(-1, keepdims=True), form.dtype)))
    return {form.network.names[c]: found[c] for c in sorted(found)}


def argmax(*args: Any, **options: Unpack[CallOptions]) -> tuple[Array, dict[Hashable, Any]]:
    """The contraction in max-plus, and for each summed label its index in a best term.

    `semiring` may also be "min-plus" or "max-product". With output labels each index is an array
    in the result's shape. Among ties the same call makes the same choice.
    """
    subscripts, operands = split_arguments(args)
    bound = Bound.of(subscripts, _detached(operands), {"semiring": "max-plus", **options})
    form = bound.form
    if SEMIRINGS[form.options.semiring].add not in ("max", "min"):
        raise ValueError(
            f"argmax needs a maximum or a minimum, which {form.options.semiring!r} lacks"
        )
    value, best = _choices(bound, 1, None)
    if form.options.semiring == "max-product" and "float" in form.work and 0 not in value.shape:
        least = float(np.finfo(form.work.replace("bfloat16", "float32")).tiny)
        if not least < float(value.min()) <= float(value.max()) < math.inf:  # no term stands out
            _, best = _choices(
                _in_logarithms(bound, subscripts, dict(options), "max-plus"), 1, None
            )
    value = form.library.cast(value, form.dtype)
    if form.network.output:
        return value, {name: index[..., 0] for name, index in best.items()}
    return value[()], {name: int(index[0]) for name, index in best.items()}


def sample(
    *args: Any, count: int = 1000, seed: int | None = 0, **options: Any
) -> dict[Hashable, Array]:
    """`count` exact, independent draws of all summed labels, from the model of `marginals`.

    Each label's draws are the last axis of its array. `seed=None` takes a new seed.
    """
    if not isinstance(count, Integral) or count < 0:
        raise ValueError(f"count must be a number of draws, not {count!r}")
    bound, lib = _model("sample", args, options)
    if bound.form.options.semiring == "sum-product":
        _least_safe_total(bound)
        bound = _in_logarithms(bound, split_arguments(args)[0], dict(options))
    generator = np.random.default_rng(seed)

    def noise(scores: Array) -> Array:
        return lib.xp.asarray(generator.gumbel(size=tuple(scores.shape)), device=scores.device)

    value, draws = _choices(bound, int(count), noise)
    _checked(value, lib.xp)
    return draws


def _detached(operands: Sequence[Any]) -> list[Any]:
    return [x.detach() if hasattr(x, "detach") else x for x in operands]


def _model(name: str, args: Sequence[Any], options: Any) -> tuple[Bound, Library]:
    """Integers and booleans count as float64."""
    subscripts, operands = split_arguments(args)
    lib, _, arrays = plain(_detached(operands))
    names = {dtype: lib.dtype_name(dtype) for dtype in {x.dtype for x in arrays}}
    if wrong := [x for x in names.values() if x.startswith(("complex", "object"))]:
        raise TypeError(f"{name} needs real weights, not {wrong[0]}")
    if not any(["float" in x for x in names.values()]):
        arrays = [lib.cast(x, lib.as_dtype("float64")) for x in arrays]
    bound = Bound.of(subscripts, arrays, options)
    if bound.form.options.semiring not in ("sum-product", "log"):
        raise ValueError(f"{name} takes the semirings 'sum-product' and 'log' alone")
    if any([bound.sizes[c] == 0 for c in _summed(bound)]):
        raise ValueError("the model is impossible: a label has the extent 0")
    return bound, lib


def _summed(bound: Bound) -> list[int]:
    network = bound.form.network
    skipped = {*network.output, *[c for c, _ in network.broadcasts()]}
    return [c for c in range(len(bound.sizes)) if c not in skipped]


def _least_safe_total(bound: Bound) -> float:
    """Checks the weights. A total above this has lost nothing to underflow."""
    form, lib, sizes = bound.form, bound.form.library, bound.sizes
    arrays = [
        lib.xp.stack([x.min(), x.max()]) if math.prod(x.shape) > _JOINED_ELEMENTS else x
        for x in bound.arrays
    ]
    flat = lib.joined(arrays, lib.as_dtype("float64"))
    flat = flat if lib.NAME == "numpy" else flat.numpy(force=True)
    if not flat.min(initial=0) >= 0:
        raise ValueError("a weight is negative or NaN: for logarithms, pass semiring='log'")
    if 0 in sizes or form.work not in ("float32", "float64"):
        return math.inf
    operation = bound.operation()
    starts = np.cumsum([0] + [math.prod(x.shape) for x in arrays[:-1]])
    growth = np.log(np.maximum(np.maximum.reduceat(flat, starts), 1)).sum()
    terms = operation.derive(("terms", sizes), lambda: log_terms(operation.graph, sizes))
    return math.exp(min(log_floor(form.work, terms[-1] + growth, 4 * len(terms)), 709))


def _in_logarithms(
    bound: Bound, subscripts: Any, options: dict[str, Any], semiring: str = "log"
) -> Bound:
    """The same model along the same tree. A logarithm needs more digits than its weight."""
    lib = bound.form.library
    with np.errstate(divide="ignore"):
        logs = [lib.xp.log(lib.cast(x, lib.as_dtype("float64"))) for x in bound.arrays]
    return Bound.of(subscripts, logs, {**options, "semiring": semiring, "dtype": None})


def _checked(logs: Array, xp: Any) -> Array:
    if not bool(xp.isfinite(logs).all()):
        raise ValueError("the model is impossible: its weights add up to 0, or are not finite")
    return logs


def _unnormalized(bound: Bound) -> list[tuple[list[int], Array]]:
    """For each extent, its labels, and their marginals along the first axis of one array."""
    (form, sizes, arrays, threads), whole = bound, bound.operation()
    lib, groups = form.library, dict[int, list[int]]()
    for c in _summed(bound):
        groups.setdefault(sizes[c], []).append(c)
    if not groups:
        return []
    labels = tuple([c for group in groups.values() for c in group])
    operation = whole.derive(labels, lambda: whole.like(marginals_of(whole.graph, labels, sizes)))
    found, outputs, layouts = [], list[Array](), []
    for extent, group in groups.items():
        shape = len(group), *[sizes[c] for c in form.network.output], extent
        values = lib.empty(shape, c_strides(shape), lib.as_dtype(form.work), form.device)
        found.append((group, values))
        outputs += list(values)
        layouts += [c_strides(shape)[1:]] * len(group)
    with np.errstate(all="ignore"):
        run(operation, sizes, threads, arrays, layouts, outputs)
    return found


def _choices(bound: Bound, count: int, noise: Any) -> tuple[Array, dict[Hashable, Array]]:
    (form, sizes, arrays, threads), whole = bound, bound.operation()
    if whole.blocks:
        raise MemoryError("argmax and sample keep their intermediates, and cannot run in slices")
    labels = _summed(bound)
    if any([sizes[c] == 0 for c in labels]):
        raise ValueError("there is nothing to choose from: a label has the extent 0")
    operation = whole.derive("choices", lambda: whole.like(with_choices(whole.graph)))
    outputs = run(operation, sizes, threads, arrays)
    picked = choose(operation.graph, sizes, form.library, [*arrays, *outputs], count, noise)
    return outputs[0], {form.network.names[c]: picked[c] for c in labels}
