import pytest

from bnlab.runtime.cpu import backend as cpu


@pytest.fixture(params=[False, True], ids=["tuned", "plain"])
def plain(request):
    return request.param


@pytest.fixture
def quick_builds(monkeypatch):
    """For tests of many kernels on little data, where the C++ optimiser would take most of the time."""
    monkeypatch.setattr(cpu, "FLAGS", (*cpu.FLAGS, "-Og"))
