"""A process of its own for one engine, which a crash or a hopeless call takes down alone."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import signal
import warnings
from typing import Any
from unittest import mock

from .cases import Case
from .measure import Run, measure

THREAD_VARIABLES = ("OMP", "OPENBLAS", "MKL", "BLIS", "TBLIS", "NUMBA")


class Worker:
    """Measures cases one at a time. The process starts on demand, and again after it is lost."""

    def __init__(self, engine: str, budget: float, timeout: float) -> None:
        self.engine, self.budget, self.timeout = engine, budget, timeout
        self._process: Any = None

    def measure(self, case: Case, best: float = math.inf) -> Run:
        """The run, or `{"error": why}`. `best` is the time of the fastest peer so far."""
        if self._process is None:
            self._start(case.threads)
        os.killpg(self._process.pid, signal.SIGCONT)
        # A first call also loads libraries and kernels, which takes longest on a GPU.
        grace = 2 if case.device == "cpu" else 15
        first_call = min(self.timeout, grace + 2.5 * best)
        try:
            self._pipe.send((self.engine, case, self.budget, best))
            for limit in (self.timeout, first_call, 4 * self.timeout + self.budget):
                if not self._pipe.poll(limit):
                    self.close()
                    return {"error": f"stopped after {limit:.3g} s"}
                if (run := self._pipe.recv()) is not None:
                    break
        except (EOFError, ConnectionError):
            self._process.join()
            run = {"error": f"the process died with status {self._process.exitcode}"}
            self.close()
        if "error" in run and case.device != "cpu" and "CUDA error" in run["error"]:
            self.close()  # such errors stick to the process
        if self._process is not None:  # BLAS's threads would spin on, in the next engine's turn
            os.killpg(self._process.pid, signal.SIGSTOP)
        return run

    def _start(self, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end,))
        # Libraries read these as they load, so the process has to inherit them.
        limits = {f"{name}_NUM_THREADS": str(threads) for name in THREAD_VARIABLES}
        with mock.patch.dict(os.environ, limits):
            self._process.start()
        far_end.close()
        self._pipe.recv()

    def close(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(pipe: Any) -> None:
    os.setpgid(0, 0)  # so that the processes which a path search starts end with this one
    pipe.send(None)
    warnings.simplefilter("ignore")
    while True:
        engine, case, budget, best = pipe.recv()
        try:
            run = measure(engine, case, budget, best, started=lambda: pipe.send(None))
        except Exception as error:
            run = {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"}
        pipe.send(run)
