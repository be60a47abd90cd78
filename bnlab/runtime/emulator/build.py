"""Compiles CUDA text, and the scheduler that runs it, with the host's C++ compiler."""

import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Literal

from bnlab.errors import CompileError
from bnlab.runtime import cxx
from bnlab.runtime.emulator.instrument import instrument
from bnlab.runtime.emulator.source import FILE, includes, translate

# "fast" has no checks. "checked" is not optimised, so it makes every access that the source does.
# "counted" is, so that it keeps values in registers much as NVIDIA's compiler would.
Flavour = Literal["fast", "checked", "counted"]

MAX_RECORDS = 2_000_000
FILLS_LOCALS = sys.platform == "linux" and platform.machine() == "x86_64"  # see native/locals.cpp
_SHADOW = 0x7FFF8000

_COMMON = ("-fvisibility=hidden", "-fno-exceptions", "-fno-strict-aliasing")
_KERNEL = (*_COMMON, "-Werror=vla", "-fwrapv", "-fsigned-char", "-fno-math-errno", "-fno-threadsafe-statics")
_WATCHED = ("-DEMU_CHECKED", "-g1", "-gdwarf-4")  # with DWARF 5, addr2line 2.40 names the wrong file
_UNDEFINED = "alignment,shift-exponent,float-cast-overflow,integer-divide-by-zero,return"
_CLANG_ACCESSES = (
    *("-fsanitize=address", "-fsanitize-recover=address"),
    *(
        word
        for option in (
            "opt=0",  # or it would report only the first access to an address
            "instrumentation-with-call-threshold=0",
            "force-dynamic-shadow",
            "max-inline-poisoning-size=1000000",
            "use-after-return=never",
            "instrument-dynamic-allocas=0",
            "globals-live-support=0",
            "guard-against-version-mismatch=0",
        )
        for word in ("-mllvm", f"-asan-{option}")
    ),
)
# Only ThreadSanitizer tells which accesses are volatile. The driver would refuse it beside AddressSanitizer.
_CLANG_VOLATILE = (
    *("-Xclang", "-fsanitize=thread", "-mllvm", "-tsan-distinguish-volatile"),
    *("-mllvm", "-tsan-instrument-func-entry-exit=0", "-mllvm", "-tsan-instrument-memintrinsics=0"),
)
_GCC_TSAN = ("--param=tsan-instrument-func-entry-exit=0", "--param=tsan-distinguish-volatile=1")
# GCC's AddressSanitizer leaves accesses out, so it only lays out the variables, and ThreadSanitizer's pass,
# forced on beside it, reports the accesses. That one sees a call's struct only if a constructor copies it.
_GCC_ACCESSES = (
    *("-fsanitize=kernel-address", f"-fasan-shadow-offset={_SHADOW}", "--param=asan-stack=1"),
    *("--param=asan-globals=1", "--param=asan-instrument-reads=0", "--param=asan-instrument-writes=0"),
    *("-fenable-tree-tsan0", "-fno-elide-constructors", "-fstack-clash-protection"),
    "--param=use-after-scope-direct-emission-threshold=1000000",
)


@cache
def native(*names: str) -> str:
    folder = Path(__file__).with_name("native")
    return "".join(f'#line 1 "{name}"\n{(folder / name).read_text(encoding="utf-8")}' for name in names)


def build(source: str, entries: Sequence[str], flavour: Flavour, prelude: str = "") -> Path:
    """A library that exports emu_run_<i> and emu_signature_<i> for each kernel in `entries`."""
    flags, link = _flags(flavour, source, len(entries)), _runtime(flavour != "fast")
    text = _text(instrument(source) if flavour == "checked" else source, entries, prelude)
    try:
        return cxx.build_library(text, (*_KERNEL, *flags), link)
    except CompileError as error:
        raise CompileError(explain(str(error), source)) from None


def unset_locals(source: str, entries: Sequence[str], prelude: str) -> list[tuple[str, int]]:
    """The variables that the compiler thinks may be read before they are set, each with its line."""
    doubts = "-Wconditional-uninitialized" if _clang() else "-Wmaybe-uninitialized"
    log = cxx.warnings(_text(source, entries, prelude), (*_KERNEL, "-O1", "-Wuninitialized", doubts))
    found = re.findall(
        rf"{re.escape(FILE)}:(\d+):\d+: warning: [^\n]*?['\u2018](\w+)[^\n]*uninitialized", log
    )
    return list({name: int(line) for line, name in reversed(found)}.items())[::-1]


@cache
def copy_functions(library: Path) -> list[int]:
    """The offsets of a library's copy and move constructors and assignments, known by their mangled names."""
    if _clang() or not (tool := shutil.which("nm")):
        return []
    symbols = subprocess.run([tool, str(library)], capture_output=True, text=True).stdout
    return [int(at, 16) for at in re.findall(r"(?m)^(\w+) \w _Z\w+(?:C[12]|aS)E(?:RK|O)S\w*_$", symbols)]


def _text(source: str, entries: Sequence[str], prelude: str) -> str:
    headers = [
        "abi.h",
        "signature.h",
        "cuda.h",
        "math.h",
        "intrinsics.h",
        *(["half.h"] if includes(source) else []),
    ]
    text = f'{native(*headers)}{prelude}\n#line 1 "{FILE}"\n{translate(source)}\n\n#line 1 "entry"\n'
    return text + "".join(f"EMU_ENTRY({i}, {name})\n" for i, name in enumerate(entries))


def _clang() -> bool:
    return "__clang__" in cxx.identity(cxx.compiler())


def _flags(flavour: Flavour, source: str, entries: int) -> tuple[str, ...]:
    """The sanitizers' flags make the compiler call native/hooks.cpp."""
    if flavour == "fast":
        return ("-O1",)
    clang = _clang()
    flags: tuple[str, ...]
    clang_accesses = *_CLANG_ACCESSES, *(_CLANG_VOLATILE if "volatile" in source else ())
    if flavour == "counted":
        flags = "-O1", "-DEMU_COUNTED", *_WATCHED
        if clang:
            return *flags, *clang_accesses, "-fno-sanitize-address-use-after-scope"
        return *flags, "-fsanitize=thread", *_GCC_TSAN, "-fno-tree-sra"
    flags = "-O0", *_WATCHED, f"-fsanitize={_UNDEFINED}", "-finstrument-functions"
    flags += ("-fsanitize-address-use-after-scope",)
    if FILLS_LOCALS:
        flags += "-pg", "-mfentry"
    elif "#define __GNUC__ 11" not in cxx.identity(cxx.compiler()):
        flags += ("-ftrivial-auto-var-init=pattern",)
    if clang:
        return *flags, *clang_accesses, "-fsanitize=array-bounds"
    spared = (f"-fdisable-tree-tsan0=emu_run_{i}" for i in range(entries))
    return *flags, *_GCC_ACCESSES, *_GCC_TSAN, *spared, "-fsanitize=bounds"


def _runtime(checked: bool) -> list[str]:
    """The linker's arguments for the scheduler, and with it the checker."""
    if not checked:
        return cxx.dependency("scheduler", native("abi.h", "scheduler.cpp"), ("-O2", *_COMMON))
    files = "scheduler", "order", "races", "locals", "memory", "hooks", "watchdog"
    macros = "-DEMU_CHECKED", f"-DEMU_SHADOW={_SHADOW}", f"-DEMU_MAX_RECORDS={MAX_RECORDS}"
    text = native("abi.h", *(f"{file}.cpp" for file in files))
    return cxx.dependency("checker", text, ("-O2", *macros, *_COMMON), ["-ldl"])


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
        around = [] if entry.startswith("entry:") else [entry, *entries[max(i - 1, 0) : i + 8]]
        if not (at := next(filter(None, map(place.search, around)), None)):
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
