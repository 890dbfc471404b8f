"""Compiles kernel variants for a target, which need not be a card of this machine.

Most of a compile is Triton's Python front end, which threads cannot share. So many variants are
compiled by worker processes, which run this module and leave their work in Triton's disk cache.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import triton
from triton.compiler import ASTSource

from . import gemm, general, loops, plan, stem, words
from .specs import ELEMENTS, Spec, Variant

KERNELS = {
    "gemm": gemm.gemm,
    "direct": loops.direct,
    "reduce": loops.reduce,
    "general": general.general,
    "stem": stem.stem,
}

#: The variant that stands for `plan.write_words`, and how many 64-bit words one launch carries.
WRITE_WORDS = Variant(
    "write_words", Spec(tensors=(), source=ELEMENTS["int64"]), (("num_warps", 1),)
)
WORDS = 32

#: A worker takes as long to start as threads take for about this many variants.
_WORTH_WORKERS = 8

_HASHING = threading.Lock()
_Result = TypeVar("_Result")


class _NotCachedError(Exception):
    pass


class _CachedSource(ASTSource):
    """A source that Triton can look up in its disk cache, but not compile."""

    def make_ir(self, *arguments: Any) -> Any:
        raise _NotCachedError


def compile_all(variants: Sequence[Variant], target: Any, cores: int) -> list[Any]:
    """Triton's compiled kernel for each variant, using up to `cores` at once."""
    found = {variant: _cached(variant, target) for variant in variants}
    missing = [variant for variant, kernel in found.items() if kernel is None]
    if len(missing) > _WORTH_WORKERS and (workers := min(cores, len(missing) // 2)) > 1:
        _compile_in_workers(target, [missing[i::workers] for i in range(workers)])
    # Triton's front end saves and restores the warning filters, which threads would mix up.
    with warnings.catch_warnings():
        kernels = in_threads(partial(compile_variant, target=target), missing, cores)
    found.update(zip(missing, kernels))
    return [found[variant] for variant in variants]


def in_threads(
    function: Callable[[Any], _Result], items: Sequence[Any], threads: int
) -> list[_Result]:
    """`map` in new threads. Unlike an executor, it works after the main thread has returned."""
    left, results, errors = list(enumerate(items)), {}, []

    def work() -> None:
        while True:
            try:
                position, item = left.pop()
            except IndexError:
                return
            try:
                results[position] = function(item)
            except Exception as error:
                errors.append(error)

    crew = [threading.Thread(target=work) for _ in items[:threads]]
    try:
        for act in (threading.Thread.start, threading.Thread.join):
            list(map(act, crew))
    finally:
        left.clear()  # after Ctrl-C, no further item is begun
    if errors:
        raise errors[0]
    return [results[position] for position in range(len(items))]


def compile_variant(variant: Variant, target: Any, source: Any = ASTSource) -> Any:
    """Triton's compiled kernel."""
    source_key()
    options = {**dict(variant.options), "enable_fp_fusion": True, "sanitize_overflow": False}
    if variant.spec.overlapped:
        options["launch_pdl"] = True
    if target.backend == "xpu":  # the default of 32 would leave each lane half the registers
        options["warp_size"] = 16
    return triton.compile(source(*_specialized(variant)), target=target, options=options)


def _specialized(variant: Variant) -> tuple[Any, ...]:
    """A variant's function, signature, constants and facts about its arguments."""
    if variant == WRITE_WORDS:
        types = {"target": "*i64", "words": ("i64",) * WORDS, "COUNT": "constexpr"}
        return plan.write_words, types, {"COUNT": WORDS}
    spec = variant.spec
    attributes: dict[tuple[int, ...], list[list[Any]]] = {}
    if spec.indirect:
        pointers = ["*i64"]
    else:
        pointers = [_pointer_to(x.element.stored) for x in spec.tensors]
        for i, tensor in enumerate(spec.tensors):
            attributes[3, i] = [["tt.divisibility", 16]] if tensor.vector > 1 else []
            if variant.small and variant.small[i]:
                attributes[3, i].append(["tt.pointer_range", 32])
    buffers = (*pointers, *["i64"] * (2 * spec.scaled))
    signature = {
        "plan": _pointer_to(spec.index),
        "start": "i32",
        "mapped": "i32",
        "buffers": buffers,
    }
    if variant.kernel == "general":
        signature, attributes = {"buffers": buffers, "words": ("i32",) * words.WORDS}, {}
    return KERNELS[variant.kernel], {**signature, "S": "constexpr"}, {"S": spec}, attributes


def _pointer_to(dtype: Any) -> str:
    return "*" + str(dtype.name).replace("int", "i")


def source_key() -> str:
    """A hash of the kernels, taken in one order, whichever thread comes first.

    A kernel's key in Triton 3.6 depends on which of its callees were hashed before it, so another
    order would miss the disk cache.
    """
    with _HASHING:
        return "".join([getattr(x, "cache_key", "") for x in (*KERNELS.values(), plan.write_words)])


def _cached(variant: Variant, target: Any) -> Any:
    try:
        return compile_variant(variant, target, _CachedSource)
    except _NotCachedError:
        return None


def _compile_in_workers(target: Any, shares: Sequence[Sequence[Variant]]) -> None:
    """A worker's errors are not reported: the caller meets them when it compiles what is left."""
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.startswith("python"):
        return  # this would start the application that embeds Python
    start = partial(
        subprocess.Popen,
        [sys.executable, "-P", "-m", __name__],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        workers = []
        for share in shares:
            file = stack.enter_context(tempfile.TemporaryFile())
            pickle.dump((target, share), file)
            file.seek(0)
            workers.append(stack.enter_context(start(stdin=file)))
            stack.callback(workers[-1].kill)
        for worker in workers:
            worker.wait()


def _work() -> None:
    target, variants = pickle.load(sys.stdin.buffer)
    for variant in variants:
        compile_variant(variant, target)


if __name__ == "__main__":
    _work()
