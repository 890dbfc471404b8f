"""What torch is doing to the current call. This is read from torch's private state.

The kernels read and write raw memory, which autograd, transforms and tracers cannot see. So they
may only be given tensors that are nothing but memory, while nothing is watching.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import is_
from typing import Any

import torch
from torch._functorch.pyfunctorch import retrieve_all_functorch_interpreters
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

_C: Any = torch._C
_CLASSES = (torch.Tensor, torch.nn.Parameter)

autocasting: Callable[[], bool] = _C._is_any_autocast_enabled
autocast_off = _C._DisableAutocast
transforming: Callable[[], bool] = _C._are_functorch_transforms_active
_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack


def _mask(*names: str) -> int:
    keys = [_C.DispatchKeySet(_C._parse_dispatch_key(name)) for name in names]
    return int(reduce(lambda a, b: a | b, keys).raw_repr())


_TRACERS = _mask("Python", "PreDispatch", "Tracer", "Functionalize")
_BATCHED = _mask("Batched")
_WRAPPERS = _TRACERS | _BATCHED | _mask("FuncTorchBatched", "FuncTorchGradWrapper", "ZeroTensor")


def forward_mode() -> bool:
    """Whether tensors may carry tangents."""
    return bool(forward_ad._current_level >= 0)


def tracing() -> bool:
    """Whether a tracer or a dispatch mode expects to see every operation."""
    return bool(_C._dispatch_tls_local_include_set().raw_repr() & _TRACERS)


def wrapped(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether any of `tensors` is a subclass, or stands for something other than its memory."""
    keys = _C._dispatch_keys
    return any([type(x) not in _CLASSES or keys(x).raw_repr() & _WRAPPERS for x in tensors])


def bare(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether the kernels may run on `tensors` now, reverse-mode autograd aside."""
    return not (forward_mode() or transforming() or tracing() or wrapped(tensors))


def fake(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether `tensors` are a compiler's stand-ins for tensors that will be bare."""
    if forward_mode() or transforming():
        return False
    return all(is_fake(x) and type(x).__module__.startswith("torch._subclasses") for x in tensors)


def batched_by_autograd(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether any has the batch of `is_grads_batched`, which ignores a Function's `vmap` rule."""
    return any([_C._dispatch_keys(x).raw_repr() & _BATCHED for x in tensors])


def functions_transform() -> bool:
    """Whether the active transforms handle an `autograd.Function` rightly.

    `functionalize` refuses one, and a `jvp` of a `jvp` silently drops the cross term.
    """
    kinds = [level.key().name for level in retrieve_all_functorch_interpreters()]
    return "Functionalize" not in kinds and kinds.count("Jvp") < 2


def functions_work(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether an `autograd.Function` gives right results here, and can reach the kernels."""
    return not tracing() and functions_transform() and all(type(x) in _CLASSES for x in tensors)


def batch_sizes() -> list[int]:
    """How many calls each enclosing `vmap` makes of one."""
    levels: list[Any] = retrieve_all_functorch_interpreters()
    return [level.batch_size() for level in levels if level.key().name == "Vmap"]


def matcher(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A fast test that as many tensors are like `tensors`, under the same modes.

    It compares class, shape, strides, dtype, device, `requires_grad` and dispatch keys, which
    cover views' bits, autocast and transforms. It misses grad mode and what `unwatched` checks.
    """
    first: dict[int, int] = {}
    twins = [first.setdefault(id(x), position) for position, x in enumerate(tensors)]
    if len(first) < len(tensors):  # torch's guards refuse a tensor that comes twice
        distinct = matcher([tensors[position] for position in first.values()])
        return lambda *given: (
            all(map(is_, given, map(given.__getitem__, twins)))
            and distinct(*map(given.__getitem__, first.values()))
        )
    guards = _C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    return guards.check


def unwatched() -> bool:
    """Whether neither forward mode nor a dispatch mode is on."""
    return forward_ad._current_level < 0 and not _dispatch_modes()


def asked_for(node: Any) -> bool:
    """Whether the running backward pass wants the gradient that flows to `node`."""
    try:
        return node is not None and bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # raised for exactly the leaves that `autograd.grad` was given
        return True
