"""Notices a write to an array between an operation that reads it and the end of the function.

Operations run only once the function has returned, so they would read what was written. Flags and
version counters do not tell: an older view of an array, or a tensor's `data`, goes around them. So
the contents are compared, at each read and at the end.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
from strided_einsum_kernels.loading import load

from .errors import TraceError
from .records import Record

#: Up to this size, an array's bytes are its seal.
_SMALL_BYTES = 1 << 12
#: The elements of a strided array that are gathered at a time.
_GATHERED = 1 << 14
#: With one of these, a GPU's memory can be written where torch does not see it.
_OTHER_WRITERS = "cupy", "numba.cuda"


class Watch:
    """The arrays of one trace that the function may have another name for, by their values."""

    __slots__ = ("_arrays", "_seals", "_touched")

    def __init__(self, device: str) -> None:
        self._arrays: dict[int, Any] = {}
        #: By an array's identity: the array and its seal, from its first read on.
        self._seals: dict[int, tuple[Any, Any]] = {}
        #: A GPU's seal waits for the device. So there it is made only once torch has been handed
        #: the tensor's storage, and these are the storages of which that holds.
        self._touched: set[int] | None = set() if _is_torch_s_alone(device) else None

    def add(self, value: int, array: Any) -> None:
        self._arrays[value] = array

    def note(self, value: int, name: str, record: Record) -> None:
        """Follow the operation `name`. A slice narrows what later operations read."""
        for i in record.arguments if self._arrays else ():
            if (array := self._arrays.get(i)) is None:
                continue
            if name == "index" and record.shape and self._touched is None:
                self._arrays[value] = record.function(array)  # type: ignore[misc]
                continue
            self._read(array)
            if record.is_view:
                self._arrays[value] = array

    def _read(self, array: Any) -> None:
        before = self._seals.get(id(array), (None, None))[1]
        if self._touched is None:
            now = _seal(array)
        else:
            with self.unobserved():
                now = _seal(array) if _storage(array) in self._touched else None
        if before is not None and not _are_equal(before, now):
            raise TraceError("a write to an array that an earlier operation reads")
        self._seals[id(array)] = array, now

    def check(self) -> None:
        for array, before in list(self._seals.values()):
            if before is not None:
                self._read(array)

    def observing(self) -> AbstractContextManager[Any]:
        """The block in which the function runs."""
        return nullcontext() if self._touched is None else _observer()(self._touch)

    def unobserved(self) -> AbstractContextManager[Any]:
        if self._touched is None:
            return nullcontext()
        return load("strided_einsum.arrays.torch_private").functions_off()  # type: ignore[no-any-return]

    def _touch(self, tensor: Any) -> None:
        """torch is about to use a real tensor, and may write to it."""
        assert self._touched is not None
        if (storage := _storage(tensor)) not in self._touched:
            self._touched.add(storage)
            for array, _ in list(self._seals.values()):
                if _storage(array) == storage:
                    self._read(array)


def _is_torch_s_alone(device: str) -> bool:
    return device != "cpu" and not any([name in sys.modules for name in _OTHER_WRITERS])


def _storage(tensor: Any) -> int:
    return tensor.untyped_storage().data_ptr()  # type: ignore[no-any-return]


@cache
def _observer() -> type:
    torch, leaves = sys.modules["torch"], load("strided_einsum.arrays.torch_private").leaves

    class Observer(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined, misc]
        """Shows `touch` each real tensor of a call that is neither traced nor an attribute."""

        def __init__(self, touch: Any) -> None:
            super().__init__()
            self._touch = touch

        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), keywords: Any = None
        ) -> Any:
            is_traced = any([hasattr(kind, "__einsum__") for kind in types])
            if not is_traced and getattr(function, "__name__", "") != "__get__":
                for x in leaves((args, keywords)):
                    if issubclass(type(x), torch.Tensor) and x.layout is torch.strided:
                        self._touch(x)
            return function(*args, **(keywords or {}))

    return Observer


def _seal(array: Any) -> Any:
    """The array's layout, and its contents: a checksum on the CPU, and a copy on a GPU."""
    if isinstance(array, np.ndarray):
        return (array.shape, array.strides, array.dtype), _checksum(array)
    torch, plain = sys.modules["torch"], array.detach().resolve_conj().resolve_neg()
    layout = array.shape, array.stride(), array.dtype
    if array.is_meta or (array.is_cuda and torch.cuda.is_current_stream_capturing()):
        return layout, array.is_inference() or array._version
    parts = torch.view_as_real(plain) if plain.is_complex() else plain
    words = parts.view(getattr(torch, f"int{8 * parts.itemsize}"))
    return layout, _checksum(words.numpy()) if words.is_cpu else words.clone()


def _are_equal(a: Any, b: Any) -> bool:
    if type(a[1]) in (int, bool, bytes, list):
        return a == b  # type: ignore[no-any-return]
    return b is not None and a[0] == b[0] and a[1].equal(b[1])


def _checksum(array: np.ndarray) -> Any:
    if (size_bytes := array.nbytes) <= _SMALL_BYTES or array.dtype.hasobject:
        return array.tobytes()
    checksum = load("strided_einsum_kernels.cpu.checksum").checksum()
    if array.flags.forc:
        return checksum(array, size_bytes)
    dense: Any = ["readonly", "contig"]
    runs: Any = np.nditer(array, ["external_loop", "buffered"], dense, buffersize=_GATHERED)
    return [checksum(run, run.nbytes) for run in runs]


def exposed(arrays: Sequence[Any], reached: Sequence[Any] | None) -> dict[int, Any]:
    """By position, those `arrays` that may share memory with one of `reached`, if that is known."""
    if reached is None or None in (owners := set(map(_owner, reached))):
        return dict(enumerate(arrays))
    owners |= {None} if owners else set()
    return {i: x for i, x in enumerate(arrays) if owners and _owner(x) in owners}


def _owner(array: Any) -> int | None:
    """What names the memory, unless that was taken from another library or a buffer."""
    if not isinstance(array, np.ndarray):
        is_plain = array.layout is sys.modules["torch"].strided
        return _storage(array) if is_plain and array.untyped_storage().resizable() else None
    while isinstance(array.base, np.ndarray):
        array = array.base
    return id(array) if array.flags.owndata and not array.dtype.hasobject else None
