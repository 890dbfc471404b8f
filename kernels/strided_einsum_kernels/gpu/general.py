"""The kernel for any step of one or two inputs, whose loop nest comes in its arguments.

It needs no tables, so a step is planned in microseconds, and a few variants serve all extents. It
knows of no alignment either, and moves one element at a time.

Index `i` of a group with the extents `n0, n1, ...` lies at `i*d0 + i//n0*d1 + i//n0//n1*d2 ...`
in a tensor, where `d0` is the first stride, and each later `d` what its stride adds to a full turn
of the axis before. A group's words are its extent; the shifts, a byte each, and the multipliers
that stand for its divisions; and then each tensor's `d`.
"""

import triton
import triton.language as tl

from .plan import (
    K,
    M,
    N,
    add,
    advance,
    dot,
    factor,
    find_buffer,
    multiply,
    only,
    store,
    tile_of,
    total,
    zeros,
)
from .words import AXES, CONJUGATES, GROUP_AT, SLICE_STRIDE, SLICE_TERMS, SPLITS

_AXES = tl.constexpr(AXES)
_BATCH, _M, _N, _K = map(tl.constexpr, GROUP_AT)
_CONJUGATES, _SLICE_STRIDE, _SLICE_TERMS, _SPLITS = map(
    tl.constexpr, (CONJUGATES, SLICE_STRIDE, SLICE_TERMS, SPLITS)
)


@triton.jit
def general(buffers, words, S: tl.constexpr):
    """With `block_n > 1` a program makes a tile of a GEMM, and else `block_m` of any results."""
    program, split = tl.program_id(0) // words[_SPLITS], tl.program_id(0) % words[_SPLITS]
    first_k = split * words[_SLICE_TERMS]
    last_k = tl.minimum(first_k + words[_SLICE_TERMS], words[_K])
    a, b = find_buffer(None, buffers, 0, S), find_buffer(None, buffers, 1, S)
    c = advance(find_buffer(None, buffers, 2, S), split * words[_SLICE_STRIDE], 2, S)
    if S.block_n > 1:
        _tile(a, b, c, program, first_k, last_k, buffers, words, S)
    else:
        _lanes(a, b, c, program, first_k, last_k, buffers, words, S)


@triton.jit
def _offsets(index, words, AT: tl.constexpr, TENSOR: tl.constexpr):
    """`TENSOR` counts among those that the group at `AT` moves. Past the end is the last index."""
    index = tl.minimum(index, words[AT] - 1)
    offsets = index * words[AT + 1 + _AXES * (TENSOR + 1)]
    turns = index.to(tl.uint32)
    for axis in tl.static_range(1, _AXES):
        shift = (words[AT + 1] >> 8 * (axis - 1) & 31).to(tl.uint32)
        turns = tl.umulhi(turns, words[AT + 1 + axis].to(tl.uint32)) >> shift
        offsets += turns.to(tl.int32) * words[AT + 1 + _AXES * (TENSOR + 1) + axis]
    return offsets


@triton.jit
def _read(pointers, mask, words, TENSOR: tl.constexpr, S: tl.constexpr):
    real, imag = factor(pointers, mask, TENSOR, S)
    if S.source.is_complex:
        imag = tl.where(words[_CONJUGATES] >> TENSOR & 1 == 1, -imag, imag)
    return real, imag


@triton.jit
def _tile(a, b, c, program, first_k, last_k, buffers, words, S: tl.constexpr):
    down, across = tl.cdiv(words[_M], S.block_m), tl.cdiv(words[_N], S.block_n)
    batch, tile = program // (down * across), program % (down * across)
    m = tile // across * S.block_m + tl.arange(0, S.block_m)
    n = tile % across * S.block_n + tl.arange(0, S.block_n)
    a = advance(a, _offsets(batch, words, _BATCH, 0), 0, S)
    b = advance(b, _offsets(batch, words, _BATCH, 1), 1, S)
    rows, columns = _offsets(m, words, _M, 0)[:, None], _offsets(n, words, _N, 0)[None, :]
    real = zeros(S.block_n, S)
    imag = real
    for start in range(first_k, last_k, S.block_k):
        k = start + tl.arange(0, S.block_k)
        in_a, in_b = _offsets(k, words, _K, 0)[None, :], _offsets(k, words, _K, 1)[:, None]
        if S.tensors[0].fast == K:
            of_a = tile_of(a, in_a, rows, 0, 1, S)
        else:
            of_a = tile_of(a, rows, in_a, 0, 0, S)
        x, x_imag = _read(of_a, (k < last_k)[None, :], words, 0, S)
        if S.tensors[1].fast == N:
            of_b = tile_of(b, columns, in_b, 1, 1, S)
        else:
            of_b = tile_of(b, in_b, columns, 1, 0, S)
        y, y_imag = _read(of_b, (k < last_k)[:, None], words, 1, S)
        real = dot(x.to(S.source.part), y.to(S.source.part), real, S)
        if S.source.is_complex:
            imag = dot(x, y_imag, imag, S)
            real = dot(x_imag, -y_imag, real, S)
            imag = dot(x_imag, y, imag, S)
    if not S.accumulate:  # rounded first, a tile is cheaper to pass between threads
        real, imag = real.to(S.target.part), imag.to(S.target.part)
    c = advance(c, _offsets(batch, words, _BATCH, 2), 2, S)
    pointers = tile_of(
        c, _offsets(n, words, _N, 1)[None, :], _offsets(m, words, _M, 1)[:, None], 2, 1, S
    )
    store(pointers, (m < words[_M])[:, None] & (n < words[_N])[None, :], real, imag, buffers, 1, S)


@triton.jit
def _lanes(a, b, c, program, first_k, last_k, buffers, words, S: tl.constexpr):
    """The BATCH group has all the results."""
    AXIS: tl.constexpr = 1 if S.tensors[0].fast == M else 0
    results = program * S.block_m + tl.arange(0, S.block_m)
    a = advance(a, _offsets(results, words, _BATCH, 0), 0, S)[None, :]
    b = advance(b, _offsets(results, words, _BATCH, 1), 1, S)[None, :]
    TERMS: tl.constexpr = S.block_k
    sum_real = tl.full((TERMS, results.shape[0]), S.zero, S.source.summed)
    sum_imag = sum_real
    for start in range(first_k, last_k, S.block_k):
        k = start + tl.arange(0, S.block_k)
        in_a, in_b = _offsets(k, words, _K, 0)[:, None], _offsets(k, words, _K, 1)[:, None]
        pointers = tl.max_contiguous(a + in_a * S.tensors[0].element.words, [2 - AXIS, 1 + AXIS])
        real, imag = _read(pointers, (k < last_k)[:, None], words, 0, S)
        if words[_N] > 0:  # or there is no second input
            others = b + in_b * S.tensors[1].element.words
            others = tl.max_contiguous(others, [2 - AXIS, 1 + AXIS])
            x, y = _read(others, (k < last_k)[:, None], words, 1, S)
            real, imag = multiply(real, imag, x, y, S)
        sum_real, sum_imag = add(sum_real, only((k < last_k)[:, None], real, S), S), sum_imag + imag
    c = advance(c, _offsets(results, words, _BATCH, 2), 2, S)
    store(c, results < words[_BATCH], total(sum_real, S), tl.sum(sum_imag, 0), buffers, 0, S)
