"""The front end for calls that have a torch tensor among their operands.

Bare tensors that need no gradient take the same `Call` as NumPy arrays do. All others go through
`function.apply`, with the steps of a `Call` spelled as operations that torch can see.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from strided_einsum_kernels.native import Object, Tiered
from torch import Tensor, is_grad_enabled

from ..arrays import Kind, library
from ..arrays import torch_private as private
from ..arrays.torch import describe, example, require_storage, viewer
from ..arrays.torch_operands import as_tensors, autocast, autocast_device, require_dense
from ..frontend import plain
from ..frontend.cache import CALLS, Request, keep, scaling_key, scaling_of
from ..frontend.calls import is_view
from ..frontend.forms import ROUNDED, UNROUNDED, Form
from ..frontend.options import freeze
from ..frontend.plain import AGAIN
from ..ir.axes import c_strides
from ..ir.binding import Binding, Strides
from ..ir.equation import Subscripts
from ..passes.diagonals import without_diagonals
from ..runtime import Operation
from ..search.paths import check_result_fits
from ..system.threads import tensor_threads
from . import eager, traced
from .exponents import stripped
from .function import apply
from .sized import Sized

_TORCH = library("torch")
Options = Mapping[str, Any]
#: Set while `torch.compile` traces a call.
COMPILING: ContextVar[bool] = ContextVar("compiling", default=False)

#: For each equation, the routes of its latest kinds of operands.
_RECENT: dict[Hashable, tuple[Route | _Autocast, ...]] = {}
_RECENT_KEYS, _RECENT_PER_KEY = 4096, 8
#: So many tensors take longer to describe than to compare with those of the last call.
_MANY_TENSORS = 5
_shape_and_dtype, _shape = attrgetter("shape", "dtype"), attrgetter("shape")

_grad_enabled: Object = is_grad_enabled
_keep: Object = keep
_recent: Object = _RECENT.get
_stride: Object = Tensor.stride
_threads: Object = tensor_threads


def _key(
    subscripts: Subscripts, count: int, out: Any, alpha: Any, beta: Any, options: Options
) -> Any:
    is_plain = out is None and alpha == 1 and beta == 0
    scaling = None if is_plain else (out is None, scaling_key(alpha, beta))
    return (subscripts, options and freeze(options) or None), count, is_grad_enabled(), scaling


def _route(key: Object, tensors: Object) -> Object:
    """That of a recent call on bare tensors like these, or None."""
    if private.unwatched():
        for route in _recent(key, ()):
            if route.matches(*tensors):
                return route
    return None


def _plain_again(site: Object, operands: Object) -> Object:
    """See `plain.AGAIN`. This compiles."""
    route = _route((site, len(operands), _grad_enabled(), None), operands)
    if type(route) is _ROUTE:
        return plain.run(Route.job(route, operands, None), operands)
    return None if route is None else route(site, operands)


AGAIN[Tensor] = AGAIN[torch.nn.Parameter] = _AGAIN = Tiered(_plain_again)


def contract_again(
    subscripts: Subscripts,
    operands: Sequence[Any],
    out: Any,
    alpha: Any,
    beta: Any,
    options: Options,
) -> Any:
    """The result if these are bare tensors like those of a recent call, and else None."""
    key = _key(subscripts, len(operands), out, alpha, beta, options)
    if not key[3]:
        return _AGAIN.run(key[0], operands)
    route = _route(key, everything := operands if out is None else [*operands, out])
    return route and route(operands, everything, out, alpha, beta)


def contract(*call: Any) -> Any:
    """`einsum` on tensors, which may be mixed with Python numbers and NumPy arrays."""
    if (result := contract_again(*call)) is not None:
        return result
    subscripts, operands, out, alpha, beta, options = call
    key = _key(subscripts, len(operands), out, alpha, beta, options)
    given, operands = operands, as_tensors(operands, out, options.get("dtype"))
    if private.autocasting():
        if out is None and options.get("dtype") is None and (kind := autocast_device(operands[0])):
            if operands is given and not key[3] and private.bare(operands):
                _add_recent(key, _Autocast(subscripts, kind), operands)
            operands = autocast(subscripts, operands, kind)
        with private.autocast_off():
            return contract(subscripts, operands, out, alpha, beta, options)
    everything = operands if out is None else [*operands, out]
    route = Route(key, subscripts, options, everything, scaling_of(out, alpha, beta))
    with private.profiled("strided_einsum::einsum"):
        if not private.bare(everything) or (route.wanted and key[3]):
            return _compose(route.request, operands, out, alpha, beta)
        result = route(operands, everything, out, alpha, beta)
    if operands is given:
        _add_recent(key, route, everything)
    return result


def _add_recent(key: Hashable, route: Route | _Autocast, tensors: Sequence[Tensor]) -> None:
    if private.unwatched() and _route(key, tensors) is None:
        if len(_RECENT) >= _RECENT_KEYS:
            _RECENT.clear()
        others = _RECENT.get(key, ())[: _RECENT_PER_KEY - 1]
        route.matches, _RECENT[key] = private.matcher(tensors), (route, *others)


class _Autocast:
    """Stands for the route of tensors under autocast, and casts them for their real one."""

    matches: Callable[..., bool]

    def __init__(self, subscripts: Subscripts, kind: str) -> None:
        self._subscripts, self._kind = subscripts, kind

    def __call__(self, site: Hashable, operands: Sequence[Tensor]) -> Any:
        operands = autocast(self._subscripts, operands, self._kind)
        with private.autocast_off():
            return _AGAIN.run(site, operands)


class Route:
    """Runs bare tensors that are like those given here, but for their extents and strides."""

    #: Recognizes such tensors.
    matches: Callable[..., bool]

    def __init__(
        self,
        key: Any,
        subscripts: Subscripts,
        options: Options,
        tensors: Sequence[Tensor],
        scaling: Any,
    ) -> None:
        devices = sorted({str(x.device) for x in tensors})
        if len(devices) > 1:
            raise RuntimeError(f"the tensors must share one device, but are on {devices}")
        kinds = [Kind(x.dtype, not x.is_neg(), x.is_conj()) for x in tensors]
        self.wanted = tuple([i for i, x in enumerate(tensors) if key[2] and x.requires_grad])
        # A set remembers its hash.
        whole = frozenset([(key[:2], key[3], devices[0], *kinds, *[x.ndim for x in tensors])])
        described = devices[0], kinds[: key[1]], scaling
        self.request = Request(whole, _TORCH, subscripts, dict(options), lambda: described)
        self._count, self._is_cpu, self._is_plain = key[1], devices[0] == "cpu", not key[3]
        #: A test for the latest call that came again, its threads, and its key.
        self._repeated: Any = None

    def __call__(
        self, operands: Sequence[Tensor], everything: Sequence[Tensor], out: Any, *factors: Any
    ) -> Any:
        job = self.job(everything, out)
        if self._is_plain:
            return plain.run(job, operands)
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return job.scaled(operands, out, *factors)

    def job(self, tensors: Object, out: Object) -> Object:
        """What runs the call. `tensors` has the operands, and then any `out`. This compiles."""
        threads, count, is_cpu = 1, len(tensors), self._is_cpu
        if is_cpu:  # a GPU reports the fault itself, and its calls are short
            require_storage(tensors)
            threads = int(_threads())
        if count >= _MANY_TENSORS and self._repeated is not None:
            matches, own, last = self._repeated
            if own == threads and matches(*tensors) and (found := plain.look_up(last)) is not None:
                return found
        shapes: plain.Extents = [x.shape for x in tensors]
        strides: plain.Extents = [_stride(x) for x in tensors]
        request, wanted = self.request.key, self.wanted
        key: Object = request, wanted, plain.layout_key(shapes, strides, threads)
        job = plain.look_up(key)
        if job is None:
            if not wanted:
                job = plain.bound(request, shapes, strides, threads)
            elif (found := plain.settled(request, shapes, strides, threads)) is not None:
                job = eager.job(found[0], found[1], wanted)
            if job is None:
                job = self._plan(shapes, strides, threads, out)
            _keep(key, job, count, is_cpu)
        elif count >= _MANY_TENSORS:
            self._remember(tensors, threads, key)
        return job

    def _remember(self, tensors: Sequence[Tensor], threads: int, key: Hashable) -> None:
        """Making the test takes long, so calls that take turns seldom replace it."""
        last = self._repeated
        if last is None or last[2] not in CALLS or hash(key) % 16 == 0:
            self._repeated = private.matcher(tensors, exact=True), threads, key

    def _plan(self, shapes: Any, strides: Any, threads: int, out: Tensor | None) -> Any:
        if self.wanted:
            return _Recorded(*self.request.form(shapes), strides, threads).job(self.wanted)
        target, count = None if out is None else describe(out), self._count
        return self.request.call(shapes[:count], tuple(strides[:count]), threads, target).job


_ROUTE: Object = Route


class _Recorded:
    """The contraction within a call, for tensors that autograd or a tracer is following."""

    def __init__(
        self,
        form: Form,
        sizes: tuple[int, ...],
        strides: Sequence[Strides],
        threads: int,
        extents: Sequence[Any] = (),
        emits: bool = False,
    ) -> None:
        self.form, threads = form, form.options.threads or threads
        self.strides = form.layout(sizes, strides)
        self._is_view = form.may_view and is_view(form, sizes, strides)
        if self._is_view:
            return
        check_result_fits(sizes, form.network.output, form.work, form.device)
        is_whole = form.scaling == (None, None, None)
        operation = form.operation(
            form.tree(sizes, threads), sizes, ROUNDED if is_whole else UNROUNDED
        )
        whole, self._diagonals = operation.derive("plain", lambda: _without_diagonals(operation))
        self._sized = Sized(whole or operation, sizes, threads, [self.strides], extents, emits)
        self._binding = Binding(sizes, tuple(strides), (self.strides,), threads)
        self._operation = operation

    def job(self, wanted: tuple[int, ...]) -> Any:
        """For bare tensors, of which those at `wanted` need gradients."""
        return self.form.outline and eager.job(self._operation, self._binding, wanted) or self

    def __call__(self, operands: Sequence[Tensor]) -> Sequence[Any]:
        return (self.run(operands),)

    def run(self, operands: Sequence[Tensor]) -> Any:
        form = self.form
        if self._is_view:
            return form.viewer(operands[0])
        inputs = list(operands)
        for i in form.copied:
            inputs[i] = inputs[i].to(form.dtype).resolve_conj().resolve_neg()
        for i in form.lazy:
            inputs[i] = inputs[i].conj()
        inputs += [view(inputs[i]) for i, view in self._diagonals]
        if form.options.strip_exponent:
            mantissa, exponent = stripped(self._sized, inputs, form.dtype)
            return traced.ordered(mantissa.to(form.dtype), self.strides), exponent
        return traced.ordered(apply(self._sized, inputs)[0], self.strides)


def _without_diagonals(operation: Operation) -> tuple[Operation | None, list[tuple[int, Any]]]:
    graph, views = without_diagonals(operation.graph)
    if not views:
        return None, []
    return operation.like(graph), [(x.input, viewer(x.labels, x.kept)) for x in views]


def _compose(request: Request, operands: Sequence[Tensor], out: Any, alpha: Any, beta: Any) -> Any:
    """A call on tensors that may be wrapped or symbolic, or with a differentiable `out`."""
    described = list(map(describe, operands))
    form, sizes = request.form([x.shape for x in described])
    extents = dict[int, Any]()
    for label, extent in zip(chain(*form.network.inputs), chain(*map(_shape, operands))):
        if extents.setdefault(label, extent) is not extent and isinstance(extent, torch.SymInt):
            private.assume(extents[label] == extent)
    if out is not None:
        form.check_out(tuple(map(example, out.shape)), sizes)
    emits = COMPILING.get() and form.options.engine != "array" and private.fake(operands)
    strides, own = [x.strides for x in described], [extents[c] for c in range(len(sizes))]
    threads, is_concrete = tensor_threads(), not emits and {*map(type, own)} <= {int}
    key = form, sizes, threads, *strides
    if not is_concrete or (recorded := CALLS.get(key)) is None:
        recorded = _Recorded(form, sizes, strides, threads, own, emits and 0 not in sizes)
        if is_concrete:
            keep(key, recorded, len(operands), form.device == "cpu")
    result = recorded.run(operands)
    if alpha != 1:
        result = result * alpha
    if out is not None:
        return out.copy_(result + beta * out if beta != 0 else result)
    return result if alpha == 1 else result.to(form.dtype)


def evaluate(
    operation: Operation,
    sizes: tuple[int, ...],
    threads: int,
    tensors: Sequence[Tensor],
    layouts: Any,
) -> Sequence[Tensor]:
    """The outputs of any graph without diagonals, for any tensors."""
    if (sized := CALLS.get(key := (operation, sizes, threads, layouts))) is None:
        sized = Sized(operation, sizes, threads, layouts)
        keep(key, sized, len(tensors), operation.target.device == "cpu")
    return evaluate_sized(sized, tensors)


def evaluate_sized(sized: Sized, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if private.bare(tensors) and not (
        is_grad_enabled() and any([x.requires_grad for x in tensors])
    ):
        return sized.run(tensors)
    with private.autocast_off():
        return list(map(traced.ordered, apply(sized, tensors), sized.layouts))


def fusable(tensors: Sequence[Any]) -> tuple[Any, str]:
    """What a trace depends on, or None if torch must see each operation; and the device."""
    if not private.bare(tensors) or private.autocasting() or tensors[0].is_meta:
        return None, ""
    if len({x.device for x in tensors}) > 1 or any(
        [x.layout is not torch.strided for x in tensors]
    ):
        return None, ""
    modes = torch.get_default_dtype(), torch.is_inference_mode_enabled()
    return (device := str(tensors[0].device), modes, *map(_shape_and_dtype, tensors)), device


def require_bare(tensors: Sequence[Tensor]) -> None:
    if not private.bare(tensors) or tensors[0].is_meta:
        raise NotImplementedError("this needs values, and cannot run under a transform or a tracer")
    require_storage(tensors)


def permuted(tensor: Tensor, order: Sequence[int], threads: int | None) -> Any:
    """`permute` without `out`: always a new tensor."""
    require_dense(tensor, "a")
    subscripts, view = ((tuple(range(len(order))),), tuple(order)), tensor.permute(tuple(order))
    if not view.is_contiguous():
        call: Any = subscripts, [tensor], None, 1, 0, {"threads": threads, "order": "C"}
        return contract(*call)
    if private.bare([tensor]) and not (tensor.requires_grad and is_grad_enabled()):
        out = _TORCH.empty(view.shape, c_strides(view.shape), view.dtype, str(view.device))
        call = subscripts, [tensor], out, 1, 0, {"threads": threads}
        return contract(*call)
    return view.clone()
