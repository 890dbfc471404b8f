"""The front end for calls that have a torch tensor among their operands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .cache import CALLS, plan_call, scalar_key
from .equation import Subscripts
from .libraries import library
from .libraries.numpy import as_array
from .options import freeze

_TORCH = library("torch")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def contract(
    subscripts: Subscripts,
    operands: Sequence[Any],
    out: Any,
    alpha: Any,
    beta: Any,
    options: Mapping[str, Any],
) -> torch.Tensor:
    """`einsum` on tensors, which may be mixed with Python numbers and NumPy arrays."""
    operands = _as_tensors(operands, out)
    if out is not None and not isinstance(out, torch.Tensor):
        raise TypeError(f"out must be a tensor, as the operands are, not {type(out).__name__}")
    everything = operands if out is None else [*operands, out]
    grad = torch.is_grad_enabled()
    if any(type(x) not in _PLAIN or (grad and x.requires_grad) for x in everything):
        options = {**options, "engine": "array"}
    return compute(subscripts, operands, out, alpha, beta, options)


def compute(
    subscripts: Subscripts,
    operands: Sequence[torch.Tensor],
    out: torch.Tensor | None,
    alpha: Any,
    beta: Any,
    options: Mapping[str, Any],
) -> torch.Tensor:
    """Run the engine on tensors. Only `engine="array"` records gradients."""
    everything = operands if out is None else [*operands, out]
    key = (
        subscripts,
        freeze(options) if options else None,
        out is None,
        scalar_key(alpha, beta),
        *[(x.shape, x.stride(), x.dtype, x.device, x.is_conj(), x.is_neg()) for x in everything],
    )
    call = CALLS.get(key)
    if call is None:
        devices = sorted({str(x.device) for x in everything})
        if len(devices) > 1:
            raise RuntimeError(f"the tensors must share one device, but are on {devices}")
        call = plan_call(key, _TORCH, devices[0], subscripts, operands, out, alpha, beta, options)
    if out is None:
        return call.run(operands) if alpha == 1 else call(operands, None, alpha)
    call(operands, out, alpha, beta)
    torch.autograd.graph.increment_version(out)
    return out


def _as_tensors(operands: Sequence[Any], out: Any) -> Sequence[torch.Tensor]:
    if all(isinstance(x, torch.Tensor) and x.layout is torch.strided for x in operands):
        return operands
    like = next(x for x in (*operands, out) if isinstance(x, torch.Tensor))
    tensors = []
    for position, x in enumerate(operands):
        if isinstance(x, int | float | complex) and not hasattr(x, "dtype"):
            x = torch.tensor(x, dtype=torch.result_type(like, x), device=like.device)
        elif not isinstance(x, torch.Tensor):
            array = as_array(x, f"operand {position}")
            x = torch.from_numpy(array.astype(array.dtype.newbyteorder("="))).to(like.device)
        elif x.layout is not torch.strided:
            raise TypeError(f"operand {position} has layout {x.layout}: make it dense first")
        tensors.append(x)
    return tensors
