"""What is timed: an instance, where it runs, and how it is called."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import opt_einsum

from strided_einsum.instances import GENERATORS, Instance, generate, load_instance


@dataclass(frozen=True)
class Case:
    """One call to time. Its `dtype` is the instance's, which is also the result's."""

    instance: Instance
    device: str = "cpu"
    threads: int = 1
    #: Who is told the path: "all" engines, only the "peers", or "none".
    path_for: str = "all"
    #: Each operand's dtype, where they differ.
    dtypes: tuple[str, ...] | None = None
    #: If set, the call is `out = result + beta * out`.
    beta: float | None = None
    #: Whether the call goes on to the gradients of all operands.
    backward: bool = False

    @property
    def dtype(self) -> str:
        return self.instance.dtype

    @cached_property
    def key(self) -> str:
        """Equal for two cases only if their times can stand in for each other."""
        i = self.instance
        call = (i.equation, i.shapes, i.strides, i.order, i.path, self.dtypes, self.beta)
        digest = hashlib.sha256(repr((call, self.path_for)).encode()).hexdigest()[:10]
        key = f"{i.name} {self.dtype} {self.device} threads={self.threads} {digest}"
        return f"{key} backward" if self.backward else key

    @cached_property
    def _path_and_cost(self) -> tuple[list[tuple[int, ...]], float]:
        i = self.instance
        path, info = opt_einsum.contract_path(
            i.equation, *i.shapes, shapes=True, optimize=i.path or "auto"
        )
        return list(path), float(info.opt_cost)

    @property
    def path(self) -> list[tuple[int, ...]]:
        """The instance's own path, or else opt_einsum's."""
        return self.instance.path or self._path_and_cost[0]

    @property
    def flops(self) -> float:
        """Real operations along `path`."""
        return (
            self._path_and_cost[1]
            * (4 if "complex" in self.dtype else 1)
            * (3 if self.backward else 1)
        )

    @property
    def least_bytes(self) -> int:
        """The traffic that no engine avoids: operands read once, the result written once."""
        shapes = (*self.instance.shapes, self.instance.network.result_shape)
        return sum(map(math.prod, shapes)) * np.dtype(_numpy_name(self.dtype)).itemsize

    def operands(self, library: str) -> list[Any]:
        """The same values on each call, as arrays of `library`."""
        dtypes = self.dtypes or (self.dtype,) * len(self.instance.shapes)
        if self.device != "cpu" and self.instance.tensors is None:
            return list(self._drawn_on_device(dtypes))
        drawn = {
            dtype: self.instance.operands(dtype="float32" if dtype == "bfloat16" else dtype)
            for dtype in set(dtypes)
        }
        return [self.place(drawn[dtype][i], library, dtype) for i, dtype in enumerate(dtypes)]

    def place(self, array: np.ndarray, library: str, dtype: str) -> Any:
        """`array` in `library`, on the case's device, with its strides."""
        if library == "numpy":
            return array.astype(dtype, copy=False)
        import torch

        source = torch.from_numpy(array)
        if self.device == "cpu" and dtype == array.dtype.name:
            return source
        options: dict[str, Any] = {"dtype": getattr(torch, dtype), "device": self.device}
        return torch.empty_strided(source.shape, source.stride(), **options).copy_(source)

    def _drawn_on_device(self, dtypes: Sequence[str]) -> Iterator[Any]:
        # Drawing on the host would take a hundred times as long as the contraction.
        import torch

        i, on = self.instance, {"generator": torch.Generator(self.device).manual_seed(0)}
        for slot, (shape, scale, dtype) in enumerate(zip(i.shapes, i.scales(), dtypes)):
            kind = torch.complex64 if "complex" in dtype else torch.float32
            values = torch.rand(i.span(slot), dtype=kind, device=self.device, **on)
            values += 0.5 - 0.5j if "complex" in dtype else 0.5
            values = values.mul_(2 if "int" in dtype else scale).to(getattr(torch, dtype))
            yield values.as_strided(shape, i.strides[slot]) if i.strides else values.view(shape)


def _numpy_name(dtype: str) -> str:
    return "float16" if dtype == "bfloat16" else dtype


def read_instances(sources: Sequence[str]) -> Iterator[Instance]:
    """The instances of files, folders and generators. `pair:seed=0..11` is twelve instances."""
    for source in sources:
        path = Path(source)
        if path.is_dir():
            files = sorted(file for file in path.iterdir() if file.suffix in (".json", ".pkl"))
            yield from map(load_instance, files)
        elif path.exists() or source.partition(":")[0] not in GENERATORS:
            yield load_instance(path)
        elif ".." in source:
            head, _, tail = source.partition("..")
            head, _, first = head.rpartition("=")
            last, comma, tail = tail.partition(",")
            values = range(int(first), int(last) + 1)
            yield from read_instances([f"{head}={value}{comma}{tail}" for value in values])
        else:
            yield generate(source)


def limit_cases(case: Case) -> dict[str, Case]:
    """By engine, the cases that measure the arithmetic and bandwidth limits for `case`."""
    n, elements = (2048, 1 << 24) if case.device == "cpu" else (8192, 1 << 27)
    product = Instance("arithmetic limit", "ik,kj->ij", ((n, n), (n, n)), case.dtype)
    copy = Instance("bandwidth limit", "i->i", ((elements,),))
    place = Case(copy, case.device, case.threads)
    if "int" in case.dtype or case.dtype == "bool":
        return {"copy": place}
    return {"copy": place, "gemm": dataclasses.replace(place, instance=product)}
