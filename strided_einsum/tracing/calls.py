"""One call of a function: its arguments, its run on stand-ins, and what replays that run."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from sys import modules
from typing import Any

import numpy as np
from strided_einsum_kernels.loading import load

from ..api.graphs import ARRAYS_KEY
from ..arrays import library
from .containers import has_changed, hides_stand_in, mapped
from .errors import TraceError
from .for_numpy import ArrayStandIn
from .for_torch import TensorStandIn
from .stages import Program
from .stand_ins import StandIn, is_stand_in
from .trace import Branch, Trace
from .writes import exposed

_INPUT = [None]


def layouts_of(arrays: Sequence[Any]) -> tuple[str, Any, str]:
    """The library; what a trace depends on, or nothing if there can be none; and the device."""
    if {*map(type, arrays)} <= {np.ndarray}:
        return "numpy", arrays and ARRAYS_KEY.run(arrays) or None, "cpu"
    layouts, device = load("strided_einsum.autograd.tensors").fusable(arrays)
    return "torch", layouts, device


class Arguments:
    """`stand_ins` is a copy of the arguments, with a stand-in for each of their `arrays`."""

    def __init__(self, given: Any, merges_equals: bool) -> None:
        tensor = getattr(modules.get("torch"), "Tensor", ())
        arrays: list[Any] = []
        made: dict[int, StandIn] = {}

        def wrapped(x: Any) -> Any:
            if type(x) is not np.ndarray and not isinstance(x, tensor):
                return x
            if (key := id(x) if merges_equals else len(arrays)) not in made:
                kind: Any = ArrayStandIn if type(x) is np.ndarray else TensorStandIn
                made[key] = kind(None, len(arrays), _INPUT)
                arrays.append(x)
            return made[key]

        self.containers: list[Any] = []
        self.stand_ins, self.arrays, self.made = (
            mapped(wrapped, given, self.containers),
            arrays,
            made,
        )
        self.library, self.layouts, self.device = layouts_of(arrays)


class Call:
    """A run of `function`. It has `returned` stand-ins for the values `results`, among others.

    `reached` has the arrays that it can name without its arguments, if they are known.
    """

    def __init__(
        self,
        function: Any,
        arguments: Arguments,
        options: Mapping[str, Any],
        root: Branch,
        reached: Sequence[Any] | None,
    ) -> None:
        arrays = arguments.arrays
        self.trace = Trace(library(arguments.library), arguments.device, options, root, arrays)
        for stand_in in arguments.made.values():
            stand_in._trace = self.trace
        (args, keywords), watched = arguments.stand_ins, exposed(arrays, reached)
        self.returned = self.trace.record(function, args, keywords, watched)
        if any([has_changed(*pair) for pair in arguments.containers]):
            raise TraceError("a change to a list or a dictionary that is an argument")
        if watched and layouts_of(arrays)[1] != arguments.layouts:
            raise TraceError("a change to the shape or the dtype of an argument")
        values: list[int] = []

        def note(x: Any) -> None:
            if is_stand_in(x):
                if x._trace is not self.trace:
                    raise TraceError("an array that was kept from another call")
                values.append(x._current())
            elif hides_stand_in(x):
                raise TraceError(f"a result of the type {type(x).__name__}")

        mapped(note, self.returned)
        self.results = tuple(values)


class Replay:
    """Gives a call's result for any arrays like its own, which it does not hold."""

    def __init__(self, call: Call, program: Program) -> None:
        self.program, self._trace = program, call.trace
        self._returned = mapped(lambda x: x, call.returned)  # a list in it may be somebody's own
        self.operations = len(call.trace.records)
        self.held_bytes = sum([x.nbytes for x in call.trace.values.values()])

    def freeze(self) -> None:
        """Copy the arrays that the function closed over, unless a gradient is to reach them."""
        trace = self._trace
        for i, x in trace.values.items():
            if not getattr(x, "requires_grad", False):
                trace.values[i] = trace.library.copy(x, x.dtype)

    def __call__(self, arrays: Sequence[Any], layouts: Hashable) -> Any:
        """`layouts` is one object for as long as the strides of `arrays` stay the same."""
        values = dict(enumerate(arrays)) | self._trace.values
        self.program.run(values, self._trace.numbers, layouts)
        return mapped(
            lambda x: x._filled(values[x._value]) if is_stand_in(x) else x, self._returned
        )
