"""Compile the launches of real jobs for a card that is not here, and print a line of JSON each.

A process of its own, since the other tests put Triton in its interpreter.
Usage: python compile_offline.py CARD [CALLS [MOST]]

With CALLS the jobs are so many drawn products. MOST keeps the tiles with the most shared memory.
"""

import json
import math
import os
import random
import re
import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import triton
from strided_einsum_kernels.gpu.build import WRITE_WORDS, compile_variant
from triton.backends.compiler import GPUTarget

from strided_einsum.backends.gpu import general, planner
from strided_einsum.ir.axes import c_strides
from strided_einsum.ir.binding import Binding, Target
from strided_einsum.ir.equation import parse
from strided_einsum.model.gpu.hardware import GPUS
from strided_einsum.model.gpu.stem import Pass, has_stems, shared_bytes
from strided_einsum.model.gpu.tiles import Tile, arithmetic, footprint
from strided_einsum.passes.pairing import graph_of

SQUARE = "ik,kj->ij", dict(i=4096, j=4096, k=4096)
JOBS = {
    **{f"square {x}": (*SQUARE, x) for x in ("float16", "float32", "float64", "complex64")},
    "square complex128": ("ik,kj->ij", dict(i=1024, j=1024, k=1024), "complex128"),
    "ragged sum": ("ik,jk->ij", dict(i=4096, j=4096, k=4112), "float16"),
    "transposed": ("bki,bjk->bji", dict(b=8, i=1024, j=512, k=768), "bfloat16"),
    "split": ("ik,jk->ij", dict(i=64, j=48, k=65536), "float16"),
    "folded": ("aced,eb->dcba", dict(a=96, b=24, c=84, d=96, e=84), "float16"),
    "gathered": ("akbl,kjl->jba", dict(a=96, b=200, j=128, k=24, l=32), "float16"),
    "permutation": ("abcd->dbca", dict(a=91, b=85, c=77, d=99), "float32"),
    "uneven width": ("ik,kj->ij", dict(i=400_000, j=48, k=512), "float64"),
    "one block": ("ik,jk->ij", dict(i=8192, j=8192, k=24), "float16"),
    "padded rows": ("kai,kj->iaj", dict(a=25, i=411, j=2001, k=3001), "float16"),
    "reduction": ("ik,k->i", dict(i=40, k=1 << 20), "int32"),
    "mixed sum": ("ik,k->i", dict(i=4000, k=5000), "complex128", {0: "uint8", 1: "complex64"}),
    "mixed product": ("ab,ba->ab", dict(a=4000, b=5000), "float32", {0: "bfloat16", 1: "bool"}),
    "network": ("ab,bc,cd,de,ef,fg->ag", dict(a=3, b=3, c=3, d=900, e=40, f=300, g=9), "float32"),
    "scaled product": ("ik,kj->ij", dict(i=300, j=200, k=40), "complex64"),
    "scaled sum": ("ik,k->i", dict(i=4000, k=5000), "float16"),
    "wide offsets": ("ik,kj->ij", dict(i=65536, j=32768, k=1024), "float16"),
    "stem": ("zabc,ad,be,df->zfec", dict(z=3 << 12, a=8, b=16, c=16, d=8, e=16, f=4), "complex64"),
    "real stem": ("abz,ac,bd->dcz", dict(a=4, b=32, c=8, d=16, z=1 << 18), "float32"),
    # Its intermediates are 1.2 GiB each, in an arena of twice that.
    "large arena": ("ai,ik,kj,jb->ab", dict(a=40000, i=64, k=16384, j=16384, b=64), "float16"),
}
GENERAL = [
    *[(x, "sum-product") for x in ("float32", "float16", "complex64", "float64", "complex128")],
    ("int32", "sum-product"),
    ("float32", "log"),
    ("float64", "max-plus"),
]


def launches(gpu, equation, sizes, dtype, stored=(), scaled=False):
    shapes = [[sizes[c] for c in term] for term in equation.partition("->")[0].split(",")]
    network, count = parse(equation, shapes), len(shapes)
    merges = tuple([(count + i - 1 if i else 0, i + 1) for i in range(count - 1)])
    strides, result = tuple(map(c_strides, shapes)), c_strides(network.result_shape)
    gemm = "triton" if "k" in equation and "j" in equation else "auto"
    dtypes = tuple([dict(stored).get(i, dtype) for i in range(count)])
    graph = graph_of(network.inputs, network.output, merges, dtype, dtypes)
    graph = graph._replace(outputs=(graph.outputs[0]._replace(accumulates=scaled),))
    binding = Binding(network.sizes, strides, (result,))
    runner = planner.bind(graph, Target("torch", gemm=gemm), gpu, binding)
    return runner.schedule(scaled=scaled).launches


def drawn_jobs(count):
    choose, jobs = random.Random(0), {}
    dtypes = "float16", "bfloat16", "float32", "float64", "complex64", "complex128"
    while len(jobs) < count:
        batch, m, n, k = [
            group[: choose.randint(group != "z", 2)] for group in ("z", "ia", "jb", "kl")
        ]
        terms = [
            "".join(choose.sample(x, len(x))) for x in (batch + m + k, batch + k + n, batch + m + n)
        ]
        sizes = {c: int(2 ** choose.uniform(1, 13)) for c in batch + m + n + k}
        sizes = {c: -(-x // 16) * 16 if choose.random() < 0.6 else x for c, x in sizes.items()}
        if 10**5 < max(math.prod(map(sizes.get, term)) for term in terms) < 10**9:
            name = f"{choose.choice(['scaled', 'plain', 'plain'])} {len(jobs)}"
            jobs[name] = "{},{}->{}".format(*terms), sizes, choose.choice(dtypes)
    return jobs


def tile_facts(gpu, variant, dtype):
    spec, options = variant.spec, dict(variant.options)
    (a, b, _), sizes = spec.tensors, (spec.block_m, spec.block_n + spec.extra_n, spec.block_k)
    shape = options["num_warps"], options["num_stages"], spec.math
    tile = Tile(*sizes, *shape, a.described, spec.persistent)
    model = footprint(gpu, dtype, tile, a.vector, b.vector)._asdict()
    return {"tile": tile, "model": model, "model_matrix": arithmetic(gpu, dtype, tile.math)[1]}


def stem_facts(gpu, spec, dtype):
    work = Pass(dtype, tuple((x.k, x.n) for x in spec.gates), spec.tile, 1, 1, 1)
    return {"tiled": True, "model": {"shared_bytes": shared_bytes(gpu, work)}}


def general_variants(gpu):
    """Every shape in one dtype, and a tile and a sum in the others, or if asked for, all."""
    every = "EINSUM_EVERY_VARIANT" in os.environ
    for turn, (dtype, semiring) in enumerate(GENERAL):
        if gpu.vendor == "intel" and dtype in ("float64", "complex128"):
            continue
        adds = turn % 2 == 1 and semiring == "sum-product"
        family = general._variants(gpu, dtype, semiring, (dtype,) * 3, adds, adds, False)
        tiles, sums = family[:-2] * (turn < 5), family[-2:]
        some = tiles[turn : turn + 1] + [sums[turn % 2]]
        for variant in tiles + sums if every or not turn else some:
            yield f"general {dtype} {semiring}", variant
    mixed = "int32", "float32", "float32"
    family = general._variants(gpu, "float32", "sum-product", mixed, False, False, False)
    for variant in (family[0], family[-1]):
        yield "general float32 mixed", variant


def amd_facts(kernel):
    text = kernel.asm["amdgcn"]
    blocks = re.split(r"^(?=\.LBB|; %bb)", text, flags=re.MULTILINE)
    loops = "".join(x for x in blocks if re.search(r"Loop Header|in Loop", x[:400]))
    return {
        "matrix": bool(re.search(r"v_mfma|v_wmma", text)),
        "buffer_loads": "buffer_load" in text,
        "spills": int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", text)[1]) // 4,
        "spills_in_loops": len(re.findall(r"Folded (?:Spill|Reload)", loops)),
        "in_loops": sorted({*re.findall(r"v_cndmask|v_cmp|v_mfma|buffer_load|ds_write", loops)}),
        "registers": int(re.search(r"\.vgpr_count:\s+(\d+)", text)[1]),
    }


def nvidia_facts(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "matrix": bool(re.search(r"mma\.sync|wgmma", kernel.asm["ptx"])),
        "block_loads": "cp.async.bulk.tensor" in kernel.asm["ptx"],
        "spills": int(re.search(r"STACK:(\d+)", usage)[1]) // 4,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
    }


def intel_facts(arch, kernel):
    """`OCLOC` is the command of Intel's offline compiler, which alone knows the spills."""
    facts = {"matrix": "matrix_mad" in kernel.asm["llir"], "spirv": bool(kernel.asm["spv"])}
    if "OCLOC" in os.environ:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.spv").write_bytes(kernel.asm["spv"])
            flags = "-cl-intel-256-GRF-per-thread" * (kernel.metadata.grf_mode == "256")
            options = "-spirv_input -file kernel.spv -output made -output_no_suffix -q -device"
            command = [*shlex.split(os.environ["OCLOC"]), "compile", *options.split(), arch]
            subprocess.run([*command, "-options", flags], cwd=folder, check=True)
            spill = re.search(rb"spill_size:\s+(\d+)", Path(folder, "made.bin").read_bytes())
        facts["spill_bytes"] = int(spill[1]) if spill else 0
    return facts


def main(card, calls=0, most=None):
    gpu = GPUS[card]
    if gpu.vendor == "intel":
        import old_intel

        target, facts = old_intel.target(), partial(intel_facts, gpu.arch)
    elif gpu.vendor == "amd":
        target, facts = GPUTarget("hip", gpu.arch, gpu.wave), amd_facts
    else:
        target, facts = GPUTarget("cuda", int(gpu.arch[3:]), 32), nvidia_facts
    compile_variant(WRITE_WORDS, target)
    rows = []
    for name, (equation, sizes, dtype, *stored) in (drawn_jobs(calls) or JOBS).items():
        if gpu.vendor == "intel" and dtype in ("float64", "complex128"):
            continue  # which this version cannot multiply
        if name.endswith("stem") and not has_stems(gpu, dtype):
            continue
        every = launches(gpu, equation, sizes, dtype, *stored, scaled=name.startswith("scaled"))
        for variant in dict.fromkeys(x.variant for x in every):
            tile = tile_facts(gpu, variant, dtype) if variant.kernel == "gemm" else {}
            tile = stem_facts(gpu, variant.spec, dtype) if variant.kernel == "stem" else tile
            rows.append((variant, {"job": name, **tile}))
    if calls:
        tiles = {(x.spec.source, x.spec.accumulate, row.get("tile")): (x, row) for x, row in rows}
        rows = list(tiles.values() if most else dict(rows).items())
        rows.sort(key=lambda x: -x[1].get("model", {}).get("shared_bytes", 0))
    else:
        rows += [(x, {"job": job, "tiled": x.spec.block_n > 1}) for job, x in general_variants(gpu)]
    for variant, row in rows[:most]:
        kernel = compile_variant(variant, target)
        row |= {"kernel": variant.kernel, "indirect": variant.spec.indirect}
        print(json.dumps(row | facts(kernel) | {"shared": kernel.metadata.shared}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
