"""The one call from Python into a program."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from . import jit, launch, teams
from .ir import Function, Value
from .ops import (
    BETA,
    CALLER,
    CANCELLED,
    HEADER,
    SCRATCH,
    SCRATCH_BYTES,
    STATE,
    STATE_WORDS,
    THREADS,
    pointed,
)
from .signals import on_main_thread

jit.link_python("PyTuple_GetItem", "PyLong_AsLongLong", "PyBytes_AsString", "Py_IncRef")


@cache
def entry(arrays: bool) -> Callable[..., None]:
    """A function of `(program's bytes, team's address or 0, workspace's, beta's or 0, *tensors)`.

    The tensors are NumPy `arrays`, whose data Python could find only at a microsecond each, or else
    addresses. The function releases the GIL, and raises what a signal raises.
    """
    return jit.python_function(_run(arrays), None)


def begin(f: Function, program: Value, workspace: Value, beta: Value) -> tuple[Value, Value]:
    """Emit the state of a run and its outermost frame, which lacks only the tensors."""
    state, frame = f.stack(STATE_WORDS), workspace + program[launch.FRAME_AT]
    for words, count in ((state, STATE_WORDS), (frame, HEADER)):
        for i in range(count):
            words[i] = 0
    state[THREADS] = program[launch.THREADS]
    state[SCRATCH_BYTES], state[BETA] = program[launch.SCRATCH_BYTES], beta
    frame[SCRATCH], frame[STATE] = workspace + program[launch.SCRATCH_AT], state
    frame[launch.ARENA] = workspace
    return state, frame


@jit.kernel(2)
def _run(f: Function, arrays: bool) -> None:
    none, items = f.arguments
    code, *numbers = [f.call("PyTuple_GetItem", "i64", items, f.word(i)) for i in range(4)]
    program = f.call("PyBytes_AsString", "i64", code)
    team, workspace, beta = [f.call("PyLong_AsLongLong", "i64", x) for x in numbers]
    state, frame = begin(f, program, workspace, beta)
    with f.loop(0, program[launch.TENSOR_COUNT]) as tensor:
        item = f.call("PyTuple_GetItem", "i64", items, tensor.index + 4)
        # NumPy's C API fixes `data` as the first field after the object header.
        frame[tensor.index + launch.TENSORS] = (
            (item + object.__basicsize__)[0] if arrays else f.call("PyLong_AsLongLong", "i64", item)
        )
    main = on_main_thread(f)
    with f.when(main.op("and", program[launch.WHOLE].compare("eq", 0))):
        state[CALLER] = frame[SCRATCH]
    teams.run(f, team, pointed(program, launch.OP), frame, main)
    with f.when(ended := state[CANCELLED].compare("eq", 0)):
        f.call("Py_IncRef", "void", none)
    f.result = f.select(ended, none, f.word(0))
