"""Builds C++ into shared libraries with the machine's compiler."""

import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from bnlab.errors import BackendError, CompileError
from bnlab.runtime.cache import cached

NATIVE = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
_REMEDY = (
    "Install one (Debian and Ubuntu: apt install g++; macOS: xcode-select --install; "
    "conda: conda install cxx-compiler), or name yours in the CXX environment variable."
)


def compiler() -> tuple[str, ...]:
    """The command in CXX, or else `c++`."""
    program, *options = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if (path := shutil.which(program)) is None:
        raise BackendError(f"No C++ compiler: {program!r} was not found. {_REMEDY}")
    return path, *options


@cache
def identity(command: tuple[str, ...]) -> str:
    """The compiler's predefined macros, which spell out its version and this processor's features."""
    result = _run([*command, NATIVE, "-x", "c++", "-dM", "-E", os.devnull])
    if result.returncode or "__cplusplus" not in result.stdout:
        raise BackendError(f"{command[0]} is not a working C++ compiler. {_REMEDY}\n{result.stderr}".strip())
    return "\n".join(sorted(result.stdout.splitlines()))


def build_library(source: str, flags: Sequence[str] = ("-O2",), link: Sequence[str] = ()) -> Path:
    """A cached shared library for this processor. `link` holds flags for a separate link step."""
    command = compiler()
    common = ["-std=c++17", NATIVE, "-fPIC", "-pthread"]

    def build(library: Path) -> None:
        library.with_name("kernel.cpp").write_text(source, encoding="utf-8")
        for arguments in (
            [*flags, "-c", "kernel.cpp", "-o", "kernel.o"],
            ["-shared", "kernel.o", *link, "-o", library.name],
        ):
            result = _run([*command, *common, *arguments], library.parent)
            if result.returncode:
                raise CompileError(f"The C++ compiler rejected the source:\n{result.stderr}")

    return cached((source, identity(command), *command, *common, *flags, "link", *link), ".so", build)


def _run(command: Sequence[str], folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
