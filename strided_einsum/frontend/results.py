"""The dtype and the layout of a call's result."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from ..arrays import Dtype, Library
from ..ir.axes import c_strides
from ..ir.binding import Strides
from ..ir.network import Network
from .options import Options


def is_rearrangement(network: Network) -> bool:
    """Whether the result is a transpose or a diagonal of one operand."""
    return len(network.inputs) == 1 and len(set(network.inputs[0])) == len(network.output)


def result_dtype(
    library: Library,
    network: Network,
    dtypes: Sequence[Dtype],
    options: Options,
    out: Dtype | None,
    scalars: Sequence[Any],
) -> Dtype:
    """For operands of `dtypes`, an `out` of that dtype, and `alpha` and `beta` as `scalars`."""
    outs = [] if out is None else [out]
    for dtype in {*dtypes, *outs}:
        library.dtype_name(dtype)
    if options.dtype is not None:
        dtype = library.promote([library.as_dtype(options.dtype)])
        if library.promote([dtype], scalars) != dtype:
            raise TypeError(f"alpha and beta must fit dtype {dtype}")
    else:
        dtype = library.promote([*dtypes, *outs], scalars)
        if (
            len(dtypes) == 1
            and not outs
            and not is_rearrangement(network)
            and options.semiring == "sum-product"
        ):
            dtype = library.sum_dtype(dtype)
        if options.semiring == "log" and "float" not in library.dtype_name(dtype):
            dtype = library.promote([dtype, library.as_dtype("float64")])
    casting = options.casting
    if options.dtype is not None or casting in ("no", "equiv"):
        for position, source in enumerate(dtypes):
            if source != dtype and not library.can_cast(source, dtype, casting):
                raise TypeError(
                    f"cannot cast operand {position} from {source} to {dtype} with {casting=}"
                )
    if outs and outs[0] != dtype and not library.can_cast(dtype, outs[0], casting):
        raise TypeError(f"cannot cast the result from {dtype} to out's {outs[0]} with {casting=}")
    return dtype


class Layout(NamedTuple):
    """`layout(sizes, strides)` gives the strides of a new result, or None if any dense ones do.

    With `order="K"` a result is in C order, unless neither NumPy's nor torch's would be. Theirs
    follows the operands' strides, so it is not if an operand holds two of its labels the other way
    round, as `acd` holds `c` and `a` in `"acd,db->cba"`. A matmul's can be in spite of that.
    """

    output: Sequence[int]
    #: For some pairs of the output's labels, every operand that has both, and their axes there.
    pairs: Sequence[Sequence[tuple[int, int, int]]]
    #: The result is in Fortran order if these terms' operands all are; never, if this is None.
    deciding: Sequence[Sequence[int]] | None

    def __call__(self, sizes: Sequence[int], strides: Sequence[Sequence[int]]) -> Strides | None:
        shape = [sizes[c] for c in self.output]
        if self.pairs and 1 not in shape:
            for axes in self.pairs:
                if all([0 < abs(strides[i][a]) < abs(strides[i][b]) for i, a, b in axes]):
                    return None
        if self.deciding is None:
            return c_strides(shape)
        for term, own in zip(self.deciding, strides):
            extents = [sizes[c] for c in term]
            for n, a, b in zip(extents, own, c_strides(extents[::-1])[::-1]):
                if n != 1 and a != b:
                    return c_strides(shape)
        return c_strides(shape[::-1])[::-1]


def layout_of(network: Network, order: str) -> Layout:
    terms, output = network.inputs, network.output
    pairs = _telling_pairs(terms, output) if order == "K" else ()
    return Layout(output, pairs, () if order == "F" else terms if order == "A" else None)


def _telling_pairs(terms: Sequence[Sequence[int]], output: Sequence[int]) -> Any:
    if len(terms) > 2 or any([len({*term}) < len(term) for term in terms]):
        return ()
    holders = {c: [i for i, term in enumerate(terms) if c in term] for c in output}
    if all([c in holders for term in terms for c in term]):
        pairs = list(pairwise(output))
    elif len(terms) == 1 or not holders.keys() >= {*terms[0]} ^ {*terms[1]}:
        return ()  # torch sums such a label first, into C order
    elif not _is_in_matmul_order(list(holders.values())):
        runs = [pairwise([c for c in output if i in holders[c]]) for i in range(2)]
        pairs = [(c, d) for i in range(2) for c, d in runs[i] if holders[c] == holders[d] == [i]]
    else:
        return ()
    places = [
        tuple([(i, terms[i].index(c), terms[i].index(d)) for i in holders[c] if i in holders[d]])
        for c, d in pairs
    ]
    return tuple(filter(None, places))


def _is_in_matmul_order(holders: Sequence[list[int]]) -> bool:
    """Whether the batch labels come first, and then those of one operand after the other."""
    runs = [own for own, _ in groupby(holders)]
    rest = runs[1:] if runs[:1] == [[0, 1]] else runs
    return len(rest) <= 2 and [0, 1] not in rest
