"""The notebooks as committed. `pytest --nbmake notebooks` runs them."""

import ast
import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cells(path, kind):
    found = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == kind]
    return [cell | {"source": "".join(cell["source"])} for cell in found]


def test_the_course_is_numbered_without_gaps():
    assert [int(path.name[:2]) for path in NOTEBOOKS] == list(range(1, max(len(NOTEBOOKS), 10) + 1))


@each_notebook
def test_a_notebook_has_its_parts(path):
    code, prose = cells(path, "code"), cells(path, "markdown")
    assert code[0]["source"] == (ROOT / "tools/setup_cell.py").read_text().strip(), "run `make notebooks`"
    assert "goal" in prose[0]["source"].lower()
    assert re.search("take.away", prose[-1]["source"].lower())
    script = ast.parse("\n".join(cell["source"] for cell in code[1:]))  # plain Python, with no magics
    assert any(isinstance(node, ast.Assert) for node in ast.walk(script))


@each_notebook
def test_outputs_are_saved_small_and_portable(path):
    code = cells(path, "code")
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1)), "run `make notebooks`"
    outputs = [output for cell in code for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]
    assert not re.findall(rf"(?:/tmp|/home|/root|/Users|{re.escape(str(ROOT))})/\S*", as_text(outputs))
    assert path.stat().st_size < 400_000


def as_text(outputs):
    return str([output.get("text") or output.get("data", {}).get("text/plain") for output in outputs])
