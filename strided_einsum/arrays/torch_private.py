"""Every private name of torch that the package uses.

The kernels read and write raw memory, which autograd, transforms and tracers cannot see. So they
may only be given *bare* tensors: ones that are nothing but memory, while nothing is watching. The
first half of this module finds that out. The second holds speed-ups, which a torch may lack.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from operator import attrgetter, is_, or_
from threading import Thread
from typing import Any

import torch
from strided_einsum_kernels.native import Object
from torch._functorch.pyfunctorch import retrieve_all_functorch_interpreters
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad, profiler
from torch.utils._pytree import tree_leaves

_C: Any = torch._C
PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)

autocasting: Callable[[], bool] = _C._is_any_autocast_enabled
autocast_off = _C._DisableAutocast
#: A block whose calls no `TorchFunctionMode` sees, and the items of nested containers.
functions_off, leaves = _C.DisableTorchFunction, tree_leaves
transforming: Callable[[], bool] = _C._are_functorch_transforms_active
#: Whether a tensor stands for zeros and has no memory, as the gradient of `sgn` does.
is_zero: Callable[[torch.Tensor], bool] = _C.TensorBase._is_zerotensor
#: Tells a compiler that a comparison of symbolic extents holds.
assume = torch._check
jit_tracing: Callable[[], bool] = _C._is_tracing
#: `torch.einsum` from left to right, without its Python wrapper.
pairwise_einsum = _C._VariableFunctions.einsum
_keys = _C._dispatch_keys
_dispatch_modes: Object = _C._len_torch_dispatch_stack


def _mask(*names: str) -> int:
    return int(
        reduce(or_, [_C.DispatchKeySet(_C._parse_dispatch_key(x)) for x in names]).raw_repr()
    )


_TRACERS = _mask("Python", "PreDispatch", "Tracer", "Functionalize")
_BATCHED = _mask("Batched")
_WRAPPERS = _TRACERS | _BATCHED | _mask("FuncTorchBatched", "FuncTorchGradWrapper", "ZeroTensor")


def is_autograd_s(thread: Thread) -> bool:
    """Whether the current `thread` is one that autograd has started for a device."""
    return type(thread).__name__ == "_DummyThread" and _C._current_graph_task_id() >= 0


def forward_level() -> int:
    """From 0 on, tensors may carry tangents."""
    return forward_ad._current_level


def tracing() -> bool:
    """Whether a tracer or a dispatch mode expects to see every operation."""
    return bool(_C._dispatch_tls_local_include_set().raw_repr() & _TRACERS)


def wrapped(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether any of `tensors` is a subclass, or stands for something other than its memory."""
    return any([type(x) not in PLAIN_CLASSES or _keys(x).raw_repr() & _WRAPPERS for x in tensors])


def bare(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether the kernels may run on `tensors` now, reverse-mode autograd aside."""
    return not (forward_ad._current_level >= 0 or transforming() or tracing() or wrapped(tensors))


def fake(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether `tensors` are a compiler's stand-ins for tensors that will be bare."""
    if forward_ad._current_level >= 0 or transforming() or torch.compiler.is_exporting():
        return False
    return all(is_fake(x) and type(x).__module__.startswith("torch._subclasses") for x in tensors)


def making_graph() -> bool:
    """Whether `make_fx` is recording, or tensors have no values."""
    keys = _C._TorchDispatchModeKey
    return any([_C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE)])


def batched_by_autograd(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether any has the batch of `is_grads_batched`, which ignores a Function's `vmap` rule."""
    return any([_keys(x).raw_repr() & _BATCHED for x in tensors])


def functions_transform() -> bool:
    """Whether the active transforms handle an `autograd.Function` rightly.

    `functionalize` refuses one, and a `jvp` of a `jvp` silently drops the cross term.
    """
    kinds = [level.key().name for level in retrieve_all_functorch_interpreters()]
    return "Functionalize" not in kinds and kinds.count("Jvp") < 2


def are_plain(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether none is of a subclass, whose operations may mean anything."""
    return all([type(x) in PLAIN_CLASSES for x in tensors])


def batch_sizes() -> list[int]:
    """How many calls each enclosing `vmap` makes of one."""
    levels: list[Any] = retrieve_all_functorch_interpreters()
    return [level.batch_size() for level in levels if level.key().name == "Vmap"]


def _optional(owner: Any, path: str) -> Any:
    try:
        return attrgetter(path)(owner)
    except AttributeError:
        return None


_Guards = _optional(_C, "_dynamo.guards.TensorGuards")
_will_execute = _optional(_C, "_will_engine_execute_node")
_forward_ad: Object = forward_ad
_profiler: Object = profiler
vars(profiler).setdefault("_is_profiler_enabled", False)


def profiled(name: str) -> AbstractContextManager[Any]:
    """A block that `torch.profiler` shows under `name`, if it is on."""
    return profiler.record_function(name) if _profiler._is_profiler_enabled else nullcontext()


def unwatched() -> bool:
    """Whether forward mode, dispatch modes and the profiler are all off. This compiles."""
    return not (
        _forward_ad._current_level >= 0 or _profiler._is_profiler_enabled or _dispatch_modes()
    )


def matcher(tensors: Sequence[torch.Tensor], exact: bool = False) -> Callable[..., bool]:
    """A fast test that as many tensors are like `tensors`: if `exact`, in extents and strides too.

    It compares class, rank, dtype, device, `requires_grad` and dispatch keys, which cover lazy
    bits, autocast and transforms. It misses grad mode and what `unwatched` checks.
    """
    if _Guards is None:
        return lambda *given: False
    first: dict[int, int] = {}
    twins = [first.setdefault(id(x), position) for position, x in enumerate(tensors)]
    if len(first) < len(tensors):  # torch's guards refuse a tensor that comes twice
        distinct = matcher([tensors[position] for position in first.values()], exact)
        return lambda *given: (
            all(map(is_, given, map(given.__getitem__, twins)))
            and distinct(*map(given.__getitem__, first.values()))
        )
    free = None if exact else [[None] * x.ndim for x in tensors]
    return _Guards(*tensors, dynamic_dims_sizes=free, dynamic_dims_strides=free).check


def asked_for(node: Any) -> bool:
    """Whether the running backward pass may want the gradient that flows to `node`."""
    try:
        return node is not None and (_will_execute is None or bool(_will_execute(node)))
    except RuntimeError:  # raised for exactly the leaves that `autograd.grad` was given
        return True


def release_saved(ctx: Any) -> None:
    """Let a node's saved tensors die while its backward pass runs, unless the graph is retained."""
    if release := getattr(ctx, "maybe_clear_saved_tensors", None):
        release()


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` outside transforms, without its 10 µs of inspecting signatures."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)
