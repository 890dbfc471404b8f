import importlib.util

import pytest
from support.programs import watch_gpu

# These tests run on the card that `EINSUM_DEVICE` names, or else in Triton's interpreter.
if not all(importlib.util.find_spec(name) for name in ("torch", "triton")):
    collect_ignore = [
        "test_gpu_gemm.py",
        "test_gpu_general.py",
        "test_gpu_loops.py",
        "test_gpu_casts.py",
        "test_gpu_schedule.py",
        "test_gpu_compile.py",
        "test_gpu_calls.py",
        "test_gpu_routes.py",
        "test_gpu_large.py",
        "test_gpu_graphs.py",
        "test_gpu_gradients.py",
        "test_gpu_vendors.py",
        "test_gpu_split.py",
        "test_gpu_stems.py",
        "test_gpu_headers.py",
    ]
else:

    @pytest.fixture(autouse=True)
    def checked_gpu_programs(monkeypatch):
        watch_gpu(monkeypatch)


@pytest.fixture
def few_steps_are_tiny(monkeypatch):
    """Steps of the tests' sizes would otherwise all go to the one kernel for tiny steps."""
    monkeypatch.setattr("strided_einsum.backends.gpu.direct.TINY_POINTS", 256)
