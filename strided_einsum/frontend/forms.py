"""The form of a call: all that its plan depends on, except for extents and strides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from strided_einsum_kernels.cpu.host import host
from strided_einsum_kernels.native import Object

from ..arrays import Dtype, Kind, Library
from ..ir.binding import Array, Target
from ..ir.dtypes import HALVES, ITEM_BYTES
from ..ir.graph import Graph, Output
from ..ir.network import Network
from ..ir.tree import Blocks
from ..passes.pairing import graph_of, times
from ..runtime import Operation
from ..search.linear import Merges
from ..search.paths import Finder
from ..system.bounded import Bounded
from .options import Options
from .results import Layout, is_rearrangement, layout_of, result_dtype

#: How a graph hands its result over: in the result's dtype; unrounded, for its caller to scale
#: and round; or times `alpha`, into an `out` that it adds to if there is a `beta`.
ROUNDED, UNROUNDED, SCALED = range(3)
#: The trees whose graphs one form keeps: so many, or fewer with many operands.
_TREES, _NODES = 64, 512


class Scaling(NamedTuple):
    """The dtype of `out`; `alpha` unless it is 1, and `beta` unless it is 0. Only types matter."""

    out: Dtype | None = None
    alpha: Any = None
    beta: Any = None


class Axes(NamedTuple):
    """The labels of the operands' axes, one operand after the other, and how many labels differ."""

    labels: Sequence[int]
    count: int  # type: ignore[assignment]
    #: Each broadcast axis's label, and the label that it is broadcast against.
    broadcasts: Sequence[tuple[int, int]]

    def sizes(self, shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
        """Each label's extent, if operands of the right ranks with these shapes fit the labels."""
        sizes = [-1] * self.count
        for c, extent in zip(self.labels, [extent for shape in shapes for extent in shape]):
            if sizes[c] >= 0 and sizes[c] != extent:
                return None
            sizes[c] = extent
        for own, other in self.broadcasts:
            if sizes[own] != 1 or sizes[other] == 1:
                return None
        return tuple(sizes)


class Outline(NamedTuple):
    """What compiled code reads of a form."""

    axes: Axes
    layout: Layout
    threads: int
    #: These give None for threads, and for an `operation_key`, that the form has not met.
    finder: Object
    operation: Object


def operation_key(tree: Object, sizes: Sequence[int], operands: int, delivery: int) -> Object:
    """No intermediate keeps a label of extent 1, so a graph depends on which those are."""
    return tree, tuple([c for c, size in enumerate(sizes) if size == 1 and operands > 2]), delivery


class Form:
    """`network` is that of any call with this form. Threads may share it.

    `dtype` is the result's, and `work` names that of the arithmetic.
    """

    def __init__(
        self,
        library: Library,
        device: str,
        network: Network,
        kinds: Sequence[Kind],
        options: Options,
        scaling: Scaling = Scaling(),  # noqa: B008
    ) -> None:
        self.library, self.device, self.network = library, device, network
        self.kinds, self.options, self.scaling = kinds, options, scaling
        out, alpha, beta = scaling
        scalars = [x for x in (alpha, beta) if x is not None]
        dtypes = [kind.dtype for kind in kinds]
        self.dtype = result_dtype(library, network, dtypes, options, out, scalars)
        self.name = name = library.dtype_name(self.dtype)
        self._check()
        moves = is_rearrangement(network) and not scalars and not options.strip_exponent
        widens = name in HALVES and not moves and (options.strip_exponent or device == "cpu")
        if widens and _suits_torch(self):
            self.options, widens = replace(options, engine="array"), False
        self.work = "float32" if widens else name
        is_complex = name.startswith(("complex", "object"))
        conj = {i % len(kinds) for i in options.conj} if is_complex else set()
        #: Whether the result is a view of the operand, if `order` allows.
        self.may_view = moves and out is None and not conj
        self.may_view &= options.dtype is None or dtypes[0] == self.dtype
        self.layout = layout_of(network, options.order)
        #: Whether a full contraction gives a NumPy scalar.
        self.gives_scalar = library.NAME == "numpy" and not network.output

        #: The operands that are copied first, in the result's dtype: those that no backend reads,
        #: and those that must be rounded to it although the arithmetic is wider.
        self.copied = [
            i for i, x in enumerate(kinds) if not x.plain or (widens and x.dtype != self.dtype)
        ]
        names = {dtype: library.dtype_name(dtype) for dtype in {*dtypes}}
        self._stored = [names[dtype] for dtype in dtypes]
        for i in self.copied:
            self._stored[i] = name
        #: The operands with a lazy conjugate, which is taken off them and made part of the graph.
        self.lazy = [i for i, x in enumerate(kinds) if x.conjugated and i not in self.copied]
        self._conjugated = conj.symmetric_difference(self.lazy)

        labels = tuple(chain.from_iterable(network.inputs))
        self.axes = Axes(labels, len(network.sizes), tuple(network.broadcasts()))
        self._finders: dict[int, Finder] = {}
        self._operations = Bounded[Operation](max(_NODES, 2 * len(kinds)))
        #: None if a call is more than a graph that is run on the operands as they are.
        self.outline: Outline | None = None
        is_plain = out is alpha is beta is None and not options.strip_exponent
        if is_plain and not (self.copied or self.lazy or self.may_view):
            getters = self._finders.get, self._operations.get
            self.outline = Outline(self.axes, self.layout, options.threads or 0, *getters)

    def _check(self) -> None:
        options, (out, alpha, beta), count = self.options, self.scaling, len(self.kinds)
        if beta is not None and out is None:
            raise ValueError("beta scales out, but no out was given")
        for position in options.conj:
            if not -count <= position < count:
                raise ValueError(f"conj has {position}, but there are {count} operand(s)")
        if options.semiring != "sum-product":
            if alpha is not None or beta is not None or options.strip_exponent:
                raise ValueError(
                    f"alpha, beta and strip_exponent mean nothing in {options.semiring!r}"
                )
            is_integer = "int" in self.name and options.semiring != "log"
            is_integer &= self.device == "cpu" or not self.name.startswith("u")
            if self.name not in ITEM_BYTES or not (is_integer or "float" in self.name):
                raise TypeError(
                    f"the semiring {options.semiring!r} cannot run in {self.name} on {self.device}"
                )
        if options.checkpoint and self.name not in ITEM_BYTES:
            raise TypeError(f"a checkpoint cannot hold {self.name}")
        if options.devices and self.library.NAME != "torch":
            raise TypeError("devices needs torch tensors as operands")
        if options.strip_exponent and (out is not None or alpha is not None):
            raise ValueError("strip_exponent cannot be combined with out, alpha or beta")
        if options.strip_exponent:
            if self.name not in ITEM_BYTES or self.name.startswith(("bool", "int", "uint")):
                message = f"strip_exponent cannot scale {self.name}: pass a dtype such as 'float64'"
                raise TypeError(message)

    def check_out(self, shape: tuple[int, ...], sizes: Sequence[int]) -> None:
        if shape != (wanted := tuple([sizes[c] for c in self.network.output])):
            raise ValueError(f"out has shape {shape}, not the result's {wanted}")

    def tree(self, sizes: tuple[int, ...], threads: int) -> tuple[Merges, Blocks]:
        if (finder := self._finders.get(threads)) is None:
            device = self.options.devices[0] if self.options.devices else self.device
            finder = Finder(self.network, self.options.path, self.work, device, threads)
            self._finders[threads] = finder
        return finder(sizes)

    def operation(
        self, tree: tuple[Merges, Blocks], sizes: Sequence[int], delivery: int = ROUNDED
    ) -> Operation:
        """The graph along `tree`. It takes the operands, and when `SCALED` then any `alpha`."""
        key = operation_key(tree, sizes, len(self.kinds), delivery)
        if (operation := self._operations.get(key)) is None:
            graph = self._graph(tree[0], {*key[1]}, delivery)
            operation = Operation(
                graph, self._target, self.options, tree[1], self.options.checkpoint
            )
            self._operations.keep(key, operation, max(len(self.kinds), _NODES // _TREES))
        return operation

    def _graph(self, merges: Merges, units: Any, delivery: int) -> Graph:
        terms, output = self.network.inputs, self.network.output
        graph = graph_of(terms, output, merges, self.work, self._stored, self._conjugated, units)
        graph = graph._replace(semiring=self.options.semiring)
        if delivery == UNROUNDED or self.options.strip_exponent:
            return graph
        if delivery == SCALED and self.scaling.alpha is not None:
            graph = times(graph)
        accumulates = delivery == SCALED and self.scaling.beta is not None
        return graph._replace(outputs=(Output(graph.outputs[0].value, self.name, accumulates),))

    @cached_property
    def viewer(self) -> Callable[[Array], Array]:
        return self.library.viewer(self.network.inputs[0], self.network.output)

    @cached_property
    def _target(self) -> Target:
        options = self.options
        return Target(self.library.NAME, self.device, options.gemm, options.path.spare_bytes)


def _suits_torch(form: Form) -> bool:
    """Whether this is a plain pair in half precision on the CPU, which torch runs sooner.

    It must be one that torch, too, computes in float32 and rounds once: an elementwise product, or
    a matrix product on the processor's bfloat16 instructions.
    """
    options, terms, kept = form.options, form.network.inputs, {*form.network.output}
    if form.library.NAME != "torch" or len(terms) != 2 or form.scaling != Scaling():
        return False
    if options != replace(Options.of(), order=options.order):
        return False
    left, right = map(set, terms)
    if left == right == kept:
        return True
    is_product = kept >= left ^ right and not (left <= right or right <= left or left <= kept)
    return is_product and form.name == "bfloat16" and "+avx512bf16" in host().features
