import json
import os
import subprocess
import sys

import numpy as np
import pytest

import bnlab
from bnlab.cli import COMMANDS
from bnlab.zoo import data_path


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_is_in_the_manual(cli, name):
    result = cli(name, "--help")
    assert result.code == 0
    assert f"Usage: bnlab {name}" in result.out
    assert f"`bnlab {name}" in data_path("docs/commands.md").read_text()


def test_version_and_bad_usage(cli):
    assert cli("--version").out == f"bnlab {bnlab.__version__}\n"
    assert cli("no-such-command").code == 2
    assert cli("doctor", "--no-such-option").code == 2


def test_doctor_runs_each_back_end(cli):
    result = cli("doctor", "--json")
    problems = json.loads(result.out)["backends"]
    assert result.code == 0
    assert (problems["cpu"], problems["emulator"]) == (None, None)
    assert (problems["cuda"] is None) == (bnlab.cuda_backend() == "cuda")


def test_doctor_notices_a_wrong_result(cli, monkeypatch):
    monkeypatch.setattr("bnlab.functional.batch_norm", lambda x, *args, **options: x * np.nan)
    result = cli("doctor")
    assert result.code == 1
    assert "result was wrong" in result.out


def test_doctor_with_no_compiler_and_no_gpu_gives_the_remedy():
    bare = os.environ | {"CXX": "no-such-compiler", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "bnlab", "doctor"]
    result = subprocess.run(command, env=bare, cwd=data_path(""), capture_output=True, text=True)
    assert result.returncode == 1
    assert "apt install g++" in result.stdout


def test_notebooks_keeps_edits_and_restores_what_is_missing(cli, tmp_path):
    folder = tmp_path / "my [red]course"
    assert str(folder) in cli("notebooks", folder).out
    course = sorted(folder.iterdir())
    assert [path.name for path in course] == sorted(p.name for p in data_path("notebooks").glob("*.ipynb"))
    edited, removed, untouched, *_ = course
    edited.write_text("mine")
    removed.unlink()
    states = json.loads(cli("notebooks", folder, "--json").out)["notebooks"]
    assert [states[path.name] for path in (edited, removed, untouched)] == ["kept", "written", "current"]
    assert edited.read_text() == "mine"
    assert removed.read_bytes() == data_path(f"notebooks/{removed.name}").read_bytes()


def test_notebooks_refuses_a_file_for_a_folder(cli, tmp_path):
    (file := tmp_path / "file").write_text("mine")
    result = cli("notebooks", file)
    assert (result.code, file.read_text()) == (2, "mine")
    assert "Name a folder" in result.err
