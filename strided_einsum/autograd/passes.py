"""Runs the compiled forward and backward passes of a planned call, on bare tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import execute
from ..calls import Call
from ..job import ITEM_BYTES, Job, Runner
from ..libraries import library
from ..model.machine import free_bytes
from ..planning.axes import c_strides
from ..planning.lowering import label_strides
from ..planning.slices import windows
from ..program import Program
from .adjoint import backward_program, choose_tape, forward_program
from .memory import held_elements, sliced_further
from .stepwise import window_of

_TORCH = library("torch")
#: Tensors under this size may share one allocation.
_SHARED_BYTES = 1 << 14
#: Without a limit, the passes may fill this share of free memory, which small ones do not ask for.
_USABLE, _SURELY_FREE_BYTES = 0.9, 64 << 20

Strides = tuple[int, ...]


class _Allocator:
    """Makes new tensors of fixed shapes and dense strides, of which small ones share memory."""

    def __init__(
        self, layouts: Sequence[tuple[Sequence[int], Strides]], job: Job, share: bool
    ) -> None:
        self._dtype, self._device = _TORCH.as_dtype(job.dtype), job.device
        self._layouts: list[tuple[Sequence[int], Strides, int | None]] = []
        self._shared = 0
        item = ITEM_BYTES[job.dtype]
        for shape, strides in layouts:
            size = math.prod(shape)
            shares = share and len(layouts) > 4 and size * item < _SHARED_BYTES
            self._layouts.append((shape, strides, self._shared if shares else None))
            self._shared += shares * (size + -size % (64 // item))

    def __call__(self) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors, and the allocations that hold them."""
        dtype, device = self._dtype, self._device
        blocks = [_TORCH.empty((self._shared,), (1,), dtype, device)] if self._shared else []
        tensors = []
        for shape, strides, offset in self._layouts:
            if offset is None:
                blocks.append(_TORCH.empty(shape, strides, dtype, device))
                tensors.append(blocks[-1])
            else:
                tensors.append(blocks[0].as_strided(shape, strides, offset))
        return tensors, blocks


class _Sweep(NamedTuple):
    """A compiled backward program; see `adjoint.Backward`."""

    runner: Runner
    values: list[int]
    gradients: list[int]


class Passes:
    """The two passes of `call` for the operands `wanted`. Threads may share it.

    The forward pass keeps a tape of intermediates, unless the tree is sliced or the tape would
    break the memory limit. The backward pass then recomputes them, slice by slice. With `alone`
    it needs no forward pass, and its gradients share no memory, as a custom operator's must not.
    """

    def __init__(
        self, call: Call, operands: Sequence[Tensor], wanted: tuple[int, ...], alone: bool = False
    ) -> None:
        signature = call.signature
        options, strides = signature.options, tuple([x.stride() for x in operands])
        self._job = job = Job(
            call.tree,
            _TORCH.dtype_name(call.work_dtype),
            strides,
            call.result_strides,
            library="torch",
            device=signature.device,
            threads=call.threads,
            engine="compiled",
            gemm=options.gemm,
        )
        self.wanted = wanted
        self._backend = execute.load_backend(execute.backend_name(job.device, job.dtype, "auto"))
        self._layouts = [(x.shape, torch.empty_like(x, device="meta").stride()) for x in operands]
        self._diagonal = {i for i, t in enumerate(job.tree.network.inputs) if len(set(t)) < len(t)}
        self._program = lru_cache(None)(self._lower)
        self._sweep = lru_cache(64)(self._compile_sweep)
        share = call.work_dtype.is_complex and not alone  # to be conjugated in one call
        self._allocator = lru_cache(8)(
            lambda asked: _Allocator([self._layouts[i] for i in asked], job, share)
        )

        self.tree, self._tape = call.tree, list[int]()
        if not alone and not self.tree.blocks:
            self._tape = choose_tape(self._program(()), wanted)
        if options.path.max_bytes is not None:
            # The forward pass was sliced for its own peak, which may be no help here.
            self.tree = replace(self.tree, blocks=())
            self._fit(options.path.max_bytes)
        elif (free := self._free_bytes()) < math.inf:
            self._fit(free)
        assert call.runner is not None
        self._forward: Callable[[Sequence[Tensor]], Tensor] = call.runner
        self.predicted_seconds = call.runner.predicted_seconds
        if self._tape:
            program = self._program(())
            self._forward = self._backend.compile_program(forward_program(program, self._tape), job)
            self._new_tape = _Allocator(
                [((program.intermediates[b],), (1,)) for b in self._tape], job, True
            )

    @staticmethod
    def exist_for(call: Call, engine: str) -> bool:
        """Whether kernels exist for the device and dtype of `call`, and `engine` allows them."""
        dtype = _TORCH.dtype_name(call.work_dtype)
        return execute.backend_name(call.signature.device, dtype, engine) != "array"

    def forward(self, operands: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The result and the tape."""
        if self._job.tree.blocks:  # slices may run in other threads, where grad mode is on
            operands = [x.detach() for x in operands]
        tape = self._new_tape()[0] if self._tape else []
        return self._forward([*operands, *tape]).detach(), tape

    def backward(
        self,
        operands: Sequence[Tensor | None],
        tape: Sequence[Tensor],
        cotangent: Tensor,
        asked: tuple[int, ...],
    ) -> dict[int, Tensor]:
        """The gradients of the operands `asked`, some of `wanted`. A sole one may be None."""
        tensors, blocks = self._allocator(asked)()
        gradients = dict(zip(asked, tensors))
        if self.tree.blocks or not self._diagonal.isdisjoint(asked):
            for block in blocks:
                block.zero_()
        # torch's convention, `cotangent * conj(others)`, with two conjugations in place of many.
        conjugate = cotangent.is_complex()
        cotangent = (cotangent.conj() if conjugate else cotangent).resolve_conj().resolve_neg()
        values: dict[int, Any] = {**dict(enumerate(operands)), **dict(zip(self._tape, tape))}
        if self.tree.blocks:
            self._run_slices(values, cotangent, gradients)
        else:
            _run(self._sweep((), asked, cotangent.stride()), values, cotangent, gradients)
        if conjugate:
            for block in blocks:
                block.conj_physical_()
        return gradients

    def _run_slices(
        self, operands: dict[int, Any], cotangent: Tensor, gradients: dict[int, Tensor]
    ) -> None:
        network, asked, sliced = self.tree.network, tuple(gradients), self.tree.sliced
        cut = [(i, term) for i, term in enumerate(network.inputs) if not sliced.isdisjoint(term)]
        values, targets = dict(operands), dict(gradients)
        for window in windows(self.tree):
            for i, term in cut:
                if operands[i] is not None:
                    values[i] = window_of(operands[i], term, window)
                if i in gradients:
                    targets[i] = window_of(gradients[i], term, window)
            extents = tuple([(c, window[c].stop - window[c].start) for c, _ in self.tree.blocks])
            sweep = self._sweep(extents, asked, cotangent.stride())
            _run(sweep, values, window_of(cotangent, network.output, window), targets)

    def _lower(self, extents: tuple[tuple[int, int], ...]) -> Program:
        """The plain program of a slice with these extents."""
        job = replace(self._job, tree=self._job.tree.one_slice(extents))
        return self._backend.lower_job(replace(job, result_strides=None) if extents else job)

    def _compile_sweep(
        self, extents: tuple[tuple[int, int], ...], asked: tuple[int, ...], cotangent: Strides
    ) -> _Sweep:
        program, network = self._program(extents), self.tree.network
        backward = backward_program(
            program,
            self._tape,
            label_strides(network.output, cotangent, program.sizes),
            {
                i: label_strides(network.inputs[i], self._layouts[i][1], program.sizes)
                for i in asked
            },
            accumulate=bool(extents),
        )
        runner = self._backend.compile_program(backward.program, self._job)
        return _Sweep(runner, backward.values, backward.gradients)

    def _fit(self, limit_bytes: float) -> None:
        """Slice until the backward pass needs no more than this, or little but fixed scratch."""
        job, item = self._job, ITEM_BYTES[self._job.dtype]
        cotangent = job.result_strides or c_strides(job.tree.network.result_shape)
        room = limit_bytes / item
        while held := held_elements(self.tree):
            if held <= room:
                program = self._program(self.tree.blocks)
                tape = sum([program.intermediates[b] for b in self._tape]) * item
                sweep = self._sweep(self.tree.blocks, self.wanted, cotangent)
                needed = tape + sweep.runner.workspace_bytes
                if needed <= limit_bytes or held * item < limit_bytes / 8:
                    return
                room = held * min(0.9, limit_bytes / needed)
            tighter = sliced_further(self.tree, room)
            if tighter is self.tree:
                return
            self.tree, self._tape = tighter, []
            self._sweep.cache_clear()

    def _free_bytes(self) -> float:
        """The memory that the device can spare beside the gradients."""
        item = ITEM_BYTES[self._job.dtype]
        if held_elements(self.tree) * item < _SURELY_FREE_BYTES:
            return math.inf
        gradients = item * sum([math.prod(self._layouts[i][0]) for i in self.wanted])
        free = _USABLE * ((free_bytes(self._job.device) or math.inf) - gradients)
        return max(free, _SURELY_FREE_BYTES)


def _run(
    sweep: _Sweep, values: dict[int, Tensor], cotangent: Tensor, gradients: dict[int, Tensor]
) -> None:
    buffers = [*map(values.__getitem__, sweep.values), cotangent]
    buffers += map(gradients.__getitem__, sweep.gradients)
    sweep.runner(buffers[:-1], buffers[-1])
