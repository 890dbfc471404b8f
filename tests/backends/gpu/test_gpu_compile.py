"""Real launches, compiled for cards that are not here. This shows good code, never right results.

`INTEL_TRITON` names a folder that holds triton-xpu 3.3.0b1, which `.ci/intel` installs.
"""

import functools
import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from support.libraries import DEVICE, cases

from strided_einsum.model.gpu.hardware import GPUS
from strided_einsum.model.gpu.stem import has_stems

AMD = ["mi250x", "mi300x", "mi355x", "rx7900xtx"]
NVIDIA = ["a100", "h100"]
needs_intel = pytest.mark.skipif("INTEL_TRITON" not in os.environ, reason="run .ci/intel")
INTEL = [pytest.param("max1550", marks=needs_intel)]

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the card's own Triton is under test")


def with_sources(folders):
    """An environment outside the interpreter, with `folders` and our sources on the path."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    root = Path(__file__).parents[3]
    folders = [*folders, environment.get("PYTHONPATH", ""), str(root), str(root / "kernels")]
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


@functools.cache
def compiled(card, *drawn):
    environment = with_sources([os.environ["INTEL_TRITON"]] if GPUS[card].vendor == "intel" else [])
    command = [sys.executable, Path(__file__).with_name("compile_offline.py"), card, *drawn]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


def gemms(card):
    return [row for row in compiled(card) if row["kernel"] == "gemm"]


@cases("card", AMD + NVIDIA + INTEL)
def test_every_kernel_compiles_and_fits(card):
    rows = compiled(card)
    stem = {"stem"} if has_stems(GPUS[card], "float32") else set()
    assert {row["kernel"] for row in rows} == {"gemm", "direct", "reduce", "general", *stem}
    assert {row["indirect"] for row in rows} == {False, True}
    assert max(row["shared"] for row in rows) <= GPUS[card].shared_bytes


@cases("card", ["mi300x", "rx9070xt", "t4", "rtx4090", "b200"])
def test_the_largest_tiles_of_drawn_calls_fit(card):
    rows = compiled(card, "150", "2")
    assert len(rows) == 2 and max(row["shared"] for row in rows) <= GPUS[card].shared_bytes


@cases("card", AMD + NVIDIA + INTEL)
def test_matrix_instructions_are_where_the_model_expects(card):
    assert any(row["matrix"] for row in gemms(card))
    assert [row for row in gemms(card) if row["matrix"] != row["model_matrix"]] == []


@cases("card", AMD + NVIDIA + INTEL)
def test_permutation_copy_transposes_on_chip(card):
    (row,) = [row for row in compiled(card) if row["job"] == "permutation"]
    assert row["shared"] >= 4096  # the values, and not just their offsets


@cases("card", AMD + NVIDIA)
def test_nothing_spills(card):
    """GEMM tiles fill the registers. NVIDIA's may go over by a few, and AMD's outside the loop."""
    for row in compiled(card):
        is_tiled = row["kernel"] == "gemm" or row.get("tiled")
        assert row["spills"] <= (6 if card in NVIDIA else 32) * bool(is_tiled), row
        assert not row.get("spills_in_loops"), row


@needs_intel
@pytest.mark.skipif("OCLOC" not in os.environ, reason="needs Intel's offline compiler")
@cases("card", ["max1550", "b580"])
def test_intel_spills(card):
    for row in compiled(card):
        assert row["spill_bytes"] <= (4096 if "general complex" in row["job"] else 128), row


@cases("card", AMD + NVIDIA)
def test_shared_memory_estimate(card):
    """The model may be a little high, or miss a few barriers' worth."""
    for row in gemms(card):
        assert 0.45 * row["model"]["shared_bytes"] <= row["shared"], row
        assert row["shared"] <= row["model"]["shared_bytes"] + 1024, row


@cases("card", ["mi250x", "mi300x", "mi355x", *NVIDIA])
def test_stems_pass_their_tiles_between_lanes_unwidened(card):
    """Widened to float64, they would take more than this shared memory."""
    rows = [row for row in compiled(card) if row["kernel"] == "stem"]
    assert len(rows) >= 2 and all(row["matrix"] for row in rows)
    assert all(row["shared"] <= row["model"]["shared_bytes"] for row in rows), rows


@cases("card", AMD)
def test_buffer_loads(card):
    rows = [row for row in compiled(card) if not row["indirect"] and row["kernel"] != "general"]
    lacking = {row["job"] for row in rows if not row["buffer_loads"]}
    # Triton 3.6 gives no buffer loads to float32 in a kernel that has a dot.
    assert lacking <= ({"square float32"} if version("triton").startswith("3.6") else set())


@cases("card", ["mi250x", "mi300x", "mi355x"])
def test_amd_s_main_loop_has_no_masks_where_k_is_ragged(card):
    (row,) = [row for row in gemms(card) if row["job"] == "ragged sum"]
    assert {"buffer_load", "v_mfma"} <= {*row["in_loops"]} <= {"buffer_load", "v_mfma", "ds_write"}


def test_descriptors_become_bulk_copies():
    described = [row for row in gemms("h100") if row["tile"][6]]
    assert described and all(row["block_loads"] for row in described)


WORKERS = """
import sys, threading
from triton.backends.compiler import GPUTarget
from strided_einsum_kernels.gpu import build
build._WORTH_WORKERS, target = 0, GPUTarget("cuda", 80, 32)
from compile_offline import GPUS, launches
jobs = [launches(GPUS["a100"], "a,a->a", dict(a=10**5), f"int{n}") for n in (8, 16, 32, 64)]
variants = [launch.variant for (launch,) in jobs]
here, real = [], build.compile_variant
def spy(variant, target, source=None):
    here.append(source is None and not build._cached(variant, target))
    return real(variant, target, source or build.ASTSource)
build.compile_variant = spy
def late():
    threading.main_thread().join()
    print(len(build.compile_all(variants, target, 2)), sum(here))
sys.frozen = sys.argv[1] == "frozen"
threading.Thread(target=late).start()
"""


@cases("how, compiled_here", [("plain", 0), ("frozen", 4)])
def test_workers_compile_even_after_the_main_thread(tmp_path, how, compiled_here):
    (tmp_path / "random.py").write_text("raise SystemExit")  # which a worker must not import
    environment = with_sources([str(Path(__file__).parent)])
    environment["TRITON_CACHE_DIR"] = str(tmp_path / "cache")
    command = [sys.executable, "-P", "-c", WORKERS, how]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["4", str(compiled_here)], done.stderr[-3000:]
