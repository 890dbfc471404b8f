"""`strided-einsum run` and `explain`, and the ways to name an instance."""

import json
import re
import subprocess
import sys

import numpy as np
import opt_einsum
import pytest
from support.libraries import cases, table

import strided_einsum as se
from strided_einsum.cli import main
from strided_einsum.cli import run as run_command

CHAIN = {
    "name": "chaîne",
    "format_string": "ab,bc,cd->ad",
    "shapes": [[1000, 2], [2, 1000], [1000, 2]],
    "paths": {"given": {"path": [[0, 1], [0, 1]]}, "cheap": {"path": [[1, 2], [0, 1]]}},
}


@pytest.fixture
def chain(tmp_path):
    file = tmp_path / "chain.json"
    file.write_text(json.dumps(CHAIN))
    return str(file)


@pytest.fixture
def run(capsys):
    """Run the `run` subcommand, and return its lines by their names."""

    def run(*args, status=0):
        assert main(["run", *args, "--repeat", "2"]) == status
        return {line[:12].strip(): line[12:] for line in capsys.readouterr().out.splitlines()}

    return run


def test_run_reports_on_a_file(run, chain):
    lines = run(chain, "--check", "--seed", "3")
    want = np.einsum(CHAIN["format_string"], *se.load_instance(chain).operands(3), optimize=True)
    assert lines["instance"] == "chaîne: 3 operands of float64"
    assert float(lines["result"].partition("sum")[2]) == pytest.approx(want.sum())
    assert "median of 2" in lines["time"] and lines["check"].startswith("agrees")
    assert lines["arithmetic"].startswith("0.008 GFLOP")


@cases("name", ["cheap", "optimal"])
def test_optimize_names_a_saved_path_or_a_search(run, chain, name):
    assert run(chain, "--optimize", name)["arithmetic"].startswith("1.6e-05 GFLOP")


def test_a_memory_limit_slices(run):
    lines = run("lattice:rows=4,cols=4,bond=3", "--memory-limit", "30", "--check")
    assert "slices" in lines["memory"] and lines["check"].startswith("agrees")


@table(
    "args, shape",
    extents=(["ij,jk->ki", "i=3", "j=4", "k=5"], (5, 3)),
    commas=(["ij, jk", "i=3,j=4,k=5"], (3, 5)),
    shapes=(["ij,jk->ki", "3x4", "4x5"], (5, 3)),
    ellipsis=(["...j,j", "2x3x4", "4"], (2, 3)),
    scalar_operand=(["i,->i", "3", ""], (3,)),
    one_operand=(["iij->ji", "i=3", "j=2"], (2, 3)),
    empty=(["ij,jk->ik", "0x4", "4x5"], (0, 5)),
)
def test_an_equation_with_sizes(run, args, shape):
    assert run(*args, "--check")["result"].startswith(f"shape {shape}")


@cases("dtype", ["float16", "float32", "complex128", "int8", "bool"])
def test_dtypes(run, dtype):
    assert run("mps:sites=4,bond=5", "--dtype", dtype, "--check")["check"].startswith("agrees")


@cases("dtype", ["float64", "bfloat16", "complex64", "int32"])
def test_torch_tensors(run, dtype):
    lines = run("pair:elements=3000", "--device", "cpu", "--dtype", dtype, "--check")
    assert lines["check"].startswith("agrees")


def test_torch_tensors_keep_the_strides_of_a_sliced_instance():
    instance = se.Instance("sliced", "ab->", ((3, 4),), "bfloat16", strides=((10, 2),))
    assert run_command._operands(instance, 0, "cpu")[0].stride() == (10, 2)


def test_a_disagreement_fails_the_check(run, chain, monkeypatch):
    contract = opt_einsum.contract
    monkeypatch.setattr(opt_einsum, "contract", lambda *a, **k: 1.000001 * contract(*a, **k))
    assert run(chain, "--check", status=1)["check"].startswith("DISAGREES")


def test_explain_prints_the_plan(chain, capsys):
    assert main(["explain", chain]) == 0
    text = capsys.readouterr().out
    assert re.search(r"batch +m +n +k +kernel", text) and re.search(r"1000 +1000 +2 ", text)


@cases("command", ["run", "explain"])
@table(
    "args, message",
    no_file=(["missing.json"], "missing.json: no such file"),
    a_folder=(["."], "directory"),
    no_sizes=(["ij,jk->ik"], "needs sizes"),
    an_extent_missing=(["ij,jk->ik", "i=2", "k=3"], "no extent is given for j"),
    unreadable_size=(["ij", "i=2", "j=two"], "j=two"),
    extents_differ=(["ij,jk", "2x3", "4x5"], "label 'j'"),
    generator_argument=(["mps:sites=x"], "sites=x"),
    dtype=(["ij", "2x3", "--dtype", "float65"], "float65"),
    optimize=(["mps:sites=3", "--optimize", "best"], "best"),
    memory_limit=(["mps:sites=3", "--memory-limit", "lots"], "lots"),
)
def test_bad_input_gets_one_line(capsys, command, args, message):
    assert main([command, *args]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("strided-einsum: ") and message in line


@table("fields", large={"shapes": [[10**8, 10**8]]}, spread={"strides": [[10**16, 1]]})
def test_operands_that_cannot_fit_are_not_drawn(capsys, tmp_path, fields):
    file = tmp_path / "huge.json"
    file.write_text(json.dumps({"format_string": "ij->", "shapes": [[2, 2]], **fields}))
    assert main(["run", str(file)]) == 2
    assert "the operands need" in capsys.readouterr().err


def test_the_module_is_the_command(tmp_path):
    broken = tmp_path / "broken.json"
    broken.write_text('{"inputs": [["a"]], "output": []}')
    command = [sys.executable, "-m", "strided_einsum", "run", str(broken)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and not done.stdout
    assert done.stderr == f'strided-einsum: {broken}: the key "size_dict" is missing\n'
