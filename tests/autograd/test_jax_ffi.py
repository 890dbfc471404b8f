"""Our kernels as XLA's custom calls."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from strided_einsum_kernels.cpu import xla
from support.libraries import cases
from support.operands import draw
from support.processes import run

import strided_einsum as se

jax = pytest.importorskip("jax")
jnp = jax.numpy
RING, SHAPES = "abx,bc,cdx,de->ea", [(40, 50, 3), (50, 45), (45, 60, 3), (60, 35)]


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_our_offsets_match_the_header():
    facts = [f"XLA_FFI_{name} == {value}" for name, value in xla.CONSTANTS.items()]
    for name, word in xla.FIELDS.items():
        struct, _, field = name.partition(".")
        facts.append(f"offsetof(XLA_FFI_{struct}, {field}) == {8 * word}")
    facts += [
        f"XLA_FFI_API_MAJOR == {xla.MAJOR} && XLA_FFI_API_MINOR >= {xla.MINOR}",
        "offsetof(XLA_FFI_Api_Version, minor_version) == 20",
        "offsetof(XLA_FFI_Error_Create_Args, extension_start) == 8",
        "sizeof(XLA_FFI_Extension_Type) == 4 && sizeof(XLA_FFI_Handler_Traits) == 4",
    ]
    lines = ['#include "xla/ffi/api/c_api.h"', *[f"static_assert({fact});" for fact in facts]]
    command = ["g++", "-std=c++17", "-fsyntax-only", "-fpermissive", f"-I{jax.ffi.include_dir()}"]
    done = subprocess.run(
        [*command, "-xc++", "-"], input="\n".join(lines), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@cases("dtypes", ["ffff", "FfFF"])
@cases("transform", ["value", "grad", "jvp", "second", "vmap of grad", "scan", "remat"])
def test_transforms_that_keep_a_tape(rng, transform, dtypes):
    a, *others = [jnp.asarray(draw(rng, shape, x)) / 5 for shape, x in zip(SHAPES, dtypes)]

    def transformed(einsum):
        f = lambda *x: (abs(einsum(RING, *x)) ** 2).sum()
        grad = jax.grad(f, (0, 1, 2, 3))
        return {
            "value": partial(einsum, RING),
            "grad": grad,
            "jvp": lambda *x: jax.jvp(f, x, x),
            "second": jax.grad(lambda *x: sum([(abs(g) ** 2).sum() for g in grad(*x)]), (0, 3)),
            "vmap of grad": lambda a, *x: jax.vmap(lambda a: grad(a, *x))(jnp.stack([a, a * a])),
            "scan": lambda a, *x: jax.lax.scan(lambda a, _: (a / 2, f(a, *x)), a, length=3),
            "remat": jax.grad(jax.checkpoint(f), (0, 2)),
        }[transform]

    ours = jax.jit(transformed(se.einsum))
    text = ours.lower(a, *others).as_text()
    assert "strided_einsum_" in text and "callback" not in text
    results = ours(a, *others), jax.jit(transformed(jnp.einsum))(a, *others)
    for got, want in zip(*map(jax.tree.leaves, results), strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_allclose(got, want, atol=1e-3 * abs(want).max())


def test_a_compiled_function_outlives_our_caches_and_serves_many_threads():
    f = jax.jit(lambda x: se.einsum("ab,bc,cd->ad", x, x, x, threads=2))
    operands = [jnp.full((200, 200), float(i)) for i in range(8)]
    f(operands[0]).block_until_ready()
    se.release_memory()
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: np.unique(f(x)).tolist(), operands * 3))
    assert results == [[200**2 * i**3] for i in range(8)] * 3


def test_a_workspace_that_cannot_be_had_is_an_error(monkeypatch):
    message = xla.message
    monkeypatch.setattr(xla, "message", lambda code, team, _, x: message(code, team, 1 << 60, x))
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED.*no memory for its workspace"):
        jax.jit(lambda x: se.einsum("ab,bc", x, x))(jnp.ones((99, 99))).block_until_ready()


def test_a_gradient_is_summed_across_a_mesh():
    code = """
    import jax, numpy as np, strided_einsum as se
    from jax.sharding import Mesh, PartitionSpec as P
    x, w = np.repeat([1.0, 3.0], 64 * 80).reshape(128, 80), np.ones((80, 72))
    mesh, specs = Mesh(np.array(jax.devices()), "x"), dict(in_specs=(P("x"), P()), out_specs=P("x"))
    f = jax.shard_map(lambda x, w: se.einsum("ij,jk->ik", x, w), mesh=mesh, **specs)
    of_x, of_w = jax.jit(jax.grad(lambda x, w: f(x, w).sum(), (0, 1)))(x, w)
    print(of_x[0, 0], *[shard.data[0, 0] for shard in of_w.addressable_shards])
    """
    assert run(code, XLA_FLAGS="--xla_force_host_platform_device_count=2") == "72.0 256.0 256.0"
