"""bnlab as users get it: from a wheel or a git URL, by the notebooks' set-up cell, outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SETUP = (ROOT / "tools/setup_cell.py").read_text()
# pip may use only what is there already. It reads PIP_NO_BUILD_ISOLATION inverted.
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PYTHONPATH": ""}


def run(folder, *command):
    result = subprocess.run(command, cwd=folder, env=os.environ | OFFLINE, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    pytest.importorskip("hatchling", reason="building the wheel needs hatchling")
    folder = tmp_path_factory.mktemp("dist")
    run(ROOT, sys.executable, "-m", "build", "--no-isolation", "--outdir", folder)  # by way of the sdist
    return next(folder.glob("*.whl"))


@pytest.fixture
def elsewhere(tmp_path):
    """The bin folder of an environment that has every package of this one but bnlab."""
    pytest.importorskip("hatchling", reason="building bnlab needs hatchling")
    venv.create(tmp_path / "env", symlinks=True)
    packages = next(tmp_path.glob("env/lib/python*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "bnlab" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    return tmp_path / "env/bin"


def set_up(python, source, then=""):
    cell = SETUP.replace('SOURCE = ""', f"SOURCE = {str(source)!r}")
    script = python.parents[2] / "cell.py"
    script.write_text(f"{cell}\nassert bnlab.__file__.startswith(sys.prefix)\n{then}")
    return run(script.parent, python, script)


def test_the_wheel_holds_every_file_of_the_package(wheel):
    files = [p for p in (ROOT / "bnlab").rglob("*") if p.is_file() and "__pycache__" not in p.parts]
    assert {str(path.relative_to(ROOT)) for path in files} <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.slow
def test_from_the_wheel_reproduce_passes_and_the_course_runs(wheel, elsewhere, tmp_path):
    set_up(elsewhere / "python", wheel)
    assert json.loads(run(tmp_path, elsewhere / "bnlab", "reproduce", "--json"))["ok"]
    run(tmp_path, elsewhere / "bnlab", "notebooks", "course")
    course = sorted(tmp_path.glob("course/*"))
    assert [path.name for path in course] == sorted(path.name for path in ROOT.glob("notebooks/*.ipynb"))
    tour = [
        cell["source"] for cell in json.loads(course[0].read_text())["cells"] if cell["cell_type"] == "code"
    ]
    run(tmp_path / "course", elsewhere / "python", "-c", "\n".join(map("".join, tour)))


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_from_a_git_url(elsewhere):
    then = "from bnlab.reproduce import reproduce\nassert reproduce('daphne', 'cpu').ok"
    set_up(elsewhere / "python", f"git+{ROOT.as_uri()}", then)


def test_the_set_up_cell_asks_for_a_source(elsewhere):
    with pytest.raises(AssertionError, match="Set SOURCE above"):
        set_up(elsewhere / "python", "")


@pytest.mark.slow
def test_the_set_up_cell_replaces_no_package(elsewhere, tmp_path):
    """A kernel that has imported the old one would need a restart."""

    def wheel_of(name, version, needs=""):
        with zipfile.ZipFile(path := tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as file:
            info = f"{name}-{version}.dist-info"
            file.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
            )
            file.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            file.writestr(f"{info}/RECORD", "")
        return path

    run(tmp_path, elsewhere / "python", "-m", "pip", "install", wheel_of("loaded", "1"))
    greedy = wheel_of("greedy", "1", f"Requires-Dist: loaded @ {wheel_of('loaded', '2').as_uri()}\n")
    with pytest.raises(AssertionError, match="ResolutionImpossible"):
        set_up(elsewhere / "python", greedy)


def test_importing_and_calling_loads_nothing_heavy():
    script = """
import sys, numpy, bnlab
bnlab.batch_norm(numpy.ones((2, 1), "f"), *numpy.ones((4, 1), "f"))
print(*{"torch", "cupy", "matplotlib", "onnx", "IPython"} & sys.modules.keys())
"""
    assert run(ROOT, sys.executable, "-c", script).split() == []
