"""Time every GEMM candidate on drawn shapes, and compare the model's pick with the best."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import triton

from strided_einsum.backends.gpu import binaries, matrices
from strided_einsum.backends.gpu.loaded import Loaded
from strided_einsum.backends.gpu.schedule import Schedule, schedule
