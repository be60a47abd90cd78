"""Compiles with nvcc, which unlike NVRTC takes host code and the standard library. It needs no GPU."""

import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from bnlab.errors import BackendError, CompileError


def find() -> str:
    if not (path := shutil.which("nvcc")):
        raise BackendError(
            "Host code on a GPU needs nvcc, which is not on the PATH. Install the CUDA Toolkit, "
            'or use the back end "emulator".'
        )
    return path


@cache
def version(path: str) -> str:
    return subprocess.run([path, "--version"], capture_output=True, text=True).stdout


def run(arguments: Sequence[object], folder: Path) -> None:
    command = [find(), "-std=c++17", "--expt-relaxed-constexpr", "--extended-lambda", *map(str, arguments)]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise CompileError(result.stderr + result.stdout)
