"""Large results reuse the memory of dead results, and never of live ones."""

import io
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support.libraries import torch

import strided_einsum as se
from strided_einsum.backends.cpu import results
from strided_einsum.frontend.cache import CALLS

N = 600
libraries = pytest.mark.parametrize("library", ["numpy", "torch"])


@pytest.fixture(autouse=True)
def nothing_kept():
    se.release_memory()
    yield
    se.release_memory()


def outer(value, library="numpy"):
    wrap = torch.from_numpy if library == "torch" else np.asarray
    return se.einsum("a,b->ab", wrap(np.full(N, float(value))), wrap(np.ones(N)), order="C")


def new(size_bytes, library="numpy"):
    return results.new(results.maker(library, "uint8"), (size_bytes,), (1,))


def address(x):
    return x.ctypes.data if isinstance(x, np.ndarray) else x.data_ptr()


@libraries
def test_a_loop_settles_on_two_blocks(library):
    seen, others = set(), []
    for value in range(10):
        result = outer(value, library)
        assert (result == value).all()
        seen.add(address(result) if value > 2 else None)
        others.append(np.empty((N, N)))  # would take any block that the C library got back
    assert len(seen - {None}) == 2


@libraries
def test_sizes_that_never_repeat_share_a_few_blocks(library, rng):
    seen, others = set(), []
    for size in rng.integers(1 << 20, 8 << 20, 100).tolist():
        result = new(size, library)
        assert result.nbytes == size and address(result) % 64 == 0
        seen.add(address(result))
        others.append(np.empty(size, np.uint8))
    assert len(seen) < 20


def test_a_small_result_does_not_pin_a_large_block():
    for _ in range(2):
        large = address(new(16 << 20))
    assert address(new(4 << 20)) != large and address(new(12 << 20)) == large


@libraries
def test_threads_never_share_a_block(library):
    def work(value):
        for size in range(600_000, 900_000, 1000):
            result = new(size, library)
            result[:] = value
            assert result.min() == result.max() == value

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.parametrize(
    "library, hold, read",
    [
        ("numpy", lambda x: x[5:].T, np.asarray),
        ("numpy", memoryview, np.asarray),
        ("torch", lambda x: x[5:].T, np.asarray),
        ("torch", lambda x: x.numpy(), np.asarray),
        ("torch", np.from_dlpack, np.asarray),
        ("torch", lambda x: x._lazy_clone(), np.asarray),
        ("torch", lambda x: x.untyped_storage(), lambda s: torch.empty(0).double().set_(s)),
    ],
)
def test_whatever_holds_a_result_keeps_its_values(library, hold, read):
    held = [hold(outer(value, library)) for value in range(6)]
    for value, holder in enumerate(held):
        assert (read(holder) == value).all()


def test_a_torch_storage_dies_with_its_last_tensor():
    from torch.multiprocessing.reductions import StorageWeakRef

    for value in range(4):
        result = outer(value, "torch")
        watchers = weakref.ref(result.untyped_storage()), StorageWeakRef(result.untyped_storage())
        del result
        assert watchers[0]() is None and watchers[1].expired()


def test_a_recycled_array_is_an_ordinary_one():
    for _ in range(4):
        result = outer(3)
    assert result.flags.owndata and result.base is None
    assert np._core.multiarray.get_handler_name() == "default_allocator"
    result.resize((N + 1, N))
    assert (result[:N] == 3).all() and not result[N].any()
    result.resize(1)
    watcher = weakref.ref(result)
    del result
    assert watcher() is None and (outer(4) == 4).all()


def test_a_recycled_torch_tensor_is_an_ordinary_one():
    outer(1, "torch")
    for spoil in (torch.Tensor.share_memory_, torch.Tensor.numpy, lambda x: x.resize_(2 * N, N)):
        spoil(outer(2, "torch"))
        result = outer(3, "torch")
        assert not result.is_shared() and result.untyped_storage().nbytes() == result.nbytes
        torch.save(result, file := io.BytesIO())
        assert (torch.load(io.BytesIO(file.getvalue())) == 3).all()
        assert (result.resize_(2 * N, N)[:N] == 3).all()
        assert result.untyped_storage().resize_(0).nbytes() == 0
        del result


def resident_bytes():
    return psutil.Process().memory_info().rss


@pytest.mark.parametrize("options", [{}, {"dtype": "float64"}, {"strip_exponent": True}])
def test_a_release_frees_torch_plans_without_the_garbage_collector(options):
    se.release_memory()
    for _ in range(2):
        se.einsum("ab,ab->", *[torch.ones(9, 9)] * 2, **options)
    (job,) = CALLS.values()
    se.release_memory()
    assert sys.getrefcount(job) == 2  # ours, and the argument's


def test_a_result_that_dies_after_a_release_is_freed():
    for _ in range(2):
        result = se.einsum("a,b->ab", np.ones(3000), np.ones(3000))
    se.release_memory()
    before, size = resident_bytes(), result.nbytes
    del result
    assert before - resident_bytes() > size / 2


def test_one_large_result_is_not_kept_and_growing_ones_do_not_pile_up():
    before = resident_bytes()
    new(80 << 20)[:] = 1
    assert resident_bytes() - before < 20 << 20
    for megabytes in (35, 48, 64, 84):
        new(megabytes << 20)[:] = 1
    assert resident_bytes() - before < 100 << 20
