import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import bnlab

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before onnxruntime is imported

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run the tests past 2^31 elements")
    parser.addoption("--slow", action="store_true", help="also run the slow tests of the whole system")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and bnlab.cuda_backend() != "cuda":
        pytest.skip("needs an NVIDIA GPU and CuPy")
    if item.get_closest_marker("huge") and not item.config.getoption("--huge"):
        pytest.skip("needs about 20 GB of memory: pass --huge")
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("slow: run make test-slow, or pass --slow")


@pytest.fixture(scope="session", params=["cpu", "emulator", CUDA])
def backend(request):
    return request.param


@pytest.fixture(scope="session", params=["emulator", CUDA])
def cuda_backend(request):
    """The back ends that run CUDA text."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def _folder(variable, what, pattern="model.onnx"):
    if not (folder := os.environ.get(variable)):
        pytest.skip(f"{variable} does not name the folder of other projects' {what}")
    assert any(Path(folder).rglob(pattern)), f"No {pattern} is under {variable}, {folder}"
    return Path(folder)


@pytest.fixture(scope="session")
def onnx_files():
    return _folder("BNLAB_ONNX_FILES", "ONNX files")


@pytest.fixture(scope="session")
def cnn_files():
    return _folder("BNLAB_CNN_FILES", "trained CNNs")


@pytest.fixture(scope="session")
def cuda_files():
    return _folder("BNLAB_CUDA_FILES", "CUDA programs", "*.cu")


@pytest.fixture
def cli(capfd):
    """Runs `bnlab ...` in this process. The result has .code, .out and .err."""
    from bnlab.cli import main

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run
