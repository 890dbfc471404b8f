"""Calls that nobody tuned for, drawn from a seed."""

from __future__ import annotations

import dataclasses
import random
import string

from strided_einsum.instances import Instance
from strided_einsum.instances.instance import Shape

from .cases import Case

MAX_FLOPS = 2e10
MAX_INTEGER_FLOPS = 1e9  # the peers have no BLAS for integers
MAX_BYTES = 2**30  # of the operands and the result together

DTYPES = ["float64"] * 7 + ["float32"] * 5 + ["complex128", "complex64", "int64", "int32"]
# The widest comes last. NumPy and torch promote each of these pairs alike.
MIXED = [
    ("float32", "float64"),
    ("int32", "float64"),
    ("float64", "complex128"),
    ("float32", "complex64"),
    ("int32", "int64"),
]


def draw_case(seed: int, number: int, device: str, threads: int, largest: float) -> Case:
    """Call `number` of a sweep. Its largest tensor has between 10 and `largest` elements."""
    rng = random.Random(f"{seed}/{number}")
    elements = 10 * (largest / 10) ** rng.random()
    count = rng.choice([1, 1, 2, 2, 2, 2, 2, 3, 3, 4, 5, 6])
    while True:
        case = _attempt(rng, f"call_{seed}_{number}", count, elements)
        limit = MAX_INTEGER_FLOPS if "int" in case.dtype else MAX_FLOPS
        if case.least_bytes <= MAX_BYTES and case.flops <= limit:
            return dataclasses.replace(case, device=device, threads=threads)
        elements *= 0.9


def _attempt(rng: random.Random, name: str, count: int, elements: float) -> Case:
    like_tensordot = count == 2 and rng.random() < 0.4
    terms, output = _tensordot_terms(rng) if like_tensordot else _terms(rng, count)
    sizes = _extents(rng, [*terms, output], elements)
    shapes = tuple(tuple(sizes[c] for c in term) for term in terms)

    dtype, dtypes = rng.choice(DTYPES), None
    if count > 1 and rng.random() < 0.15:
        narrow, dtype = rng.choice(MIXED)
        mixed = [narrow, dtype, *rng.choices([narrow, dtype], k=count - 2)]
        dtypes = tuple(rng.sample(mixed, count))
    strides = tuple(_strides(rng, shape) for shape in shapes) if rng.random() < 0.45 else None
    beta = None
    # Without `out`, a call that only rearranges one operand returns a view and does no work.
    rearranges = count == 1 and set(output) == set(terms[0])
    if rearranges or (not like_tensordot and rng.random() < 0.2):
        beta = rng.choice([0, 1] if "int" in dtype else [0, 1, 0.5])
    instance = Instance(name, f"{','.join(terms)}->{output}", shapes, dtype, strides=strides)
    return Case(instance, path_for="peers", dtypes=dtypes, beta=beta)


def _terms(rng: random.Random, count: int) -> tuple[list[str], str]:
    """Labels that are contracted, batched, free, summed on one side or traced."""
    terms: list[list[str]] = [[] for _ in range(count)]
    output = []
    letters = iter(string.ascii_letters)
    for _ in range(rng.randint(count, 2 * count + 2)):
        label = next(letters)
        holders = rng.sample(terms, min(count, rng.choice([1, 1, 2, 2, 2, 2, 3])))
        for term in holders:
            term.extend([label] * (2 if rng.random() < (0.15 if count == 1 else 0.03) else 1))
        if rng.random() < (0.25 if len(holders) > 1 else 0.5 if count == 1 else 0.85):
            output.append(label)
    for term in terms:
        if not term and rng.random() < 0.8:  # an outer product, or else a scalar factor
            term.append(next(letters))
            output.append(term[0])
    *inputs, result = ("".join(rng.sample(term, len(term))) for term in (*terms, output))
    return inputs, result


def _tensordot_terms(rng: random.Random) -> tuple[list[str], str]:
    m = "abc"[: rng.randint(1, 3)]
    n, k = (labels[: rng.choice([0, 1, 1, 2, 2, 3])] for labels in ("def", "ghi"))
    terms = ["".join(rng.sample(term, len(term))) for term in (m + k, n + k)]
    rng.shuffle(terms)
    return terms, "".join(c for c in "".join(terms) if c not in k)


def _extents(rng: random.Random, tensors: list[str], elements: float) -> dict[str, int]:
    """Uneven extents, with which the largest tensor has about `elements` elements."""
    weights = {c: rng.expovariate(1) + 0.2 for c in sorted(set().union(*tensors))}
    heaviest = max(sum(weights[c] for c in tensor) for tensor in tensors)
    return {c: max(2, round(elements ** (weight / heaviest))) for c, weight in weights.items()}


def _strides(rng: random.Random, shape: Shape) -> Shape:
    """The strides of an array that may be transposed, and may be a slice of a larger one."""
    order = list(reversed(range(len(shape))))
    if rng.random() < 0.6:
        rng.shuffle(order)
    sliced = rng.choice(order) if order and rng.random() < 0.5 else None
    step, margin = rng.choice([(2, 0), (1, 1), (1, 3)])
    strides, pitch = [0] * len(shape), 1
    for axis in order:
        strides[axis] = pitch * (step if axis == sliced else 1)
        pitch = strides[axis] * (shape[axis] + (margin if axis == sliced else 0))
    return tuple(strides)
