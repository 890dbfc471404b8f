"""The CPU backend in a process of its own: the kernel cache, threads, signals and imports."""

import os
import platform
import subprocess
import sys

import pytest
from support.libraries import on_posix
from support.processes import run

CONTRACT = """
import numpy as np, strided_einsum as se
a = np.arange(210_000.0).reshape(70, 50, 60) % 7
assert np.array_equal(se.einsum("abc,dcb->da", a, a.swapaxes(1, 2), threads=2),
                      np.einsum("abc,dbc->da", a, a))
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_damaged_cache_is_compiled_again(tmp_path):
    run(CONTRACT, STRIDED_EINSUM_CACHE=tmp_path)
    good = contents(tmp_path)
    names = sorted(good)
    for i, name in enumerate(names):
        code = good[name]
        damage = [b"", code[: len(code) // 2], code[:-200] + bytes(200), good[names[i - 1]]]
        (tmp_path / name).write_bytes(damage[i % 4])
    run(CONTRACT, STRIDED_EINSUM_CACHE=tmp_path)
    mended = contents(tmp_path)
    assert all([len(mended[name]) >= len(good[name]) for name in names])
    run(CONTRACT, STRIDED_EINSUM_CACHE=tmp_path)
    assert contents(tmp_path) == mended


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    run(CONTRACT, STRIDED_EINSUM_CACHE=tmp_path / "file" / "cache")
    assert contents(tmp_path) == {"file": b""}


def test_another_processor_shares_no_code(tmp_path):
    run(CONTRACT, STRIDED_EINSUM_CACHE=tmp_path)
    first = contents(tmp_path)
    run(CONTRACT, STRIDED_EINSUM_CACHE=tmp_path, STRIDED_EINSUM_DISABLE="avx fma f16c crc")
    if platform.machine() in ("x86_64", "AMD64"):
        assert len(contents(tmp_path)) >= 2 * len(first) - 4
    assert first.items() <= contents(tmp_path).items()


def test_small_calls_compile_nothing(tmp_path):
    code = """
    import sys, numpy as np, strided_einsum as se
    a = np.ones((9, 9))
    se.einsum("ab,bc->ca", a, a), se.einsum("a,b,b->a", *a[:3])
    se.tensordot(a, a, 1), se.permute(a)
    print(sorted({"numba", "torch", "triton", "joblib"} & sys.modules.keys()))
    """
    assert run(code, STRIDED_EINSUM_CACHE=str(tmp_path)) == "[]"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("call, limit", [("threads=1", ""), ("", "1")])
def test_one_thread_starts_no_other(call, limit):
    code = f"""
    import psutil, numpy as np, strided_einsum as se
    a, before = np.ones((1500, 1500)), psutil.Process().num_threads()
    assert se.einsum("ab,bc->ac", a, a, {call})[0, 0] == 1500
    print(1 + psutil.Process().num_threads() - before)
    """
    assert run(code, **({"OMP_NUM_THREADS": limit} if limit else {})) == "1"


@pytest.mark.parametrize("threads", [1, 2])
def test_an_interrupt_ends_a_long_contraction(threads):
    code = f"""
    import signal, threading, numpy as np, strided_einsum as se
    a = np.broadcast_to(np.ones(1), (1000, 10**6))  # several minutes of arithmetic
    b = np.broadcast_to(np.ones(1), (10**6, 10_000))
    plan = se.plan("ab,bc->ac", a, b, threads={threads})
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    try:
        plan(a, b)
    except KeyboardInterrupt:
        print(se.einsum("ab,bc->ac", a[:, :300], b[:300, :300], threads={threads}).mean())
    """
    assert run(code) == "300.0"


@on_posix
def test_a_forked_child_gets_workers_of_its_own():
    code = (
        CONTRACT
        + """
import os
from strided_einsum_kernels.cpu import pool, teams
if os.fork() == 0:
    got = se.einsum("abc,dbc->da", a, a, threads=2)
    right = np.array_equal(got, np.einsum("abc,dbc->da", a, a))
    os._exit(1 + teams._memory[pool._HIRED] if right else 99)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    )
    assert run(code) == "2"


def test_the_kernels_compile_for_neon():
    code = """
    import llvmlite.binding as llvm, numpy as np
    from strided_einsum_kernels.cpu import host

    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    arm = host.Host("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", 16, 32, 1 << 20)
    host.host = lambda: arm
    machine = llvm.Target.from_triple(arm.triple).create_target_machine(arm.cpu, arm.features)
    listings = {}

    def compile_only(name, store, make_ir):
        listings[name] = machine.emit_assembly(llvm.parse_assembly(make_ir()))
        return 1

    from strided_einsum_kernels import native
    from strided_einsum_kernels.cpu import jit

    jit.load_module, native.compiled = compile_only, lambda planner: planner
    from strided_einsum_kernels.cpu import pool, teams

    teams.rouser = lambda: pool.rouse  # which compiles it, and runs nothing
    import strided_einsum as se

    for dtype in ("f4", "f8", "c8", "c16", "i4", "?"):
        a, b = np.empty((300, 90, 310), dtype), np.empty((310, 300, 95), dtype)
        str(se.plan("abc,cad->db", a, b, threads=2)), str(se.plan("abc,abc->a", a, a))
    big, factors = np.empty((64, 64, 64, 32)), [np.empty(64)] * 3
    path = [(0, 1), (0, 2), (0, 1)]
    str(se.plan("abcd,a,b,c->abcd", big, *factors, optimize=path))
    str(se.plan("ab,b->a", np.empty((900, 900), "f4"), np.empty(900)))
    str(se.plan("a->", np.empty(10**6)[::2]))
    from strided_einsum_kernels.cpu import allocator
    allocator._malloc(), allocator._free(), allocator._release()
    for kernel in ("product", "convert", "gather", "allocator"):
        assert any(name.startswith(kernel) for name in listings), kernel
    floats = [text for name, text in listings.items() if name.startswith("gemm_kernel")]
    print(sum("fmla" in text for text in floats) >= 2, "pool_parallel" in listings)
    """
    assert run(code) == "True True"


@on_posix
def test_interrupts_at_any_moment_leave_the_pool_free():
    code = """
    import signal, numpy as np, strided_einsum as se
    from strided_einsum_kernels.cpu import pool, teams
    a = np.ones((128, 128))
    se.einsum("ab,bc->ac", a, a, threads=2)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for i in range(1000):
        try:
            signal.setitimer(signal.ITIMER_REAL, 1e-5 + i * 1e-7)
            while True:
                se.einsum("ab,bc->ac", a, a, threads=2)
        except KeyboardInterrupt:
            pass
    print(teams._memory[pool.RUNNING], se.einsum("ab,bc->ac", a, a).mean())
    """
    assert run(code) == "0 128.0"


@on_posix
def test_kept_memory_is_given_up_before_a_call_fails():
    code = """
    import resource, numpy as np, psutil, strided_einsum as se
    a, b = np.ones(4000), np.ones(4001)
    for _ in range(3):
        se.einsum("a,b->ab", a, a, threads=1)
    room = psutil.Process().memory_info().vms + (60 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    print(se.einsum("a,b->ab", a, b, threads=1).sum())
    """
    assert run(code) == "16004000.0"


def test_spawned_workers_share_a_cold_cache(tmp_path):
    (script := tmp_path / "main.py").write_text(
        f"""
import multiprocessing
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        pool.starmap(exec, [({CONTRACT!r}, dict())] * 3)
    exec({CONTRACT!r})
"""
    )
    environment = {**os.environ, "STRIDED_EINSUM_CACHE": str(tmp_path / "cache")}
    assert subprocess.run([sys.executable, script], env=environment).returncode == 0
