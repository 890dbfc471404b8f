"""What differs between torch's CUDA (and ROCm) devices, its XPU devices, and the interpreter."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import triton

_CAPTURE_LOCK = threading.Lock()


class Streams:
    """The streams of a device without graphs. `current` gives the raw handle."""

    has_graphs = False

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._index = self._module.current_device() if device.index is None else device.index
        self.current = partial(triton.runtime.driver.active.get_current_stream, self._index)

    def is_current(self) -> bool:
        return bool(self._module.current_device() == self._index)

    def made_current(self) -> Any:
        return self._module.device(self._index)

    def is_capturing(self) -> bool:
        return False

    def allows_tf32(self) -> bool:
        return torch.get_float32_matmul_precision() != "highest"

    def keep_until_done(self, tensor: torch.Tensor) -> None:
        """Once `tensor` is freed, its memory waits for the work then on the current stream."""
        tensor.record_stream(self._module.current_stream())

    def capture(self, launch: Callable[..., None], *arguments: Any) -> Any:
        """A graph of `launch(*arguments, stream)`, which must only launch kernels."""
        # A graph started in inference mode would leave torch's generator unable to start another.
        with _CAPTURE_LOCK, torch.inference_mode(False):
            graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream(priority=-1)
            with torch.cuda.stream(side):
                graph.capture_begin(capture_error_mode="relaxed")
                try:
                    launch(*arguments, side.cuda_stream)
                finally:
                    graph.capture_end()
        return graph


class CudaStreams(Streams):
    has_graphs = True
    is_capturing = staticmethod(torch.cuda.is_current_stream_capturing)

    def allows_tf32(self) -> bool:
        # This follows `set_float32_matmul_precision`, and does not raise where a program has used
        # the per-backend setting.
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


class InterpreterStreams(Streams):
    """CPU tensors under `TRITON_INTERPRET=1`, where a launch returns when it is done."""

    def __init__(self, device: torch.device) -> None:
        self.current = partial(int)

    def is_current(self) -> bool:
        return True

    def keep_until_done(self, tensor: torch.Tensor) -> None:
        pass


@cache
def streams(device: torch.device) -> Streams:
    return {"cuda": CudaStreams, "xpu": Streams, "cpu": InterpreterStreams}[device.type](device)
