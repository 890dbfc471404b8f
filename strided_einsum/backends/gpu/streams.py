"""What differs between torch's CUDA (and ROCm) devices, its XPU devices, and the interpreter."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import torch
import triton
from numpy.typing import NDArray
from strided_einsum_kernels.gpu.build import in_threads

from .driver import Driver, driver

_C: Any = torch._C


class Streams:
    """The streams of a device without graphs. `current` gives the raw handle."""

    #: Builds graphs, where the platform has them.
    driver: Driver | None = None

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._index = self._module.current_device() if device.index is None else device.index
        self.current = partial(triton.runtime.driver.active.get_current_stream, self._index)
        self.is_only = self._module.device_count() == 1
        #: `empty(shape, strides, dtype)` on the current device: the short cut that Inductor takes.
        self.empty: Callable[..., torch.Tensor] = getattr(
            _C._dynamo.guards, f"_empty_strided_{device.type}"
        )

    def is_current(self) -> bool:
        return bool(self._module.current_device() == self._index)

    def made_current(self) -> Any:
        return self._module.device(self._index)

    def is_capturing(self) -> bool:
        return False

    def allows_tf32(self) -> bool:
        return torch.get_float32_matmul_precision() != "highest"

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        """A copy on the device that any stream may read at once, and that may outlive the call."""
        return torch.from_numpy(array).to(self._device)

    def keep_until_done(self, tensor: torch.Tensor) -> None:
        """Once `tensor` is freed, its memory waits for the work then on the current stream."""
        tensor.record_stream(self._module.current_stream())


class CudaStreams(Streams):
    driver: Driver
    is_capturing = staticmethod(torch.cuda.is_current_stream_capturing)

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.driver = driver()
        # This follows `set_float32_matmul_precision`, and does not raise where a program has used
        # the per-backend setting. It is what `torch.backends.cuda.matmul.fp32_precision` reads.
        self._precision = partial(_C._get_fp32_precision_getter, "cuda", "matmul")

    @cached_property
    def _side(self) -> torch.cuda.Stream:
        return torch.cuda.ExternalStream(self.driver.new_stream(), self._index)

    def allows_tf32(self) -> bool:
        return bool(self._precision() == "tf32")

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        # The caller's stream may be in a capture, and its thread may allocate from a graph's pool.
        return in_threads(self._upload_aside, [array], 1)[0]

    def _upload_aside(self, array: NDArray[Any]) -> torch.Tensor:
        torch.cuda.set_device(self._index)
        with self.driver.beside_captures(), torch.cuda.stream(self._side):
            return super().upload(array)


class InterpreterStreams(Streams):
    """CPU tensors under `TRITON_INTERPRET=1`, where a launch returns when it is done."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.is_only, self.current = device, True, partial(int)
        self.empty = _C._dynamo.guards._empty_strided_cpu

    def keep_until_done(self, tensor: torch.Tensor) -> None:
        pass


@cache
def streams(device: torch.device) -> Streams:
    return {"cuda": CudaStreams, "xpu": Streams, "cpu": InterpreterStreams}[device.type](device)
