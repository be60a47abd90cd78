"""Machines unlike this one: Windows, and one with little address space."""

import subprocess
import sys

import pytest

WINDOWS = """
import os, signal, sys
import multiprocessing.connection, numpy, onnx, platformdirs, rich.console, typer, zoneinfo  # before the lie

sys.platform = "win32"
for name in "register_at_fork fork sched_getaffinity sysconf killpg setsid RTLD_DEEPBIND".split():
    vars(os).pop(name, None)
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "grp"]))

import bnlab
from bnlab.cli import main

x = numpy.ones((2, 3), "f")
for call in (
    lambda: bnlab.batch_norm(x, *numpy.ones((4, 3), "f")),
    lambda: bnlab.batch_norm(x, *numpy.ones((4, 3), "f"), backend="emulator"),
    lambda: bnlab.Kernel("__global__ void k() {}", "k").launch(1, 1),
):
    try:
        call()
    except bnlab.BnlabError as error:
        print(error)
main(["doctor"])
"""

CAPPED = """
import resource, numpy as np, bnlab
resource.setrlimit(resource.RLIMIT_AS, (1536 << 20, 1536 << 20))
arrays = [np.zeros(1024, "f") for _ in range(12)]
source = "__global__ void k(%s) { const int t = threadIdx.x; %s __syncthreads(); %s }" % (
    ", ".join(f"float* y{i}" for i in range(12)),
    " ".join(f"__shared__ float s{i}[1024]; s{i}[t] = {i};" for i in range(12)),
    " ".join(f"y{i}[t] = s{i}[1023 - t];" for i in range(12)),
)
bnlab.Kernel(source, "k").launch(1, 1024, *arrays, backend="emulator")
print([int(array.mean()) for array in arrays])
"""


def run(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_windows_gets_one_error_that_points_to_wsl():
    result = run(WINDOWS)
    errors, report = result.stdout.splitlines()[:3], result.stdout.splitlines()[3:]
    assert "Traceback" not in result.stderr
    assert len(set(errors)) == 1
    assert "WSL" in errors[0]
    assert "WSL" in " ".join([*report, result.stderr])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_many_arrays_and_shared_variables_fit_under_a_memory_cap(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    result = run(CAPPED)
    assert result.stdout.strip() == str(list(range(12))), result.stderr
