"""Hypothesis strategies for equations and layouts.

`EINSUM_EXAMPLES` sets the number of examples per test and draws new ones on every run. Without it
the tests draw the same few hundred.
"""

import math
import os
import string

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from support.memory import Layout

# Each side of the widths of vectors, register tiles and cache blocks.
EXTENTS = [2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 23, 24, 25, 31, 32, 33, 48, 63, 65, 97, 129, 257]
LONG_EXTENTS = [385, 513, 1025, 4099]


def examples(count):
    """The settings of a test that draws `count` examples by default."""
    return settings(
        max_examples=int(os.environ.get("EINSUM_EXAMPLES", count)),
        derandomize="EINSUM_EXAMPLES" not in os.environ,
        database=None,
        deadline=None,
        print_blob=True,
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def extents(draw, labels, work):
    """An extent for each label, with a product of at most `work`, which the oracle has to loop."""
    sizes = {}
    choices = draw(st.sampled_from([EXTENTS, EXTENTS, [1, *EXTENTS, *LONG_EXTENTS], [1, 2, 2, 3]]))
    for label in draw(st.permutations(labels)):
        room = work // math.prod(sizes.values()) // 2 ** (len(labels) - len(sizes) - 1)
        sizes[label] = draw(st.sampled_from([n for n in choices if n <= max(room, 2)]))
    return sizes


def _spelled(terms, output, sizes):
    equation = ",".join(map("".join, terms)) + "->" + "".join(output)
    return equation, [tuple(sizes[c] for c in term) for term in terms]


@st.composite
def pairs(draw, work):
    """A batched GEMM whose four groups have several axes each, in any order."""
    letters = iter(string.ascii_letters)
    batch, m, n, k = (
        [next(letters) for _ in range(draw(st.sampled_from(counts)))]
        for counts in ([0, 0, 1, 2], *[[1, 1, 2, 2, 3, 0, 4]] * 3)
    )
    a, b, c = (draw(st.permutations(batch + x + y)) for x, y in ((m, k), (k, n), (m, n)))
    return _spelled([a, b], c, draw(extents(batch + m + n + k, work)))


@st.composite
def networks(draw, work):
    """One to six operands, with diagonals, hyper-indices, broadcasts and empty axes."""
    pool = st.sampled_from(string.ascii_letters[: draw(st.integers(1, 12))])
    term = st.lists(pool, max_size=4) | st.lists(pool, min_size=1, max_size=7, unique=True)
    terms = draw(st.lists(term, min_size=1, max_size=6))
    labels = sorted(set().union(*terms))
    output = [c for c in draw(st.permutations(labels)) if draw(st.booleans())]
    # Diagonals make an operand larger than the loop over its labels.
    sizes = draw(extents(labels, work))
    for term in terms:
        while math.prod(sizes[c] for c in term) > work:
            sizes[max(term, key=sizes.get)] //= 2
    if labels and draw(st.integers(0, 30)) == 30:
        sizes[draw(st.sampled_from(labels))] = 0
    equation, shapes = _spelled(terms, output, sizes)
    if terms[0] and draw(st.integers(0, 7)) == 7:
        broadcast = draw(st.sampled_from(terms[0]))
        shapes[0] = tuple(1 if c == broadcast else sizes[c] for c in terms[0])
    return equation, shapes


@st.composite
def layouts(draw, rank, lib="np", writable=False):
    """Layouts that `lib` can hold. In a `writable` one no two elements share an address."""
    steps = [1, 1, 1, 2] + [-1, -2] * (lib == "np") + [0] * (not writable)
    slacks = [0, 0, 0, 1, 3] + [-1] * (not writable)
    if draw(st.booleans()):
        steps, slacks = [1], [0]

    def per_axis(choices, usual):
        # Few unusual axes, because each one multiplies the memory that the array spans.
        unusual = [draw(st.sampled_from(choices)) for _ in range(min(rank, 3))]
        return tuple(draw(st.permutations(unusual + [usual] * (rank - len(unusual)))))

    def rarely():
        return lib == "np" and draw(st.integers(0, 9)) == 9

    order = draw(st.just(range(rank)[::-1]) | st.permutations(range(rank)))
    return Layout(
        tuple(order),
        per_axis(steps, 1),
        per_axis(slacks, 0),
        rarely(),
        rarely(),
        draw(st.booleans()),
    )
