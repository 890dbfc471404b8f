"""Compiles IR to machine code, or loads that from disk.

Stored code is filed under a hash of its source, the LLVM version and the processor, so it cannot be
stale.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from ..loading import compiler, load, uninterrupted
from . import platform
from .host import host
from .ir import Function
from .store import Store

llvm = load("llvmlite.binding")
_Variant = ParamSpec("_Variant")
#: The functions that kernels call, until LLVM has been told of them.
_unlinked = platform.runtime_functions()
#: The address of each module's function.
_loaded: dict[str, int] = {}


def kernel(
    arguments: int,
) -> Callable[[Callable[Concatenate[Function, _Variant], None]], Callable[_Variant, int]]:
    """Make `emit(function, *variant)` a function from a variant to its machine code's address.

    The code takes `arguments` words, and stays loaded for good.
    """

    def decorate(emit: Callable[Concatenate[Function, _Variant], None]) -> Callable[..., int]:
        @cache
        def address(*variant: Any) -> int:
            name = emit.__module__.rpartition(".")[2] + emit.__name__
            settings = [f"_{value}" for part in variant for value in _flat(part)]
            # A file for each kernel and dtype, and one for the kernels that have no variants.
            group = name + settings[0] if settings else "plain"
            name += "".join(settings)

            def make_ir() -> str:
                function = Function(name, arguments)
                emit(function, *variant)  # type: ignore[call-arg]
                return function.text()

            return load_module(name, store_for(group, _source_digest()), make_ir)

        return address

    return decorate


def link_python(*names: str) -> None:
    """Let kernels call these functions of the interpreter's C API."""
    _unlinked.extend([(name, getattr(ctypes.pythonapi, name)) for name in names])


def python_function(address: int, itself: Any) -> Callable[..., Any]:
    """The C function `(itself, arguments)` as a built-in, ten times as quick to call as ctypes'."""
    # A `PyMethodDef` with the flag `METH_VARARGS`, and then its name.
    method = platform.lasting_words(6)
    method[:5] = [ctypes.addressof(method) + 32, address, 1, 0, int.from_bytes(b"native", "little")]
    words = ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    new = ctypes.PYFUNCTYPE(ctypes.py_object, *words)(("PyCFunction_NewEx", ctypes.pythonapi))
    return new(method, itself, None)  # type: ignore[no-any-return]


@contextmanager
def target_machine() -> Iterator[Any]:
    """LLVM's description of this processor, for one thread at a time."""
    with compiler:
        yield _engine()[0]


def _flat(part: Any) -> tuple[Any, ...]:
    return part if isinstance(part, tuple) else (part,)


@cache
def _source_digest() -> str:
    """Changes with any file of this package, and with the interpreter that the kernels call."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py*"))]
    return sha256(b"".join([sys.version.encode(), *sources])).hexdigest()


@cache
def store_for(group: str, identity: str) -> Store:
    """`identity` must change whenever the IR of a member of the group would."""
    key = sha256(f"{llvm.llvm_version_info}{host()}{identity}".encode()).hexdigest()[:32]
    return Store(f"{group}-{key}.code")


def load_module(name: str, store: Store, make_ir: Callable[[], str]) -> int:
    """The address of the function `name` in a module of IR, which is made only if not stored."""
    with compiler:
        if name in _loaded:
            return _loaded[name]
        if (code := store.read(name)) is None:
            with uninterrupted():
                store.add(name, code := _compile(make_ir()))
        engine = _engine()[1]
        while _unlinked:
            symbol, function = _unlinked[0]
            llvm.add_symbol(symbol, ctypes.cast(function, ctypes.c_void_p).value)
            del _unlinked[0]
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        _loaded[name] = engine.get_function_address(name)  # which also links it
        return _loaded[name]


def address_of(symbol: str) -> int:
    """Where a global of a loaded module is."""
    with compiler:
        return int(_engine()[1].get_global_value_address(symbol))


def _compile(text: str) -> bytes:
    machine, module = _engine()[0], llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    return bytes(machine.emit_object(module))


@cache
def _engine() -> tuple[Any, Any]:
    """The target machine, and the engine that holds all loaded code."""
    target = llvm.Target.from_triple(host().triple)
    machine = target.create_target_machine(host().cpu, host().features, opt=2, jit=True)
    return machine, llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
