"""`fuse`, and the plan of a function."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum
from functools import wraps
from inspect import isroutine
from numbers import Number
from typing import Any, ParamSpec, TypeVar, Unpack

import numpy as np

from ..api.dispatch import is_compiling
from ..frontend.cache import CALLS
from ..frontend.options import CallOptions, Options
from ..search.spelling import scientific, spell_bytes, spell_seconds
from ..system.threads import threads_for
from .calls import Arguments, Call, Replay, layouts_of
from .containers import mapped
from .errors import recording
from .names import refuse_exact_types
from .stages import Program, Stage
from .stand_ins import is_stand_in
from .surroundings import FUSED, described
from .trace import Branch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
#: About the memory that one recorded operation takes, with its part of the plan, and in a replay.
_OPERATION_BYTES, _REPLAYED_BYTES = 16 << 10, 64
_MOST_REPLAYS = 8
_UNCHANGING = Number, str, bytes, range, slice, frozenset, type, Enum, np.generic, np.dtype


class _Known:
    """What a function has done to arguments with the same layouts."""

    def __init__(self) -> None:
        self.root, self.plan_bytes = Branch(), 0
        #: A closed function's latest calls, by their surroundings.
        self.replays: dict[bytes, Replay] = {}

    def program(self, call: Call, threads: int) -> Program:
        end = call.trace.branch
        if (program := end.programs.get(call.results)) is None:
            program = end.programs[call.results] = Program(call.trace, call.results, threads)
            self.plan_bytes += (call.trace.grown + 1) * _OPERATION_BYTES
        return program  # type: ignore[no-any-return]

    def remember(self, surroundings: bytes, replay: Replay) -> None:
        self.replays = dict([*self.replays.items(), (surroundings, replay)][-_MOST_REPLAYS:])

    @property
    def size_bytes(self) -> int:
        replays = [x.held_bytes + _REPLAYED_BYTES * x.operations for x in self.replays.values()]
        return self.plan_bytes + sum(replays) + sum(map(len, self.replays))


def fuse(
    function: Callable[_Arguments, _Result], **options: Unpack[CallOptions]
) -> Callable[_Arguments, _Result]:
    """`function`, with all its contractions and sums planned together and run as one.

    `function` runs on stand-ins for the arrays among its arguments, at each call unless nothing
    that it can reach has changed. An operation that cannot be recorded raises `TraceError`.
    `options` are those of `einsum`, for the whole function.
    """
    # The cache holds a token, since `function` would keep alive all that it closes over.
    own, token = _checked(options), object()

    def key_of(library: str, layouts: Hashable) -> tuple[Any, int, Hashable]:
        return token, own.threads or threads_for(library), layouts

    @wraps(function)
    def fused(*args: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if is_compiling() or recording.is_on:
            return function(*args, **keywords)
        before = described(function, given := (args, keywords))
        surroundings, arrays, reached, identities, may_recognize = before
        if may_recognize:
            return function(*args, **keywords)
        if surroundings and (known := CALLS.get(key_of(*layouts_of(arrays)[:2]))):
            if replay := known.replays.get(surroundings):
                return replay(arrays, replay.program)  # type: ignore[no-any-return]
        arguments = Arguments(given, True)
        if not arguments.layouts:  # it has no arrays, or tensors that torch must see every use of
            return function(*args, **keywords)
        if (known := CALLS.get(key := key_of(arguments.library, arguments.layouts))) is None:
            refuse_exact_types(function)
            known = _Known()
        call, size_bytes = (
            Call(function, arguments, options, known.root, reached),
            known.size_bytes,
        )
        replay = Replay(call, known.program(call, key[1]))
        if surroundings and _may_replay(call):
            after = described(function, given)
            if (after.key, after.identities) == (surroundings, identities):  # else it has an effect
                known.remember(surroundings, replay)
        if known.size_bytes != size_bytes:
            is_full = size_bytes > CALLS.capacity / 2
            CALLS.keep(key, _Known() if is_full else known, 0 if is_full else known.size_bytes)
        return replay(arguments.arrays, replay.program)  # type: ignore[no-any-return]

    FUSED.add(fused)
    return fused


def _may_replay(call: Call) -> bool:
    """Whether all that the function returned, but for stand-ins, may be returned again."""
    leaves: list[Any] = []
    mapped(leaves.append, call.returned)
    return all([is_stand_in(x) or x is None or isinstance(x, _UNCHANGING) for x in leaves])


_OF_ONE_CALL = "dtype conj semiring order sliced slices devices strip_exponent checkpoint".split()


def _checked(options: Mapping[str, Any]) -> Options:
    checked = Options.of(**options)
    for name in _OF_ONE_CALL:
        if name in options:
            raise TypeError(f"{name} is an option of one einsum, and not of a function")
    return checked


class FunctionPlan:
    """A function that was traced once. Call it with such arguments; print it to see its steps.

    The numbers and arrays that the function closed over are frozen as they were.
    """

    def __init__(self, function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> None:
        threads, arguments = _checked(options).threads, Arguments((args, {}), False)
        if not arguments.layouts:
            raise TypeError("the plan of a function needs plain arrays or tensors as arguments")
        self._signature, self._layouts = _signature(arguments), arguments.layouts
        refuse_exact_types(function)
        call = Call(function, arguments, options, Branch(), None)
        self._program = Program(call.trace, call.results, threads or threads_for(arguments.library))
        self._replay = Replay(call, self._program)
        self._replay.freeze()

    def __call__(self, *args: Any) -> Any:
        arguments = Arguments((args, {}), False)
        if _signature(arguments) != self._signature:
            raise ValueError(
                "the arguments differ from the planned ones in structure, order, shape, dtype, "
                "device or in a value that is no array: use fuse, which follows such changes"
            )
        layouts = self._layouts if arguments.layouts == self._layouts else arguments.layouts
        return self._replay(arguments.arrays, layouts)

    def __str__(self) -> str:
        stages, lines = [x for x in self._program.steps if isinstance(x, Stage)], []
        calls = len(self._program.steps) - len(stages)
        for number, stage in enumerate(stages):
            graph, runner = stage.operation.graph, stage.runner()
            steps = runner.report()
            work = scientific(sum([x.batch * x.m * x.n * x.k for x in steps]))
            lines.append(
                f"graph {number}: {len(graph.inputs)} {graph.dtype} inputs, {len(graph.outputs)} "
                f"outputs, {work} multiplications, {spell_bytes(runner.workspace_bytes)} of "
                f"workspace, {spell_seconds(runner.predicted_seconds)}"
            )
            for x in steps:
                reads = " ".join(
                    [f"#{read.value}" for read in graph.nodes[x.value - len(graph.inputs)].reads]
                )
                shape = f"batch {x.batch}, m {x.m}, n {x.n}, k {x.k}"
                lines.append(f"  #{x.value} from {reads}: {shape}, {x.kernel}")
        return "\n".join([f"<Plan of {len(stages)} graph(s) and {calls} library call(s)>", *lines])


def _signature(arguments: Arguments) -> Any:
    """Arrays count by their position too, since equal dictionaries may differ in order."""

    def spelled(x: Any) -> Any:
        if is_stand_in(x):
            array = arguments.arrays[x._value]
            return x._value, tuple(array.shape), array.dtype
        if not (isinstance(x, _UNCHANGING) or x is None or isroutine(x)):
            raise TypeError(
                f"a plan cannot tell whether a {type(x).__name__} has changed: pass its arrays in "
                "lists, tuples or dictionaries, or use fuse"
            )
        return type(x), x

    return arguments.device, mapped(spelled, arguments.stand_ins)
