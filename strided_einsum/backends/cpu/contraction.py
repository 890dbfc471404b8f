"""Turns one contraction into loops over cache-sized blocks.

    for each task, in parallel:            batch, columns and a range of rows
        for each block of the sum:         pack B
            for each block of rows:        pack A; run the GEMM kernel

A tensor is packed only if its lanes are scattered, or if it is reused enough to repay the copy.
Where C's lanes are scattered, a task sums into scratch memory and copies that out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from strided_einsum_kernels.cpu.control import sequence
from strided_einsum_kernels.cpu.ops import Op, Ref, Table
from strided_einsum_kernels.cpu.prefetch import announce

from ...planning.axes import Axis, Roles, extent
from .blocks import LINE_BYTES, Machine, even_chunk, grow, nearest
from .copying import SOURCE, TARGET, copy_block, copy_out
from .lookahead import cache_lines
from .strategy import BATCH, A, B, C, K, M, N, Strategy, split, tile_shape
from .tiles import tiled

#: The longest run of lanes in a block, in vectors: each has an entry in a table.
_LANE_VECTORS = 256
P = dict(kc=256, mc=1.0, nc=8, streams=8, packa=4, packb=8, panel=1, tasks=4, ahead=7, big=1, fl=2, blk=1.0, hide=2, nb=8, nt=0)


class Contraction:
    """The blocking of one step. `op` builds it."""

    def __init__(self, machine: Machine, strategy: Strategy, inputs: int, threads: int, fetch_rate: float | None = None) -> None:
        self._machine, self._inputs, self._threads = machine, inputs, threads
        self._swapped, self._role = strategy.swapped, strategy.role
        self._lanes = len(strategy.lanes)
        self._axes = [*strategy.lanes, *[axis for group in strategy.rest for axis in group]]
        roles = [self._role] * self._lanes
        roles += [role for role, group in enumerate(strategy.rest) for _ in group]
        #: The positions in `_axes` of each role, with the lanes and without.
        self._groups = [[i for i, r in enumerate(roles) if r == role] for role in range(4)]
        self._others = [[i for i in group if i >= self._lanes] for group in self._groups]
        self._totals = [extent([self._axes[i] for i in group]) for group in self._groups]

        _, m, n, k = self._totals
        parts = 2 if machine.dtype.startswith("complex") else 1
        rows = -(-m // machine.lanes) if self._role == M else m
        self._height, self._width, _ = tile_shape(rows, n, k, parts, self._role, machine.registers)
        self.packs = self._choose_packing(strategy.scattered, rows)
        batch = self._totals[BATCH]
        sizes = batch * m * k, batch * n * k * (inputs - 1), batch * m * n
        #: The tensors that come from memory, and whose next block the kernel fetches as it works.
        self._streamed = [t for t, size in enumerate(sizes, 1) if size > P["big"] * machine.block and P["ahead"] >> (t - 1) & 1]
        self._fetch_rate = fetch_rate or 0.0
        if fetch_rate is not None or m * n * k * parts < P["hide"] * (m * k + n * k + m * n):
            self._streamed = []

    def op(self, refs: list[Ref], accumulate: bool) -> Op:
        """`refs` are the step's two inputs (its one input twice) and its target."""
        if self._swapped:
            refs = [refs[1], refs[0], refs[2]]
        self._accumulate = accumulate
        self._block, task = self._chunks()
        self._task_chunks = task
        self._announce = None
        if self._streamed and self._block != [axis[0] for axis in self._axes]:
            if len(lines := self._next_lines()):
                self._announce, self._fetch_rate = announce(lines), len(lines) / math.prod(self._block)
        parts = self._split_sum(task)
        if parts:
            return self._partial_sums(task, parts, refs)
        return self._machine.loop(self._axes, task, refs, self._task, self._threads)

    def _choose_packing(self, scattered: Sequence[bool], rows: int) -> tuple[bool, bool, bool]:
        """In place, a long sum's terms fall in few cache sets and on many pages."""
        machine, (_, m, n, k) = self._machine, self._totals
        small = machine.block // 8
        pack_a = self._role == M and n > P["packa"] * self._width and k > 8 and m * k > small
        if max([abs(self._axes[i][A]) * self._axes[i][0] for i in self._groups[K]], default=0) <= 64 * k:
            pack_a = False
        in_rows = any(self._axes[i][B] == 1 and self._axes[i][0] * 2 >= min(k, 256) for i in self._groups[K])
        reuse = rows / self._height
        pack_b = self._role == M and reuse > (P["packb"] if in_rows else 2) and k > 8 and n * k > small
        return scattered[0] or pack_a, scattered[1] or pack_b, scattered[2]

    def _chunks(self) -> tuple[list[int], list[int]]:
        """The points of each axis in a block and in a task."""
        machine, axes, groups = self._machine, self._axes, self._groups
        batch, m, n, k = self._totals
        extents = [axis[0] for axis in axes]
        if self._threads == 1 and batch * max(m * k, n * k, m * n) <= machine.block // 8:
            return extents, extents
        distances = self._distances()
        chunks, units, caps = [1] * len(axes), [1] * len(axes), list(extents)
        if self._lanes:
            last = self._lanes - 1
            inner = math.prod(extents[:last])
            tile = machine.lanes * (self._height if self._role == M else 4)
            units[last] = tile // math.gcd(tile, inner) if inner < tile else 1
            chunks[: last + 1] = *extents[:last], min(extents[last], units[last])
            longest = max(units[last], _LANE_VECTORS * machine.lanes // inner)
            caps[last] = even_chunk(extents[last], longest, units[last])
        for i in self._others[N]:
            units[i] = self._width if extents[i] >= 8 * self._width else 1
        line = LINE_BYTES // machine.item
        for i in self._others[BATCH]:
            if distances[i] < line:
                chunks[i] = min(extents[i], -(-line // distances[i]))

        def fill(role: int, limit: float) -> int:
            grow(chunks, groups[role], caps, distances, max(1, int(limit)), units)
            return math.prod([chunks[i] for i in groups[role]])

        shares = self._shares()
        least = fill(BATCH, 1)
        kc = fill(K, min(self._longest_sum(), machine.block / (least * min(max(m, n), 32))))
        budget = machine.block
        if self._streamed:
            # Only a thread's first block is waited for, so it should be one of several.
            share = batch * max(m * k, n * k, m * n) / (P["nb"] * self._threads)
            budget = max(budget / 8, min(budget, share))
        room = budget / (least * kc)
        if self.packs[2] or (C in self._streamed and k <= 96):
            mc = fill(M, min(room, m / shares[M], budget / least / min(n, 192)))
            nc = fill(N, min(room, n / shares[N], budget / (least * mc)))
        else:
            mc = fill(M, min(room * P["mc"], m / shares[M]))
            nc = fill(N, min(room * (P["nc"] if mc < m else 1), n / shares[N], 4096))
        fill(BATCH, min(budget / 2 / max(mc * kc, nc * kc, mc * nc), batch / shares[BATCH]))

        task = list(chunks)
        for i in groups[K]:
            task[i] = extents[i]
        if self.packs[1] and not self.packs[2]:
            others = math.prod([-(-extents[i] // task[i]) for i in groups[BATCH] + groups[N]])
            wanted = -(-math.prod(shares) // others)
            counts, blocks = [1] * len(axes), [-(-n // c) for n, c in zip(extents, chunks)]
            limit = math.prod([blocks[i] for i in groups[M]]) // wanted
            steps = [distance * chunk for distance, chunk in zip(distances, chunks)]
            grow(counts, groups[M], blocks, steps, limit, [1] * len(axes))
            task = [min(n, chunk * count) for n, chunk, count in zip(extents, task, counts)]
        return chunks, task

    def _distances(self) -> list[int]:
        """Each axis's smallest stride, among the tensors large enough for their order to matter."""
        batch, m, n, k = self._totals
        sizes = m * k, n * k, m * n
        large = [tensor for tensor, size in enumerate(sizes, 1) if 16 * size >= max(sizes)]
        return [
            min([abs(axis[t]) for t in large if axis[t]], default=0) or nearest(axis)
            for axis in self._axes
        ]

    def _longest_sum(self) -> int:
        machine, (batch, m, n, k) = self._machine, self._totals
        if self._role == K:
            return machine.block // 2 // min(m + n, 32)
        apart = min([abs(self._axes[i][A]) for i in self._groups[K]], default=0) * machine.item
        if not self.packs[0] and apart >= 1024 and batch * m * k > 4 * machine.block:
            # Each term is then a stream from memory, and a prefetcher follows only so many.
            return P["streams"] * min(4, n)
        return P["kc"] * 3 // 2 if k <= P["kc"] * 3 // 2 else P["kc"]

    def _shares(self) -> list[int]:
        """Into how many parts to cut the batch, the rows and the columns, to feed the threads."""
        threads, (batch, m, n, k) = self._threads, self._totals
        if threads == 1:
            return [1, 1, 1]
        work = batch * (m * n * (k + 8) + 8 * k * (m + n)) // self._machine.lanes
        wanted = threads * min(P["tasks"], 1 + work // (threads * 400_000))
        tile = self._machine.lanes * self._height
        shares = [min(wanted, max(1, batch // (tile if self._role == BATCH else 1))), 1, 1]
        rows = m // (tile if self._role == M else self._height)
        while math.prod(shares) < wanted:
            can_m, can_n = rows >= 2 * shares[M], n >= 2 * self._width * shares[N]
            if not (can_m or can_n) or max(m / shares[M], n / shares[N]) * 16 < min(k, 2048):
                break
            shares[M if can_m and (not can_n or m / shares[M] >= n / shares[N]) else N] *= 2
        return shares

    def _split_sum(self, task: list[int]) -> list[int] | None:
        """Chunks that also cut the sum among threads, if the result alone cannot feed them."""
        extents = [axis[0] for axis in self._axes]
        tasks = math.prod([-(-n // chunk) for n, chunk in zip(extents, task)])
        if tasks >= self._threads:
            return None
        blocks = [-(-n // chunk) for n, chunk in zip(extents, self._block)]
        total = math.prod([blocks[i] for i in self._groups[K]])
        if total == 1:
            return None
        counts = [1] * len(task)
        steps = [distance * chunk for distance, chunk in zip(self._distances(), self._block)]
        limit = total * tasks // (2 * self._threads)
        grow(counts, self._groups[K], blocks, steps, limit, [1] * len(task))
        parts = list(task)
        for i in self._groups[K]:
            parts[i] = min(extents[i], self._block[i] * counts[i])
        return parts

    def _partial_sums(self, task: list[int], parts: list[int], refs: list[Ref]) -> Op:
        """Each part of the sum goes to a copy of C of its own; those are added in a fixed order."""
        machine, kept = self._machine, self._kept()
        axes, size = _restrided(self._axes, C, kept, self._lanes if self._role != K else 0, 1)
        size += -size % (2 * LINE_BYTES)
        copies = 1
        steps = {}
        for i in self._groups[K]:
            steps[i] = copies * size
            copies *= -(-axes[i][0] // parts[i])
        totals = [(axes[i][0], axes[i][C], 0, self._axes[i][C]) for i in kept]
        accumulate, self._accumulate = self._accumulate, False
        self.packs = (*self.packs[:2], False)
        with machine.scratch(copies * size) as buffer:
            first = machine.loop(
                axes, parts, [*refs[:2], buffer], self._task, self._threads, moves_last=steps
            )
            from .steps import reduce_partials

            last = reduce_partials(
                machine, totals, (copies, size, 0, 0), buffer, refs[2], accumulate
            )
        return sequence([first, last])

    def _kept(self) -> list[int]:
        """C's axes: the lanes, and then the others in C's own order."""
        lanes = range(self._lanes if self._role != K else 0)
        others = [i for group in self._others[:K] for i in group]
        return [*lanes, *sorted(others, key=lambda i: abs(self._axes[i][C]))]

    def _task(self, axes: list[Axis], refs: list[Ref]) -> Op:
        if not self.packs[2]:
            return self._sum_blocks(axes, refs)
        machine, kept = self._machine, self._kept()
        dense, size = _restrided(axes, C, kept, self._lanes, 1)
        outward = [(axes[i][0], dense[i][C], axes[i][C]) for i in kept]
        with machine.scratch(size) as buffer:
            ops = [self._sum_blocks(dense, [*refs[:2], buffer])]
            ops.append(copy_out(machine, outward, [buffer, refs[2]], P['nt'] and self._totals[0]*self._totals[1]*self._totals[2]>machine.far, TARGET))
            if self._accumulate:
                inward = [(n, target, source) for n, source, target in outward]
                ops.insert(0, copy_block(machine, inward, [refs[2], buffer]))
        return sequence(ops)

    def _sum_blocks(self, axes: list[Axis], refs: list[Ref]) -> Op:
        chunks = [axis[0] for axis in axes]
        for i in self._groups[K]:
            chunks[i] = self._block[i]
        return self._machine.loop(axes, chunks, refs, self._pack_b, summed=True)

    def _pack_b(self, axes: list[Axis], refs: list[Ref]) -> Op:
        if not self.packs[1]:
            return self._row_blocks(axes, refs)
        lanes = self._lanes if self._role != M else 0
        others = self._others
        order = [*range(lanes), *others[K], *others[N], *others[BATCH]]
        return self._packed(axes, refs, B, order, lanes or len(others[K]), self._row_blocks)

    def _row_blocks(self, axes: list[Axis], refs: list[Ref]) -> Op:
        return self._machine.loop(axes, self._block, refs, self._pack_a)

    def _pack_a(self, axes: list[Axis], refs: list[Ref]) -> Op:
        lanes, others = self._lanes, self._others
        rows, fetches = others[M], self._fetch_rate * extent(axes)
        if self.packs[0] and self._role == M and lanes and P["panel"]:
            # Panels one tile wide, so that the kernel reads each as one run.
            tile = self._machine.lanes * self._height
            fast, slow = split(axes[lanes - 1], extent(axes[: lanes - 1]), tile)
            axes = [*axes[: lanes - 1], fast, *axes[lanes:], *slow]
            rows = [*range(len(self._axes), len(axes)), *rows]

        def kernel(axes: list[Axis], refs: list[Ref]) -> Op:
            rest = Roles(*[[axes[i] for i in g] for g in (others[BATCH], rows, *others[N:])])
            length = extent(axes[:lanes])
            op = tiled(
                self._machine, length, self._role, rest, self._inputs, refs, self._accumulate, fetches
            )
            return sequence([self._announce, op]) if self._announce else op

        if not self.packs[0]:
            return kernel(axes, refs)
        order = [*range(lanes), *others[K], *rows, *others[BATCH]]
        return self._packed(axes, refs, A, order, lanes, kernel)

    def _next_lines(self) -> Table:
        """The cache lines of a block of each streamed tensor that no other block shares."""
        whole = [all(self._block[i] >= self._task_chunks[i] for i in g) for g in self._groups]
        fresh = {A: True, B: whole[M], C: whole[K]}
        blocks = [
            (t - 1, [(n, axis[t]) for n, axis in zip(self._block, self._axes)], t == C)
            for t in self._streamed
            if fresh[t]
        ]
        return cache_lines(self._machine, blocks)

    def _packed(
        self,
        axes: list[Axis],
        refs: list[Ref],
        tensor: int,
        order: list[int],
        run: int,
        body: Callable[[list[Axis], list[Ref]], Op],
    ) -> Op:
        """Copy `tensor`'s block to scratch memory with its axes in `order`, and then run `body`."""
        machine = self._machine
        dense, size = _restrided(axes, tensor, order, run, machine.lanes)
        moves = [(axes[i][0], axes[i][tensor], dense[i][tensor]) for i in order]
        with machine.scratch(size) as buffer:
            pack = copy_block(machine, moves, [refs[tensor - 1], buffer], SOURCE)
            moved = [buffer if slot == tensor else ref for slot, ref in enumerate(refs, 1)]
            return sequence([pack, body(dense, moved)])


def _restrided(
    axes: list[Axis], tensor: int, order: Sequence[int], run: int, align: int
) -> tuple[list[Axis], int]:
    """`axes` with `tensor` dense in `order`, and its size. The first `run` axes are one row."""
    dense, size = list(axes), 1
    for position, i in enumerate(order):
        if position == run and size > align:
            size += -size % align
            if size % (16 * align) == 0 and align > 1:
                size += align  # rows a power of two apart would share cache sets
        dense[i] = (*axes[i][:tensor], size, *axes[i][tensor + 1 :])
        size *= axes[i][0]
    return dense, size
