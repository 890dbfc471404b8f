"""Compiles kernel variants, several at a time, and launches them on raw addresses."""

from __future__ import annotations

import contextvars
import os
import threading
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import triton
from strided_einsum_kernels.gpu import gemm, loops, plan
from triton.compiler import ASTSource

from .schedule import Variant

#: `launcher(programs, stream, *arguments)`, with pointers as integers.
Launcher = Callable[..., None]

#: How many 64-bit words one launch of `WRITE_WORDS` carries.
WORDS = 32
WRITE_WORDS = "write_words"

_KERNELS = {"gemm": gemm.gemm, "direct": loops.direct, "reduce": loops.reduce}
_OPTIONS = {"enable_fp_fusion": True, "sanitize_overflow": False}
_HASHING = threading.Lock()
_LAUNCHERS: dict[tuple[Variant | str, torch.device], Launcher] = {}


def compile_variant(variant: Variant | str, target: Any) -> Any:
    """Triton's compiled kernel for `target`, which need not be a card of this machine."""
    _settle_cache_keys()
    if isinstance(variant, str):
        signature = {"target": "*i64", "words": ("i64",) * WORDS, "COUNT": "constexpr"}
        source = ASTSource(plan.write_words, signature, {"COUNT": WORDS})
        return triton.compile(source, target=target, options={"num_warps": 1, **_OPTIONS})
    spec = variant.spec
    attributes: dict[tuple[int, ...], list[list[Any]]] = {}
    if spec.indirect:
        pointers = ["*i64"]
    else:
        pointers = [f"*{_short_name(x.element.stored)}" for x in spec.tensors]
        for i, tensor in enumerate(spec.tensors):
            attributes[3, i] = [["tt.divisibility", 16]] if tensor.vector > 1 else []
            if variant.small and variant.small[i]:
                attributes[3, i].append(["tt.pointer_range", 32])
    signature = {
        "plan": f"*{_short_name(spec.index)}",
        "start": "i32",
        "mapped": "i32",
        "buffers": tuple(pointers),
        "S": "constexpr",
    }
    options = {**dict(variant.options), **_OPTIONS}
    if spec.overlapped:
        options["launch_pdl"] = True
    source = ASTSource(_KERNELS[variant.kernel], signature, {"S": spec}, attributes)
    return triton.compile(source, target=target, options=options)


def _settle_cache_keys() -> None:
    """Hash the kernels in one order, whichever thread comes first.

    A kernel's key in Triton 3.6 depends on which of its callees were hashed before it, so another
    order would miss the disk cache.
    """
    with _HASHING:
        for kernel in (*_KERNELS.values(), plan.write_words):
            _ = kernel.cache_key


def _short_name(dtype: Any) -> str:
    return str(dtype.name).replace("int", "i")


def launchers(variants: Iterable[Variant | str], device: torch.device) -> dict[Any, Launcher]:
    """A launcher for each variant on `device`, which must be current."""
    wanted = dict.fromkeys(variants)
    missing = [variant for variant in wanted if (variant, device) not in _LAUNCHERS]
    if device.type == "cpu":
        _LAUNCHERS.update({(variant, device): _interpreted(variant) for variant in missing})
    elif missing:
        build = partial(compile_variant, target=triton.runtime.driver.active.get_current_target())
        # Triton's front end saves and restores the warning filters, which threads would mix up.
        with warnings.catch_warnings(), ThreadPoolExecutor(os.cpu_count()) as pool:
            for variant, kernel in zip(missing, pool.map(build, missing)):
                _LAUNCHERS[variant, device] = _loaded(variant, kernel, device)
    return {variant: _LAUNCHERS[variant, device] for variant in wanted}


def _loaded(variant: Variant | str, kernel: Any, device: torch.device) -> Launcher:
    # The call that `kernel[grid]` makes, without its look-ups of the device, stream and hooks.
    run, metadata = kernel.run, kernel.packed_metadata

    def launch(programs: int, stream: int, *arguments: Any) -> None:
        run(programs, 1, 1, stream, kernel.function, metadata, None, None, None, *arguments, None)

    if isinstance(variant, str) or not any(x.described for x in variant.spec.tensors):
        return launch
    # Descriptors need scratch memory. Our allocator lives in a context of its own, so that the
    # caller's stays in place.
    context = contextvars.Context()
    context.run(
        triton.set_allocator, lambda size, *_: torch.empty(size, dtype=torch.int8, device=device)
    )
    return lambda *arguments: context.copy().run(launch, *arguments)


def _interpreted(variant: Variant | str) -> Launcher:
    """A launcher for CPU tensors, which needs `TRITON_INTERPRET=1`."""
    if isinstance(variant, str):
        return lambda programs, _, *arguments: plan.write_words[(programs,)](*arguments, WORDS)
    kernel = _KERNELS[variant.kernel]
    return lambda programs, _, *arguments: kernel[(programs,)](*arguments, variant.spec)
