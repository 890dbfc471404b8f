"""Loads compiled kernel variants onto a device, and launches them on raw addresses."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import triton
from strided_einsum_kernels.cpu.platform import usable_cores
from strided_einsum_kernels.gpu import plan
from strided_einsum_kernels.gpu.build import KERNELS, WORDS, WRITE_WORDS, compile_all
from strided_einsum_kernels.gpu.specs import Variant

from ...model.gpu.stem import STEM_BLOCKS
from .errors import KernelError, describe

#: More compilers than this gain little, and each takes memory.
_MOST_CORES = 16
#: A few spilled words cost less than the next best tile does.
_MOST_SPILLS = 256


class Binary(NamedTuple):
    """A kernel on a device. The last three fields are what a graph's node needs."""

    #: `launch(programs, stream, *arguments)`, with pointers as integers.
    launch: Callable[..., None]
    function: int = 0
    threads: int = 0
    shared_bytes: int = 0


_LOADED: dict[tuple[Variant, torch.device], Binary] = {}


def binaries(variants: Iterable[Variant], device: torch.device) -> dict[Variant, Binary]:
    """The binary of each variant on `device`, which must be current."""
    wanted = dict.fromkeys(variants)
    missing = [variant for variant in wanted if (variant, device) not in _LOADED]
    if device.type == "cpu":
        _LOADED.update({(variant, device): _interpreted(variant) for variant in missing})
    elif missing:
        try:
            target = triton.runtime.driver.active.get_current_target()
            kernels = compile_all(missing, target, min(_MOST_CORES, usable_cores()))
        except Exception as error:
            raise KernelError(f"Triton cannot compile a kernel ({describe(error)})") from error
        for variant, kernel in zip(missing, kernels):
            # Of two threads that race here, both take the first binary: graphs rely on its life.
            _LOADED.setdefault((variant, device), _fitted(variant, kernel, device))
    return {variant: _LOADED[variant, device] for variant in wanted}


def _fitted(variant: Variant, kernel: Any, device: torch.device) -> Binary:
    """The binary, unless it overflows shared memory, or is a GEMM that spills badly."""
    spec: Any = variant.spec
    blocks = None
    if variant.kernel == "gemm":
        blocks = spec.block_m, spec.block_n + spec.extra_n, spec.block_k
    elif variant.kernel == "stem":
        blocks = STEM_BLOCKS
    try:
        binary = _loaded(variant, kernel, device)
    except Exception as error:
        raise KernelError(f"a kernel cannot be loaded ({describe(error)})", blocks) from error
    if blocks and kernel.n_spills > _MOST_SPILLS:
        raise KernelError(f"a GEMM spills {kernel.n_spills} registers", blocks)
    return binary


def _loaded(variant: Variant, kernel: Any, device: torch.device) -> Binary:
    # The call that `kernel[grid]` makes, without its look-ups of the device, stream and hooks.
    run, packed, metadata = kernel.run, kernel.packed_metadata, kernel.metadata

    def launch(programs: int, stream: int, *arguments: Any) -> None:
        run(programs, 1, 1, stream, kernel.function, packed, None, None, None, *arguments, None)

    if variant == WRITE_WORDS and device.type == "xpu":
        return Binary(_with_signed_words(launch))
    if any(tensor.described for tensor in variant.spec.tensors):
        return Binary(_with_scratch(launch, device))
    threads = metadata.num_warps * metadata.target.warp_size
    return Binary(launch, kernel.function, threads, metadata.shared)


def _with_signed_words(launch: Callable[..., None]) -> Callable[..., None]:
    """Intel's addresses have bit 63 set, and the launcher takes words as signed."""

    def write(programs: int, stream: int, table: int, words: Iterable[int]) -> None:
        launch(programs, stream, table, tuple([x - 2**64 if x >= 2**63 else x for x in words]))

    return write


def _with_scratch(launch: Callable[..., None], device: torch.device) -> Callable[..., None]:
    """Descriptors need scratch memory. Our allocator has its own context, to spare the caller's."""
    context = contextvars.Context()
    context.run(
        triton.set_allocator, lambda size, *_: torch.empty(size, dtype=torch.int8, device=device)
    )
    return lambda *arguments: context.copy().run(launch, *arguments)


def _interpreted(variant: Variant) -> Binary:
    """A stand-in for CPU tensors, which needs `TRITON_INTERPRET=1`."""
    kernel, constant = (
        (plan.write_words, WORDS)
        if variant == WRITE_WORDS
        else (KERNELS[variant.kernel], variant.spec)
    )
    return Binary(lambda programs, _, *arguments: kernel[(programs,)](*arguments, constant))
