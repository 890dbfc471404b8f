"""Turns a trace into a program: graphs, and between them what only the library can do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from math import prod
from typing import Any

import numpy as np
from strided_einsum_kernels.loading import load

from ..arrays.numpy import kind_of
from ..frontend.options import Options
from ..ir.axes import c_strides
from ..ir.binding import Array, Binding, Runner, Target
from ..ir.dtypes import HALVES
from ..ir.graph import Read
from ..ir.network import Network
from ..passes.pairing import graph_of
from ..runtime import Operation
from ..search.linear import Merges
from ..search.paths import Finder
from .families import shared_trees
from .records import Product, Record
from .terms import ONE, Builder, Coefficient, Term, renamed, times
from .trace import Trace

_FUSED = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
#: With more numbers in one coefficient, `x = a @ x / 10` in a loop would leave the range.
_MOST_NUMBERS = 3


class Program:
    """Computes the values `results` of traces with the same records."""

    def __init__(self, trace: Trace, results: Sequence[int], threads: int) -> None:
        self.steps = _Planner(trace, results, threads, True).steps
        stages = [x for x in self.steps if isinstance(x, Stage)]
        if not all([stage.fits(trace) for stage in stages]):  # then each call meets the limit alone
            self.steps = _Planner(trace, results, threads, False).steps
        last = {value: i for i, step in enumerate(self.steps) for value in step.arguments}
        #: The latest layouts, and the inputs that no backend reads as they are.
        self._odd: tuple[Hashable, list[int]] = None, []
        self._dead: list[list[int]] = [[] for _ in self.steps]
        for value in last.keys() - {*results}:
            self._dead[last[value]] += [value] * (value >= 0)

    def run(self, values: dict[int, Array], numbers: list[Any], layouts: Hashable) -> None:
        """Add the results to `values`. `layouts` stands for the strides of the inputs."""
        known, odd = self._odd
        if known is not layouts:
            odd = [i for i, x in values.items() if type(x) is np.ndarray and not kind_of(x).plain]
            self._odd = layouts, odd
        for i in odd:
            values[i] = values[i].astype(values[i].dtype.newbyteorder("="))
        for step, dead in zip(self.steps, self._dead):
            step(values, numbers, layouts)
            for value in dead:
                del values[value]


class _LibraryCall:
    def __init__(self, value: int, record: Record) -> None:
        self._value, self.arguments = value, record.arguments
        self._function: Any = record.function

    def __call__(self, values: dict[int, Array], numbers: list[Any], layouts: Hashable) -> None:
        values[self._value] = self._function(
            *[numbers[~i] if i < 0 else values[i] for i in self.arguments]
        )


class Stage:
    """One graph. Its inputs are `sources`, each a value or a coefficient."""

    def __init__(self, trace: Trace, builder: Builder, results: list[int], threads: int) -> None:
        (graph, sources), options = builder.finish(), Options.of(**trace.options)
        self._library, self._results, self._threads = trace.library, results, threads
        target = Target(trace.library.NAME, trace.device, options.gemm, options.path.spare_bytes)
        self.operation, self.sizes = Operation(graph, target, options), tuple(builder.sizes)
        self._sources: list[Any] = sources
        self.arguments = [x for x in sources if type(x) is int]
        self._coefficients: list[Any] = [x for x in self._sources if type(x) is not int]
        self._numbers = sorted({i for _, powers in self._coefficients for i, _ in powers})
        self._layouts = tuple(map(c_strides, graph.output_shapes(self.sizes)))
        #: The latest numbers with their coefficients' arrays, and the latest layouts with a runner.
        self._scalars: tuple[Any, dict[Any, Array]] = None, {}
        self._runner: tuple[Hashable, Any] = None, None

    def fits(self, trace: Trace) -> bool:
        limit = self.operation.options.path
        if limit.max_elements is not None:
            return False
        return limit.max_bytes is None or self.runner().workspace_bytes <= limit.max_bytes

    def runner(self, inputs: Sequence[Array] = ()) -> Runner:
        """For `inputs`, or for any in C order."""
        shapes = [[self.sizes[c] for c in x.labels] for x in self.operation.graph.inputs]
        strides = map(self._library.strides, inputs) if inputs else map(c_strides, shapes)
        return self.operation.bind(
            Binding(self.sizes, tuple(strides), self._layouts, self._threads)
        )

    def __call__(self, values: dict[int, Array], numbers: list[Any], layouts: Hashable) -> None:
        lib, scalars = self._library, self._scalars_for(numbers)
        inputs = [values[x] if type(x) is int else scalars[x] for x in self._sources]
        if lib.NAME == "torch":
            outputs = self._on_tensors(inputs, layouts)
        else:
            inputs = list(map(lib.xp.asarray, inputs))  # the library's own calls may give scalars
            known, runner = self._runner
            if known is not layouts:
                self._runner = layouts, (runner := self.runner(inputs))
            outputs = runner(inputs)
        values.update(zip(self._results, outputs))

    def _on_tensors(self, inputs: Sequence[Array], layouts: Hashable) -> Sequence[Array]:
        tensors = load("strided_einsum.autograd.tensors")
        if self._runner[1] is None:
            self._runner = (
                None,
                tensors.Sized(self.operation, self.sizes, self._threads, self._layouts),
            )
        return tensors.evaluate_sized(self._runner[1], inputs)  # type: ignore[no-any-return]

    def _scalars_for(self, numbers: list[Any]) -> dict[Any, Array]:
        (known, scalars), own = self._scalars, [numbers[i] for i in self._numbers]
        if known != own:
            lib, graph, device = self._library, self.operation.graph, self.operation.target.device
            with lib.plain_mode():
                scalars = {
                    x: lib.scalar(_value(x, numbers), lib.as_dtype(graph.dtype), device)
                    for x in self._coefficients
                }
            self._scalars = own, scalars
        return scalars


def _value(coefficient: Coefficient, numbers: Sequence[Any]) -> Any:
    sign, powers = coefficient
    return sign * prod([numbers[i] if power > 0 else 1 / numbers[i] for i, power in powers])


class _Planner:
    """A graph has one dtype, and ends where the library must see one of its values."""

    def __init__(self, trace: Trace, results: Sequence[int], threads: int, fuses: bool) -> None:
        self._trace, self._records, self._threads = trace, trace.records, threads
        records, names = trace.records, {x.dtype: "" for x in trace.records}
        self._names = names = {dtype: str(dtype).removeprefix("torch.") for dtype in names}
        live = {*results}
        for value in reversed(range(len(records))):
            live.update([i for i in records[value].arguments if i >= 0 and value in live])
        order = [value for value in sorted(live) if records[value].function]
        self._merges = self._trees({i for i in order if fuses and self._is_fusable(records[i])})

        #: Each computed value's round, and the dtype of its graph, or "" for the library.
        self._home: dict[int, tuple[int, str]] = {}
        for value in order:
            dtype = names[records[value].dtype] if value in self._merges else ""
            homes = [self._home.get(i, (0, "")) for i in records[value].arguments]
            self._home[value] = max([n + (bool(dtype) and own != dtype) for n, own in homes]), dtype
        #: The values that must exist as arrays. A view of one is made by the library.
        self._needed, self._uses = {*results}, Counter[int]()
        for value in reversed(order):
            home, record = self._home[value], records[value]
            is_outside = not home[1] or (record.is_view and value in self._needed)
            for i in [i for i in record.arguments if i >= 0]:
                self._uses[i] += 1
                if is_outside or self._home.get(i) != home:
                    self._needed.add(i)

        groups: dict[tuple[int, str], list[int]] = {}
        for value in order:
            groups.setdefault(self._home[value], []).append(value)
        self.steps: list[Any] = []
        for (_, dtype), values in sorted(groups.items(), key=lambda x: (x[0][0], not x[0][1])):
            self.steps += self._stage(dtype, values) if dtype else []
            by_library = [
                i for i in values if not dtype or (records[i].is_view and i in self._needed)
            ]
            self.steps += [_LibraryCall(i, records[i]) for i in by_library]

    def _is_fusable(self, record: Record) -> bool:
        """In half precision each operation rounds, and a coefficient could not be held."""
        if self._names[record.dtype] in HALVES or self._names[record.dtype] not in _FUSED:
            return False
        return bool(record.products) and not any([0 in x.network.sizes for x in record.products])

    def _trees(self, values: set[int]) -> dict[int, Merges]:
        """The merges of each value's first product. One that needs slices is left out."""
        trace, threads, trees = self._trace, self._threads, dict[int, Merges]()
        products = {i: self._records[i].products[0] for i in sorted(values)}
        path = Options.of(**trace.options).path

        def search(network: Network) -> Merges:
            return Finder(network, path, "float64", trace.device, threads)(network.sizes)[0]

        ours = {i: x for i, x in products.items() if x.form and x.form.options.path == path}
        trees = shared_trees(ours, search)
        for value, (network, arrays, *_, form) in products.items():
            if value not in trees:
                merges, blocks = (
                    form.tree(network.sizes, threads)
                    if form
                    else (((0, 1),) * (len(arrays) - 1), ())
                )
                trees.update({} if blocks else {value: merges})
        return trees

    def _stage(self, dtype: str, values: Sequence[int]) -> list[Stage]:
        builder, results = Builder(dtype), list[int]()
        pending: dict[int, list[Term]] = {}

        def terms_of(value: int) -> list[Term]:
            if value not in pending:
                record = self._records[value]
                read = builder.input(value, record.shape, self._names[record.dtype])
                pending[value] = [Term(ONE, (read,), read.labels)]
            return pending[value]

        for value in values:
            record, terms = self._records[value], list[Term]()
            for product in record.products:
                terms += _expand(
                    builder, product, self._merges[value], terms_of, "complex" in dtype
                )
            is_output = value in self._needed and not record.is_view
            if is_output or self._uses[value] > 1:
                terms = [builder.total(terms)]
            if is_output:
                builder.output(terms[0], dtype)
                results.append(value)
            pending[value] = terms
        return [Stage(self._trace, builder, results, self._threads)] if results else []


def _expand(
    builder: Builder,
    product: Product,
    merges: Merges,
    terms_of: Callable[[int], list[Term]],
    is_complex: bool,
) -> list[Term]:
    """`product` as terms. One of a lone operand is that operand's own terms, changed."""
    network, coefficient = product.network, (product.sign, product.numbers)
    conjugated = product.conjugated if is_complex else ()
    (first, *others), output = network.inputs, network.output

    def scalable_terms(value: int) -> list[Term]:
        terms, room = terms_of(value), _MOST_NUMBERS - len(coefficient[1])
        for term in terms:
            if len(term.coefficient[1]) > room:
                return [builder.total(terms)]
        return terms

    if not others and not conjugated and {*first} >= {*output}:
        terms = scalable_terms(product.arrays[0])
        if first == output and coefficient == ONE:
            return terms
        order = list(map(first.index, output))
        # A sum goes into a lone product: `(a * b).sum()` makes no array.
        is_lone = len(terms) == 1 and len(terms[0].reads) == 2
        is_lone = is_lone and {c for read in terms[0].reads for c in read.labels} >= {*terms[0][2]}
        if len(first) == len(output) or is_lone:
            return [
                Term(times(coefficient, x[0]), x.reads, tuple([x.labels[i] for i in order]))
                for x in terms
            ]
    labels, reads = builder.labels(network.sizes), list[Read]()
    for i, (value, own) in enumerate(zip(product.arrays, network.inputs)):
        terms = scalable_terms(value)
        if len(terms) > 1 or not terms[0].is_transpose or (i in conjugated and terms[0][0][1]):
            terms = [builder.total(terms)]
        factor, (read,), axes = terms[0]
        read = renamed(read, axes, tuple(map(labels.__getitem__, own)))
        reads.append(read._replace(conjugated=not read.conjugated) if i in conjugated else read)
        coefficient = coefficient if factor is ONE else times(coefficient, factor)
    if len(reads) > 2:
        *inner, last = graph_of(network.inputs, output, merges, "").nodes
        for node in inner:
            pair = [reads[x.value] for x in node.reads]
            reads.append(builder.product(pair, tuple([labels[c] for c in node.labels])))
        reads = [reads[x.value] for x in last.reads]
    return [Term(coefficient, tuple(reads), tuple([labels[c] for c in output]))]
