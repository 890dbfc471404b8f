"""An oracle for gradients that shares nothing with autograd."""

import functools

import numpy as np
from hypothesis import strategies as st

import strided_einsum as se
from support.libraries import torch
from support.operands import draw, host, make, put
from support.oracle import agree, expect, near


def verify_gradients(rng, eq, operands, call=None):
    """A contraction is linear in each operand, which fixes its gradient."""
    leaves = [x.requires_grad_() for x in operands]
    got = (call or functools.partial(se.einsum, eq))(*leaves)
    agree(got, *expect(eq, leaves))
    weight = draw(rng, tuple(got.shape), host(got).dtype)
    grads = torch.autograd.grad(got, leaves, put("torch", weight))
    for slot, (leaf, grad) in enumerate(zip(leaves, grads)):
        assert grad.shape == leaf.shape and grad.dtype == leaf.dtype
        arrays = [host(x) for x in leaves]
        arrays[slot] = draw(rng, arrays[slot].shape, arrays[slot].dtype)
        terms = weight.conj() * np.einsum(eq, *arrays, optimize=False)
        slope = np.vdot(host(grad), arrays[slot]).real
        assert abs(slope - terms.sum().real) <= 1e-10 * (1 + np.abs(terms).sum())


def leaves(rng, shapes, dtype="f8"):
    return [x.requires_grad_() for x in make(rng, "torch", shapes, dtype)]


def same_gradients(got, want, inputs):
    """Two results agree, and so do their gradients under one random cotangent."""
    near(got, host(want), want)
    weight = put("torch", draw(np.random.default_rng(0), tuple(want.shape), host(want).dtype))
    ours, theirs = (torch.autograd.grad(y, inputs, weight, retain_graph=True) for y in (got, want))
    for a, b in zip(ours, theirs):
        near(a, host(b), b)


@st.composite
def drawn_equations(choose):
    """An equation with its shapes: diagonals, hyper-indices, broadcasts and scalars included."""
    sizes = {c: choose(st.sampled_from([2, 3, 2, 1, 4])) for c in "abcde"}
    terms = choose(st.lists(st.text("abcde", max_size=3), min_size=1, max_size=5))
    used = choose(st.permutations(sorted(set("".join(terms)))))
    output = "".join(used[: choose(st.integers(0, 3))])
    shapes = []
    for term in terms:
        broadcast = choose(st.sampled_from("  abcde"))
        shapes.append(tuple(1 if c == broadcast else sizes[c] for c in term))
    return f"{','.join(terms)}->{output}", shapes
