"""The profile of one emulated launch, with a record of who touched what."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from bnlab.errors import InputError
from bnlab.kernel.profile import Occupancy, Profile
from bnlab.kernel.profile.counts import VARIABLES, Counts
from bnlab.runtime.emulator.checked import Buffer, Findings
from bnlab.runtime.emulator.listing import Listing
from bnlab.show.accesses import Panel, draw


class Accesses(Profile):
    """`records` has a row for each access: block, thread, buffer, offset, bytes, kind and line.

    If they are not `complete`, they are the first two million. The counts always cover the whole launch.
    """

    def __init__(
        self,
        name: str,
        grid: Sequence[int],
        block: Sequence[int],
        findings: Findings,
        listing: Listing,
        occupancy: Occupancy | None = None,
    ) -> None:
        assert findings.records is not None
        counts = Counts()
        counts.add(findings, grid, block)
        super().__init__(name, counts, listing, occupancy)
        self.grid, self.block = tuple(grid), tuple(block)
        self.records, self.buffers = findings.records, findings.buffers
        accesses = sum(row.accesses for row in self.traffic if row.buffer != VARIABLES.name)
        self.complete = len(self.records) == accesses

    def plot(self, *buffers: str, blocks: int = 4) -> Any:
        """Thread against element for the first `blocks` blocks: a panel for each buffer named, or for all."""
        threads, total = math.prod(self.block), math.prod(self.grid)
        if not self.complete:
            blocks = min(blocks, max(int(self.records["block"][-1]), 1))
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
        part = f", first {blocks} of {total} blocks" if blocks < total else ""
        return draw(f"{self.name} on the emulator{part}", panels, threads, min(blocks, total))

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"grid": list(self.grid), "block": list(self.block)}

    def _title(self) -> str:
        return f"Accesses of {self.name} on the emulator: grid {self.grid}, block {self.block}"

    def _buffer(self, name: str) -> tuple[int, Buffer]:
        for i, buffer in enumerate(self.buffers):
            if buffer.name == name:
                return i, buffer
        raise InputError(f"{self.name} touched no {name!r}, only: {', '.join(b.name for b in self.buffers)}.")
