"""Runs an assembled program: one native call, whatever the number of steps."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from operator import methodcaller

from strided_einsum_kernels.cpu.entry import entry_point
from strided_einsum_kernels.cpu.ops import POOL, SCRATCH_BYTES, STATE_WORDS, THREADS
from strided_einsum_kernels.cpu.pool import MAX_THREADS, POOL_OF_WORKERS

from ...job import Array, Job, StepReport
from ...libraries import library
from ...planning.lowering import lower
from ...program import Program
from .. import workspace
from .assembly import OPERANDS, assemble
from .blocks import Machine
from .layout import Layouts

_PAGE_BYTES = 4096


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
        self._op, arena_bytes, self._reports = assemble(machine, program, threads)
        self.predicted_seconds = sum([report.predicted_seconds for report in self._reports])
        self._threads = machine.threads
        self._scratch_at = arena_bytes + -arena_bytes % _PAGE_BYTES
        self._scratch_bytes = (machine.scratch_bytes // _PAGE_BYTES + 1) * _PAGE_BYTES
        self.workspace_bytes = self._scratch_at + self._threads * self._scratch_bytes

        self._library = library(job.library)
        dtype = self._library.as_dtype(job.dtype)
        self._result = network.result_shape, program.result_strides, dtype, job.device
        self._address = id if job.library == "numpy" else methodcaller("data_ptr")
        self._ids = program.operands + 1 if job.library == "numpy" else 0
        self._enter = entry_point()

    def __call__(self, operands: Sequence[Array], out: Array | None = None) -> Array:
        if out is None:
            out = self._library.empty(*self._result)
        memory = workspace.borrow(self.workspace_bytes)
        state = array("q", bytes(8 * STATE_WORDS))
        state[SCRATCH_BYTES] = self._scratch_bytes
        header = (
            0,
            memory.address + self._scratch_at,
            state.buffer_info()[0],
            0,
            0,
            0,
            memory.address,
        )
        frame = array("q", [*header, *map(self._address, operands), self._address(out)])
        if self._threads > 1:
            state[POOL], state[THREADS] = POOL_OF_WORKERS.wake(self._threads), self._threads
        self._enter(self._op.address, frame.buffer_info()[0], OPERANDS, self._ids)
        workspace.give_back(memory)
        return out

    def report(self) -> list[StepReport]:
        return list(self._reports)
