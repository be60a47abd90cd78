"""tools/gpu_check.py, with small stand-in commands for its parts."""

import json
import sys

import pytest

import bnlab
from bnlab.bench import cards
from bnlab.reproduce.paddle import Cudnn
from tools import gpu_check, gpu_parts

MACHINE = {"hardware": {"gpu": "Test Card", "memory_bytes": 16e9}, "versions": {"cupy": "0"}}


def python(code):
    return [sys.executable, "-S", "-c", code]


def checked(folder, commands, machine=MACHINE, time_limit=60):
    ok = gpu_check.check(commands, machine, folder / "logs", folder, time_limit)
    return ok, json.loads((folder / "test-card.json").read_text())


def test_a_failing_part_hides_no_other(tmp_path, monkeypatch):
    monkeypatch.setitem(gpu_check.NEEDS, "memcheck", "no-such-program")
    cudnn = Cudnn("9.1.0", status="CUDNN_STATUS_SUCCESS", error=1e-7).to_dict()
    report = json.dumps({"cases": [{"details": {"cudnn": cudnn}}]})
    commands = {
        "notebooks": {"one": python("raise SystemExit('it broke')"), "two": python("")},
        "huge": {"huge": python("print('3 passed')")},
        "memcheck": {"memcheck": ["no-such-program"]},
        "cudnn": {"cudnn": python(f"print({report!r})")},
    }
    ok, card = checked(tmp_path, commands)
    assert not ok
    assert {name: (part["ok"], part["summary"]) for name, part in card["check"]["parts"].items()} == {
        "notebooks": (False, "1 of 2 passed; failed: one"),
        "huge": (True, "3 passed"),
        "memcheck": (None, "no-such-program is not installed"),
        "cudnn": (True, "cuDNN 9.1.0: CUDNN_STATUS_SUCCESS at 1025"),
    }
    assert "it broke" in (tmp_path / "logs/gpu-check.log").read_text()
    assert "accepts a batch of 1025" in str(cards.recorded("cudnn", folder=tmp_path))


def test_parts_add_up_only_while_the_versions_stay(tmp_path):
    assert checked(tmp_path, {"a": {"a": python("")}})[0]
    assert list(checked(tmp_path, {"b": {"b": python("")}})[1]["check"]["parts"]) == ["a", "b"]
    _, card = checked(tmp_path, {"b": {"b": python("")}}, MACHINE | {"versions": {"cupy": "1"}})
    assert list(card["check"]["parts"]) == ["b"]


def test_a_hung_part_is_stopped_and_fails(tmp_path):
    ok, card = checked(tmp_path, {"a": {"a": python("import time; time.sleep(600)")}}, time_limit=0.2)
    assert not ok
    assert "out of time" in card["check"]["parts"]["a"]["summary"]


def test_it_fails_with_no_gpu_and_records_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check.backends, "problem", lambda name: "No GPU.")
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--record", str(tmp_path)])
    with pytest.raises(SystemExit, match="nothing was run"):
        gpu_check.main()
    assert list(tmp_path.iterdir()) == []


def test_a_notebook_runs_as_a_script_and_its_asserts_count(tmp_path):
    def run(*sources):
        cells = [{"cell_type": "code", "source": [source]} for source in sources]
        (path := tmp_path / "a.ipynb").write_text(json.dumps({"cells": cells}))
        return gpu_parts.notebook("cuda", path)

    assert run("BACKEND = 'cuda'", "display(BACKEND)")
    assert not run("BACKEND = 'emulator'")
    with pytest.raises(AssertionError):
        run("BACKEND = 'cuda'", "assert BACKEND == 'cpu'")


def test_forcing_a_strategy_hides_no_other_error():
    with pytest.raises(bnlab.BnlabError):
        gpu_parts.forced(bnlab.batch_norm_train, "split", [])("not an array", None, None)
