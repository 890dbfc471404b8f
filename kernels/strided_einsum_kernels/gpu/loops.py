"""The kernels without matrix instructions: `C = sum over k of the product of the inputs`.

`direct` gives each lane its own results, for copies, elementwise products and short sums.
`reduce` spreads long sums over lanes and programs. C must not overlap an input.
"""

import triton
import triton.language as tl

from .plan import (
    BAND,
    CHAIN,
    HEADER,
    INPUTS,
    PER_TENSOR,
    SLICE_BLOCKS,
    SLICE_STRIDE,
    WORKERS,
    K,
    M,
    N,
    advance,
    await_inputs,
    divide,
    entry,
    extent,
    find_buffer,
    find_matrix,
    find_record,
    inside,
    load,
    locate,
    store,
    tile_of,
)


@triton.jit
def direct(plan, start, mapped, buffers, S: tl.constexpr):
    """Results are indexed by the M group, along which C is written.

    With `block_n > 1` they are indexed by the N group too. An input that runs fastest along N is
    then read in its own order and transposed on chip: with one input, that is the permutation
    copy. K has a list. With `batched`, the BATCH group has the axes outside all tiles.
    """
    plan = plan.to(tl.pointer_type(S.index))
    record, program = find_record(plan, start, mapped, S)
    if S.mixed:
        for link in range(tl.load(record + CHAIN)):
            _direct_tile(
                plan, record + link * (HEADER + (S.inputs + 1) * PER_TENSOR), program, buffers, S
            )
            tl.debug_barrier()  # the next step reads what other lanes wrote
    else:
        _direct_tile(plan, record, program, buffers, S)


@triton.jit
def _direct_tile(plan, record, tile, buffers, S: tl.constexpr):
    batch = tile * 0
    tile_n = tile * 0
    if S.batched:
        batch, tile = divide(tile, record + WORKERS, S)
    if S.block_n > 1:
        tile, tile_n = divide(tile, record + BAND, S)
    first_m, first_n = tile * S.block_m, tile_n * S.block_n
    inputs = ()
    for i in tl.static_range(tl.constexpr(S.inputs)):
        inputs += _place(plan, record, buffers, batch, first_m, first_n, i, S)
        inputs += (plan + entry(record, i, K),)
    if S.block_n == 1:
        target, rows, columns = _place(plan, record, buffers, batch, first_m, first_n, S.inputs, S)
    count = tl.load(record + INPUTS)
    depth = extent(record, K)
    await_inputs(S)
    real, imag = _terms(inputs, count, 0, depth, S)
    if S.loops:
        for k in range(S.unroll, depth, S.unroll):
            more_real, more_imag = _terms(inputs, count, k, depth, S)
            real += more_real
            imag += more_imag
    mask = inside(record, first_m, tl.arange(0, S.block_m), S.inputs, M, S)
    if S.block_n > 1:  # a large tile has no registers to keep its target's offsets in
        target, rows, columns = _place(plan, record, buffers, batch, first_m, first_n, S.inputs, S)
        mask &= inside(record, first_n, tl.arange(0, S.block_n), S.inputs, N, S)[:, None]
    store(_pointers(target, rows, columns, S.inputs, S), mask, real, imag, 1, S)


@triton.jit
def _place(plan, record, buffers, batch, first_m, first_n, TENSOR: tl.constexpr, S: tl.constexpr):
    """A tensor's pointer, and a tile's offsets from there along N and along M."""
    if S.batched:
        pointer = find_matrix(plan, record, buffers, batch, TENSOR, S)
    else:
        pointer = find_buffer(record, buffers, TENSOR, S)
    rows = locate(plan, record, first_n, tl.arange(0, S.block_n), TENSOR, N, S)
    return pointer, rows, locate(plan, record, first_m, tl.arange(0, S.block_m), TENSOR, M, S)


@triton.jit
def _pointers(pointer, rows, columns, TENSOR: tl.constexpr, S: tl.constexpr):
    if S.block_n > 1:
        return tile_of(pointer, rows, columns, TENSOR, 1 if S.tensors[TENSOR].fast == M else 0, S)
    else:
        return advance(pointer, columns, S)


@triton.jit
def _terms(inputs, count, first, depth, S: tl.constexpr):
    """The sum of `unroll` terms, from term `first` on."""
    for j in tl.static_range(tl.constexpr(S.unroll)):
        for i in tl.static_range(tl.constexpr(S.inputs)):
            pointer = inputs[4 * i]
            if S.loops or j > 0:
                term = tl.load(inputs[4 * i + 3] + first + j)
                pointer = advance(pointer, term * S.tensors[i].vector, S)
            pointers = _pointers(pointer, inputs[4 * i + 1], inputs[4 * i + 2], i, S)
            mask = tl.zeros(pointers.shape, tl.int32) + (first + j) < depth if S.loops else None
            x, y = _factor(pointers, mask, S)
            if i == 0:
                real, imag = x, y
            else:
                x, y = _multiply(real, imag, x, y, S)
                real = tl.where(i < count, x, real) if S.mixed else x
                imag = tl.where(i < count, y, imag) if S.mixed else y
        if j == 0:
            sum_real, sum_imag = real, imag
        else:
            sum_real, sum_imag = sum_real + real, sum_imag + imag
    return sum_real, sum_imag


@triton.jit
def reduce(plan, start, mapped, buffers, S: tl.constexpr):
    """Results are indexed by the M group. Each slice of K writes a partial sum of its own."""
    plan = plan.to(tl.pointer_type(S.index))
    record, program = find_record(plan, start, mapped, S)
    split, worker = divide(program, record + WORKERS, S)
    first_m = worker * S.block_m
    blocks = tl.load(record + SLICE_BLOCKS)
    first_k = split * blocks * S.block_n
    blocks = tl.minimum(blocks, tl.cdiv(extent(record, K) - first_k, S.block_n))
    lanes = tl.arange(0, S.block_m)
    inputs = ()
    for i in tl.static_range(tl.constexpr(S.inputs)):
        rows = locate(plan, record, first_m, lanes, i, M, S)
        inputs += (find_buffer(record, buffers, i, S), rows)
    target = find_buffer(record, buffers, S.inputs, S)
    results = locate(plan, record, first_m, lanes, S.inputs, M, S)
    await_inputs(S)
    TERMS: tl.constexpr = S.block_n
    sum_real = tl.zeros((TERMS, lanes.shape[0]), S.source.summed)
    sum_imag = sum_real
    for block in range(blocks):
        k = first_k + block * S.block_n
        for i in tl.static_range(tl.constexpr(S.inputs)):
            terms = locate(plan, record, k, tl.arange(0, S.block_n), i, K, S)
            exist = inside(record, k, tl.arange(0, S.block_n), i, K, S)
            x, y = _factor(
                _pointers(inputs[2 * i], terms, inputs[2 * i + 1], i, S), exist[:, None], S
            )
            if i == 0:
                real, imag = x, y
            else:
                real, imag = _multiply(real, imag, x, y, S)
        sum_real += real
        sum_imag += imag
    results += split * tl.load(record + SLICE_STRIDE) * S.tensors[S.inputs].vector
    mask = inside(record, first_m, lanes, S.inputs, M, S)
    store(advance(target, results, S), mask, tl.sum(sum_real, 0), tl.sum(sum_imag, 0), 0, S)


@triton.jit
def _factor(pointers, mask, S: tl.constexpr):
    """An input's tile, in the type of the sums."""
    real, imag = load(pointers, mask, S)
    return real.to(S.source.summed), imag.to(S.source.summed)


@triton.jit
def _multiply(a, b, c, d, S: tl.constexpr):
    """`(a + bi) * (c + di)`, or `a * c` twice."""
    if S.source.is_complex:
        return a * c - b * d, a * d + b * c
    else:
        product = a * c
        return product, product
