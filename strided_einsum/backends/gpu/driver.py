"""Graphs, built node by node through CUDA's driver or HIP's runtime.

torch can only make a graph by capturing a stream. While any stream is being captured, another
thread's device-wide synchronize or random draw fails. Building a graph disturbs nobody.
"""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Iterator, Sequence
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

import torch

from .binaries import Binary

_NON_BLOCKING, _RELAXED = 1, 2

#: A `CUgraphEdgeData` that lets the later kernel start once the earlier one says so.
_PROGRAMMATIC = bytes([1, 0, 1, 0, 0, 0, 0, 0])


class Node(NamedTuple):
    """One launch. With `overlapped` it may start before those it depends on have ended."""

    binary: Binary
    programs: int
    arguments: Sequence[int]
    overlapped: bool


class _CudaNode(ctypes.Structure):
    """`CUDA_KERNEL_NODE_PARAMS_v1`."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", c_void_p),
        ("extra", c_void_p),
    )


class _HipNode(ctypes.Structure):
    """`hipKernelNodeParams`."""

    _fields_ = (
        ("block", c_uint * 3),
        ("extra", c_void_p),
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("arguments", c_void_p),
        ("shared_bytes", c_uint),
    )


class Driver:
    """The calls that CUDA and HIP share, named without their `prefix`, "cu" or "hip"."""

    def __init__(self, library: Any, prefix: str) -> None:
        self._library, self._prefix = library, prefix
        self._node = _CudaNode if prefix == "cu" else _HipNode
        self._overlaps = hasattr(library, "cuGraphAddDependencies_v2")  # since CUDA 12.3

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, self._prefix + name)(*arguments):
            raise RuntimeError(f"{self._prefix}{name} failed with error {status}")

    def _create(self, name: str, *arguments: Any) -> c_void_p:
        self.call(name, byref(handle := c_void_p()), *arguments)
        return handle

    def new_stream(self) -> int:
        """A stream of the current device that waits for no other, and that nobody captures."""
        name = "StreamCreate" if self._prefix == "cu" else "StreamCreateWithFlags"
        return self._create(name, _NON_BLOCKING).value or 0

    @contextlib.contextmanager
    def beside_captures(self) -> Iterator[None]:
        """Let this thread allocate, wait and free while some other stream is being captured."""
        self.call("ThreadExchangeStreamCaptureMode", byref(mode := ctypes.c_int(_RELAXED)))
        try:
            yield
        finally:
            self.call("ThreadExchangeStreamCaptureMode", byref(mode))

    def build(self, levels: Sequence[Sequence[Node]]) -> c_void_p:
        """An executable graph, in which each level's nodes depend on all of the level before."""
        with self.beside_captures():
            graph = self._create("GraphCreate", 0)
            try:
                before: list[c_void_p] = []
                for level in levels:
                    before = [self._add(graph, node, before) for node in level]
                return self._create("GraphInstantiateWithFlags", graph, c_uint64(0))
            finally:
                self.call("GraphDestroy", graph)

    def destroy(self, executable: c_void_p) -> None:
        """Launches that are under way still finish."""
        with self.beside_captures():
            self.call("GraphExecDestroy", executable)

    def _add(self, graph: c_void_p, node: Node, before: Sequence[c_void_p]) -> c_void_p:
        # Triton appends two pointers to scratch memory, which these kernels do not use.
        words = [c_uint64(word) for word in (*node.arguments, 0, 0)]
        pointers = (c_void_p * len(words))(*map(ctypes.addressof, words))
        parameters = self._node(
            function=node.binary.function,
            grid=(node.programs, 1, 1),
            block=(node.binary.threads, 1, 1),
            shared_bytes=node.binary.shared_bytes,
            arguments=ctypes.addressof(pointers),
        )
        added = self._create("GraphAddKernelNode", graph, None, c_size_t(0), byref(parameters))
        for earlier in before:
            edge = graph, byref(earlier), byref(added)
            if node.overlapped and self._overlaps:
                self.call("GraphAddDependencies_v2", *edge, _PROGRAMMATIC, c_size_t(1))
            else:
                self.call("GraphAddDependencies", *edge, c_size_t(1))
        return added


class Graph:
    """Launches that reach a stream in one call."""

    def __init__(self, driver: Driver, levels: Sequence[Sequence[Node]]) -> None:
        self._driver, self._executable = driver, driver.build(levels)
        weakref.finalize(self, driver.destroy, self._executable).atexit = False

    def launch(self, stream: int) -> None:
        self._driver.call("GraphLaunch", self._executable, c_void_p(stream))


@cache
def driver() -> Driver:
    """The driver that torch has loaded."""
    if torch.version.hip:  # torch ships its own copy, whose symbols its extension module reaches
        return Driver(ctypes.CDLL(torch._C.__file__), "hip")
    return Driver(ctypes.CDLL("libcuda.so.1"), "cu")
