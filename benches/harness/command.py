"""Timing a case through `strided-einsum run`, which times and checks its own calls."""

from __future__ import annotations

import contextlib
import io
import re
import tempfile
import time
from typing import Any

import strided_einsum as se
from strided_einsum import cli

from .cases import Case

_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}
_BYTES_PER_SECOND = 7e10
#: OpenBLAS's threads spin so long after the check of the run before.
_SPIN_SECONDS = 0.15


def run_command(case: Case, tensors: bool, budget: float) -> dict[str, Any]:
    """It gets as many calls as the other engines make in `budget` seconds, roughly."""
    seconds = (case.least_bytes + case.flops / 4) / _BYTES_PER_SECOND
    repeats = min(max(int(budget / seconds), 3), 500)
    options = ["--threads", str(case.threads), "--repeat", str(repeats), "--check"]
    options += ["--device", case.device] if tensors else []
    time.sleep(_SPIN_SECONDS)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as out:
        se.save_instance(case.instance, f"{folder}/case.json")
        if status := cli.main(["run", f"{folder}/case.json", *options]):
            return {"error": f"the command ended with status {status}"}
    number, unit = re.findall(r"^time +(\S+) (\w+)", out.getvalue(), re.MULTILINE)[0]
    return {"seconds": float(number) * _UNITS[unit]}
