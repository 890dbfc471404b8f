"""Tells a function's own test of a stand-in's class from one that a library's C code makes."""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from .errors import TraceError


def asks_class(frame: FrameType) -> bool:
    """Whether the frame itself asks, and not a function that it has called, or torch or we."""
    code, package = frame.f_code, frame.f_globals.get("__name__", "").partition(".")[0]
    if code.co_name in ("__instancecheck__", "is_tensor"):
        return True
    return package not in ("torch", "strided_einsum") and frame.f_lasti in _tests(code)


@lru_cache(maxsize=1024)
def _tests(code: CodeType) -> frozenset[int]:
    """The offsets of the instructions that read `__class__`, match a class or call `isinstance`.

    A call starts at the same place in the source as the name that it calls.
    """
    starts, offsets = set[Any](), set[int]()
    for x in dis.get_instructions(code):
        start = x.positions and (x.positions.lineno, x.positions.col_offset)
        if x.opname == "LOAD_GLOBAL" and x.argval == "isinstance":
            if not start or None in start:
                raise TraceError("isinstance in code without column numbers")
            starts.add(start)
        elif x.opname == "MATCH_CLASS" or x.argval == "__class__":
            offsets.add(x.offset)
        elif x.opname in ("CALL", "PRECALL") and start in starts:
            offsets.add(x.offset)
    return frozenset(offsets)
