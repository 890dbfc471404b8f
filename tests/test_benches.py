"""The benchmark harness: what it compares and what it keeps. No time is asserted."""

import json
import math
import re
from argparse import Namespace

import numpy as np
import pytest
from support.libraries import cases

import strided_einsum as se
from benches import changing, run, sweep
from benches.harness.cases import Case, read_instances
from benches.harness.drawn import draw_case
from benches.harness.engines import CPU_PEERS, ENGINES
from benches.harness.measure import agree, fingerprint, measure
from benches.harness.report import compare
from benches.harness.worker import Worker

QUICK = ["--budget", "0", "--threads", "1", "--peers", "numpy"]
PAIR = Case(se.Instance("pair", "ikb,bjk->jib", ((9, 7, 3), (3, 9, 7))))


def measured(engine, case):
    return measure(engine, case, 0, math.inf, lambda: None)


@cases("peer", CPU_PEERS)
def test_each_peer_makes_the_same_call(peer):
    for module in peer.partition("-")[0].split("+"):
        pytest.importorskip(module)
    drawn = [draw_case(1, number, "cpu", 1, 300) for number in range(40)]
    drawn = [c for c in drawn if "int" not in c.dtype and ENGINES[peer].applies(c)]
    assert any(c.beta for c in drawn) and any(len(c.instance.shapes) > 2 for c in drawn)
    for case in drawn:
        if peer != "pytblis" or not case.dtypes:
            theirs, ours = (measured(name, case)["fingerprint"] for name in (peer, "einsum"))
            assert agree(theirs, ours, case.dtype), sweep.reproducer(case)


def test_a_wrong_result_is_noticed():
    right = np.einsum(PAIR.instance.equation, *PAIR.operands("numpy"))
    one_missing = right.copy()
    one_missing[4, 2, 1] = 0
    for wrong in (right.swapaxes(0, 1), one_missing, right * np.nan, right * (1 + 1e-7)):
        assert not agree(fingerprint(wrong, PAIR), fingerprint(right, PAIR), "float64")


def test_the_ratio_is_to_the_fastest_peer_and_needs_agreement():
    runs = {
        "einsum": {"seconds": 2, "fingerprint": [1.0]},
        "numpy": {"seconds": 9, "fingerprint": [1.0]},
        "torch": {"seconds": 6, "fingerprint": [1.0]},
        "pytblis": {"error": "absent"},
    }
    comparison = compare(PAIR, runs, "einsum", CPU_PEERS)
    assert (comparison.peer, comparison.ratio, comparison.fault) == ("torch", 3, None)
    runs["einsum"]["fingerprint"] = [1.5]
    comparison = compare(PAIR, runs, "einsum", CPU_PEERS)
    assert comparison.ratio is None and "WRONG" in comparison.fault


def test_a_worker_outlives_a_failure_and_a_timeout():
    worker = Worker("numpy-loops", budget=0, timeout=600)
    endless = Case(se.Instance("endless", "ab,cd,ef->", ((999, 999),) * 3))
    try:
        assert "ValueError" in worker.measure(Case(se.Instance("bad", "ab", ((2,),))))["error"]
        assert "stopped" in worker.measure(endless, best=0)["error"]
        assert "seconds" in worker.measure(PAIR)
    finally:
        worker.close()


def test_sources_are_files_folders_and_ranges_of_generators(tmp_path):
    (tmp_path / "one.json").write_text('{"format_string": "a", "shapes": [[2]]}')
    (tmp_path / "LICENSE").write_text("not an instance")
    found = read_instances([str(tmp_path), "mps:sites=3..4,bond=2"])
    assert [instance.name for instance in found] == ["one", "mps_3_D2_d2", "mps_4_D2_d2"]


def test_runs_are_resumed_reused_and_plotted(tmp_path, capsys):
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    command = ["mps:sites=3,bond=2", "--no-limits", *QUICK]
    assert run.main([*command, "--save", str(first), "--stop-after", "-1"]) == 3
    assert run.main([*command, "--save", str(first), "--resume"]) == 0
    assert "1 of 1 agree" in capsys.readouterr().out

    saved = json.loads(first.read_text())
    [runs] = saved["runs"].values()
    runs["numpy"]["seconds"] = runs["einsum"]["seconds"] = 123
    first.write_text(json.dumps(saved))
    assert run.main([*command, "--reuse", str(first), "--save", str(second), "--label", "$a"]) == 0
    [runs] = json.loads(second.read_text())["runs"].values()
    assert runs["numpy"]["seconds"] == 123 != runs["einsum"]["seconds"]

    plot = pytest.importorskip("benches.plot")
    plot.main([str(second), "--out", str(tmp_path / "speed.svg")])
    assert "$a" in (tmp_path / "speed.svg").read_text()


def test_the_sweep_runs_every_route(capsys):
    assert sweep.main(["--calls", "20", "--largest", "500", "--rounds", "1", *QUICK]) == 0
    report = capsys.readouterr().out
    assert "einsum: 20 of 20 agree" in report and "plan: 20 of 20 agree" in report
    assert re.search(r"command: (\d+) of \1 agree", report)


def test_a_reproducer_makes_its_call():
    for number in range(30):
        case = draw_case(2, number, "cpu", 1, 300)
        setup, _, call = sweep.reproducer(case).partition("; ")
        scope = {"se": se, "np": np}
        exec(setup, scope)
        got = fingerprint(eval(call, scope), case)
        assert agree(got, measured("numpy", case)["fingerprint"], case.dtype)


@pytest.mark.parametrize("extra", [[], ["--backward"]])
def test_jax_and_ours_agree_under_jit(capsys, extra):
    pytest.importorskip("benches.jit").main(
        ["pair:seed=0", "--budget", "0", "--rounds", "1", *extra]
    )
    assert "geometric mean" in capsys.readouterr().out


def test_torch_and_ours_agree_on_changing_extents():
    args = Namespace(device="cpu", calls=2, seed=0, backward=True, compile=False)
    ours, theirs = [changing.measure(name, args) for name in ("strided_einsum", "torch")]
    for family in changing.FAMILIES:
        assert ours[family][1] == pytest.approx(theirs[family][1], rel=1e-3)
