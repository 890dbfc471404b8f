"""The plan: one array of integers that holds each step's record and its offset tables.

A record has the extent and the table period of each group of axes, a few scalars, and then for
each tensor its buffer and two entries per group. Those are a stride, or the position of a list of
all offsets, or the positions of two tables such that index `i` lies at
`low[i % period] + high[i // period]`. Offsets count vectors of the tensor's `Access.vector`
elements, which tells the compiler their alignment. Along the fast group a list or a low table has
one entry per vector.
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

# Positions in a record.
FIRST_PROGRAM = tl.constexpr(10)  # of the launch, which other steps may share
CHAIN = tl.constexpr(11)  # how many consecutive records one program runs
INPUTS = tl.constexpr(12)
WORKERS = tl.constexpr(13)  # programs per batch entry and slice of K
SPLITS = tl.constexpr(14)  # slices of K
SLICE_BLOCKS = tl.constexpr(15)  # blocks of K in a slice
SLICE_STRIDE = tl.constexpr(16)  # between the slices' partial sums, in vectors
HEADER = tl.constexpr(17)
PER_TENSOR = tl.constexpr(12)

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
    return tl.load(record + 2 * GROUP)


@triton.jit
def entry(record, TENSOR: tl.constexpr, GROUP: tl.constexpr):
    """A tensor's stride along a group, or the position of its low table."""
    return tl.load(record + HEADER + TENSOR * PER_TENSOR + 2 + 2 * GROUP)


@triton.jit
def inside(start, lanes, end, RUN: tl.constexpr):
    """`start + lanes < end`, in a form that is visibly the same for `RUN` neighbours."""
    return start // RUN + lanes // RUN < (end + (RUN - 1)) // RUN


@triton.jit
def look_up(entries, start, lanes, VECTOR: tl.constexpr, RUN: tl.constexpr):
    """The offsets at `start + lanes` in a list, which is padded so that no mask is needed."""
    offsets = tl.load(entries + start // RUN + lanes // RUN) * VECTOR
    return offsets + lanes % RUN if RUN > 1 else offsets


@triton.jit
def locate(plan, record, start, lanes, TENSOR: tl.constexpr, GROUP: tl.constexpr, S: tl.constexpr):
    """A tensor's offsets at indices `start + lanes` of a group, and which of those exist.

    `lanes` must not span more than the group's period.
    """
    VECTOR: tl.constexpr = S.tensors[TENSOR].vector
    MODE: tl.constexpr = S.tensors[TENSOR].modes[GROUP]
    RUN: tl.constexpr = VECTOR if S.tensors[TENSOR].fast == GROUP else 1
    exists = inside(start, lanes, extent(record, GROUP), RUN)
    if MODE == "none":
        offsets = lanes * 0
    elif MODE == "unit":
        offsets = start + lanes
    elif MODE == "stride":
        offsets = (start + lanes) * entry(record, TENSOR, GROUP) * VECTOR
    elif MODE == "list":
        offsets = look_up(plan + entry(record, TENSOR, GROUP), start, lanes, VECTOR, RUN)
    else:
        period = tl.load(record + 2 * GROUP + 1)
        high = plan + tl.load(record + HEADER + TENSOR * PER_TENSOR + 3 + 2 * GROUP)
        high += start // period
        place = start % period // RUN + lanes // RUN
        wraps = place >= period // RUN
        place = tl.where(wraps, place - period // RUN, place)
        low = tl.load(plan + entry(record, TENSOR, GROUP) + place, mask=exists, other=0)
        offsets = (low + tl.where(wraps, tl.load(high + 1), tl.load(high))) * VECTOR
        if RUN > 1:
            offsets += lanes % RUN
    return offsets, exists


@triton.jit
def grid(rows, has_rows, columns, has_columns):
    """The offsets and the mask of a tile."""
    return rows[:, None] + columns[None, :], has_rows[:, None] & has_columns[None, :]


@triton.jit
def _pointers(pointer, offsets, TENSOR: tl.constexpr, AXIS: tl.constexpr, S: tl.constexpr):
    """A tile's pointers, with lanes steered along `AXIS`.

    Triton lays lanes along the axis that it knows to be contiguous, and versions differ where it
    knows none. A claimed run of two settles that, and with no known alignment it widens no access.
    """
    pointers = pointer + offsets * S.source.words
    if len(offsets.shape) == 2 and S.tensors[TENSOR].vector == 1:
        pointers = tl.max_contiguous(pointers, [2 - AXIS, 1 + AXIS])
    return pointers


@triton.jit
def load(pointer, offsets, mask, TENSOR: tl.constexpr, AXIS: tl.constexpr, S: tl.constexpr):
    """The real and imaginary parts at `offsets`, or zeros. A real type gives its value twice.

    `AXIS` is the axis of `offsets` that belongs to the tensor's fast group.
    """
    real = tl.load(_pointers(pointer, offsets, TENSOR, AXIS, S), mask=mask, other=0)
    imag = real
    if S.source.words == 2:
        imag = tl.load(_pointers(pointer + 1, offsets, TENSOR, AXIS, S), mask=mask, other=0)
    elif S.source.is_complex:
        imag = (real >> 32).to(tl.int32).to(tl.float32, bitcast=True)
        real = real.to(tl.int32).to(tl.float32, bitcast=True)
    return real, imag


@triton.jit
def store(
    pointer, offsets, mask, real, imag, TENSOR: tl.constexpr, AXIS: tl.constexpr, S: tl.constexpr
):
    """Write or add sums to the target, rounding once."""
    if S.accumulate:
        old_real, old_imag = load(pointer, offsets, mask, TENSOR, AXIS, S)
        real += old_real.to(real.dtype)
        imag += old_imag.to(imag.dtype)
    if S.target.words == 2:
        # Both parts go in one access, so that a warp writes whole sectors.
        pairs = pointer + (tl.expand_dims(offsets * 2, -1) + tl.arange(0, 2))
        if len(offsets.shape) == 2:
            pairs = tl.max_contiguous(tl.multiple_of(pairs, [16, 16, 16]), [2 - AXIS, 1 + AXIS, 4])
        else:
            pairs = tl.multiple_of(pairs, [16, 16])
        tl.store(pairs, tl.join(real, imag), mask=tl.expand_dims(mask, -1))
    else:
        if S.target.is_complex:
            low = real.to(tl.float32).to(tl.uint32, bitcast=True).to(tl.int64)
            values = imag.to(tl.float32).to(tl.int32, bitcast=True).to(tl.int64) << 32 | low
        else:
            values = real.to(S.target.part).to(S.target.stored)
        tl.store(_pointers(pointer, offsets, TENSOR, AXIS, S), values, mask=mask)


@triton.jit
def write_words(target, words, COUNT: tl.constexpr):
    """`target[:COUNT] = words`. As arguments they reach the device in stream order, unstaged."""
    for i in tl.static_range(COUNT):
        tl.store(target.to(tl.pointer_type(tl.int64)) + i, words[i])
