"""Catches `torch.einsum`, and gives its results the layout that torch would.

While a thread routes, that function runs other code, so every name for it is reached. A
`TorchFunctionMode` would slow all other calls of torch: a small e3nn model took 70% longer.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from threading import Lock, Thread, current_thread
from types import FunctionType
from typing import Any

import torch
from torch.overrides import has_torch_function

from ..api.functions import einsum
from ..arrays import torch_private as private
from ..arrays.torch_operands import up_to_2
from ..ir.equation import parse

#: torch finishes a pair with fewer elements in each operand before we have planned it, and a
#: backward pass doubles the planning.
_SMALL, _SMALL_WITH_GRADIENT = 1 << 15, 1 << 16

_function: Any = inspect.unwrap(torch.functional.einsum)
_theirs = FunctionType(_function.__code__, _function.__globals__)
_lock = Lock()
#: Each routing's thread and options, the latest first.
_routings: tuple[tuple[Thread, dict[str, Any]], ...] = ()


class _MistakeError(ValueError, RuntimeError):
    """A program that was written for torch catches the second."""


def begin(options: dict[str, Any]) -> Callable[[], None]:
    """Route this thread's calls, until the result is called."""
    own = current_thread(), options
    _change(lambda: (own, *_routings))
    return partial(_change, lambda: tuple([x for x in _routings if x is not own]))


def _change(new_routings: Callable[[], Any]) -> None:
    global _routings
    with _lock:
        _routings = new_routings()
        _function.__kwdefaults__ = {"routed": _routed}
        _function.__code__ = (_stand_in if _routings else _theirs).__code__


def _options() -> dict[str, Any] | None:
    """Those of this thread's routing. A GPU's backward pass must repeat a checkpoint as it ran."""
    own = current_thread()
    for thread, options in _routings:
        if thread is own:
            return options
    return next((x for _, x in _routings), None) if private.is_autograd_s(own) else None


def _stand_in(*args: Any, routed: Any) -> Any:
    """This runs among torch's globals, where a default is its only way to reach ours."""
    return torch.einsum(*args) if torch.compiler.is_dynamo_compiling() else routed(args)


def _routed(args: Sequence[Any]) -> Any:
    """Leaves to torch subclasses, sparse tensors, and integers, which it sums in its own way."""
    operands, options = args[1:], _options()
    if options is None or not (operands and type(equation := args[0]) is str):
        return _theirs(*args)
    if has_torch_function(operands) or private.jit_tracing():
        return _theirs(*args)
    for x in operands:
        if type(x) not in private.PLAIN_CLASSES:
            return _theirs(*args)
    if len(operands) <= 2 and not options:
        a, b = operands[0], operands[-1]
        most = _SMALL_WITH_GRADIENT if a.requires_grad or b.requires_grad else _SMALL
        if a.numel() < most and b.numel() < most and a.dtype is b.dtype:
            return private.pairwise_einsum(equation, operands)
    if all(map(_is_ours, operands)):
        try:
            return _ours(equation, operands, options)
        except ValueError as error:
            raise _MistakeError(*error.args) from None
    return _theirs(*args)


def _ours(equation: str, operands: Sequence[Any], options: dict[str, Any]) -> Any:
    if len(operands) == 2 and "order" not in options and private.bare(operands):
        if found := _in_torch_s_order(equation, *map(up_to_2, operands)):
            return einsum(found[0], *operands, order="C", **options).permute(found[1])
    # In C order, every `.view` works that works on torch's result.
    return einsum(equation, *operands, **{"order": "C" if len(operands) > 1 else "K", **options})


def _is_ours(x: Any) -> bool:
    dense = x.layout is torch.strided and not x.is_nested
    return dense and (x.is_floating_point() or x.is_complex())


@lru_cache(maxsize=1024)
def _in_torch_s_order(equation: str, *shapes: Sequence[int]) -> tuple[str, list[int]] | None:
    """An equation whose output is in the order of torch's memory, and the permutation back.

    A program may rely on that order, as in `einsum("bhqk,bhkd->bqhd").transpose(1, 2).view(...)`.
    A matrix product's order follows from its labels alone. For all else, None stands for C order.
    """
    network = parse(equation, shapes)
    summed = (network.terms[0] & network.terms[1]).difference(network.output)
    if not summed or len(network.sizes) > 16 or 0 in network.sizes:
        return None
    samples = [torch.zeros(shape, dtype=torch.float32, device="cpu") for shape in shapes]
    if (result := private.pairwise_einsum(equation, samples)).is_contiguous():
        return None
    order = sorted(range(result.ndim), key=result.stride().__getitem__, reverse=True)
    terms = *network.inputs, [network.output[axis] for axis in order]
    words = ["".join([chr(97 + c) for c in term]) for term in terms]
    return "{},{}->{}".format(*words), list(map(order.index, range(result.ndim)))
