"""What each traced operation gives, how its library runs it, and what sum of products it is."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..api.functions import einsum
from ..api.prepared import join_arguments
from ..arrays import Dtype, Kind, Library
from ..frontend.cache import Request
from ..frontend.forms import Form, Scaling
from ..frontend.options import freeze
from ..ir.equation import Subscripts, parse
from ..ir.network import Network

Shape = tuple[int, ...]
#: The options of an `einsum` that leave it an ordinary part of a graph.
_HARMLESS = {"optimize", "order", "conj", "casting", "backend", "use_blas"}
_SEARCH = {"minimize", "max_time", "effort", "seed", "progress"}


class Product(NamedTuple):
    """`sign` times some of a record's arguments, with the labels of `network`.

    A number among them is in `numbers`, with its power. `form` has the search for its tree.
    """

    network: Network
    arrays: Sequence[int]
    numbers: tuple[tuple[int, int], ...] = ()
    sign: int = 1
    conjugated: Sequence[int] = ()
    form: Form | None = None


class Record(NamedTuple):
    """One value of a trace. Its `arguments` are earlier values, or `~i` for the trace's number `i`.

    It is the sum of `products`, if it has any. An input has no `function`.
    """

    shape: Shape
    dtype: Dtype
    function: Callable[..., Any] | None = None
    arguments: Sequence[int] = ()
    products: Sequence[Product] = ()
    #: Whether it may share memory with its first argument.
    is_view: bool = False


class Recorder:
    """Each method takes a record's arguments, and whatever else the operation was given."""

    def __init__(
        self,
        library: Library,
        device: str,
        options: Mapping[str, Any],
        records: Sequence[Record],
        numbers: Sequence[Any],
    ) -> None:
        self._library, self._device, self._options = library, device, options
        self._records, self._numbers = records, numbers
        #: For each kind of `einsum`, its latest form, what runs it, and whether a graph can.
        self._forms: dict[Hashable, tuple[Form, Callable[..., Any], bool]] = {}

    def einsum(
        self, arguments: Sequence[int], subscripts: Subscripts, own: Mapping[str, Any]
    ) -> Record:
        given = [self._records[i] for i in arguments]
        dtypes, shapes = [x.dtype for x in given], [x.shape for x in given]
        key = "traced", subscripts, own and freeze(own) or None, *dtypes, *map(len, shapes)
        form, function, is_ordinary = self._forms.get(key) or (None, None, False)
        if form is None or (sizes := form.axes.sizes(shapes)) is None:
            options, kinds = {**self._options, **own}, list(map(Kind, dtypes))
            whole, described = (
                (key, freeze(options), self._device),
                (self._device, kinds, Scaling()),
            )
            request = Request(whole, self._library, subscripts, options, lambda: described)
            form, sizes = request.form(shapes)
            function, is_ordinary = partial(_einsum, subscripts, options), _is_ordinary(form, own)
            self._forms[key] = form, function, is_ordinary
        inputs, output = form.network.inputs, form.network.output
        conjugated = form.options.conj and [i % len(given) for i in form.options.conj]
        product = Product(Network(inputs, output, sizes), arguments, (), 1, conjugated, form)
        shape = tuple(map(sizes.__getitem__, output))
        return Record(
            shape, form.dtype, function, arguments, [product] * is_ordinary, form.may_view
        )

    def matmul(self, arguments: Sequence[int]) -> Record:
        a, b = [self._records[i] for i in arguments]
        if not a.shape or not b.shape or a.shape[-1] != b.shape[-min(len(b.shape), 2)]:
            raise ValueError(f"matmul cannot multiply the shapes {a.shape} and {b.shape}")
        rows, columns = "i" * (len(a.shape) > 1), "k" * (len(b.shape) > 1)
        network = parse(f"...{rows}j,...j{columns}->...{rows}{columns}", [a.shape, b.shape])
        dtype = self._dtype(operator.matmul, arguments)
        return Record(
            network.result_shape, dtype, operator.matmul, arguments, [Product(network, arguments)]
        )

    def elementwise(self, arguments: Sequence[int], name: str, reach: int = 0) -> Record:
        """`reach` is that of a number among the arguments."""
        function, arrays = getattr(operator, name), [i for i in arguments if i >= 0]
        shapes = [self._records[i].shape for i in arrays]
        shape = shapes[0] if shapes[0] == shapes[-1] else np.broadcast_shapes(*shapes)
        dtype = self._dtype(function, arguments)
        numbers = tuple([(~i, -1 if name == "truediv" else 1) for i in arguments if i < 0])
        products = []
        if reach and reach > (self._library.dtype_name(dtype) in ("float64", "complex128")):
            pass  # it may be what keeps the values in range, so it must not move
        elif name in ("add", "sub") and not numbers:
            signs = 1, -1 if name == "sub" else 1
            products = [
                Product(_spread([x], shape), [i], (), s) for x, i, s in zip(shapes, arrays, signs)
            ]
        elif name in ("mul", "neg") or (name == "truediv" and arguments[1] < 0):
            products = [
                Product(_spread(shapes, shape), arrays, numbers, -1 if name == "neg" else 1)
            ]
        return Record(shape, dtype, function, arguments, products)

    def sum(self, arguments: Sequence[int], axes: Any, keep: bool) -> Record:
        old = self._records[arguments[0]].shape
        axes = normalize_axis_tuple(range(len(old)) if axes is None else axes, len(old))
        if not axes and old:
            raise NotImplementedError("a sum over no axes")
        kept = [len(old) + c if c in axes else c for c in range(len(old)) if keep or c not in axes]
        network = Network((tuple(range(len(old))),), tuple(kept), (*old, *[1] * len(old)))
        function = operator.methodcaller("sum", axis=axes, keepdims=keep)
        dtype = self._dtype(function, arguments)
        return Record(
            network.result_shape, dtype, function, arguments, [Product(network, arguments)]
        )

    def transpose(self, arguments: Sequence[int], axes: Sequence[int]) -> Record:
        shape, dtype, *_ = self._records[arguments[0]]
        order = normalize_axis_tuple(tuple(axes), len(shape))
        if len(order) != len(shape):
            raise ValueError(f"axes {tuple(axes)} do not match an array with {len(shape)} axes")
        network = Network((tuple(range(len(shape))),), order, shape)
        function = operator.methodcaller(
            "transpose" if self._library.NAME == "numpy" else "permute", order
        )
        return Record(
            network.result_shape, dtype, function, arguments, [Product(network, arguments)], True
        )

    def conj(self, arguments: Sequence[int]) -> Record:
        shape, dtype, *_ = self._records[arguments[0]]
        product = Product(_spread([shape], shape), arguments, conjugated=[0])
        return Record(shape, dtype, operator.methodcaller("conj"), arguments, [product], True)

    def copy(self, arguments: Sequence[int], dtype: Dtype) -> Record:
        shape, own, *_ = self._records[arguments[0]]
        products = [Product(_spread([shape], shape), arguments)] * (dtype == own)
        return Record(shape, dtype, partial(_copy, dtype), arguments, products)

    def contiguous(self, arguments: Sequence[int]) -> Record:
        shape, dtype, *_ = self._records[arguments[0]]
        return Record(shape, dtype, operator.methodcaller("contiguous"), arguments, (), True)

    def reshape(self, arguments: Sequence[int], shape: Shape) -> Record:
        return self._view(arguments, operator.methodcaller("reshape", shape))

    def index(self, arguments: Sequence[int], items: Sequence[Any]) -> Record:
        """A slice is spelled as a tuple, which can be hashed."""
        index = tuple([slice(*x) if type(x) is tuple else x for x in items])
        return self._view(arguments, operator.itemgetter(index))

    def _view(self, arguments: Sequence[int], function: Callable[..., Any]) -> Record:
        shape, dtype, *_ = self._records[arguments[0]]
        hollow = self._library.broadcast(self._library.scalar(0, dtype, "cpu"), shape)
        return Record(tuple(function(hollow).shape), dtype, function, arguments, (), True)

    def _dtype(self, function: Callable[..., Any], arguments: Sequence[int]) -> Dtype:
        """That of `function` on arrays with one element, which promote as the real ones do."""
        lib, records = self._library, self._records
        first = records[max(arguments[0], 0)].dtype
        if all([i >= 0 and records[i].dtype == first for i in arguments]) and _is_inexact(first):
            return first
        values = [
            lib.scalar(1, records[i].dtype, "cpu").reshape([1] * len(records[i].shape))
            if i >= 0
            else self._numbers[~i]
            for i in arguments
        ]
        with np.errstate(all="ignore"):
            return function(*values).dtype


def _is_ordinary(form: Form, own: Mapping[str, Any]) -> bool:
    """A diagonal has no gradient within a graph, and is seldom worth more than a call."""
    if form.options.strip_exponent:
        raise NotImplementedError("strip_exponent")
    return (
        own.keys() <= _HARMLESS | _SEARCH
        and form.options.order in "KC"
        and form.options.semiring == "sum-product"
        and all([len({*term}) == len(term) for term in form.network.inputs])
    )


@cache
def _is_inexact(dtype: Dtype) -> bool:
    return str(dtype).removeprefix("torch.").startswith(("float", "complex"))


def reach_of(number: Any) -> int:
    """0 if `number` may scale another step of a float32 graph, 1 of a float64 graph, and else 2."""
    return 0 if 1e-4 <= (size := abs(number)) <= 1e4 else 1 if 1e-30 < size < 1e30 else 2


def _copy(dtype: Dtype, x: Any) -> Any:
    return x.astype(dtype) if hasattr(x, "astype") else x.to(dtype, copy=True)


def _einsum(subscripts: Subscripts, options: Any, *operands: Any) -> Any:
    return einsum(*join_arguments(subscripts, operands), **options)


def _spread(shapes: Sequence[Shape], shape: Shape) -> Network:
    """Arrays of `shapes`, each broadcast to `shape`. Later labels are for axes of extent 1."""
    if all([own == shape for own in shapes]):
        return Network((axes := tuple(range(len(shape))),) * len(shapes), axes, shape)
    sizes, terms = list(shape), []
    for own in shapes:
        term = list(range(len(shape) - len(own), len(shape)))
        for axis, c in enumerate(term):
            if own[axis] != shape[c]:
                term[axis] = len(sizes)
                sizes.append(1)
        terms.append(tuple(term))
    return Network(tuple(terms), tuple(range(len(shape))), tuple(sizes))
