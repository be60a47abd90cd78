"""Draws which thread touched which element."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bnlab.show.style import COLORS, MUTED, figure

KINDS = ("read", "write", "atomic")
_COLUMNS = 3


class Panel(NamedTuple):
    """One buffer. Each array has an entry for each access."""

    title: str
    thread: np.ndarray  # counted on from block to block
    first: np.ndarray  # element
    width: np.ndarray  # in elements
    kind: np.ndarray  # an index into KINDS


def draw(title: str, panels: Sequence[Panel], threads: int, blocks: int) -> Any:
    columns = max(min(len(panels), _COLUMNS), 1)
    rows = max(-(-len(panels) // columns), 1)
    made, grid = figure(
        rows, columns, size=(1.6 + 2.4 * columns, 0.6 + 2.3 * rows), sharey=True, squeeze=False
    )
    from matplotlib.collections import PolyCollection

    made.suptitle(title, parse_math=False, fontsize=10)
    legend = {}
    for axes, panel in zip(grid.flat, panels, strict=False):
        for k in np.unique(panel.kind):
            marks = np.unique(np.c_[panel.thread, panel.first, panel.width][panel.kind == k], axis=0)
            y, x, width = marks.T[:, :, None]
            # A write is the lower part of its cell, so that a read of the same element still shows.
            top = 0.05 if k and (panel.kind == 0).any() else -0.42
            corners = np.stack([x - 0.45 + (width - 0.1) * [0, 1, 1, 0], y + [top, top, 0.42, 0.42]], axis=-1)  # noqa: RUF005
            legend[KINDS[k]] = axes.add_collection(
                PolyCollection(list(corners), color=COLORS[k], linewidth=0.6)
            )
        for boundary in range(1, blocks if blocks <= 16 else 0):
            axes.axhline(boundary * threads - 0.5, color=MUTED, linewidth=0.6, linestyle=":")
        axes.autoscale_view()
        axes.set_ylim(blocks * threads - 0.5, -0.5)
        axes.set_title(panel.title, parse_math=False, fontsize=8)
        axes.set_xlabel("element")
        axes.locator_params(integer=True, nbins=5, min_n_ticks=1)
    for axes in grid[:, 0]:
        axes.set_ylabel("thread" if blocks == 1 else f"thread ({threads} in each block)")
    for axes in grid.flat[len(panels) :]:
        axes.set_axis_off()
    made.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3)
    return made
