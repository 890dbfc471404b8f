"""The runner of a GPU program: plans it, and picks the schedule that suits each call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

import torch

from ...ir.axes import extent, fuse
from ...ir.binding import StepReport
from ...ir.dtypes import ITEM_BYTES
from ...ir.program import Program
from ...model.gpu.gemm import split_bytes
from .groups import BATCH, K, M, N
from .loaded import Loaded
from .schedule import Schedule, schedule
from .stems import plan_steps
from .steps import fuse_products
from .streams import streams
from .tasks import Setting

#: With more steps than this, the small ones use general kernels and the launches form a graph.
_FEW_STEPS = 3

_address = torch.Tensor.data_ptr


def addresses_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    addresses = list(map(_address, tensors))
    if 0 in addresses:  # a kernel that read it would take the whole context down
        raise RuntimeError(f"tensor {addresses.index(0)} has no memory: its storage was freed")
    return addresses


class GpuRunner:
    """A program on one GPU. Kernels are compiled at the first call, and no memory is kept between.

    With `lends`, early intermediates may lie in the last output.
    """

    def __init__(
        self,
        program: Program,
        setting: Setting,
        device: torch.device,
        outputs: Sequence[tuple[tuple[int, ...], tuple[int, ...], str]],
        lends: bool,
    ) -> None:
        self._setting, self._device, self._streams = setting, device, streams(device)
        self._program, self._steps = program, fuse_products(program, setting.gemm == "auto")
        self._outputs = [(shape, strides, getattr(torch, x)) for shape, strides, x in outputs]
        self.output_strides = [strides for _, strides, _ in outputs]
        last = fuse(zip(*outputs[-1][:2]), 1)
        lends = lends and outputs[-1][2] == setting.dtype and len(last) == 1 and last[0][1] == 1
        self._lent_bytes = lends * extent(last) * ITEM_BYTES[setting.dtype]
        self._may_round = setting.dtype in ("float32", "complex64")
        self._schedules: dict[tuple[bool, ...], Schedule] = {}
        self._loaded: dict[tuple[bool, ...], Loaded] = {}
        self._reports: list[StepReport] = []
        usual = self.schedule(tf32=self._tf32())
        self.workspace_bytes, self.table_bytes = usual.arena_bytes, usual.plan.nbytes
        splits = [x.tasks[0].groups for x in usual.launches if x.variant.kernel == "split"]
        sides = [[extent(groups[role]) for role in (BATCH, M, N, K)] for groups in splits]
        self.workspace_bytes += max(
            [split_bytes(b, m, n, k, setting.dtype) for b, m, n, k in sides], default=0
        )
        self.predicted_seconds = sum([report.predicted_seconds for report in self._reports])

    def report(self) -> list[StepReport]:
        return self._reports

    def schedule(
        self, aligned: bool = True, lends: bool = True, tf32: bool = False, scaled: bool = False
    ) -> Schedule:
        """The launches for a call: whether all its buffers, and the result, are 16-byte aligned."""
        if (key := (aligned, lends, tf32, scaled)) not in self._schedules:
            program, item = self._program, ITEM_BYTES[self._setting.dtype]
            setting = replace(
                self._setting,
                aligned=aligned,
                tf32=tf32,
                many_steps=len(self._steps) > _FEW_STEPS,
                scaled=scaled,
                buffer_bytes={b: size * item for b, size in program.intermediates.items()},
            )
            planned = plan_steps(setting, self._steps, program.sizes)
            self._reports = self._reports or [
                replace(report, value=step.value) for step, (_, report) in zip(self._steps, planned)
            ]
            tasks = [task for tasks, _ in planned for task in tasks]
            lent_bytes = self._lent_bytes if lends else 0
            self._schedules[key] = schedule(setting, tasks, program.operands, lent_bytes)
        return self._schedules[key]

    def variants(self, scaled: bool) -> set[Any]:
        return {x.variant for x in self.schedule(tf32=self._tf32(), scaled=scaled).launches}

    def _tf32(self) -> bool:
        return self._may_round and self._streams.allows_tf32()

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Any = None, beta: Any = None
    ) -> Sequence[torch.Tensor]:
        streams = self._streams
        if not (streams.is_only or streams.is_current()):
            with streams.made_current():
                return self(inputs, outputs, beta)
        if outputs is None:
            outputs = [streams.empty(*output) for output in self._outputs]
        tensors = [*inputs, *outputs]
        addresses = addresses_of(tensors)
        tf32 = self._may_round and streams.allows_tf32()
        key = not reduce(or_, addresses) & 15, not addresses[-1] & 15, tf32, beta is not None
        loaded = self._loaded.get(key)
        if loaded is None:
            loaded = self._loaded.setdefault(key, Loaded(self.schedule(*key), self._device))
        loaded.run(tensors, addresses, beta)
        return outputs
