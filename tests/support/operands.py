"""Random operands, awkward layouts for them, and equations."""

import itertools
import mmap
import os

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from support.libraries import DEVICE, is_tensor, torch


def draw(rng, shape, dtype="f8"):
    """Random values; integers span their whole range so that products wrap."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.3)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))
    values = rng.standard_normal(shape)
    if dtype.kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def put(lib, array):
    return array if lib == "np" else torch.from_numpy(np.array(array)).to(DEVICE)


def make(rng, lib, shapes, dtype="f8"):
    return [put(lib, draw(rng, shape, dtype)) for shape in shapes]


def host(x):
    """A NumPy copy of the values that ``x`` stands for."""
    if is_tensor(x):
        x = x.detach().resolve_conj().resolve_neg().cpu()
        x = (x.float() if x.dtype == torch.bfloat16 else x).numpy()
    return np.array(x)


def interleave(operands, terms, output=None):
    args = [item for pair in zip(operands, terms) for item in pair]
    return args if output is None else [*args, output]


def embedded(a, step=1, margin=0):
    """``a`` as a view into a larger array whose other entries are NaN."""
    big = np.full([n * step + 2 * margin for n in a.shape], np.nan, a.dtype)
    view = big[tuple(slice(margin, margin + n * step, step) for n in a.shape)]
    view[...] = a
    return view


def off_by_bytes(a, offset):
    raw = np.zeros(a.nbytes + offset, np.uint8)
    view = raw[offset:].view(a.dtype).reshape(a.shape)
    view[...] = a
    return view


def record_field(a, neighbour):
    records = np.zeros(a.shape, [("value", a.dtype), ("tag", neighbour)])
    records["value"] = a
    return records["value"]


def swapped(a):
    return a.astype(a.dtype.newbyteorder())


def frozen(a):
    return np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape)


def far_apart(lib, values, gap):
    """A view of 2-D ``values`` whose rows lie ``gap`` elements apart.

    On the CPU the span is only reserved address space; a few pages are touched.
    """
    rows, cols = values.shape
    count = (rows - 1) * gap + cols
    if lib == "torch" and DEVICE.type != "cpu":
        if not os.environ.get("EINSUM_BIG"):
            pytest.skip("needs up to 10 GiB of device memory; set EINSUM_BIG=1")
        source = put(lib, values)
        return source.new_empty(count).as_strided((rows, cols), (gap, 1)).copy_(source)
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve
    flat = np.frombuffer(mmap.mmap(-1, count * values.itemsize, flags=flags), values.dtype)
    view = as_strided(flat, (rows, cols), (gap * values.itemsize, values.itemsize))
    view[...] = values
    return view if lib == "np" else torch.from_numpy(view)


def letters(terms, output=()):
    """An equation string for integer labels, in characters beyond ASCII."""

    def spell(term):
        return "".join(chr(0x4E00 + i) for i in term)

    return ",".join(map(spell, terms)) + "->" + spell(output)


def lattice(rows, cols):
    """Bond labels of each site of a rectangular grid."""
    sites = {site: [] for site in itertools.product(range(rows), range(cols))}
    bonds = itertools.count()
    for r, c in list(sites):
        for other in ((r + 1, c), (r, c + 1)):
            if other in sites:
                bond = next(bonds)
                sites[r, c].append(bond)
                sites[other].append(bond)
    return list(sites.values())
