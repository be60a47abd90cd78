"""The memory accesses of one emulated launch: who touched what, how many bytes, how well coalesced."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bnlab.errors import InputError
from bnlab.runtime.emulator.checked import Buffer
from bnlab.show import Displayable, Document, Table, Text, jsonable
from bnlab.show.accesses import KINDS, Panel, draw

WARP = 32
SECTOR = 32  # global memory is fetched in aligned pieces of this many bytes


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

    @property
    def coalescing(self) -> float:
        return self.needed / self.moved


class Accesses(Displayable):
    """`records` has a row for each access: block, thread, buffer, offset, bytes, kind and line."""

    backend = "emulator"

    def __init__(
        self, name: str, grid: Sequence[int], block: Sequence[int], records: np.ndarray, buffers: list[Buffer]
    ) -> None:
        self.name, self.grid, self.block = name, tuple(grid), tuple(block)
        self.records, self.buffers = records, buffers

    @cached_property
    def traffic(self) -> list[Traffic]:
        return [
            _traffic(rows, buffer, kind)
            for i, buffer in enumerate(self.buffers)
            for k, kind in enumerate(KINDS)
            if len(rows := self.records[(self.records["buffer"] == i) & (self.records["kind"] == k)])
        ]

    def total(
        self, field: str, buffer: str | None = None, kind: str | None = None, space: str = "global"
    ) -> int:
        """The sum of a field of Traffic, over one buffer or all of a space."""
        if buffer is not None:
            space = "shared" if self._buffer(buffer)[1].shared else "global"
        rows = (t for t in self.traffic if t.space == space and buffer in (None, t.buffer))
        return sum(getattr(t, field) for t in rows if kind in (None, t.kind))

    @property
    def bytes_read(self) -> int:
        """From global memory. An atomic both reads and writes."""
        return self.total("bytes", kind="read") + self.total("bytes", kind="atomic")

    @property
    def bytes_written(self) -> int:
        return self.total("bytes", kind="write") + self.total("bytes", kind="atomic")

    @property
    def coalescing(self) -> float:
        """The fewest sectors that could serve the global requests, over those that they take."""
        moved = self.total("moved")
        return self.total("needed") / moved if moved else 1.0

    def plot(self, *buffers: str, blocks: int = 4) -> Any:
        """Thread against element for the first `blocks` blocks: a panel for each buffer named, or for all."""
        threads = math.prod(self.block)
        panels = []
        for i, buffer in [self._buffer(name) for name in buffers] or enumerate(self.buffers):
            rows = self.records[(self.records["buffer"] == i) & (self.records["block"] < blocks)]
            notes = [f"{t.kind} {t.bytes:,} B" for t in self.traffic if t.buffer == buffer.name]
            if not buffer.shared:
                notes.append(
                    f"{self.total('needed', buffer.name) / self.total('moved', buffer.name):.0%} coalesced"
                )
            panels.append(
                Panel(
                    f"{buffer.name}{' (shared)' * buffer.shared}\n{', '.join(notes)}",
                    rows["block"] * threads + rows["thread"],
                    rows["offset"] / buffer.itemsize,
                    rows["bytes"] / buffer.itemsize,
                    rows["kind"],
                )
            )
        total = math.prod(self.grid)
        part = f", first {blocks} of {total} blocks" if blocks < total else ""
        return draw(f"{self.name} on the emulator{part}", panels, threads, min(blocks, total))

    def document(self) -> Document:
        rows = [
            [t.buffer, t.space, t.kind, t.accesses, t.bytes, t.distinct, t.requests]
            + ([t.moved, f"{t.coalescing:.0%}"] if t.space == "global" else [None, None])
            for t in self.traffic
        ]
        return Document(
            f"Accesses of {self.name} on the emulator: grid {self.grid}, block {self.block}",
            Table(
                [
                    "buffer",
                    "space",
                    "kind",
                    "accesses",
                    "bytes",
                    "distinct",
                    "warp requests",
                    "moved",
                    "coalesced",
                ],
                rows,
            ),
            f"Global memory: {self.bytes_read:,} bytes read, {self.bytes_written:,} written, "
            f"{self.coalescing:.0%} coalesced.",
            Text(f"Moved counts whole {SECTOR}-byte sectors for each warp request, with no cache.", "muted"),
        )

    def to_dict(self) -> dict[str, Any]:
        names = ("name", "backend", "grid", "block", "bytes_read", "bytes_written", "coalescing", "traffic")
        return {name: jsonable(getattr(self, name)) for name in names}

    def _buffer(self, name: str) -> tuple[int, Buffer]:
        for i, buffer in enumerate(self.buffers):
            if buffer.name == name:
                return i, buffer
        raise InputError(f"{self.name} touched no {name!r}, only: {', '.join(b.name for b in self.buffers)}.")


def _traffic(rows: np.ndarray, buffer: Buffer, kind: str) -> Traffic:
    # The n-th time that each lane of a warp runs an instruction makes one request.
    rows = rows[np.lexsort((rows["thread"], rows["block"], rows["site"]))]
    index = np.arange(len(rows))
    turn = index - np.maximum.accumulate(index * _starts(rows["site"], rows["block"], rows["thread"]))
    keys = rows["site"], rows["block"], rows["thread"] // WARP, turn
    order = np.lexsort((rows["offset"], *keys))
    first = _starts(*(key[order] for key in keys))
    low = rows["offset"][order] + buffer.skew
    high = low + rows["bytes"][order]
    rising = np.argsort(low)
    return Traffic(
        buffer.name,
        "shared" if buffer.shared else "global",
        kind,
        accesses=len(rows),
        bytes=int(rows["bytes"].sum()),
        distinct=int(_covered(low[rising], np.maximum.accumulate(high[rising]), index == 0).sum()),
        requests=int(first.sum()),
        needed=SECTOR * int((-(-_covered(low, high, first) // SECTOR)).sum()),
        moved=SECTOR * int(_covered(low // SECTOR, -(-high // SECTOR), first).sum()),
    )


def _starts(*keys: np.ndarray) -> np.ndarray:
    """Where a run of equal keys begins."""
    return np.r_[True, np.any([key[1:] != key[:-1] for key in keys], axis=0)]


def _covered(low: np.ndarray, high: np.ndarray, first: np.ndarray) -> np.ndarray:
    """The length that each run of sorted intervals covers. `first` marks where a run begins."""
    fresh = (high - np.where(first, low, np.maximum(low, np.roll(high, 1)))).clip(0)
    return np.add.reduceat(fresh, np.flatnonzero(first))
