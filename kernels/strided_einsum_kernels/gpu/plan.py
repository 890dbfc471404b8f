"""The plan: one array of integers that holds each step's record and its offset tables.

A record has the extent and the table period of each group of axes, a few scalars, and then for
each tensor its buffer and two entries per group. Those are a stride, or the position of a list of
all offsets, or the positions of two tables such that index `i` lies at
`low[i % period] + high[i // period]`. Offsets count vectors of the tensor's `Access.vector`
elements, which tells the compiler their alignment. Along the fast group a list or a low table has
one entry per vector.

Short kernels are bound by their index arithmetic. So a divisor comes with a multiplier and a shift
that replace the division, and in a tensor that is not `masked`, lanes past an edge read the last
element again.
"""

import triton
import triton.language as tl

# The groups of axes.
BATCH = tl.constexpr(0)
M = tl.constexpr(1)
N = tl.constexpr(2)
K = tl.constexpr(3)
FOLD = tl.constexpr(4)
GROUPS = 5

# Positions in a record. A group has its extent and then its period, which is a divisor.
PER_GROUP = tl.constexpr(4)
FIRST_PROGRAM = tl.constexpr(20)  # of the launch, which other steps may share
CHAIN = tl.constexpr(21)  # how many consecutive records one program runs
INPUTS = tl.constexpr(22)
SLICE_BLOCKS = tl.constexpr(23)  # blocks of K in a slice
SLICE_STRIDE = tl.constexpr(24)  # between the slices' partial sums, in vectors
# Divisors, which take three entries each.
WORKERS = tl.constexpr(25)  # programs per batch entry and slice of K
SPLITS = tl.constexpr(28)  # slices of K
BAND = tl.constexpr(31)  # tiles in `BAND_ROWS` rows of tiles
LAST_HEIGHT = tl.constexpr(34)  # rows of tiles in the last band
FOLDS = tl.constexpr(37)  # tiles along the FOLD group
HEADER = tl.constexpr(40)
PER_TENSOR = tl.constexpr(12)

#: Programs that run together cover a band of so many rows of tiles, and share its lines in L2.
BAND_ROWS = tl.constexpr(8)

#: Offsets into a buffer count this many bytes, so that an arena of 32 GiB fits 32-bit entries.
OFFSET_BYTES = tl.constexpr(16)


@triton.jit
def find_record(plan, start, mapped, S: tl.constexpr):
    """This program's record, and its number among that record's programs."""
    program = tl.program_id(0)
    if S.indirect:
        record = plan + start
        if mapped != 0:
            record = plan + tl.load(plan + start + program)
        return record, program - tl.load(record + FIRST_PROGRAM)
    else:
        return plan + start, program.to(S.index)


@triton.jit
def find_buffer(record, buffers, TENSOR: tl.constexpr, S: tl.constexpr):
    """A pointer to the start of a tensor."""
    ELEMENT: tl.constexpr = S.tensors[TENSOR].element
    if S.indirect:
        place = record + HEADER + TENSOR * PER_TENSOR
        address = tl.load(buffers[0].to(tl.pointer_type(tl.int64)) + tl.load(place))
        address += tl.load(place + 1).to(tl.int64) * OFFSET_BYTES
        pointer = address.to(tl.pointer_type(ELEMENT.stored))
        if S.tensors[TENSOR].vector > 1:
            pointer = tl.multiple_of(pointer, 16)
        return pointer
    else:
        return buffers[TENSOR].to(tl.pointer_type(ELEMENT.stored))


@triton.jit
def await_inputs(S: tl.constexpr):
    """Wait for the previous kernel. Only the plan and the addresses may be read before this."""
    if S.overlapped:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def extent(record, GROUP: tl.constexpr):
    return tl.load(record + PER_GROUP * GROUP)


@triton.jit
def entry(record, TENSOR: tl.constexpr, GROUP: tl.constexpr):
    """A tensor's stride along a group, or the position of its low table."""
    return tl.load(record + HEADER + TENSOR * PER_TENSOR + 2 + 2 * GROUP)


@triton.jit
def divide(number, divisor, S: tl.constexpr):
    """The quotient and remainder of a `number` that is not negative. `divisor` is a pointer."""
    if S.index == tl.int64:
        quotient = number // tl.load(divisor)
    else:
        product = tl.cast(number, tl.uint32).to(tl.uint64) * tl.load(divisor + 1).to(tl.uint32)
        quotient = (product >> tl.load(divisor + 2).to(tl.uint32)).to(tl.int32)
    return quotient, number - quotient * tl.load(divisor)


@triton.jit
def find_tile(record, tile, tiles_m, S: tl.constexpr):
    """The row and column of a tile. Each band is swept column by column."""
    band, place = divide(tile, record + BAND, S)
    column, row = divide(place, record + LAST_HEIGHT, S)
    whole = (band + 1) * BAND_ROWS <= tiles_m
    row = band * BAND_ROWS + tl.where(whole, place % BAND_ROWS, row)
    return row, tl.where(whole, place // BAND_ROWS, column)


@triton.jit
def inside(record, start, lanes, TENSOR: tl.constexpr, GROUP: tl.constexpr, S: tl.constexpr):
    """Which of the indices `start + lanes` exist, in a form that is visibly the same for a run."""
    RUN: tl.constexpr = S.tensors[TENSOR].vector if S.tensors[TENSOR].fast == GROUP else 1
    return lanes // RUN <= (extent(record, GROUP) - 1) // RUN - start // RUN


@triton.jit
def look_up(entries, start, lanes, VECTOR: tl.constexpr, RUN: tl.constexpr):
    """The offsets at `start + lanes` in a list, which is padded with its last entry."""
    offsets = tl.load(entries + start // RUN + lanes // RUN) * VECTOR
    return offsets + lanes % RUN if RUN > 1 else offsets


@triton.jit
def locate(plan, record, start, lanes, TENSOR: tl.constexpr, GROUP: tl.constexpr, S: tl.constexpr):
    """A tensor's offsets at indices `start + lanes` of a group.

    Past the end they are those of the last run, unless the tensor is `masked` or the group is K.
    `lanes` must not span more than the group's period.
    """
    VECTOR: tl.constexpr = S.tensors[TENSOR].vector
    MODE: tl.constexpr = S.tensors[TENSOR].modes[GROUP]
    RUN: tl.constexpr = VECTOR if S.tensors[TENSOR].fast == GROUP else 1
    MASKED: tl.constexpr = GROUP == K or S.tensors[TENSOR].masked
    if MODE == "none":
        offsets = lanes * 0
    elif MODE == "list":
        offsets = look_up(plan + entry(record, TENSOR, GROUP), start, lanes, VECTOR, RUN)
    elif MODE == "unit" and MASKED:
        offsets = start + lanes
    else:
        runs = start // RUN + lanes // RUN
        if MODE == "table" or not (MASKED or GROUP == BATCH):
            runs = tl.minimum(runs, (extent(record, GROUP) - 1) // RUN)
        if MODE == "unit":
            offsets = runs * RUN
        elif MODE == "stride":
            offsets = runs * entry(record, TENSOR, GROUP) * VECTOR
        else:
            offsets = _from_tables(plan, record, start, runs, RUN, TENSOR, GROUP, S) * VECTOR
        if RUN > 1:
            offsets += lanes % RUN
    return offsets


@triton.jit
def _from_tables(
    plan,
    record,
    start,
    runs,
    RUN: tl.constexpr,
    TENSOR: tl.constexpr,
    GROUP: tl.constexpr,
    S: tl.constexpr,
):
    """A low table goes on for a block past its period, so lanes that wrap need no other index."""
    divisor = record + PER_GROUP * GROUP + 1
    # A tile's extra columns, and the block of K after the last, may start past the end.
    turns, _ = divide(tl.minimum(start, extent(record, GROUP) - 1), divisor, S)
    period = tl.load(divisor) // RUN
    high = plan + tl.load(record + HEADER + TENSOR * PER_TENSOR + 3 + 2 * GROUP) + turns
    place = runs - turns * period
    low = tl.load(plan + entry(record, TENSOR, GROUP) + place)
    return low + tl.where(place >= period, tl.load(high + 1), tl.load(high))


@triton.jit
def advance(pointer, offsets, TENSOR: tl.constexpr, S: tl.constexpr):
    return pointer + offsets * S.tensors[TENSOR].element.words


@triton.jit
def find_matrix(plan, record, buffers, batch, TENSOR: tl.constexpr, S: tl.constexpr):
    """A pointer to one batch entry of a tensor."""
    pointer = find_buffer(record, buffers, TENSOR, S)
    return advance(pointer, locate(plan, record, batch, batch * 0, TENSOR, BATCH, S), TENSOR, S)


@triton.jit
def tile_of(pointer, along, across, TENSOR: tl.constexpr, AXIS: tl.constexpr, S: tl.constexpr):
    """A tile's pointers, with lanes along `AXIS`, which belongs to the tensor's fast group.

    Triton lays lanes along the axis that it knows to be contiguous, and versions differ where it
    knows none. A claimed run of two settles that, and with no known alignment it widens no access.
    """
    # The last addition is made here: Triton 3.6 drops a claim about the result of a call.
    WORDS: tl.constexpr = S.tensors[TENSOR].element.words
    if S.tensors[TENSOR].is_widest:  # few addresses, which take the fewest registers this way
        pointers = pointer + (along + across) * WORDS
    else:  # a lane has few offsets `along`, and adding those first takes the fewest instructions
        pointers = advance(pointer, along, TENSOR, S) + across * WORDS
    if S.tensors[TENSOR].vector == 1:
        pointers = tl.max_contiguous(pointers, [2 - AXIS, 1 + AXIS])
    return pointers


@triton.jit
def unpack(words, TENSOR: tl.constexpr, S: tl.constexpr):
    """The real and imaginary parts of elements that are stored in one word each."""
    real, imag = words, words
    if S.tensors[TENSOR].element.is_complex:
        imag = (words >> 32).to(tl.int32).to(tl.float32, bitcast=True)
        real = words.to(tl.int32).to(tl.float32, bitcast=True)
    return real, imag


@triton.jit
def pack(real, imag, S: tl.constexpr):
    """Such words of the target, rounded."""
    if S.target.is_complex:
        low = real.to(tl.float32).to(tl.uint32, bitcast=True).to(tl.int64)
        return imag.to(tl.float32).to(tl.int32, bitcast=True).to(tl.int64) << 32 | low
    else:
        return real.to(S.target.part).to(S.target.stored)


@triton.jit
def load(pointers, mask, TENSOR: tl.constexpr, S: tl.constexpr):
    """The real and imaginary parts, or zeros outside `mask`. A real type gives its value twice."""
    ELEMENT: tl.constexpr = S.tensors[TENSOR].element
    OTHER: tl.constexpr = None if mask is None else 0
    if ELEMENT.words == 2:
        real, imag = tl.load(pointers, mask, OTHER), tl.load(pointers + 1, mask, OTHER)
    else:
        real, imag = unpack(tl.load(pointers, mask, OTHER), TENSOR, S)
    if S.tensors[TENSOR].conjugated:
        imag = -imag
    return real, imag


@triton.jit
def multiply(a, b, c, d, S: tl.constexpr):
    """`(a + bi) * (c + di)`, or `a * c` twice."""
    if S.source.is_complex:
        return a * c - b * d, a * d + b * c
    else:
        product = a * c if S.multiplies else a + c
        return product, product


@triton.jit
def add(a, b, S: tl.constexpr):
    """The semiring's sum. As in NumPy, a NaN wins."""
    if S.add == "add":
        return a + b
    elif S.add == "min":
        return tl.where((a < b) | (a != a), a, b)
    else:
        larger = tl.where((a > b) | (a != a), a, b)
        if S.add == "logaddexp":
            larger += tl.log(1 + tl.exp(tl.where(a == b, 0, -tl.abs(a - b))))
        return larger


@triton.jit
def total(terms, S: tl.constexpr):
    """The semiring's sum along the first axis."""
    if S.add == "add":
        return tl.sum(terms, 0)
    else:
        best = tl.min(terms, 0) if S.add == "min" else tl.max(terms, 0)
        if S.add == "logaddexp":
            best += tl.log(
                tl.sum(tl.exp(tl.where(terms == best[None, :], 0, terms - best[None, :])), 0)
            )
        elif terms.dtype.is_floating():
            best += tl.sum(tl.where(terms != terms, terms, 0), 0)
        return best


@triton.jit
def only(mask, terms, S: tl.constexpr):
    """Products that add nothing outside `mask`, where their factors were read as zeros."""
    return terms if S.add == "add" else tl.where(mask, terms, tl.full((), S.zero, terms.dtype))


@triton.jit
def factor(pointers, mask, TENSOR: tl.constexpr, S: tl.constexpr):
    """An input's tile, in the type of the sums. One of another dtype is cast on the way."""
    ELEMENT: tl.constexpr = S.tensors[TENSOR].element
    real, imag = load(pointers, mask, TENSOR, S)
    if ELEMENT != S.source:
        real = real.to(ELEMENT.part).to(S.source.part)
        imag = imag.to(S.source.part) if ELEMENT.is_complex else tl.zeros_like(real)
    return real.to(S.source.summed), imag.to(S.source.summed)


@triton.jit
def zeros(COLUMNS: tl.constexpr, S: tl.constexpr):
    """The start of a tile of a GEMM."""
    ROWS: tl.constexpr = S.block_m
    return tl.zeros((ROWS, COLUMNS), tl.float64 if S.math == "float64" else S.source.summed)


@triton.jit
def dot(x, y, total, S: tl.constexpr):
    if S.math == "float64":
        return tl.dot(x.to(tl.float64), y.to(tl.float64), total, "ieee", out_dtype=tl.float64)
    else:
        return tl.dot(x, y, total, S.math, out_dtype=S.source.summed)


@triton.jit
def _from_bits(word, S: tl.constexpr):
    WORD: tl.constexpr = tl.int64 if S.target.summed == tl.float64 else tl.int32
    return tl.cast(word, WORD).to(S.target.summed, bitcast=True)


@triton.jit
def _added(pointers, mask, real, imag, buffers, S: tl.constexpr):
    """The sums plus `beta` times the target. Explicit FMAs round alike in every kernel."""
    x, y = load(pointers, mask, -1, S)
    if S.add != "add":
        real = add(real, x.to(real.dtype), S)
    elif not S.target.part.is_floating():
        real = real.to(S.target.part).to(S.target.summed) + x.to(S.target.summed)
        imag = real
    else:
        SUM: tl.constexpr = tl.float64 if real.dtype == tl.float64 else S.target.summed
        real, imag, x, y = real.to(SUM), imag.to(SUM), x.to(SUM), y.to(SUM)
        beta = tl.full((), 1, SUM)
        if S.scaled:
            beta = _from_bits(buffers[len(buffers) - 2], S).to(SUM)
            if S.target.is_complex:
                beta_imag = _from_bits(buffers[len(buffers) - 1], S).to(SUM)
                real, imag = tl.fma(-y, beta_imag, real), tl.fma(x, beta_imag, imag)
        real, imag = tl.fma(x, beta, real), tl.fma(y, beta, imag)
    return real, imag


@triton.jit
def store(pointers, mask, real, imag, buffers, AXIS: tl.constexpr, S: tl.constexpr):
    """Write or add sums to the target, rounding once."""
    if S.target != S.source:
        if not real.dtype.is_floating():  # a sum wraps around before it is cast
            real = real.to(S.source.part)
        if not S.source.is_complex:
            imag = tl.zeros_like(real)
    if S.accumulate:
        real, imag = _added(pointers, mask, real, imag, buffers, S)
    if S.target.words == 2:
        # Both parts go in one access, so that a warp writes whole sectors.
        pairs = tl.expand_dims(pointers, -1) + tl.arange(0, 2)
        if len(pointers.shape) == 2:
            pairs = tl.max_contiguous(tl.multiple_of(pairs, [16, 16, 16]), [2 - AXIS, 1 + AXIS, 4])
        else:
            pairs = tl.multiple_of(pairs, [16, 16])
        tl.store(pairs, tl.join(real, imag).to(tl.float64), mask=tl.expand_dims(mask, -1))
    else:
        tl.store(pointers, pack(real, imag, S), mask=mask)


@triton.jit
def write_words(target, words, COUNT: tl.constexpr):
    """`target[:COUNT] = words`. As arguments they reach the device in stream order, unstaged."""
    for i in tl.static_range(COUNT):
        tl.store(target.to(tl.pointer_type(tl.int64)) + i, words[i])
