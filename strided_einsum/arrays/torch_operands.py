"""Makes dense tensors of what a caller passes among tensors, and casts them as autocast does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from operator import is_
from typing import Any

import torch
from torch import Tensor

from ..ir.equation import Subscripts, parse
from .numpy import as_array, is_number
from .torch import as_dtype, example, promote
from .torch_private import PLAIN_CLASSES

_FLOATS = {x for x in vars(torch).values() if type(x) is torch.dtype and x.is_floating_point}
_AUTOCAST = _FLOATS - {torch.float64}


def as_tensor(value: Any, name: str = "a constant") -> Tensor:
    """`value` if it is a tensor, and else a copy of the array that it is, on the CPU."""
    if isinstance(value, Tensor):
        return value
    array = as_array(value, name)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def require_dense(tensor: Tensor, name: str) -> None:
    """Refuse a tensor whose values are not its stored numbers at its strides."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else ""
        fault = f"is {kind}" if kind else f"has layout {tensor.layout}"
        raise TypeError(f"{name} {fault}: make it a plain dense tensor first")


def autocast_device(tensor: Tensor) -> str | None:
    """The type of `tensor`'s device, if autocast is on there."""
    kind = tensor.device.type
    return (
        kind if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind) else None
    )


def autocast(subscripts: Subscripts, operands: Sequence[Tensor], kind: str) -> Sequence[Tensor]:
    """`operands` as `torch.einsum` casts them. On the CPU only its matrix products are cast."""
    if kind == "cpu" and not _multiplies_matrices(subscripts, *map(up_to_2, operands)):
        return operands
    dtype = torch.get_autocast_dtype(kind)
    return [
        x.to(dtype=dtype) if (own := x.dtype) is not dtype and own in _AUTOCAST else x
        for x in operands
    ]


def up_to_2(tensor: Tensor) -> tuple[int, ...]:
    """A shape that is broadcast and summed as `tensor`'s is."""
    shape = tensor.shape
    if type(tensor) in PLAIN_CLASSES and 1 not in shape and 0 not in shape:
        return (2,) * len(shape)
    return tuple([min(example(n), 2) for n in shape])


@lru_cache(maxsize=1024)
def _multiplies_matrices(subscripts: Subscripts, *shapes: Sequence[int]) -> bool:
    network = parse(subscripts, shapes)
    uses = Counter(c for term in network.terms for c in term if c not in network.output)
    return max(uses.values(), default=0) > 1


def as_tensors(operands: Sequence[Any], out: Any, dtype: Any) -> Sequence[Tensor]:
    """`operands` itself if it needs no conversion. CPU scalars follow the other tensors."""
    if isinstance(out, Tensor):
        require_dense(out, "out")
    elif out is not None:
        raise TypeError(f"out must be a tensor, as the operands are, not {type(out).__name__}")
    found = [x for x in operands if isinstance(x, Tensor)]
    like = next((x for x in found if not x.is_cpu), found[0])
    tensors = [_placed(x, position, like) for position, x in enumerate(operands)]
    numbers = [x for x in tensors if not isinstance(x, Tensor)]
    if numbers:  # a number widens the kind of the result, and is rounded only to its precision
        typed = [x.dtype for x in (*tensors, out) if isinstance(x, Tensor)]
        if dtype is not None:
            typed = [as_dtype(dtype)]
        wide = {"dtype": promote(typed, numbers), "device": like.device}
        return [x if isinstance(x, Tensor) else torch.full((), x, **wide) for x in tensors]
    return operands if all(map(is_, tensors, operands)) else tensors


def _placed(x: Any, position: int, like: Tensor) -> Any:
    """`x` as a tensor, unless it is a Python number."""
    if isinstance(x, Tensor):
        require_dense(x, f"operand {position}")
        return x.to(like.device) if x.is_cpu and not like.is_cpu and not x.ndim else x
    if is_number(x):
        return x
    return as_tensor(x, f"operand {position}").to(like.device)


def placed(value: Any, device: str) -> Tensor:
    """`value` as a dense tensor on `device`, to which only an array or a scalar may be moved."""
    require_dense(tensor := as_tensor(value, "an operand"), "an operand")
    if tensor is value and tensor.ndim and str(tensor.device) != device:
        raise RuntimeError(
            f"the tensors must share one device, but are on {[device, str(tensor.device)]}"
        )
    return tensor.to(device)
