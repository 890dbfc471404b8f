"""Sizes the blocks of one contraction, and decides which tensors are packed or prefetched.

The constants were set on `benches/run.py` with the suite, the workloads and the TCCG pairs.
"""

from __future__ import annotations

import math

from strided_einsum_kernels.cpu.ops import LEAD_BYTES, LINE_BYTES

from ...ir.axes import BATCH, K, M, N, extent
from ...model.nests import runs
from .blocks import balancing_cut, even_chunk, grow, nearest
from .builder import Builder
from .strategy import L3_BLOCKS, LONG_SUM, A, B, C, Strategy, fills, repays_packing
from .tile_shapes import tile_shape

#: The most terms in a block: C is then touched rarely, and a panel of B still fits in L1.
_TERMS = 256
#: The longest run of lanes in a block, in vectors: each has an entry in a table.
_LANE_VECTORS = 1024
#: How many separate streams a hardware prefetcher follows well.
_STREAMS = 16
#: Rows that are read once are taken so many at a time, which leaves their runs long.
_SWEPT_ROWS = 4
#: The most runs that the kernel fetches ahead of.
_LED_RUNS = 8
_COLUMNS = 4096
#: In a very long sum, a lane adds so many terms at most before the lanes are added up.
_LANE_TERMS = 256
#: Up to this many columns times terms, a step is bound by memory whatever its blocks.
_LITTLE_REUSE = 16
#: Large steps give each thread a few tasks, so that one slow core does not hold up the others.
_TASKS_PER_THREAD, _TASK_VECTORS = 4, 400_000


class Blocking:
    """For each of `axes`, its points in a `block` and in a `task`, which one thread takes whole.

    The first `lanes` axes are the vector lanes, which act in `role`. Where a task covers only part
    of the sum, the parts are added afterwards.
    """

    def __init__(
        self,
        builder: Builder,
        strategy: Strategy,
        inputs: int,
        threads: int,
        cached: float,
        distant: float,
        far: bool,
        casts: list[bool],
    ) -> None:
        """Tensors up to `cached` elements are not prefetched. Those over `distant` are led.

        A `far` C is not kept in cache. `casts`, like the other lists by tensor, has A first at 1.
        """
        self._builder, self._threads = builder, threads
        self.role, self.lanes = strategy.role, len(strategy.lanes)
        self.axes = [*strategy.lanes, *[axis for group in strategy.rest for axis in group]]
        self.extents = [axis[0] for axis in self.axes]
        #: The positions in `axes` of each role, without the lanes and with them.
        self.others: list[list[int]] = []
        start = self.lanes
        for group in strategy.rest:
            self.others.append(list(range(start, start + len(group))))
            start += len(group)
        self.groups = list(self.others)
        self.groups[self.role] = [*range(self.lanes), *self.others[self.role]]
        self._totals = batch, m, n, k = [self._points(self.extents, role) for role in range(4)]
        self.sizes = [0, batch * m * k, batch * n * k * (inputs - 1), batch * m * n]

        rows = -(-m // builder.lanes) if self.role == M else m
        self.height, self._width, _ = tile_shape(
            rows, n, k, builder.parts, self.role, builder.tuning.registers
        )
        #: Whether each of A, B and C goes through scratch memory.
        self._scattered = any(strategy.scattered)
        self.packs = self._packs(strategy.scattered, casts)
        self._holds_c = self.packs[C] and k < LONG_SUM
        #: The tensors whose next block the kernel fetches, given enough arithmetic to hide that.
        self.streamed = [
            t for t in (A, B, C) if self.sizes[t] > max(cached, builder.block * (t == C))
        ]
        if m * n * k * builder.parts < 2 * (m * k + n * k + m * n):
            self.streamed = []

        self.block = self.task = self._distances = self.extents
        if threads > 1 or max(self.sizes) > builder.block // 8 or k > _TERMS * 8:
            self._distances = self._measure_distances()
            shares = self._shares()
            chunks, units, caps = self._smallest_block()
            self.block = self._block(shares, chunks, units, caps)
            self.task = self._task(math.prod(shares))
            self._balance(units)
        self.has_whole_sum = self._points(self.block, K) == k
        rows_apart = [axis[C] for axis in self.axes[self.lanes :]]
        #: Whether the kernel writes each line of C once and whole, past the cache.
        self.streams_c = (
            far
            and self.role != K
            and not self.packs[C]
            and self.has_whole_sum
            and not any([length * builder.item % LINE_BYTES for length in rows_apart])
        )

        #: For A, B and C: see `Tile`.
        self.leads = [self._lead(t) if self.sizes[t] > distant else 0 for t in (A, B, C)]

    def _lead(self, tensor: int) -> int:
        """How far ahead of its reads the kernel fetches a large tensor, as `Tile` counts that.

        That pays on a few long runs, and on narrow vectors, of which a core has too few in flight.
        The hardware follows a dozen runs better by itself.
        """
        builder = self._builder
        if tensor in self.streamed or self.packs[tensor]:
            return 0
        block, task = [
            [(n, axis[tensor]) for n, axis in zip(chunks, self.axes) if axis[tensor]]
            for chunks in (self.block, self.task)
        ]
        (run, count), lead = runs(block, 1), LEAD_BYTES // builder.item
        narrow = extent(self.axes[: self.lanes]) * builder.item < LINE_BYTES
        if narrow and self.role == M and self._totals[K] > 1:
            run, count = runs(task, 1)[0] / 2, 1
        return 0 if run < 2 * lead or count > _LED_RUNS else 1 + (count <= 1)

    def _points(self, chunks: list[int], role: int) -> int:
        return math.prod([chunks[i] for i in self.groups[role]])

    def _packs(self, scattered: tuple[bool, bool, bool], casts: list[bool]) -> list[bool]:
        packs = [False, *[scattered[t - 1] or casts[t] for t in (A, B, C)]]
        if self.role == M:
            sums = [self.axes[i] for i in self.groups[K]]
            _, m, n, k = self._totals
            pack_a, pack_b = repays_packing(self._builder, m, n, k, sums, A, B)
            packs[A] |= pack_a
            packs[B] |= pack_b and self.sizes[B] > 0
        return packs

    def _measure_distances(self) -> list[int]:
        """Each axis's smallest stride, among the tensors large enough for their order to matter."""
        large = [t for t in (A, B, C) if 16 * self.sizes[t] >= max(self.sizes)]
        return [
            min([abs(axis[t]) for t in large if axis[t]], default=0) or nearest(axis)
            for axis in self.axes
        ]

    def _shares(self) -> list[int]:
        """Into how many parts to cut the batch, the rows and the columns, to feed the threads."""
        threads, lanes, (batch, m, n, k) = self._threads, self._builder.lanes, self._totals
        if threads == 1:
            return [1, 1, 1]
        work = batch * (m * n * (k + 8) + 8 * k * (m + n)) // lanes
        wanted = threads * min(_TASKS_PER_THREAD, 1 + work // (threads * _TASK_VECTORS))
        # Cutting the lanes shortens every run, so a long sum is cut before they get short.
        run = lanes * (_LANE_VECTORS // 4 if k > LONG_SUM and min(m, n) < 8 else self.height)
        shares = [min(wanted, max(1, batch // (run if self.role == BATCH else 1))), 1, 1]
        rows = m // (run if self.role == M else self.height)
        while math.prod(shares) < wanted:
            tall, wide = m / shares[M], n / shares[N]
            can_m, can_n = rows >= 2 * shares[M], wide >= 2 * self._width
            if not (can_m or can_n) or max(tall, wide) * 16 < min(k, 4096):
                break
            role = M if can_m and (not can_n or tall >= wide) else N
            missing = -(-wanted // math.prod(shares))
            shares[role] *= [p for p in (2, 3, 5, 7, missing) if missing % p == 0][0]
        return shares

    def _block(
        self, shares: list[int], chunks: list[int], units: list[int], caps: list[int]
    ) -> list[int]:
        builder, (batch, m, n, k) = self._builder, self._totals

        def fill(role: int, limit: float) -> int:
            grow(chunks, self.groups[role], caps, self._distances, max(1, int(limit)), units)
            return self._points(chunks, role)

        budget: float = builder.block
        if self.streamed:
            # Only a thread's first block is waited for, so it should be one of several.
            share = max(self.sizes) / (8 * self._threads)
            budget = max(budget / 4, min(budget, share))
        least = self._points(chunks, BATCH)
        side = min(max(m, n), 32, math.isqrt(builder.block // least) + 1)
        side = min(side, _SWEPT_ROWS) if self._sweeps_rows() else side
        kc = fill(K, min(self._longest_sum(), budget / (least * side)))
        area, rows, columns = budget / least, m / shares[M], n / shares[N]
        if n * kc <= _LITTLE_REUSE:
            # Rows and batch both follow the order of memory.
            limit = min(budget / max(kc, fill(N, n)), m * batch / math.prod(shares))
            members = self.groups[M] + self.groups[BATCH]
            grow(chunks, members, caps, self._distances, max(1, int(limit)), units)
            return chunks
        if self._holds_c or (C in self.streamed and k <= _TERMS * 3 // 8):
            # C's block has to stay in cache too.
            nc = fill(N, min(columns, max(32, math.sqrt(area) * 1.1)))
            mc = fill(M, min(rows, area / kc, area / nc))
            nc = fill(N, min(columns, area / kc, area / mc))
        else:
            mc = fill(M, min(rows, area / kc))
            widest = math.sqrt(area * L3_BLOCKS) if self.packs[C] else _COLUMNS
            nc = fill(N, min(columns, widest, area / kc * (L3_BLOCKS if mc < m else 1)))
        fill(BATCH, min(batch / shares[BATCH], budget / 2 / max(mc * kc, nc * kc, mc * nc)))
        return chunks

    def _smallest_block(self) -> tuple[list[int], list[int], list[int]]:
        """Chunks that hold a tile and whole cache lines; the units they grow by; their limits."""
        builder, extents = self._builder, self.extents
        chunks, units, caps = [1] * len(extents), [1] * len(extents), list(extents)
        if self.lanes:
            last = self.lanes - 1
            inner = math.prod(extents[:last])
            unit = -(-builder.lanes * (self.height if self.role == M else 4) // inner)
            while not fills(unit * inner, builder.lanes):
                unit += 1
            chunks = [*extents[:last], min(extents[last], unit), *chunks[last + 1 :]]
            units[last] = unit
            # A copy has a table entry for every scattered lane, not for every vector.
            vectors = _LANE_VECTORS // (8 if self._scattered else 1)
            longest = max(unit, vectors * builder.lanes // inner)
            caps[last] = even_chunk(extents[last], longest, unit)
        for i in self.others[N]:
            units[i] = self._width if extents[i] >= 32 * self._width else 1
        line = LINE_BYTES // builder.item
        for i in self.others[BATCH]:
            # Overlapping views can have any number of fast axes: a few lines are enough.
            if self._points(chunks, BATCH) <= line * line:
                chunks[i] = min(extents[i], -(-line // self._distances[i]))
        return chunks, units, caps

    def _sweeps_rows(self) -> bool:
        """Whether each result sums a run of A that is read once and in place."""
        return self.role == K and self._totals[N] == 1 and not any(self.packs)

    def _longest_sum(self) -> int:
        builder, (_, m, n, k) = self._builder, self._totals
        if self.role == K:
            streams = min(m + n, _SWEPT_ROWS if self._sweeps_rows() else 32)
            long = (
                builder.setting.rounds
                and k > _LANE_TERMS * builder.lanes * builder.tuning.sum_blocks
            )
            return min(builder.block // 2 // streams, _LANE_TERMS * builder.lanes if long else k)
        apart = min([abs(self.axes[i][A]) for i in self.groups[K]], default=0) * builder.item
        unaided = not self.packs[A] and A not in self.streamed and self.sizes[A] > 4 * builder.block
        if unaided and apart >= 1024:
            return _STREAMS * min(2, n)
        return k if k <= _TERMS * 3 // 2 else _TERMS

    def _task(self, wanted: int) -> list[int]:
        """A task has the whole sum if it can, and all the rows that can share a packed B."""
        blocks = [-(-n // chunk) for n, chunk in zip(self.extents, self.block)]
        steps = [distance * chunk for distance, chunk in zip(self._distances, self.block)]
        counts, ones = [1] * len(blocks), [1] * len(blocks)
        tasks = self._points(blocks, BATCH) * self._points(blocks, N)
        rows = self._points(blocks, M)
        if self.packs[B] and not self._holds_c:
            limit = rows // -(-wanted // tasks)
            if self.packs[C]:
                area = math.prod([self._points(self.block, role) for role in (BATCH, M, N)])
                limit = min(limit, L3_BLOCKS * self._builder.block // area)
            grow(counts, self.groups[M], blocks, steps, limit, ones)
        tasks *= -(-rows // self._points(counts, M))
        terms = self._points(blocks, K)
        if tasks < self._threads:
            terms = terms * tasks // (self._threads * min(_TASKS_PER_THREAD, 1 + terms // 64))
        grow(counts, self.groups[K], blocks, steps, terms, ones)
        return [min(n, chunk * count) for n, chunk, count in zip(self.extents, self.block, counts)]

    def _balance(self, units: list[int]) -> None:
        """Make the tasks smaller along one axis, if that evens out the threads' shares."""
        if self._threads == 1:
            return
        whole = [*range(self.lanes - 1)]  # the kernel takes the lanes as one run
        whole += [i for i in self.others[N] if self.task[i] <= self._width]  # one tile's columns
        if self._points(self.task, K) == self._totals[K]:  # a cut would need partial sums
            whole += self.groups[K]
        # Short runs matter less in a small tensor, and more in C, whose lines threads would share.
        largest = max(self.sizes)
        scales = [max(1, largest // (self.sizes[t] * (8 if t == C else 1) or 1)) for t in range(4)]
        distances = [
            min([abs(x[t]) * scales[t] for t in (A, B, C) if x[t] and self.sizes[t]], default=0)
            * (i not in whole)
            for i, x in enumerate(self.axes)
        ]
        i, chunk = balancing_cut(self.extents, self.task, distances, units, self._threads)
        if chunk:
            self.task[i], self.block[i] = chunk, even_chunk(chunk, self.block[i], units[i])
