import importlib.util

import pytest
from support.programs import watch_gpu

# These tests run on the card that `EINSUM_DEVICE` names, or else in Triton's interpreter.
if not all(importlib.util.find_spec(name) for name in ("torch", "triton")):
    collect_ignore = [
        "test_gpu_kernels.py",
        "test_gpu_compile.py",
        "test_gpu_calls.py",
        "test_gpu_routes.py",
        "test_gpu_large.py",
        "test_gpu_gradients.py",
    ]
else:

    @pytest.fixture(autouse=True)
    def checked_gpu_programs(monkeypatch):
        watch_gpu(monkeypatch)
