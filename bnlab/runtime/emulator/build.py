"""Compiles CUDA text, and the scheduler that runs it, with the host's C++ compiler."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from bnlab.errors import CompileError
from bnlab.runtime import cxx
from bnlab.runtime.emulator.source import FILE, includes, translate

_COMMON = ("-fvisibility=hidden", "-fno-exceptions", "-fno-strict-aliasing")
_KERNEL = (
    *_COMMON,
    *("-O1", "-w", "-fwrapv", "-fsigned-char", "-fno-math-errno", "-fno-threadsafe-statics"),
)
# The compiler reports each access to native/memory.cpp. Split structs would be reported piece by piece.
# With DWARF 5, addr2line 2.40 names the wrong file.
_CHECKED = ("-DEMU_CHECKED", "-g1", "-gdwarf-4", "-fsanitize=thread,alignment,bounds")
_CHECKED_CLANG = ("-fno-finite-loops", "-mllvm", "-tsan-instrument-read-before-write")
_CHECKED_GCC = ("-fno-tree-sra", "-fstack-clash-protection", "--param=tsan-instrument-func-entry-exit=0")


@cache
def native(*names: str) -> str:
    folder = Path(__file__).with_name("native")
    return "".join(f'#line 1 "{name}"\n{(folder / name).read_text(encoding="utf-8")}' for name in names)


def build(source: str, entries: Sequence[str], checked: bool, prelude: str = "") -> Path:
    """A library that exports emu_run_<i> and emu_signature_<i> for each kernel in `entries`."""
    headers = ["abi.h", "signature.h", "cuda.h", "math.h", *(["half.h"] if includes(source) else [])]
    text = f'{native(*headers)}{prelude}\n#line 1 "{FILE}"\n{translate(source)}\n\n#line 1 "entry"\n'
    text += "".join(f"EMU_ENTRY({i}, {name})\n" for i, name in enumerate(entries))
    flags: tuple[str, ...] = _KERNEL
    link = [str(_scheduler(checked))]
    if checked and "__clang__" in cxx.identity(cxx.compiler()):
        flags += _CHECKED + _CHECKED_CLANG
        link.append("-Wl,--wrap=memcpy,--wrap=memset")
    elif checked:
        flags += _CHECKED + _CHECKED_GCC
    try:
        return cxx.build_library(text, flags, link)
    except CompileError as error:
        raise CompileError(explain(str(error), source)) from None


def _scheduler(checked: bool) -> Path:
    if not checked:
        return cxx.build_library(native("abi.h", "scheduler.cpp"), ("-O2", *_COMMON))
    text = native("abi.h", "scheduler.cpp", "races.cpp", "memory.cpp", "watchdog.cpp")
    return cxx.build_library(text, ("-O2", "-DEMU_CHECKED", *_COMMON), link=["-ldl"])


def explain(log: str, source: str) -> str:
    """A compiler's first errors, each at the user's own line, which is quoted."""
    lines = source.split("\n")
    entries = [entry for entry in log.splitlines() if not entry.startswith(" ")]  # less its own quotes
    place = re.compile(rf"{re.escape(FILE)}[:(](\d+)")
    found: dict[str, None] = {}
    elsewhere = []
    for i, entry in enumerate(entries):
        if not (error := re.search(r"\berror(?: #[\w-]+)?: (.*)", entry)):
            continue
        message = re.sub(r"emu::math::|emu_var_", "", error[1])
        # An error inside one of the emulator's headers comes with the line that led there.
        if not (at := next(filter(None, map(place.search, [entry, *entries[max(i - 1, 0) : i + 4]])), None)):
            elsewhere.append(message)
            continue
        line = min(int(at[1]), len(lines))
        unknown = re.search(r"(\w+)\W+ (?:was not declared|is undefined)", message)
        if unknown and re.search(rf"\b{unknown[1]}\s*[(<]", lines[line - 1]):
            message += " (misspelt, missing its #include, or a function that this back end does not support)"
        found[f"{FILE}:{line}: error: {message}\n  line {line} | {lines[line - 1].strip()}"] = None
    if elsewhere and not found:
        found[elsewhere[0]] = None
        remedy = 'Check the name: it needs its namespace and template arguments, as in "ns::k<float>".'
        if "cannot open source file" in elsewhere[0]:
            remedy = "One of CUDA's headers needs it. Install it: pip install 'cuda-toolkit[cccl]'"
        found[remedy] = None
    return "The kernel does not compile:\n" + ("\n".join(list(found)[:4]) or log)
