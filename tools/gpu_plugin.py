"""The pytest plugin of tools/gpu_check.py. It reports each test as it ends, so a stopped run loses little.

BNLAB_PROGRESS names a folder. Its earlier.json maps tests to outcomes; outcomes.jsonl gets the new ones.
"""

import json
import os
from pathlib import Path

import pytest

PASSED, FAILED, SKIPPED, UNFINISHED = "passed", "failed", "skipped", "not finished"
# What the emulator says least about: streams, graphs, libraries and child processes. Then whole models.
RISKY = (
    "tests/nn/test_cuda.py",
    "tests/operator/test_arrays.py",
    "tests/compile/",
    "tests/kernel/",
    "tests/nn/",
)


def rank(name: str, earlier: dict[str, str]) -> tuple[bool, int]:
    risk = next((i for i, start in enumerate(RISKY) if name.startswith(start)), len(RISKY))
    return earlier.get(name) != FAILED, risk


def _folder() -> Path:
    return Path(os.environ["BNLAB_PROGRESS"])


def _report(*outcomes: tuple[str, str]) -> None:
    with open(_folder() / "outcomes.jsonl", "a") as file:
        file.writelines(f"{json.dumps(each)}\n" for each in outcomes)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    yield  # -m has then chosen, and fixtures have reordered
    earlier = json.loads((_folder() / "earlier.json").read_text())
    left = [item for item in items if earlier.get(item.nodeid) != PASSED]
    items[:] = sorted(left, key=lambda item: rank(item.nodeid, earlier))
    if getattr(config, "workerinput", {}).get("workerid", "gw0") == "gw0":  # xdist's workers all collect
        _report(*((item.nodeid, UNFINISHED) for item in items))


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # the controller also hears of a worker's crash
        config.pluginmanager.register(_Outcomes())


class _Outcomes:
    def pytest_runtest_logreport(self, report):
        if report.failed:
            print(f"\n{report.nodeid} failed:\n{report.longreprtext}", flush=True)  # pytest waits for the end
            _report((report.nodeid, FAILED))
        elif report.skipped:
            reason = report.wasxfail if hasattr(report, "wasxfail") else report.longrepr[2]
            _report((report.nodeid, f"{SKIPPED}: {reason.removeprefix('Skipped: ')}"))
        elif report.when == "call":
            _report((report.nodeid, PASSED))
