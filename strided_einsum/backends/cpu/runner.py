"""Runs an assembled program: one native call, whatever the number of steps."""

from __future__ import annotations

from collections.abc import Sequence
from mmap import PAGESIZE
from operator import methodcaller

from strided_einsum_kernels.cpu.entry import Entry
from strided_einsum_kernels.cpu.pool import MAX_THREADS

from ...job import Array, Job, StepReport
from ...libraries import library
from ...planning.lowering import lower
from ...program import Program
from .. import workspace
from .assembly import assemble
from .blocks import Machine
from .layout import Layouts


def compile_job(job: Job) -> CpuRunner:
    return CpuRunner(lower_job(job), job)


def lower_job(job: Job) -> Program:
    """The program for `job`, with intermediates laid out for this machine's vectors."""
    return lower(job, Layouts(Machine(job.dtype), job.tree.network.sizes))


class CpuRunner:
    """A `Runner` for `program`. The job supplies the dtype, the threads and the result's shape."""

    def __init__(self, program: Program, job: Job) -> None:
        network = job.tree.network
        machine = Machine(job.dtype)
        threads = min(job.threads, MAX_THREADS)
        op, arena_bytes, self._reports = assemble(machine, program, threads)
        self.predicted_seconds = sum([report.predicted_seconds for report in self._reports])
        self._scratch_at = arena_bytes + -arena_bytes % PAGESIZE
        scratch_bytes = (machine.scratch_bytes // PAGESIZE + 1) * PAGESIZE
        self.workspace_bytes = self._scratch_at + machine.threads * scratch_bytes

        self._library = library(job.library)
        dtype = self._library.as_dtype(job.dtype)
        self._result = network.result_shape, program.result_strides, dtype, job.device
        self._address = id if job.library == "numpy" else methodcaller("data_ptr")
        ids = program.operands + 1 if job.library == "numpy" else 0
        self._entry = Entry(op, machine.threads, scratch_bytes, ids)
        #: What the plan itself takes, which the plan cache counts.
        self.table_bytes = op.size_bytes

    def __call__(self, operands: Sequence[Array], out: Array | None = None) -> Array:
        if out is None:
            out = self._library.empty(*self._result)
        memory = workspace.borrow(self.workspace_bytes)
        addresses = [memory.address, *map(self._address, operands), self._address(out)]
        self._entry.run(memory.address + self._scratch_at, addresses)
        workspace.give_back(memory)
        return out

    def report(self) -> list[StepReport]:
        return list(self._reports)
