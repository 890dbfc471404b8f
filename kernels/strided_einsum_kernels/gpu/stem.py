"""Multiplies a large tensor by several small matrices in turn, while a tile of it is on chip.

The matrices are *gates*, and the tensor crosses memory once for all of them. A tile is a cube of
axes of extent 2 that holds every axis that a gate sums. Before each gate its axes are reordered, so
that it is a matrix whose columns are the summed ones. Products are in float64, and each gate's
result is rounded to the tensor's dtype, as it would be in memory.

The tensors are the source, the gates and the target. Group K lists each one's offsets within a tile
or a gate, and group M counts the tiles, of which a program takes `SLICE_BLOCKS`.
"""

import triton
import triton.language as tl

from .plan import (
    SLICE_BLOCKS,
    K,
    M,
    await_inputs,
    find_buffer,
    find_record,
    load,
    locate,
    pack,
    unpack,
)

#: The most tiles that a program takes.
TURNS = tl.constexpr(32)
#: The fewest terms in a matrix instruction.
_DEPTH = tl.constexpr(16)


@triton.jit
def stem(plan, start, mapped, buffers, S: tl.constexpr):
    GATES: tl.constexpr = len(S.gates)
    TARGET: tl.constexpr = GATES + 1
    plan = plan.to(tl.pointer_type(S.index))
    record, program = find_record(plan, start, mapped, S)
    turns = tl.load(record + SLICE_BLOCKS)
    source, target = find_buffer(record, buffers, 0, S), find_buffer(record, buffers, TARGET, S)
    reads = locate(plan, record, program * turns, tl.arange(0, TURNS), 0, M, S)
    writes = locate(plan, record, program * turns, tl.arange(0, TURNS), TARGET, M, S)
    read = locate(plan, record, 0, tl.arange(0, S.tile), 0, K, S)
    written = locate(plan, record, 0, tl.arange(0, S.last.size), TARGET, K, S)
    await_inputs(S)
    gates = ()
    for i in tl.static_range(GATES):
        gates += (_gate(plan, record, buffers, i, S),)
    for turn in tl.range(turns, num_stages=S.stages):
        tile = tl.load(source + (_picked(reads, turn, 0, S) + read))
        tile = _through(tile, gates, turn, S)
        tl.store(target + (_picked(writes, turn, TARGET, S) + written), tile)


@triton.jit
def _picked(offsets, turn, TENSOR: tl.constexpr, S: tl.constexpr):
    """`offsets[turn]`. Were it loaded, Triton would fetch tiles half as far ahead."""
    VECTOR: tl.constexpr = S.tensors[TENSOR].vector
    return tl.sum(tl.where(tl.arange(0, TURNS) == turn, offsets // VECTOR, 0), 0) * VECTOR


@triton.jit
def _gate(plan, record, buffers, INDEX: tl.constexpr, S: tl.constexpr):
    """A gate's real and imaginary parts as [k, n]. A shallow one has rows for each of a tile's."""
    GATE: tl.constexpr = S.gates[INDEX]
    k = tl.arange(0, max(GATE.k, _DEPTH))[:, None]
    lanes = k % GATE.k + tl.arange(0, GATE.n)[None, :] * GATE.k
    offsets = locate(plan, record, 0, lanes, INDEX + 1, K, S)
    real, imag = load(find_buffer(record, buffers, INDEX + 1, S) + offsets, None, INDEX + 1, S)
    if GATE.k < _DEPTH:
        part = k // GATE.k
        real, imag = _parts(part, real, -imag, S), _parts(part, imag, real, S)
    return real.to(tl.float64), imag.to(tl.float64)


@triton.jit
def _parts(part, real, imag, S: tl.constexpr):
    """Too few terms for a matrix instruction are followed by their imaginary parts, and zeros."""
    return tl.where(part == 0, real, tl.where(part == 1, imag, 0) if S.source.is_complex else 0)


@triton.jit
def _through(tile, gates, turn, S: tl.constexpr):
    """A tile of the target, from one of the source."""
    for i in tl.static_range(len(gates)):
        tile = _applied(tile, gates[i], turn + i, i, S)
    LAST: tl.constexpr = S.last
    return tl.reshape(_moved(tile, LAST), LAST.size)


@triton.jit
def _moved(tile, MOVE: tl.constexpr):
    return tl.permute(tl.reshape(tile, MOVE.shape), MOVE.order)


@triton.jit
def _pinned(x, salt):
    """`x`, spread over the lanes as the result of a product is, with each warp on its own rows.

    Left alone, Triton passes a tile between lanes after widening it, which doubles the traffic in
    shared memory. It infers layouts from the two products here, and then LLVM and ptxas drop them.
    `salt` differs by tile and by gate, so that they are neither hoisted nor merged before that.
    """
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    a, b = tl.zeros((ROWS, _DEPTH), tl.float64), tl.zeros((_DEPTH, COLUMNS), tl.float64)
    unused = _dot(a, b, _dot(a, b, tl.zeros(x.shape, tl.float64) + salt))
    return tl.where(tl.arange(0, COLUMNS)[None, :] < COLUMNS, x, unused.to(x.dtype))


@triton.jit
def _dot(x, y, total):
    return tl.dot(x, y, total, "ieee", out_dtype=tl.float64)


@triton.jit
def _applied(tile, gate, salt, INDEX: tl.constexpr, S: tl.constexpr):
    """The product of a tile and a gate, as [rows, n]."""
    GATE: tl.constexpr = S.gates[INDEX]
    GATHER: tl.constexpr = GATE.gather
    FEED: tl.constexpr = GATE.feed
    ROWS: tl.constexpr = GATHER.size // GATE.k
    COLUMNS: tl.constexpr = GATE.n
    tile = _pinned(tl.reshape(_moved(tile, GATHER), GATHER.size // GATE.width, GATE.width), salt)
    x, x_imag = unpack(tl.reshape(_moved(tile, FEED), ROWS, GATE.k), 0, S)
    if INDEX == 0 and S.tensors[0].conjugated:
        x_imag = -x_imag
    x, x_imag = x.to(tl.float64), x_imag.to(tl.float64)
    y, y_imag = gate
    zeros = _pinned(tl.zeros((ROWS, COLUMNS), tl.float64), salt)
    if GATE.k < _DEPTH:
        part = tl.arange(0, _DEPTH // GATE.k)[None, :, None]
        x = _parts(part, tl.reshape(x, ROWS, 1, GATE.k), tl.reshape(x_imag, ROWS, 1, GATE.k), S)
        x = tl.reshape(x, ROWS, _DEPTH)
    if not S.source.is_complex:
        real = _dot(x, y, zeros)
        imag = real
    elif GATE.k < _DEPTH:
        real, imag = _dot(x, y, zeros), _dot(x, y_imag, zeros)
    else:  # a product with -1 only flips a bit, whereas Triton's minus subtracts
        real = _dot(x, y, _dot(x_imag, y_imag, zeros) * -1.0)
        imag = _dot(x_imag, y, _dot(x, y_imag, zeros))
    return pack(real, imag, S)
