"""The refusal of what cannot be traced."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NoReturn


class _Recording(threading.local):
    #: Whether this thread is within a fused function, and the latest refusal there.
    is_on = False
    refused: TraceError | None = None


recording = _Recording()


class TraceError(RuntimeError):
    """A function under `fuse` does something that cannot be recorded.

    It is no `TypeError`, which torch's operators would take as a reason to try another way. If the
    function catches it, the call raises it again, since the function has left its usual course.
    """

    def __init__(self, operation: str) -> None:
        super().__init__(
            f"fuse cannot trace {operation}. It traces einsum, tensordot and ncon, + - * / @, "
            "transposes, conj, sum, reshapes and basic slices"
        )
        if recording.is_on:
            recording.refused = self


def refusal(what: str) -> Callable[..., NoReturn]:
    def method(*_: Any, **__: Any) -> NoReturn:
        raise TraceError(what)

    return method
