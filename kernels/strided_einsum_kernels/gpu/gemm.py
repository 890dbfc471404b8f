"""The batched GEMM: `C[batch, m, n] = sum over k of A[batch, m, k] * B[batch, k, n]`.

Each index is a group of axes, found through a stride or through tables. With several slices of K,
each slice writes a partial sum of its own, for a later step to add in a fixed order. C must not
overlap A or B.

When A and C run fastest along different axes of `m`, A's axes form the FOLD group. A tile then
spans `fold` indices of that group and `block_m // fold` of the others, is read with the first
innermost, and is transposed on chip to be written with the second innermost.
"""

import triton
import triton.language as tl

from .plan import (
    BATCH,
    FOLD,
    SLICE_BLOCKS,
    SLICE_STRIDE,
    SPLITS,
    WORKERS,
    K,
    M,
    N,
    await_inputs,
    entry,
    extent,
    find_buffer,
    find_record,
    grid,
    inside,
    load,
    locate,
    look_up,
    store,
)

A = tl.constexpr(0)
B = tl.constexpr(1)
C = tl.constexpr(2)


@triton.jit
def gemm(plan, start, mapped, buffers, S: tl.constexpr):
    plan = plan.to(tl.pointer_type(S.index))
    record, program = find_record(plan, start, mapped, S)
    if S.dies > 1 and not S.indirect:
        program = _keep_neighbours_on_one_die(program, S.dies)
    workers = tl.load(record + WORKERS)
    splits = tl.load(record + SPLITS)
    split = program // workers % splits
    batch = program // workers // splits
    blocks = tl.load(record + SLICE_BLOCKS)
    first_k = split * blocks * S.block_k
    blocks = tl.minimum(blocks, tl.cdiv(extent(record, K) - first_k, S.block_k))

    a = _matrix(plan, record, buffers, batch, A, S)
    b = _matrix(plan, record, buffers, batch, B, S)
    c = _matrix(plan, record, buffers, batch, C, S)
    c = _advance(c, split * tl.load(record + SLICE_STRIDE) * S.tensors[C].vector, S)
    if S.persistent or S.tensors[A].described:
        await_inputs(S)
    a_from = _describe(a, record, A, M, S.block_m, K, S.block_k, S)
    b_from = _describe(b, record, B, K, S.block_k, N, S.block_n, S)
    c_to = _describe(c, record, C, M, S.block_m, N, S.block_n, S)
    tiles_m = tl.cdiv(extent(record, M), S.block_m // S.fold)
    if S.fold > 1:
        tiles_m *= tl.cdiv(extent(record, FOLD), S.fold)
    tiles_n = tl.cdiv(extent(record, N), S.block_n)
    if S.persistent:
        for tile in tl.range(program % workers, tiles_m * tiles_n, workers, flatten=True):
            _tile(plan, record, a_from, b_from, c_to, tile, tiles_m, tiles_n, first_k, blocks, S)
    else:
        tile = program % workers
        _tile(plan, record, a_from, b_from, c_to, tile, tiles_m, tiles_n, first_k, blocks, S)


@triton.jit
def _keep_neighbours_on_one_die(program, DIES: tl.constexpr):
    """Programs are dealt to the dies in turn; give each die a consecutive range of tiles."""
    programs = tl.num_programs(0)
    die = program % DIES
    return die * (programs // DIES) + tl.minimum(die, programs % DIES) + program // DIES


@triton.jit
def _advance(pointer, offset, S: tl.constexpr):
    return pointer + offset * S.source.words


@triton.jit
def _matrix(plan, record, buffers, batch, TENSOR: tl.constexpr, S: tl.constexpr):
    pointer = find_buffer(record, buffers, TENSOR, S)
    offset, _ = locate(plan, record, batch, batch * 0, TENSOR, BATCH, S)
    return _advance(pointer, offset, S)


@triton.jit
def _describe(
    pointer,
    record,
    TENSOR: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    S: tl.constexpr,
):
    """A descriptor of the matrix as it is stored, if the spec asks for one, or else `pointer`."""
    if not S.tensors[TENSOR].described:
        return pointer
    else:
        FAST: tl.constexpr = S.tensors[TENSOR].fast
        SLOW: tl.constexpr = ROWS + COLUMNS - FAST
        HEIGHT: tl.constexpr = BLOCK_ROWS if FAST == COLUMNS else BLOCK_COLUMNS
        pitch = entry(record, TENSOR, SLOW) * S.tensors[TENSOR].vector
        return tl.make_tensor_descriptor(
            pointer,
            [extent(record, SLOW), extent(record, FAST)],
            [pitch, 1],
            [HEIGHT, BLOCK_ROWS * BLOCK_COLUMNS // HEIGHT],
        )


@triton.jit
def _tile(plan, record, a, b, c, tile, tiles_m, tiles_n, first_k, blocks, S: tl.constexpr):
    # Programs that run together cover a block of tiles, which shares rows and columns in L2.
    first_row = tile // (S.group_m * tiles_n) * S.group_m
    height = tl.minimum(tiles_m - first_row, S.group_m)
    tile_m = first_row + tile % (S.group_m * tiles_n) % height
    first_n = tile % (S.group_m * tiles_n) // height * S.block_n
    if S.tensors[A].described:
        real = _sum_described(a, b, tile_m * S.block_m, first_n, first_k, blocks, S)
        imag = real
    else:
        real, imag = _sum(plan, record, a, b, tile_m, first_n, first_k, blocks, S)
    _write(plan, record, c, tile_m, first_n, real, imag, S)


@triton.jit
def _sum_described(a, b, first_m, first_n, first_k, blocks, S: tl.constexpr):
    first_m, first_n = first_m.to(tl.int32), first_n.to(tl.int32)
    total = _zeros(S)
    for block in range(blocks):
        k = (first_k + block * S.block_k).to(tl.int32)
        x = a.load([first_m, k]) if S.tensors[A].fast == K else a.load([k, first_m]).T
        y = b.load([first_n, k]).T if S.tensors[B].fast == K else b.load([k, first_n])
        total = _dot(x, y, total, S)
    return total


@triton.jit
def _sum(plan, record, a, b, tile_m, first_n, first_k, blocks, S: tl.constexpr):
    rows, has_rows = _rows(plan, record, tile_m, A, S)
    columns, has_columns = locate(plan, record, first_n, tl.arange(0, S.block_n), B, N, S)
    lanes = tl.arange(0, S.block_k)
    a_k, _ = locate(plan, record, first_k, lanes, A, K, S)
    b_k, _ = locate(plan, record, first_k, lanes, B, K, S)
    a_step = _step(record, A, S)
    b_step = _step(record, B, S)
    a_list = plan + entry(record, A, K)
    b_list = plan + entry(record, B, K)
    depth = extent(record, K)
    if not S.persistent:
        await_inputs(S)
    real = _zeros(S)
    imag = _zeros(S)
    for block in range(blocks):
        k = first_k + block * S.block_k
        x, x_imag = _block(a, block * a_step, rows, has_rows, a_k, k, depth, A, S)
        y, y_imag = _block(b, block * b_step, columns, has_columns, b_k, k, depth, B, S)
        real = _dot(x, y, real, S)
        if S.source.is_complex:
            imag = _dot(x, y_imag, imag, S)
            real = _dot(x_imag, -y_imag, real, S)
            imag = _dot(x_imag, y, imag, S)
        a_k = _next_offsets(plan, record, a_list, a_k, k + S.block_k, A, S)
        b_k = _next_offsets(plan, record, b_list, b_k, k + S.block_k, B, S)
    return real, imag


@triton.jit
def _next_offsets(plan, record, entries, offsets, k, TENSOR: tl.constexpr, S: tl.constexpr):
    """The offsets of the block at `k`. They are read a block ahead, so that no load waits."""
    lanes = tl.arange(0, S.block_k)
    VECTOR: tl.constexpr = S.tensors[TENSOR].vector
    if S.tensors[TENSOR].modes[K] == "list":
        offsets = look_up(entries, k, lanes, VECTOR, VECTOR if S.tensors[TENSOR].fast == K else 1)
    elif S.tensors[TENSOR].modes[K] == "table":
        offsets = locate(plan, record, k, lanes, TENSOR, K, S)[0]
    return offsets


@triton.jit
def _step(record, TENSOR: tl.constexpr, S: tl.constexpr):
    """How far a tensor's pointer moves from one block of K to the next."""
    if S.tensors[TENSOR].modes[K] == "stride":
        return entry(record, TENSOR, K) * (S.tensors[TENSOR].vector * S.block_k)
    else:
        return tl.full((), S.block_k if S.tensors[TENSOR].modes[K] == "unit" else 0, S.index)


@triton.jit
def _rows(plan, record, tile_m, TENSOR: tl.constexpr, S: tl.constexpr):
    """The offsets of a tile's rows in A or C, in the order that suits that tensor."""
    lanes = tl.arange(0, S.block_m)
    if S.fold == 1:
        return locate(plan, record, tile_m * S.block_m, lanes, TENSOR, M, S)
    else:
        REST: tl.constexpr = S.block_m // S.fold
        folds = tl.cdiv(extent(record, FOLD), S.fold)
        fold_lanes = lanes % S.fold if TENSOR == A else lanes // REST
        rest_lanes = lanes // S.fold if TENSOR == A else lanes % REST
        x, has_x = locate(plan, record, tile_m % folds * S.fold, fold_lanes, TENSOR, FOLD, S)
        y, has_y = locate(plan, record, tile_m // folds * REST, rest_lanes, TENSOR, M, S)
        RUN: tl.constexpr = S.tensors[TENSOR].vector
        # The compiler loses sight of the runs in these divisions.
        rows = tl.max_contiguous(tl.multiple_of(x + y, RUN), RUN)
        return rows, tl.max_constancy(has_x & has_y, RUN)


@triton.jit
def _block(
    pointer, shift, outer, has_outer, inner, k, depth, TENSOR: tl.constexpr, S: tl.constexpr
):
    """A block of A as [m, k] or of B as [k, n]."""
    K_FAST: tl.constexpr = S.tensors[TENSOR].fast == K
    has_inner = inside(k, tl.arange(0, S.block_k), depth, S.tensors[TENSOR].vector if K_FAST else 1)
    if TENSOR == A:
        offsets, mask = grid(outer, has_outer, inner, has_inner)
    else:
        offsets, mask = grid(inner, has_inner, outer, has_outer)
    AXIS: tl.constexpr = 1 if K_FAST == (TENSOR == A) else 0
    return load(_advance(pointer, shift, S), offsets, mask, TENSOR, AXIS, S)


@triton.jit
def _zeros(S: tl.constexpr):
    ROWS: tl.constexpr = S.block_m
    COLUMNS: tl.constexpr = S.block_n
    return tl.zeros((ROWS, COLUMNS), tl.float64 if S.math == "float64" else S.source.summed)


@triton.jit
def _dot(x, y, total, S: tl.constexpr):
    if S.math == "float64":
        return tl.dot(x.to(tl.float64), y.to(tl.float64), total, "ieee", out_dtype=tl.float64)
    else:
        return tl.dot(x, y, total, S.math, out_dtype=S.source.summed)


@triton.jit
def _write(plan, record, c, tile_m, first_n, real, imag, S: tl.constexpr):
    if not S.accumulate:  # rounded first, a tile is cheaper to pass between threads
        real, imag = real.to(S.target.part), imag.to(S.target.part)
    if S.tensors[C].described:
        if S.tensors[C].fast == N:
            c.store([(tile_m * S.block_m).to(tl.int32), first_n.to(tl.int32)], real)
        else:
            c.store([first_n.to(tl.int32), (tile_m * S.block_m).to(tl.int32)], real.T)
    else:
        rows, has_rows = _rows(plan, record, tile_m, C, S)
        columns, has_columns = locate(plan, record, first_n, tl.arange(0, S.block_n), C, N, S)
        offsets, mask = grid(rows, has_rows, columns, has_columns)
        AXIS: tl.constexpr = 1 if S.tensors[C].fast == N else 0
        store(c, offsets, mask, _unfold(real, S), _unfold(imag, S), C, AXIS, S)


@triton.jit
def _unfold(tile, S: tl.constexpr):
    """A tile with its rows in C's order."""
    if S.fold == 1:
        return tile
    else:
        parts = tl.reshape(tile, S.block_m // S.fold, S.fold, S.block_n)
        return tl.reshape(tl.permute(parts, (1, 0, 2)), S.block_m, S.block_n)
