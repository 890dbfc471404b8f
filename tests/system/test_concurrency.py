"""Threads, forks and global state."""

import functools
import os
import random
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.libraries import both, cases, on_posix, torch
from support.operands import make
from support.oracle import agree, expect, verify

import strided_einsum as se


def together(jobs):
    gate = threading.Barrier(len(jobs))

    def start(job):
        gate.wait()
        return job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(start, jobs))


def in_forked_child(job):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        code = 1
        try:
            job()
            code = 0
        finally:
            os._exit(code)
    give_up = time.monotonic() + 15
    while time.monotonic() < give_up:
        done, status = os.waitpid(pid, os.WNOHANG)
        if done:
            assert status == 0, f"child ended with {os.waitstatus_to_exitcode(status)}"
            return
        time.sleep(0.005)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    pytest.fail("the forked child hung")


def global_settings():
    settings = [
        random.getstate(),
        np.random.get_state()[1].tobytes(),
        np.random.get_state()[2],
        np.geterr(),
        float(np.float64(5e-324) * 2),
    ]
    if torch is not None:
        settings += [
            torch.get_rng_state().numpy().tobytes(),
            torch.get_num_threads(),
            torch.get_float32_matmul_precision(),
            torch.is_grad_enabled(),
        ]
    return settings


class TestConcurrency:
    @both
    @cases("spread", [0, 1], ids=["one_plan", "many_plans"])
    def test_threads(self, rng, lib, spread):
        eq = "anb,cbn->nca"
        sets = [make(rng, lib, [(50 + spread * i, 4, 60), (55, 60, 4)], "f4") for i in range(4)]

        def repeat(operands):
            return [se.einsum(eq, *operands) for _ in range(15)]

        for operands, results in zip(sets, together([functools.partial(repeat, s) for s in sets])):
            expected = expect(eq, operands)
            for got in results:
                agree(got, *expected)

    @on_posix
    def test_fork_after_use(self, rng):
        operands = make(rng, "np", [(100, 8, 110), (90, 110, 8)], "f4")
        expected = expect("anb,cbn->nca", operands)

        def job():
            return agree(se.einsum("anb,cbn->nca", *operands), *expected)

        job()
        in_forked_child(job)

    @both
    def test_global_settings_are_left_alone(self, rng, lib):
        operands = make(rng, lib, [(3, 3)] * 9, "f4")
        before = global_settings()
        verify("ab,bc,cd,de,ef,fg,gh,hi,ia->", *operands, optimize=True)
        assert global_settings() == before
