"""A pytest plugin that runs Intel's compiled kernels on its OpenCL runtime for CPUs.

They take the interpreter's place. `INTEL_OPENCL` names the runtime's library, and `.ci/intel` sets
everything up. A CPU has no DPAS, so products are compiled to plain multiplications. Tensors get
the high addresses of Intel's cards, whose top byte is dropped only where the CPU follows them.
"""

import ctypes
import os
from ctypes import byref, c_int, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import replace

import numpy as np
import old_intel
import on_gpu
import pytest
from strided_einsum_kernels.gpu import build

from strided_einsum.backends.gpu import binaries, fallback, runner
from strided_einsum.model.gpu.hardware import GPUS

OPENCL = ctypes.CDLL(os.environ["INTEL_OPENCL"])
TARGET = old_intel.target(dpas=False)
ANY_DEVICE, OP_EXTENSION, OP_EXECUTION_MODE, OP_CAPABILITY = 0xFFFFFFFF, 10, 16, 17
HIGH = 0xFF << 56


def call(name, *arguments):
    status = getattr(OPENCL, name)(*arguments)
    assert status == 0, f"{name} returned {status}"


def create(name, *arguments):
    function, status = getattr(OPENCL, name), c_int()
    function.restype = c_void_p
    handle = function(*arguments, byref(status))
    assert status.value == 0, f"{name} returned {status.value}"
    return c_void_p(handle)


platform, device = c_void_p(), c_void_p()
call("clGetPlatformIDs", 1, byref(platform), None)
call("clGetDeviceIDs", platform, c_int64(ANY_DEVICE), 1, byref(device), None)
context = create("clCreateContext", None, 1, byref(device), None, None)
queue = create("clCreateCommandQueueWithProperties", context, device, None)


def without_hints(spirv):
    """The runtime refuses `SPV_INTEL_kernel_attributes`, which only bounds a group's size."""
    words = np.frombuffer(spirv, np.uint32)
    kept, at = [words[:5]], 5
    while at < len(words):
        length, code = divmod(int(words[at]), 1 << 16)
        own, at = words[at : at + length], at + length
        is_hint = code == OP_EXTENSION and b"SPV_INTEL_kernel_attributes" in own.tobytes()
        is_hint |= code in (OP_CAPABILITY, OP_EXECUTION_MODE) and any(
            5892 <= x <= 5897 for x in own[1 + (code == OP_EXECUTION_MODE) :][:1]
        )
        kept += [] if is_hint else [own]
    return np.concatenate(kept).tobytes()


def flat(values):
    return [y for x in values for y in (flat(x) if isinstance(x, tuple | list) else [x])]


def on_opencl(variant):
    spec = variant.spec
    multiplies = variant.kernel in ("gemm", "general") and spec.block_n > 1
    if multiplies and (spec.source.part.is_fp64() or spec.math == "float64"):
        pytest.skip("this version of Triton has no float64 dot")
    if any(tensor.described for tensor in spec.tensors):
        pytest.skip("this version of Triton has no descriptors")
    compiled = build.compile_variant(variant, TARGET)
    spirv, metadata = without_hints(compiled.asm["spv"]), compiled.metadata
    program = create("clCreateProgramWithIL", context, spirv, c_size_t(len(spirv)))
    call("clBuildProgram", program, 1, byref(device), None, None, None)
    kernel = create("clCreateKernel", program, metadata.name.encode())
    types = flat(list(build._specialized(variant)[1].values()))[:-1]
    lanes = metadata.num_warps * metadata.threads_per_warp

    def launch(programs, stream, *arguments):
        for i, (kind, x) in enumerate(zip(types, flat(arguments), strict=True)):
            if kind.startswith("*"):
                call("clSetKernelArgSVMPointer", kernel, i, c_void_p(x & ~HIGH))
            else:
                assert -(2**63) <= x < 2**63  # as Intel's launcher requires
                value = {"i32": c_int32, "i64": c_int64}[kind](x)
                call("clSetKernelArg", kernel, i, c_size_t(ctypes.sizeof(value)), byref(value))
        if metadata.shared:
            call("clSetKernelArg", kernel, len(types), c_size_t(metadata.shared), None)
        sizes = byref(c_size_t(programs * lanes)), byref(c_size_t(lanes))
        call("clEnqueueNDRangeKernel", queue, kernel, 1, None, *sizes, 0, None, None)
        call("clFinish", queue)

    def write(programs, stream, table, words):
        binaries._with_signed_words(launch)(programs, stream, table, words)
        written = (ctypes.c_uint64 * len(words)).from_address(table)
        assert list(written) == [x % 2**64 for x in words]
        written[:] = [x & ~HIGH if given >= HIGH else x for x, given in zip(written, words)]

    return binaries.Binary(write if variant == build.WRITE_WORDS else launch)


binaries._interpreted, fallback._OLDEST_TRITON = on_opencl, (3, 3)
runner._address = lambda tensor: tensor.data_ptr() and tensor.data_ptr() | HIGH
on_gpu.GPU = replace(GPUS["b580"], units=2)
