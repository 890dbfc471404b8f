"""The structs and calls that we spell for CUDA and HIP, against the headers in Triton's wheel."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest
import triton

from strided_einsum.backends.gpu import driver

BACKENDS = Path(triton.__file__).parent / "backends"
CALLS = """GraphCreate GraphDestroy GraphAddKernelNode GraphAddDependencies GraphLaunch
GraphInstantiateWithFlags GraphExecDestroy ThreadExchangeStreamCaptureMode""".split()
HIP = dict(
    folder="amd",
    header="hip/hip_runtime_api.h",
    struct=("hipKernelNodeParams", driver._HipNode),
    fields="blockDim extra func gridDim kernelParams sharedMemBytes",
    constants=("hipStreamNonBlocking", "hipStreamCaptureModeRelaxed"),
    calls=[f"hip{name}" for name in (*CALLS, "StreamCreateWithFlags")],
)
CUDA = dict(
    folder="nvidia",
    header="cuda.h",
    struct=("CUDA_KERNEL_NODE_PARAMS_v1", driver._CudaNode),
    fields="func gridDimX blockDimX sharedMemBytes kernelParams extra",
    constants=("CU_STREAM_NON_BLOCKING", "CU_STREAM_CAPTURE_MODE_RELAXED"),
    calls=[f"cu{name}" for name in (*CALLS, "StreamCreate")],
)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("vendor", [HIP, CUDA], ids=["hip", "cuda"])
def test_our_declarations_match_the_headers(vendor):
    name, ours = vendor["struct"]
    facts = [f"sizeof({name}) == {ctypes.sizeof(ours)}"]
    for theirs, (field, _) in zip(vendor["fields"].split(), ours._fields_, strict=True):
        facts.append(f"offsetof({name}, {theirs}) == {getattr(ours, field).offset}")
    values = driver._NON_BLOCKING, driver._RELAXED
    facts += [f"{constant} == {value}" for constant, value in zip(vendor["constants"], values)]
    facts += [f"sizeof(&{call})" for call in vendor["calls"]]
    lines = ["#include <cstddef>", f"#include <{vendor['header']}>"]
    lines += [f"static_assert({fact});" for fact in facts]
    include = BACKENDS / vendor["folder"] / "include"
    command = ["g++", "-std=c++17", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", f"-I{include}"]
    done = subprocess.run(
        [*command, "-xc++", "-"], input="\n".join(lines), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
