"""Draws one warp's request over the sectors of global memory, or the banks of shared memory, that serve it.

Each sector or pass is a row of a fixed height, so a costlier request makes a taller and redder picture.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from bnlab.show.style import COLORS, FAIL, figure

WARP = 32
SECTOR = 32  # global memory is fetched in aligned pieces of this many bytes
BANKS, BANK_BYTES = 32, 4
_USED, _IDLE, _WASTED = COLORS[0], "#e6e6e6", "#f6d3b8"


def passes_of(offsets: Mapping[int, int], width: int) -> dict[int, tuple[int, int]]:
    """For each lane, its half or quarter of the warp, and the pass of that part that serves it."""
    together = min(WARP, BANKS * BANK_BYTES // width)
    queues: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    turns = {}
    for lane, offset in offsets.items():
        word = offset // BANK_BYTES
        queue = queues[lane // together, word % BANKS]
        turns[lane] = lane // together, queue.setdefault(word, len(queue))
    return turns


def draw_sectors(title: str, offsets: Mapping[int, int], width: int, skew: int) -> Any:
    """`offsets` are each lane's, in a buffer that starts `skew` bytes past an aligned address."""
    cells = defaultdict(list)
    for lane, offset in offsets.items():
        cells[divmod(offset + skew, SECTOR)].append(lane)
    sectors = sorted({sector for sector, _ in cells})
    least = -(-len(cells) * width // SECTOR)
    verdict = (
        f"{_count(len(sectors), least, 'sector')}: {len(cells) * width} of {SECTOR * len(sectors)} bytes used"
    )
    made, axes = _grid(f"{title}\n{verdict}", len(sectors), [len(sectors) > least] * len(sectors))
    for (sector, start), lanes in cells.items():
        _cell(axes, start, sectors.index(sector), width, lanes, _USED)
    axes.set_yticks(range(len(sectors)), [f"{sector * SECTOR - skew:,}" for sector in sectors])
    axes.set_xticks(range(0, SECTOR + 1, 4))
    axes.set(xlabel="byte in the sector (numbers are lanes)", ylabel="sector's offset")
    return made


def draw_banks(title: str, offsets: Mapping[int, int], width: int) -> Any:
    turns = passes_of(offsets, width)
    passes = sorted(set(turns.values()))
    cells = defaultdict(list)
    for lane, offset in offsets.items():
        cells[turns[lane], offset // BANK_BYTES % BANKS].append(lane)
    verdict = _count(len(passes), sum(turn == 0 for _, turn in passes), "pass")
    made, axes = _grid(f"{title}\n{verdict}", len(passes), [turn > 0 for _, turn in passes])
    for (turn, bank), lanes in cells.items():
        _cell(axes, bank, passes.index(turn), max(width // BANK_BYTES, 1), lanes, FAIL if turn[1] else _USED)
    axes.set_yticks(range(len(passes)), [str(i + 1) for i in range(len(passes))])
    axes.set_xticks([bank + 0.5 for bank in range(0, BANKS, 2)], [str(bank) for bank in range(0, BANKS, 2)])
    axes.set(xlabel="bank (numbers are lanes)", ylabel="pass")
    return made


def _count(count: int, least: int, noun: str) -> str:
    plural = ("es" if noun.endswith("s") else "s") * (count > 1)
    return f"{count} {noun}{plural}, " + (
        f"where {least} would do" if count > least else "the least possible"
    )


def _grid(title: str, rows: int, wasteful: list[bool]) -> Any:
    shown = max(rows, 4)
    made, axes = figure(size=(7, 1.05 + 0.17 * shown))
    axes.barh(range(rows), BANKS, height=0.86, color=[_WASTED if bad else _IDLE for bad in wasteful])
    axes.set(xlim=(0, BANKS), ylim=(shown - 0.5, -0.5))
    axes.set_title(title, parse_math=False, fontsize=9, color=FAIL if any(wasteful) else "black")
    axes.tick_params(labelsize=7)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    return made, axes


def _cell(axes: Any, left: int, row: int, width: int, lanes: list[int], color: str) -> None:
    axes.barh(row, width, left=left, height=0.86, color=color, edgecolor="white", linewidth=0.5)
    label = str(lanes[0]) + "+" * (len(lanes) > 1)  # a broadcast
    axes.text(left + width / 2, row + 0.04, label, color="white", fontsize=7, ha="center", va="center")
