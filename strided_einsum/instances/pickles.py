"""Unpickling numbers, strings, lists, tuples and NumPy arrays without running the file's code.

NumPy's own unpickling trusts its input, and can be made to treat bytes as object pointers. So the
names that a pickled array refers to resolve to inert stand-ins, from which `to_array` builds it.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import re
from functools import cached_property
from typing import Any

import numpy as np

# Filling a dict or set hashes its keys, which a deeply nested tuple turns into a stack overflow.
_REFUSED_OPCODES = {"DICT", "SETITEM", "SETITEMS", "ADDITEMS", "FROZENSET"}


class _StandIn:
    """Remembers what the pickle would have called the real thing with."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class Scalar(_StandIn):
    """`scalar(dtype, data)`"""


class _Dtype(_StandIn):
    """`dtype(code, ...)`, with the state `(version, byte order, ...)`"""


class _Array(_StandIn):
    """`_reconstruct(...)`, with the state `(version, shape, dtype, is Fortran, data)`"""


class _Buffer(_StandIn):
    """`_frombuffer(data, dtype, shape, order[, axis order])`"""


class _Encoded(_StandIn):
    """`encode(text, "latin1")`, which is how protocol 2 writes bytes"""

    @cached_property
    def data(self) -> bytes:
        """Made once, however many arrays refer to it."""
        return str.encode(self.arguments[0], "latin1") if self.arguments else b""


_STAND_INS: dict[tuple[str, str], type] = {
    ("numpy", "ndarray"): _StandIn,
    ("numpy", "dtype"): _Dtype,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): Scalar,
    ("numpy.core.numeric", "_frombuffer"): _Buffer,
    ("_codecs", "encode"): _Encoded,
    ("builtins", "complex"): complex,
    ("__builtin__", "complex"): complex,
    ("__builtin__", "bytes"): _Encoded,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = _STAND_INS.get((module.replace("numpy._core", "numpy.core"), name))
        if found is None:
            raise ValueError(f"it refers to {module}.{name}, and only NumPy arrays are admitted")
        # A subclass of its own, so that the file cannot set attributes that outlive this load.
        return type(found.__name__, (found,), {})


def loads(data: bytes) -> Any:
    """The pickled value, with stand-ins for arrays. Raises `ValueError` for anything else."""
    try:
        # This pass also checks every length against the file before memory is reserved for it.
        for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
            if opcode.name in _REFUSED_OPCODES:
                raise ValueError("it holds a dict or a set, which this format does not use")
            if opcode.name.endswith("PUT") and argument is not None and argument > count:
                raise ValueError("its memo is damaged")
        return _Unpickler(io.BytesIO(data)).load()
    except Exception as error:  # unpickling damaged data is documented to raise nearly anything
        raise ValueError(f"cannot read the pickle: {error}") from None


def to_array(value: Any, where: str) -> np.ndarray:
    """The numeric array that a stand-in or a Python number describes."""
    try:
        array = _build(value)
    except (ValueError, TypeError, LookupError, OverflowError):
        array = None
    if array is None or array.dtype.kind not in "biufc":
        raise ValueError(f"{where} is not an intact array of numbers")
    return array


def _build(value: Any) -> np.ndarray | None:
    if isinstance(value, int | float | complex):
        return np.asarray(value)
    if isinstance(value, Scalar):
        return _flat(value.arguments[1], value.arguments[0]).reshape(())
    if isinstance(value, _Array):
        _, shape, dtype, fortran, data = value.state
        return _flat(data, dtype).reshape(shape, order="F" if fortran else "C")
    if isinstance(value, _Buffer):
        data, dtype, shape, order, *axes = value.arguments
        if order == "K":
            return _flat(data, dtype).reshape(shape).transpose(axes[0])
        return _flat(data, dtype).reshape(shape, order=order)
    return None


def _flat(data: Any, dtype: Any) -> np.ndarray:
    if not isinstance(dtype, _Dtype) or not re.fullmatch(r"[biufc]\d\d?", dtype.arguments[0]):
        raise TypeError
    if isinstance(data, _Encoded):
        data = data.data
    return np.frombuffer(data, np.dtype(dtype.arguments[0]).newbyteorder(dtype.state[1]))
