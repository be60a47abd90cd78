import pytest

from bnlab.bench import startup
from bnlab.bench.report import Bench
from bnlab.cli import COMMANDS
from tests.bench.records import made_up


@pytest.mark.slow
def test_start_up_and_commands_are_timed_and_a_failure_is_kept(monkeypatch):
    lines = {"compare": startup.COMMANDS["compare, a million values"], "fold": "fold missing.onnx"}
    monkeypatch.setattr(startup, "COMMANDS", lines)
    *timed, broken = rows = startup.measure("cpu", threads=1, rounds=1)
    assert [row["target"] for row in timed] == [0.3, 2, 0.2, None]
    assert all(row["seconds"] > 0 for row in timed)
    assert timed[-1]["ten_times"] > 0
    assert "missing.onnx" in broken["failed"]
    report = Bench(made_up("cpu", {}) | {"startup": rows})
    assert not report.ok
    assert "import bnlab" in str(report)


def test_every_command_but_the_benchmark_is_timed():
    assert {line.split()[0] for line in startup.COMMANDS.values()} == {*COMMANDS, "--help"} - {"bench"}
