"""The emulator's tallies, summed by source line and by buffer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import numpy as np

from bnlab.runtime.emulator.checked import Buffer, Findings
from bnlab.runtime.emulator.recording import BRANCH
from bnlab.show.accesses import KINDS
from bnlab.show.request import SECTOR, WARP

VARIABLES = Buffer("__device__", shared=False, bytes=0, itemsize=1, skew=0)


@dataclass(frozen=True)
class Traffic:
    """The accesses of one kind to one buffer."""

    buffer: str
    space: str  # "global" or "shared"
    kind: str  # "read", "write" or "atomic"
    accesses: int
    bytes: int  # that threads asked for
    distinct: int  # bytes, each counted once: the traffic to memory if the cache is perfect
    requests: int  # a request is one instruction, run once by one warp
    needed: int  # bytes in the fewest sectors that could serve the requests
    moved: int  # bytes in the sectors that the requests touch, if nothing is cached
    asked: int = field(repr=False)  # what `needed` would be if no two lanes shared an address
    passes: int  # over shared memory
    bank_conflicts: int  # passes beyond the least
    collisions: int  # atomics that wait for another lane of their request, on the same address

    @property
    def coalescing(self) -> float:
        return self.needed / self.moved

    @property
    def sectors(self) -> float:
        """For each request."""
        return self.moved / SECTOR / self.requests


_SUMS = [each.name for each in fields(Traffic) if each.type == "int"]


@dataclass(frozen=True)
class Request:
    """One instruction, run once by one warp."""

    block: int
    warp: int
    width: int  # bytes for each lane
    offsets: dict[int, int]  # in bytes from the buffer's start, for each lane that takes part
    skew: int  # how far that start lies past an aligned address
    excess: int  # sectors or passes beyond the least, and collisions

    @property
    def stride(self) -> int | None:
        """The bytes from each lane to the next, if they are all the same."""
        steps = np.unique(np.diff(list(self.offsets.values())) / np.diff(list(self.offsets)))
        return int(steps[0]) if len(steps) == 1 and steps[0] % self.width == 0 else None


@dataclass(frozen=True)
class LineTraffic(Traffic):
    """One line's share. Its `distinct` bytes are those that it was the first to touch."""

    line: int
    worst: Request = field(repr=False)


@dataclass(frozen=True)
class Branch:
    """The branches of one line that went both ways at some time."""

    line: int
    runs: int  # by warps
    divergent: int  # runs in which the warp's lanes went different ways
    costly: int  # of those, all but a guard: one cut across the warp, with nothing for one side to do
    exits: int  # of those, the ones in which lanes leave a loop


class Counts:
    """Of one launch of a kernel, or of several."""

    def __init__(self) -> None:
        self.launches = self.warps = 0
        self._lines: dict[tuple[int, str, str, str], LineTraffic] = {}
        self._branches: dict[int, np.ndarray] = {}
        self._buffers: dict[tuple[str, str], None] = {}  # in order of first use

    def add(self, findings: Findings, grid: Sequence[int], block: Sequence[int]) -> None:
        assert findings.tallies is not None
        self.launches += 1
        self.warps += math.prod(grid) * -(-math.prod(block) // WARP)
        buffers = [*findings.buffers, VARIABLES]  # whose index is -1
        places = [(buffer.name, "shared" if buffer.shared else "global") for buffer in buffers]
        self._buffers |= dict.fromkeys(places)
        for row in findings.tallies:
            line = int(row["line"])
            if row["kind"] == BRANCH:
                counts = np.array([row["runs"], row["divergent"], row["costly"], row["exits"]])
                self._branches[line] = self._branches.get(line, 0) + counts
                continue
            worst = Request(
                int(row["block"]),
                int(row["warp"]),
                int(row["width"]),
                {lane: offset for lane, offset in enumerate(row["offsets"].tolist()) if offset >= 0},
                buffers[row["buffer"]].skew,
                int(row["excess"]),
            )
            (buffer, space), kind = places[row["buffer"]], KINDS[row["kind"]]
            key = line, buffer, space, kind
            sums = {name: int(row[name]) for name in _SUMS}
            if known := self._lines.get(key):
                sums = {name: value + getattr(known, name) for name, value in sums.items()}
                worst = max(known.worst, worst, key=lambda request: request.excess)
            self._lines[key] = LineTraffic(buffer, space, kind, **sums, line=line, worst=worst)

    def lines(self) -> list[LineTraffic]:
        return sorted(self._lines.values(), key=lambda row: (row.line, KINDS.index(row.kind)))

    def branches(self) -> list[Branch]:
        return [Branch(line, *counts.tolist()) for line, counts in sorted(self._branches.items())]

    def traffic(self) -> list[Traffic]:
        groups: dict[tuple[str, str, str], list[LineTraffic]] = {
            (*place, kind): [] for place in self._buffers for kind in KINDS
        }
        for row in self._lines.values():
            groups[row.buffer, row.space, row.kind].append(row)
        return [
            Traffic(buffer, space, kind, **{name: sum(getattr(row, name) for row in rows) for name in _SUMS})
            for (buffer, space, kind), rows in groups.items()
            if rows
        ]
