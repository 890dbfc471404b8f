"""`strided-einsum path`, the files that it saves, `explain --plot` and progress bars."""

import json
import os
import signal
import threading

import pytest
from support.libraries import cases, table

import strided_einsum as se
from strided_einsum.cli import main
from strided_einsum.instances import InstanceError
from strided_einsum.system import progress

LATTICE = "lattice:rows=5,cols=5,bond=3"


@pytest.fixture
def saved(tmp_path):
    file = tmp_path / "net.json"
    assert main(["path", LATTICE, "--memory-limit", "50", "--effort", "0.01", "-o", str(file)]) == 0
    return file


def test_a_saved_path_and_its_slices_are_read_back(capsys, saved):
    found = capsys.readouterr().out.splitlines()
    inst = se.load_instance(saved)
    info = se.plan(
        inst.equation, *inst.shapes, optimize=inst.path, sliced=inst.sliced["given"]
    ).info
    assert info.slices > 1 and info.largest_intermediate <= 50
    assert main(["explain", str(saved)]) == 0
    explained = capsys.readouterr().out.splitlines()
    assert all(line in explained for line in found if "Slices" in line or "Multipl" in line)
    assert main(["run", str(saved), "--check"]) == 0


def test_a_new_path_does_not_take_the_old_slices(saved):
    saved.chmod(0o640)
    mode = saved.stat().st_mode
    assert main(["path", str(saved), "-o", str(saved)]) == 0
    assert "given" not in se.load_instance(saved).sliced and saved.stat().st_mode == mode


def test_slices_under_an_ellipsis_are_saved(tmp_path, capsys):
    file = str(tmp_path / "dots.json")
    assert (
        main(["path", "...a,...a,...->", "99x2", "99x2", "99", "--memory-limit", "9", "-o", file])
        == 0
    )
    assert main(["explain", file]) == 0
    assert capsys.readouterr().out.count("over ...[-1]") == 2


def test_a_failed_write_leaves_the_file_whole(saved, monkeypatch, capsys):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    assert main(["path", str(saved), "-o", str(saved)]) == 2
    assert "No space" in capsys.readouterr().err
    assert saved.read_bytes() == before and os.listdir(saved.parent) == [saved.name]


def test_a_missing_folder_is_noticed_before_the_search(tmp_path, capsys):
    assert main(["path", LATTICE, "--max-time", "1e6", "-o", str(tmp_path / "no" / "x.json")]) == 2
    assert "cannot write" in capsys.readouterr().err


@table(
    "change, message",
    version=(lambda d: d.update(strided_einsum_version=3), "upgrade"),
    label=(lambda d: d["paths"]["given"].update(sliced={"?": 1}), "known labels"),
    block=(lambda d: d["paths"]["given"].update(sliced={"a": "x"}), "sliced"),
)
def test_broken_files(saved, change, message):
    document = json.loads(saved.read_text())
    change(document)
    saved.write_text(json.dumps(document))
    with pytest.raises(InstanceError, match=message):
        se.load_instance(saved)


@cases("source", [[LATTICE, "--memory-limit", "50"], ["ab->ba", "2x3"], ["ab,b", "2x3", "3"]])
def test_plot(tmp_path, source):
    pytest.importorskip("matplotlib")
    assert main(["explain", *source, "--plot", str(tmp_path / "plan.svg")]) == 0
    assert "log2 of multiplications" in (tmp_path / "plan.svg").read_text() or "->" in source[0]


@cases("shows", [True, None])
def test_a_bar_shows_on_request_and_never_in_a_log(monkeypatch, capsys, shows):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    inst = se.instances.generate(LATTICE)
    se.contract_path(inst.equation, *inst.shapes, effort=0.3, progress=shows)
    assert ("searching" in capsys.readouterr().err) == bool(shows)


def test_ctrl_c_saves_the_best_path_so_far(tmp_path):
    arguments = ["path", "lattice:rows=9,cols=9", "--memory-limit", "4096", "-o"]
    assert main([*arguments, str(tmp_path / "warm.json"), "--effort", "0.3"]) == 0
    threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
    assert main([*arguments, str(file := tmp_path / "net.json"), "--max-time", "600"]) == 130
    assert len(se.load_instance(file).path) == 80
