"""Reads what a recorded launch leaves: a record of each of its first accesses, and tallies of them all."""

import re
import shutil
import subprocess
from bisect import bisect
from functools import lru_cache
from pathlib import Path

import numpy as np

from bnlab.runtime.emulator.faults import lines_at
from bnlab.runtime.emulator.lexical import closing

BRANCH = 3  # a tally's kind, after read, write and atomic
# emu::Record of native/memory.cpp.
RECORD = np.dtype(
    [("block", "i8"), ("offset", "i8")]
    + [(name, "i4") for name in ("thread", "buffer", "bytes", "kind", "site", "line")]
)
_COUNTS = (
    *("accesses", "bytes"),
    "distinct",  # bytes that no access of this kind had touched before
    "requests",
    "needed",  # bytes in the fewest sectors that could serve the requests
    "asked",  # the same, if no two lanes had shared an address
    *("moved", "passes", "bank_conflicts"),
    "collisions",  # atomics on an address that another lane of the request has too
    *("runs", "divergent"),  # of a branch, by warps
    "costly",  # divergent runs that interleave the lanes, or give both sides work
    "exits",  # divergent runs in which some lanes leave a loop
)
_WORST = "excess", "block", "warp", "width"  # of the worst request. An idle lane's offset is -1
# emu::Tally of native/requests.cpp.
TALLY = np.dtype(
    [*((name, "i8") for name in ("site", "line", "buffer", "kind", *_COUNTS, *_WORST)), ("offsets", "i8", 32)]
)


def records(raw: bytes, library: Path) -> np.ndarray:
    rows = np.frombuffer(raw, RECORD).copy()
    rows["line"] = _lines(library, rows["site"])
    return rows


def tallies(raw: bytes, library: Path) -> np.ndarray:
    """Branches inside the emulator's headers, and the system's, are left out: a GPU runs other code there."""
    rows = np.frombuffer(raw, TALLY).copy()
    branch = rows["kind"] == BRANCH
    rows["line"][~branch] = _lines(library, rows["site"][~branch])
    rows["line"][branch] = _lines(library, rows["site"][branch], callers=False)
    return rows[~branch | (rows["line"] > 0)]


def instance(name: str, rows: np.ndarray, program: Path) -> str:
    """A kernel's name with its template arguments, which are in the symbol of the code that was counted."""
    starts, symbols = _functions(program)
    for site in rows["site"].tolist() if starts else ():
        symbol = symbols[bisect(starts, site) - 1]
        if found := re.search(rf"\b{re.escape(name)}([<(])", symbol):
            end = closing(symbol, found.end(), "<>") + 1 if found[1] == "<" else found.start(1)
            return symbol[found.start() : end]
    return name


@lru_cache(maxsize=4)
def _functions(program: Path) -> tuple[list[int], list[str]]:
    if not (tool := shutil.which("nm")):
        return [], []
    table = subprocess.run(
        [tool, "-nC", str(program)], capture_output=True, text=True, errors="replace"
    ).stdout
    found = re.findall(r"(?m)^(\w+) [tTwW] (.*)", table)
    return [int(start, 16) for start, _ in found], [symbol for _, symbol in found]


def _lines(library: Path, sites: np.ndarray, callers: bool = True) -> np.ndarray:
    unique, which = np.unique(sites, return_inverse=True)
    return _looked_up(library, tuple(unique.tolist()), callers)[which]


@lru_cache(maxsize=256)  # a program may launch one kernel thousands of times
def _looked_up(library: Path, sites: tuple[int, ...], callers: bool) -> np.ndarray:
    return np.array(lines_at(library, list(sites), callers), np.int32)
