"""Builds C++ into shared libraries with the machine's compiler."""

import contextlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from bnlab.errors import BackendError, CompileError
from bnlab.runtime.cache import cached

NATIVE = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
_COMMON = ("-std=c++17", NATIVE, "-fPIC", "-pthread")
_REMEDY = (
    "Install one (Debian and Ubuntu: apt install g++; macOS: xcode-select --install; "
    "conda: conda install cxx-compiler), or name yours in the CXX environment variable."
)


def refuse_windows() -> None:
    if sys.platform == "win32":
        raise BackendError(
            "bnlab does not run on Windows itself. Run it in WSL: `wsl --install`, then install bnlab there."
        )


def compiler() -> tuple[str, ...]:
    """The command in CXX, or else `c++`."""
    refuse_windows()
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

    def build(library: Path) -> None:
        library.with_name("kernel.cpp").write_text(source, encoding="utf-8")
        for arguments in (
            [*flags, "-c", "kernel.cpp", "-o", "kernel.o"],
            ["-shared", "kernel.o", *link, "-o", library.name],
        ):
            result = _run([*command, *_COMMON, *arguments], library.parent)
            if result.returncode:
                raise CompileError(f"The C++ compiler rejected the source:\n{result.stderr}")

    return cached((source, identity(command), *command, *_COMMON, *flags, "link", *link), ".so", build)


def warnings(source: str, flags: Sequence[str]) -> str:
    """What the compiler says of `source`."""
    return _run([*compiler(), *_COMMON, *flags, "-x", "c++", "-S", "-", "-o", "-"], text=source).stderr


def dependency(name: str, source: str, flags: Sequence[str], link: Sequence[str] = ()) -> list[str]:
    """Builds a library, and returns the arguments that link another one to it."""
    if sys.platform != "darwin":
        return [str(build_library(source, flags, link))]
    # Mach-O records a library's own name for itself and not its path, which is unknown until it is built.
    library = build_library(source, flags, [*link, "-install_name", f"@rpath/bnlab-{name}.dylib"])
    alias = library.with_name(f"bnlab-{name}.dylib")
    if not alias.exists():
        alias.unlink(missing_ok=True)  # it may point to a damaged library that has been replaced
        with contextlib.suppress(FileExistsError):
            alias.symlink_to(library.name)
    return [str(library), "-rpath", str(library.parent)]


def _run(
    command: Sequence[str], folder: Path | None = None, text: str = ""
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=folder, input=text, capture_output=True, text=True, errors="replace")
