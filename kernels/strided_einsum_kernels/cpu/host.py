"""The processor that kernels are compiled for."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Host:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    l2_bytes: int


@cache
def host() -> Host:
    """This machine. `STRIDED_EINSUM_DISABLE=avx512` turns off the features that begin so."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    disabled = tuple(os.environ.get("STRIDED_EINSUM_DISABLE", "").split())
    for name in features:
        features[name] &= not name.startswith(disabled)
    triple = llvm.get_process_triple()
    vector_bytes = 64 if features.get("avx512f") else 32 if features.get("avx") else 16
    registers = 16 if triple.startswith("x86") and vector_bytes < 64 else 32
    cpu = llvm.get_host_cpu_name()
    return Host(triple, cpu, features.flatten(), vector_bytes, registers, _l2_bytes())


def _l2_bytes() -> int:
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return min(max(int(size.strip().removesuffix("K")), 256), 2048) << 10
    except (OSError, ValueError):
        return 1 << 20
