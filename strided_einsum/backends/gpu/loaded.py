"""Launches a schedule's kernels, or replays them as a graph.

A graph's kernels find every buffer through a table of addresses on the device. So one graph serves
wherever the operands, the result and the arena lie, and only the table changes between calls.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...planning.axes import extent
from .binaries import WORDS, WRITE_WORDS, launchers
from .groups import BATCH, K, M, N
from .schedule import Launch, Schedule
from .streams import streams

#: Plans that a caller's graph reads. It may be replayed at any time, so they are never freed.
_CAPTURED: set[Any] = set()


#: One launch outside a graph, given the tensors, their addresses and the stream.
_Call = Callable[[list[torch.Tensor], list[int], int], None]


class Loaded:
    """A schedule whose plan and kernels are on the device."""

    def __init__(self, schedule: Schedule, device: torch.device, capturing: bool) -> None:
        self._device, self._streams = device, streams(device)
        self._schedule, self._arena_bytes = schedule, schedule.arena_bytes
        launches = schedule.launches
        self._indirect = any(launch.variant.spec.indirect for launch in launches)
        variants: list[Any] = [x.variant for x in launches if x.variant.kernel != "vendor"]
        self._launchers = launchers(
            variants + [WRITE_WORDS] * (self._indirect or capturing), device
        )
        if capturing:  # which allows no copy from the host
            words = schedule.plan.view(np.int64).tolist()
            self._plan = self._new_table(len(words))
            self._write(self._plan.data_ptr(), words, [], self._streams.current(), settle=True)
        else:
            self._plan = torch.from_numpy(schedule.plan).to(device)
        self._parts: list[list[Any]] = [
            list(group) if indirect else [self._direct(launch) for launch in group]
            for indirect, group in itertools.groupby(launches, lambda x: x.variant.spec.indirect)
        ]
        self._sessions: dict[int, _Session] = {}

    def run(self, tensors: list[torch.Tensor], addresses: list[int], capturing: bool) -> None:
        stream = self._streams.current()
        if self._arena_bytes:
            tensors.append(torch.empty(self._arena_bytes, dtype=torch.uint8, device=self._device))
            addresses.append(tensors[-1].data_ptr())
        session = None if capturing else self._sessions.get(stream)
        if session is None:
            session = _Session(self._new_table(len(addresses)) if self._indirect else None)
            if capturing:
                _CAPTURED.add(self._plan)
            else:
                self._streams.keep_until_done(self._plan)
                session = self._sessions.setdefault(stream, session)
        if not self._indirect:
            for call in self._parts[0]:
                call(tensors, addresses, stream)
            return
        # Threads that share a stream share its table, so nothing may come between these steps.
        with session.lock:
            graphs = self._streams.has_graphs and not capturing
            if addresses != session.addresses:
                known, session.addresses = session.addresses, []
                self._write(session.table.data_ptr(), addresses, known, stream, settle=not graphs)
                session.addresses = addresses
            for i, part in enumerate(self._parts):
                if not isinstance(part[0], Launch):
                    for call in part:
                        call(tensors, addresses, stream)
                elif not graphs:
                    self._launch_all(part, session.table, stream)
                else:
                    if i not in session.graphs:
                        session.graphs[i] = self._streams.capture(
                            self._launch_all, part, session.table
                        )
                    session.graphs[i].replay()

    def _launch_all(self, launches: Sequence[Launch], table: torch.Tensor, stream: int) -> None:
        plan, buffers = self._plan.data_ptr(), (table.data_ptr(),)
        for x in launches:
            self._launchers[x.variant](x.programs, stream, plan, x.start, int(x.mapped), buffers)

    def _new_table(self, words: int) -> torch.Tensor:
        return torch.empty(words + -words % WORDS, dtype=torch.int64, device=self._device)

    def _write(
        self, table: int, words: list[int], known: list[int], stream: int, settle: bool
    ) -> None:
        """Bring a table on the device from `known` to `words`, in stream order.

        A kernel may read its plan and addresses before the one ahead of it has ended. With
        `settle` the last write is repeated, so that the one ahead changes nothing.
        """
        write = self._launchers[WRITE_WORDS]
        starts = [
            i for i in range(0, len(words), WORDS) if words[i : i + WORDS] != known[i : i + WORDS]
        ]
        for i in starts + starts[-1:] * settle:
            part = words[i : i + WORDS]
            write(1, stream, table + 8 * i, (*part, *[0] * (WORDS - len(part))))

    def _direct(self, launch: Launch) -> _Call:
        if launch.variant.kernel == "vendor":
            return _vendor_call(
                launch, getattr(torch, self._schedule.dtype), self._schedule.arena_slot
            )
        run, plan = self._launchers[launch.variant], self._plan.data_ptr()
        programs, start, places = launch.programs, launch.start, launch.places

        def call(tensors: list[torch.Tensor], addresses: list[int], stream: int) -> None:
            buffers = tuple([addresses[slot] + offset for slot, offset in places])
            run(programs, stream, plan, start, 0, buffers)

        return call


class _Session:
    """What a schedule keeps for one stream: its table of addresses, and graphs that read it."""

    def __init__(self, table: Any) -> None:
        self.table = table
        self.addresses: list[int] = []
        self.graphs: dict[int, Any] = {}
        self.lock = threading.Lock()

    def __del__(self, capturing: Any = torch.cuda.is_current_stream_capturing) -> None:
        # The garbage collector may run inside a caller's capture, which freeing a graph would end.
        if self.graphs and capturing():
            _CAPTURED.update(self.graphs.values())


def _vendor_call(launch: Launch, dtype: torch.dtype, arena: int) -> _Call:
    """A call of the vendor's GEMM, through torch, on views of the operands and the arena."""
    (task,), places = launch.tasks, launch.places
    batch = [BATCH] if task.groups[BATCH] else []
    views = []
    for i, sides in enumerate(((M, K), (K, N), (M, N))):
        groups = [task.groups[group] for group in (*batch, *sides)]
        strides = [axes[0][i + 1] if axes else 1 for axes in groups]
        views.append(([extent(axes) for axes in groups], strides))
    multiply, add = (torch.bmm, torch.baddbmm) if batch else (torch.mm, torch.addmm)

    def call(tensors: list[torch.Tensor], addresses: list[int], stream: int) -> None:
        bases = [tensors[i][at:].view(dtype) if i == arena else tensors[i] for i, at in places]
        a, b, c = [base.as_strided(shape, steps) for base, (shape, steps) in zip(bases, views)]
        if task.spec.accumulate:
            add(c, a, b, out=c)
        else:
            multiply(a, b, out=c)

    return call
