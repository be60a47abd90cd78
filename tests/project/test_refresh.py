import subprocess
import sys
from pathlib import Path

import pytest

nbformat = pytest.importorskip("nbformat", reason="refreshing notebooks needs Jupyter")
TOOL = Path(__file__).parents[2] / "tools/refresh_notebooks.py"


@pytest.mark.slow
def test_a_notebook_is_stamped_and_run_and_a_failing_one_is_left_alone(tmp_path):
    good, bad = tmp_path / "good.ipynb", tmp_path / "bad.ipynb"
    for path, code in ((good, "bnlab.show.figure()[0]"), (bad, "1 / 0")):
        cells = [nbformat.v4.new_markdown_cell("# Title"), nbformat.v4.new_code_cell(code)]
        nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    before = bad.read_bytes()
    result = subprocess.run([sys.executable, TOOL, bad, good], capture_output=True, text=True)
    assert result.returncode == 1
    assert "ZeroDivisionError" in result.stderr
    assert bad.read_bytes() == before
    _, setup, plot = nbformat.read(good, as_version=4).cells
    assert setup.outputs[0].text.startswith("CUDA runs on")
    assert "image/png" in plot.outputs[0].data
