"""The record of one call of a function. Calls that do the same walk the same branch of a trie."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from ..arrays import Library
from ..arrays.numpy import as_array
from .errors import TraceError, recording
from .records import Record, Recorder
from .writes import Watch


class Branch(dict[Hashable, "Branch"]):
    """What calls have done next, after the operation that gave `record`."""

    __slots__ = ("programs", "record")

    def __init__(self, record: Any = None) -> None:
        self.record = record
        #: For the calls that ended here, by the values that they returned.
        self.programs: dict[tuple[int, ...], Any] = {}


class Trace:
    """`records` describes each value, and `values` has the arrays that are no arguments."""

    __slots__ = (
        "_captured", "_mode", "_recorder", "_watch", "branch", "device", "grown", "library",
        "numbers", "options", "records", "values",
    )  # fmt: skip

    def __init__(
        self,
        library: Library,
        device: str,
        options: Mapping[str, Any],
        root: Branch,
        arrays: list[Any],
    ) -> None:
        self.library, self.device, self.options, self.branch = library, device, options, root
        root.record = root.record or list(map(_input, arrays))
        self.records: list[Record] = list(root.record)
        self.values, self.numbers = dict[int, Any](), list[Any]()
        self._recorder = Recorder(library, device, options, self.records, self.numbers)
        #: How many branches this call has added.
        self.grown = 0
        self._captured: dict[int, tuple[Any, int]] = {}
        #: It is None before and after the function runs.
        self._watch: Watch | None = None
        self._mode = library.NAME == "torch" and _torch_mode(library.xp, device)

    def add(self, key: tuple[Any, ...], *parameters: Any) -> int:
        """The value of `key`: the name of a `Recorder`'s method, its arguments, and its parameters.

        Where those cannot be hashed, `key` has something that stands for them.
        """
        if (watch := self._watch) is None:
            raise TraceError("an array that was kept from another call")
        if self._mode and self._mode != _torch_mode(self.library.xp, self.device):
            raise TraceError("a block with another gradient or autocast mode")
        if (branch := self.branch.get(key)) is None:
            if None in key[1]:
                raise TraceError("an array after an in-place update of one that shares its memory")
            try:
                record = getattr(self._recorder, key[0])(key[1], *(parameters or key[2:]))
            except NotImplementedError as error:
                raise TraceError(str(error)) from None
            branch = self._grow(key, record)
        self.branch = branch
        self.records.append(branch.record)
        watch.note(value := len(self.records) - 1, key[0], branch.record)
        return value

    def _grow(self, key: Hashable, record: Record) -> Branch:
        self.grown += 1
        return self.branch.setdefault(key, Branch(record))

    def number(self, value: Any) -> int:
        self.numbers.append(value)
        return -len(self.numbers)

    def captured(self, given: Any) -> int:
        """The value of an array that is no argument."""
        if (watch := self._watch) is None:
            raise TraceError("an array that was kept from another call")
        if earlier := self._captured.get(id(given)):
            return earlier[1]
        with watch.unobserved():
            array = self._converted(given)
            key = "captured", array.shape, getattr(array, "strides", None), array.dtype
        known = self.branch.get(key)
        self.branch = self._grow(key, _input(array)) if known is None else known
        self.values[index := len(self.records)] = array
        self.records.append(self.branch.record)
        watch.add(index, array)
        if array is given:  # anything else may change, and is converted at each use
            self._captured[id(given)] = given, index
        return index

    def _converted(self, given: Any) -> Any:
        if self.library.NAME == "torch":
            from ..arrays.torch_operands import placed

            return placed(given, self.device)
        if hasattr(given, "requires_grad"):
            raise TraceError("a tensor among NumPy arguments")
        if isinstance(given, np.matrix):
            raise TraceError("a numpy.matrix")
        return as_array(given, "an operand")

    def record(
        self, function: Callable[..., Any], args: Any, keywords: Any, exposed: Mapping[int, Any]
    ) -> Any:
        """`function`'s result, with this trace open. It may write to the arguments `exposed`."""
        self._watch = watch = Watch(self.device)
        for value, array in exposed.items():
            watch.add(value, array)
        recording.is_on = True
        try:
            with watch.observing():
                result = function(*args, **keywords)
            if recording.refused:
                raise recording.refused
        finally:
            recording.is_on, recording.refused, self._watch = False, None, None
        watch.check()
        return result


def _torch_mode(torch: Any, device: str) -> tuple[bool, bool]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled(device.partition(":")[0])


def _input(array: Any) -> Record:
    is_swapped = type(array) is np.ndarray and not array.dtype.isnative
    return Record(tuple(array.shape), array.dtype.newbyteorder("=") if is_swapped else array.dtype)
