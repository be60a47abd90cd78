"""Picks out the counts that are worth acting on, and says what to do about each."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from bnlab.kernel.profile.counts import Branch, Counts, LineTraffic, Traffic
from bnlab.runtime.emulator.listing import Listing
from bnlab.show.request import SECTOR, WARP, passes_of

_NOTICEABLE = 0.1  # of a line's sectors, passes or runs
_NEGLIGIBLE = 0.02  # of the kernel's
_VERBS = {"read": "Reading", "write": "Writing", "atomic": "Updating"}


@dataclass(frozen=True)
class Finding:
    kind: str  # uncoalesced, bank conflicts, atomics, reread, divergence, occupancy or local memory
    line: int  # 0 for the whole kernel
    text: str
    advice: str


def findings(counts: Counts, listing: Listing) -> list[Finding]:
    lines, traffic = counts.lines(), counts.traffic()
    moved = sum(row.moved for row in traffic if row.space == "global")
    passes = sum(row.passes for row in traffic)
    wholes = {(row.buffer, row.space, row.kind): row for row in traffic}
    found = [
        _contention(row, wholes[row.buffer, row.space, row.kind], counts.warps / counts.launches)
        or (_conflicts(row, passes) if row.space == "shared" else _uncoalesced(row, moved))
        for row in lines
    ]
    found += _rereads(traffic, lines, moved)
    found += (_divergence(each, listing.place(each.line)[2], counts.warps) for each in counts.branches())
    # The read and the write of `s[i] += ...` need one piece of advice.
    once = {(each.line, each.kind, each.advice): each for each in found if each}
    return sorted(once.values(), key=lambda finding: finding.line)


def _uncoalesced(row: LineTraffic, moved: int) -> Finding | None:
    # Lanes that share an address leave a sector part empty, but no other order would move less.
    if row.moved - row.asked <= max(_NOTICEABLE * row.moved, _NEGLIGIBLE * moved):
        return None
    stride = row.worst.stride
    if stride is None:
        advice = "Give each warp one run of neighbouring elements, or gather them through shared memory."
    elif abs(stride) == row.worst.width:
        if max(lanes := row.worst.offsets) - min(lanes) >= len(lanes):
            return None  # the gaps are idle lanes: the branch is the cause
        advice = (
            f"Start each warp's elements on a multiple of {SECTOR} bytes: pad the rows, or shift the index."
        )
    else:
        advice = (
            f"Neighbouring lanes are {abs(stride):,} bytes apart: let threadIdx.x step through neighbouring "
            "elements, or go through a shared tile."
        )
    text = (
        f"{_VERBS[row.kind]} {row.buffer} takes {row.sectors:.3g} sectors a request, "
        f"where {row.needed / SECTOR / row.requests:.3g} would do."
    )
    return Finding("uncoalesced", row.line, text, advice)


def _conflicts(row: LineTraffic, passes: int) -> Finding | None:
    if row.bank_conflicts <= max(_NOTICEABLE * row.passes, _NEGLIGIBLE * passes):
        return None
    worst = row.worst
    if worst.stride is None:
        advice = "Let neighbouring lanes use neighbouring elements or, in a tile, try another row length."
    else:
        advice = (
            f"Neighbouring lanes are {abs(worst.stride) // worst.width:,} elements apart: make that 1 or any "
            "odd number, as by padding a tile's rows."
        )
    ways = max(passes_of(worst.offsets, worst.width).values(), key=lambda turn: turn[1])[1] + 1
    text = (
        f"{_VERBS[row.kind]} {row.buffer} has bank conflicts of up to {ways} ways: "
        f"{row.passes:,} passes, where {row.passes - row.bank_conflicts:,} would do."
    )
    return Finding("bank conflicts", row.line, text, advice)


def _contention(row: LineTraffic, whole: Traffic, warps: float) -> Finding | None:
    if row.kind != "atomic":
        return None
    if row.collisions > row.accesses / 4:
        text = (
            f"{row.collisions:,} of {row.accesses:,} atomics on {row.buffer} share their address "
            "with an earlier lane of the same warp."
        )
        advice = "Combine the warp's values first, with __shfl_down_sync, and let one lane do the atomic."
        return Finding("atomics", row.line, text, advice)
    # One update of an address by each warp, or by each block, is what the advice leads to.
    updates = whole.bytes / whole.distinct
    scattered = row.moved > 2 * row.asked
    if row.space == "global" and updates >= WARP and (updates > warps or scattered):
        text = f"Each address of {row.buffer} takes {updates:,.0f} atomics on average, one after another."
        advice = "Accumulate in registers or in a shared copy, and add that to global memory once a block."
        return Finding("atomics", row.line, text, advice)
    return None


def _rereads(traffic: list[Traffic], lines: list[LineTraffic], moved: int) -> Iterator[Finding]:
    tile = "larger" if any(row.space == "shared" for row in traffic) else "shared"
    for whole in traffic:
        times = whole.needed / whole.distinct
        # A few parameters that every warp reads stay in the cache.
        if (whole.space, whole.kind) != ("global", "read") or times < 4 or whole.needed < moved / 4:
            continue
        if whole.bytes >= 4 * whole.distinct > 4 * WARP * SECTOR:
            rows = (row for row in lines if (row.buffer, row.kind) == (whole.buffer, "read"))
            yield Finding(
                "reread",
                max(rows, key=lambda row: row.needed).line,
                f"Warps fetch {whole.needed:,} bytes of {whole.buffer} to read {whole.distinct:,}.",
                f"Caches absorb some of that. Keep what is used again in registers, or in a {tile} tile.",
            )


def _divergence(branch: Branch, source: str, warps: int) -> Finding | None:
    text = f"The warp's lanes go different ways in {branch.divergent:,} of {branch.runs:,} runs."
    if "?" in source and not re.search(r"\b(?:if|for|while|switch)\b", source):
        return None  # a GPU computes both sides of a short ?: and selects
    if branch.exits:
        if branch.exits > max(branch.runs / 4, 2 * warps):
            advice = "Lanes wait for the warp's longest loop: give neighbouring threads equal work."
            return Finding("divergence", branch.line, text, advice)
        if branch.costly <= branch.exits + warps:  # the loop's first test is no exit
            return None
    if branch.costly > _NOTICEABLE * branch.runs:
        advice = "Unless both sides are short, give the threads that take one side neighbouring indices."
        return Finding("divergence", branch.line, text, advice)
    return None
