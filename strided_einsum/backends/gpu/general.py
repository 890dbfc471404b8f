"""Runs a small graph on the `general` kernel, where planning it well would never be repaid."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from strided_einsum_kernels.gpu.specs import ELEMENTS, Access, GemmSpec, Variant
from strided_einsum_kernels.native import compiled

from ...ir.binding import Binding, StepReport, Target
from ...ir.dtypes import HALVES, ITEM_BYTES
from ...ir.graph import Graph
from ...model.gpu.hardware import Gpu
from ...model.gpu.tiles import GEMM_DTYPES, arithmetic, method
from . import nests
from .binaries import binaries
from .groups import N
from .loaded import beta_bits
from .runner import addresses_of
from .streams import streams

#: The host takes this long for a call anyway, so a quicker kernel would not show.
_SHORT_SECONDS = 25e-6
#: Up to this time a call with a ragged extent comes here too. Such extents seldom come again, and
#: leave the other kernels no wide accesses to gain by.
_RAGGED_SECONDS, _ALIGNED = 2e-3, 8
#: The shares of a card's peaks that the kernel reaches, by `benches.changing`.
_TILED_SHARE, _PLAIN_SHARE, _MEMORY_SHARE = 0.4, 0.02, 0.6


class General:
    """A graph for any extents and strides. `bind` gives None where other kernels suit it better."""

    def __init__(self, graph: Graph, target: Target, gpu: Gpu) -> None:
        self.graph, self.gpu, self.device = graph, gpu, torch.device(target.device)
        self.streams, self._spare_bytes = streams(self.device), target.spare_bytes
        self._plan, self._rates = compiled(nests.plan), _rates(gpu, graph.dtype, graph.semiring)
        tensors: Any = graph.inputs + graph.outputs
        self._stored = dict(enumerate([x.dtype for x in tensors]))
        self._stored[-1] = "float32" if graph.dtype in HALVES else graph.dtype
        self.dtypes = [getattr(torch, x.dtype) for x in graph.outputs]
        self.may_round = graph.dtype in ("float32", "complex64")
        self._launchers: dict[tuple[Any, ...], Any] = {}

    def bind(self, binding: Binding) -> GeneralRunner | None:
        planned = self._plan(self.graph, binding, self._rates)
        if planned[1] > _SHORT_SECONDS + 4e-6 * len(planned[0]):
            is_ragged = any([size > 2 * _ALIGNED and size % _ALIGNED for size in binding.sizes])
            if not is_ragged or planned[1] > _RAGGED_SECONDS:
                return None
        return GeneralRunner(self, *planned) if planned[3] <= self._spare_bytes else None

    def family(self, launch: Any, scaled: bool, tf32: bool) -> list[Variant]:
        """The variant of a launch, and then any that are worth loading with it."""
        shape, _, buffers, _, accumulate, *_ = launch
        dtype, semiring = self.graph.dtype, self.graph.semiring
        dtypes = tuple([self._stored.get(buffer, dtype) for buffer in buffers])
        source = dtypes[0] if buffers[0] < 0 else dtype
        family = _variants(self.gpu, source, semiring, dtypes, accumulate, scaled, tf32)
        is_plain = {*dtypes} == {dtype} and not accumulate and self._rates.tiled
        return [family[shape], *family] if is_plain else [family[shape]]

    def launcher(self, launch: Any, scaled: bool, tf32: bool) -> Any:
        """The first use of a plain variant loads all, so that new extents never wait for one."""
        key = launch[0], launch[2], launch[4], scaled, tf32
        if (found := self._launchers.get(key)) is None:
            stored = [self._stored.get(buffer, self.graph.dtype) for buffer in launch[2]]
            shared = key[0], launch[2][0] < 0, *stored, *key[2:]
            known = _launchers(self.gpu, self.device, self.graph.dtype, self.graph.semiring)
            if (found := known.get(shared)) is None:
                family = self.family(launch, scaled, tf32)
                found = known[shared] = binaries(family, self.device)[family[0]].launch
            self._launchers[key] = found
        return found


@cache
def _launchers(gpu: Gpu, device: torch.device, dtype: str, semiring: str) -> dict[Any, Any]:
    """What all graphs share, since a variant takes long to hash."""
    return {}


@cache
def _rates(gpu: Gpu, dtype: str, semiring: str) -> nests.Rates:
    item, flops = ITEM_BYTES[dtype], 8 if dtype.startswith("complex") else 2
    tiles = semiring == "sum-product" and dtype in GEMM_DTYPES
    peak = arithmetic(gpu, dtype, method(gpu, dtype, False))[0] if tiles else 0.0
    # Its loads, one for each element, feed no more than the float32 units could use.
    most = 1e12 * gpu.peaks.vector_single
    tiled = _TILED_SHARE * min(peak, most * (2 if dtype in HALVES else 1)) / flops
    plain = min(_PLAIN_SHARE * most, peak or most) / flops / (8 if semiring == "log" else 1)
    moved = _MEMORY_SHARE * gpu.bytes_per_second / max(item, 4)
    return nests.Rates(tiled, plain, moved, 4 * gpu.units, item, max(item, 4))


@cache
def _variants(
    gpu: Gpu,
    source: str,
    semiring: str,
    dtypes: tuple[str, ...],
    accumulate: bool,
    scaled: bool,
    tf32: bool,
) -> list[Variant]:
    """One for each of `nests.SHAPES`."""
    variants = []
    for block_m, block_n, block_k, *fast in nests.SHAPES:
        spec = GemmSpec(
            tensors=tuple([Access(ELEMENTS[x], (), group) for x, group in zip(dtypes, (*fast, N))]),
            source=ELEMENTS[source],
            semiring=semiring,
            block_m=block_m,
            block_n=block_n,
            block_k=block_k,
            math=method(gpu, source, tf32) if block_n > 1 else "ieee",
        )
        lanes = 256 if spec.source.is_complex and block_m * block_n > 1024 else 128
        is_tiled = block_n > 1 and source in GEMM_DTYPES
        if is_tiled and gpu.vendor == "amd" and not arithmetic(gpu, source, spec.math)[1]:
            # Without matrix units, each lane holds its rows and columns of a whole block.
            lanes = min(lanes * ITEM_BYTES[source] // 2, block_m * block_n // 4)
        options: dict[str, Any] = {"num_warps": lanes // gpu.wave, "num_stages": 2}
        if gpu.vendor == "intel" and is_tiled:
            options.update(num_warps=block_m * block_n // 128, grf_mode="256")  # fewer would spill
        elif gpu.vendor == "amd":
            options["matrix_instr_nonkdim"] = 16
        elif gpu.vendor == "nvidia" and block_n > 1 and source != "complex128":
            options["num_stages"] = 3
        spec = replace(spec, accumulate=accumulate, scaled=scaled)
        variants.append(Variant("general", spec, tuple(options.items())))
    return variants


class GeneralRunner:
    """A `Runner`. It keeps nothing on the device."""

    __slots__ = (
        "_general", "_launches", "_offsets", "_shapes", "output_strides", "predicted_seconds",
        "workspace_bytes",
    )  # fmt: skip
    table_bytes = 4096

    def __init__(self, general: General, *planned: Any) -> None:
        self._general = general
        (
            self._launches, self.predicted_seconds, self._offsets, self.workspace_bytes,
            self._shapes, self.output_strides,
        ) = planned  # fmt: skip

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Any = None, beta: Any = None
    ) -> Sequence[torch.Tensor]:
        general = self._general
        streams = general.streams
        if not (streams.is_only or streams.is_current()):
            with streams.made_current():
                return self(inputs, outputs, beta)
        if outputs is None:
            outputs = list(map(streams.empty, self._shapes, self.output_strides, general.dtypes))
        addresses = addresses_of([*inputs, *outputs])
        if self.workspace_bytes:
            arena = streams.empty((self.workspace_bytes,), (1,), torch.uint8)
            addresses += map(arena.data_ptr().__add__, self._offsets)
        stream, tf32 = streams.current(), general.may_round and streams.allows_tf32()
        # All kernels are at hand before any runs, so that a failure to compile changes nothing.
        runs = [general.launcher(x, beta is not None and x[5], tf32) for x in self._launches]
        for run, (_, programs, (a, b, c), words, _, scales, *_) in zip(runs, self._launches):
            buffers = addresses[a], addresses[b], addresses[c]
            if scales and beta is not None:
                bits = beta_bits(beta)
                buffers += (
                    bits[2:] if general.graph.dtype in ("float64", "complex128") else bits[:2]
                )  # type: ignore[assignment]
            run(programs, stream, buffers, words)
        return outputs  # type: ignore[no-any-return]

    def variants(self, scaled: bool) -> set[Variant]:
        general = self._general
        tf32 = general.may_round and general.streams.allows_tf32()
        return {general.family(x, scaled and x[5], tf32)[0] for x in self._launches}

    def report(self) -> list[StepReport]:
        lines = []
        for launch in map(nests.Launch._make, self._launches):
            kernel = "general {}x{}x{}".format(*nests.SHAPES[launch.shape])
            batch, m, n, k = launch.extents
            lines.append(StepReport(batch, m, n, k, kernel, 0, launch.seconds, launch.value))
        return lines
