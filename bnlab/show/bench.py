"""A benchmark's times, and their share of the copy bandwidth."""

from collections.abc import Mapping
from typing import Any

from bnlab.show.style import COLORS, MUTED, figure

Point = tuple[float, float | None]  # seconds, and the share of copy bandwidth


def draw(times: Mapping[str, Mapping[str, Mapping[str, Point]]], title: str) -> Any:
    """`times[work][case][contender]`: a pair of panels for each work, and a line for each case."""
    heights = [len(cases) + 3 for cases in times.values()] or [1]
    names = list(dict.fromkeys(name for cases in times.values() for case in cases.values() for name in case))
    made, axes = figure(
        len(heights), 2, size=(9, 1 + 0.19 * sum(heights)), squeeze=False, sharey="row", height_ratios=heights
    )
    handles = {}
    for (work, cases), (left, right) in zip(times.items(), axes, strict=False):
        for line, results in enumerate(cases.values()):
            for name, (seconds, share) in results.items():
                index = names.index(name)
                style = {
                    "color": COLORS[index % 7],
                    "marker": "o|s^Dvx"[index % 7],
                    "ls": "",
                    "zorder": 9 - index,
                }
                (handles[name],) = left.plot(seconds * 1e6, line, ms=5, **style)
                if share is not None:
                    right.plot(100 * share, line, ms=5, **style)
        left.set(xscale="log", ylim=(len(cases) - 0.5, -0.5))
        left.set_title(f"{work}: microseconds", fontsize=9)
        left.tick_params(which="minor", labelbottom=False)
        left.set_yticks(range(len(cases)), list(cases), fontsize=7)
        if right.lines:
            right.axvline(100, color=MUTED, lw=1)
            right.set_title("% of copy bandwidth, at the least traffic", fontsize=9)
            right.set_xlim(left=0)
        else:
            right.set_visible(False)
        for panel in (left, right):
            panel.grid(axis="y", alpha=0.3)
    made.suptitle(title, fontsize=10)
    if handles:
        made.legend(handles.values(), handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return made
