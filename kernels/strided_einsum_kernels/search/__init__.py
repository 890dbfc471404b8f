"""The inner loops of path search, written for Numba.

Their machine code is kept with the CPU kernels', so a process imports Numba only if the cache lacks
it. They allocate nothing and need no runtime.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from functools import cache
from importlib import import_module, resources
from typing import Any

from ..loading import load

#: Sizes and costs are held as their log2, in fixed point with this many units to a bit.
BIT = 1 << 16
#: A set of labels is a row of 64-bit words, whose length is a multiple of this.
LANES = 8


def call(module: str, name: str, *arguments: Any) -> int:
    """Run a kernel without the GIL. It takes integers, and dense int64 or float64 arrays."""
    words = [x if type(x) is int else x.ctypes.data for x in arguments]
    return _load(module, name, len(words))(*words)


@cache
def _load(module: str, name: str, count: int) -> Callable[..., int]:
    jit = load("strided_einsum_kernels.cpu.jit")
    folder, symbol = resources.files(__name__), f"search_{name}"
    files = ("__init__", "bitsets", "anneal", module)
    sources = "".join([folder.joinpath(f"{file}.py").read_text("utf-8") for file in files])
    sources += os.environ.get("NUMBA_OPT", "")  # unoptimized code must not outlive the setting
    store = jit.store_for(symbol, sources)
    address = jit.load_module(symbol, store, lambda: _translate(module, name, symbol))
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (count + 1))(address)


def _translate(module: str, name: str, symbol: str) -> str:
    """Optimized IR that exports the kernel as the C function `symbol`, and nothing else."""
    import llvmlite.binding as llvm

    numba: Any = import_module("numba")  # whose stubs lack the options used here
    function = getattr(import_module(f"{__name__}.{module}"), name)
    word, pointer = numba.types.int64, numba.types.CPointer
    types = {"int": word, "Ints": pointer(word), "Floats": pointer(numba.types.float64)}
    *parameters, result = [types[kind] for kind in function.__annotations__.values()]
    config = numba.config
    disabled, config.DISABLE_JIT = config.DISABLE_JIT, False  # set to debug the caller's own code
    try:
        compiled = numba.cfunc(result(*parameters), error_model="numpy", _nrt=False)(function)
    finally:
        config.DISABLE_JIT = disabled
    context = llvm.create_context()
    code = llvm.parse_assembly(compiled.inspect_llvm(), context)

    def symbols() -> list[Any]:
        return [v for v in (*code.functions, *code.global_variables) if "llvm." not in v.name]

    # Numba's runtime is named only where an exception would be reported, and kernels raise none.
    absent = [f'@"{value.name}" = global i8 0' for value in symbols() if value.is_declaration]
    code.link_in(llvm.parse_assembly("\n".join(absent), context))
    for value in symbols():
        if value.name == compiled.native_name:
            value.name = symbol
        else:  # LLVM shows even an internal name to later objects, which want the real `Py_DecRef`
            value.linkage, value.name = "internal", f"{symbol}.{value.name}"
    return str(code)
