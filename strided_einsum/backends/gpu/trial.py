"""Compares kernels with torch, on an architecture where the test suite has not run.

A runner that has a kernel without a verdict runs once on random inputs of its own shapes, through
the same launches and graph replay as its calls. Verdicts are empty files in the kernel cache.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
import triton
from strided_einsum_kernels.cpu.store import cache_folder
from strided_einsum_kernels.gpu.build import source_key

from ...ir.binding import Binding
from ...ir.dtypes import HALVES
from ...model.gpu.hardware import find_gpu
from ..array import Interpreter
from .errors import KernelError, describe
from .streams import streams

_WRONG = "a kernel's result differs from torch's on this untried card"
#: By device, the variants whose verdict this process has seen.
_PASSED = defaultdict[str, set[Any]](set)


def trial(runner: Any, reference: Interpreter, binding: Binding, beta: Any) -> bool:
    """Whether the kernels of `runner` have passed. Raises `KernelError` if they have failed.

    There is no verdict during a capture, without memory for it, or if torch's result overflows.
    """
    variants, known = runner.variants(beta is not None), _PASSED[reference.target.device]
    if variants <= known:
        return True
    device, kernels = torch.device(reference.target.device), sorted(map(repr, variants))
    passed = [_verdict(device, kernel, "right") for kernel in kernels]
    if (failed := _verdict(device, "".join(kernels), "wrong")).exists():
        raise KernelError(_WRONG)
    if all([path.exists() for path in passed]):
        known |= variants
        return True
    if streams(device).is_capturing():
        return False
    try:
        agrees = _agrees(runner, reference, binding, beta)
    except torch.OutOfMemoryError:
        agrees = None
    except TypeError as error:  # this Triton's launcher takes other arguments
        raise KernelError(f"a kernel cannot be launched ({describe(error)})") from error
    with suppress(OSError):
        failed.parent.mkdir(parents=True, exist_ok=True)
        for path in () if agrees is None else passed if agrees else [failed]:
            path.touch()
    if agrees is False:
        raise KernelError(_WRONG)
    if agrees:
        known |= variants
    return True


def _verdict(device: torch.device, kernels: str, word: str) -> Path:
    card = device.type if device.type == "cpu" else find_gpu(str(device)).arch
    key = sha256(f"{card} {triton.__version__} {source_key()} {kernels}".encode()).hexdigest()
    return cache_folder() / "verdicts" / f"{key[:32]}.{word}"


def _agrees(runner: Any, reference: Interpreter, binding: Binding, beta: Any) -> bool | None:
    graph, sizes, device = reference.graph, binding.sizes, reference.target.device
    generator = torch.Generator(device).manual_seed(0)

    def drawn(labels: Sequence[int], strides: Sequence[int], name: str) -> torch.Tensor:
        shape, dtype = [sizes[c] for c in labels], getattr(torch, name)
        reach = 1 + sum([(n - 1) * stride for n, stride in zip(shape, strides)])
        if dtype.is_floating_point or dtype.is_complex:  # so that long chains stay in range
            flat = (
                torch.randn(reach, generator=generator, dtype=dtype, device=device) * reach**-0.25
            )
        else:
            flat = torch.randint(2, (reach,), generator=generator, device=device).to(dtype)
        return flat.as_strided(shape, strides)

    def outputs() -> list[torch.Tensor]:
        generator.manual_seed(1)
        layouts = zip(graph.outputs, runner.output_strides)
        return [drawn(graph.labels_of(x.value), strides, x.dtype) for x, strides in layouts]

    inputs = [drawn(x.labels, own, x.dtype) for x, own in zip(graph.inputs, binding.input_strides)]
    got = runner(inputs, outputs(), beta)
    if graph.dtype.startswith(("bool", "int", "uint")):  # which torch's GPU matmul lacks
        reference = Interpreter(graph, reference.target._replace(device="cpu"))
        inputs, got = [x.cpu() for x in inputs], [x.cpu() for x in got]
        return all(
            map(torch.equal, got, reference.bind(binding)(inputs, [x.cpu() for x in outputs()]))
        )
    tolerance = 0.1 if graph.dtype in HALVES else 0.02
    for ours, theirs in zip(got, reference.bind(binding)(inputs, outputs(), beta)):
        if not 0 < (scale := float(theirs.abs().max())) < float("inf"):
            return None
        if not float((ours - theirs).abs().max()) <= tolerance * scale:
            return False
    return True
