"""Runs torch's work in the order of CuPy's current stream.

torch keeps memory and events for each stream that it has seen, and aborts if one of them has been
destroyed. So it sees no stream that a caller can destroy. Each is lent one of a few streams of
ours, which waits for it before a call, and for which it waits after.
"""

from __future__ import annotations

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import torch
from cupy.cuda import runtime

_C: Any = torch._C
#: With more streams in use on a device, a call may wait for the device.
_MOST_LENT = 16
#: The handles up to this one are the default streams, which last.
_PER_THREAD = 2


class Lease:
    """The loan of one of our streams to a caller's. torch reuses its memory in that order alone."""

    def __init__(self, device: int, stream: torch.cuda.Stream, event: int) -> None:
        self.device, self.stream, self.event = device, stream, event
        self.has_ended = False

    def order(self, earlier: int, later: int) -> None:
        """Make the stream `later` wait for the work that is now on `earlier`."""
        with _lock:
            runtime.eventRecord(self.event, earlier)
            runtime.streamWaitEvent(later, self.event)

    def holder(self, result: torch.Tensor) -> _Holder:
        return _Holder(self, result)


class _Holder:
    """Keeps a result's memory. That stream may still be reading it when the holder dies."""

    __slots__ = ("_lease", "_result")

    def __init__(self, lease: Lease, result: torch.Tensor) -> None:
        self._lease, self._result = lease, result

    def __del__(self, wait: Callable[[int], None] = torch.cuda.synchronize) -> None:
        if self._lease.has_ended:
            wait(self._lease.device)


_lock = threading.RLock()
#: For each device, by the handle of the caller's stream, with the latest last.
_leases: dict[int, OrderedDict[int, Lease]] = defaultdict(OrderedDict)


def on_current_stream(
    device: int, work: Callable[..., Any], arguments: Sequence[Any]
) -> tuple[Any, Lease | None]:
    """`work(*arguments)`, and the lease of the stream on which it has allocated."""
    handle = cupy.cuda.get_current_stream(device).ptr
    if handle == _C._cuda_getCurrentRawStream(device):
        return work(*arguments), None
    # In a capture torch is told of no stream's use, and the caller's graph must own the memory.
    if handle <= _PER_THREAD or (not runtime.is_hip and runtime.streamIsCapturing(handle)):
        own = torch.cuda.ExternalStream(handle, device) if handle else None
        return _on(own or torch.cuda.default_stream(device), work, arguments), None
    lease = _lease(device, handle)
    lease.order(handle, ours := lease.stream.cuda_stream)
    try:
        return _on(lease.stream, work, arguments), lease
    finally:
        lease.order(ours, handle)


def _on(stream: torch.cuda.Stream, work: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """As within `torch.cuda.stream`, which takes as long as a small call."""
    device, before = _C._cuda_getDevice(), _C._cuda_getCurrentStream(stream.device_index)
    try:
        _C._cuda_setStream(stream.stream_id, stream.device_index, stream.device_type)
        return work(*arguments)
    finally:
        _C._cuda_setStream(*before)
        if device != stream.device_index:
            _C._cuda_setDevice(device)


def _lease(device: int, handle: int) -> Lease:
    with _lock:
        leases = _leases[device]
        if handle in leases:
            leases.move_to_end(handle)
        elif len(leases) < _MOST_LENT:
            with cupy.cuda.Device(device):
                stream = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
                event = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
            leases[handle] = Lease(device, torch.cuda.ExternalStream(stream, device), event)
        else:
            _, oldest = leases.popitem(last=False)
            oldest.has_ended = True
            torch.cuda.synchronize(device)  # its borrower may be gone, and cannot be asked
            leases[handle] = Lease(device, oldest.stream, oldest.event)
        return leases[handle]
