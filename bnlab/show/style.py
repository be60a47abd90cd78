"""One look for every plot. Figures have an opaque white ground, so they read in dark themes too."""

from __future__ import annotations

import io
from functools import cache
from typing import TYPE_CHECKING, Any

from bnlab.optional import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000")
PASS, FAIL, MUTED = COLORS[2], COLORS[3], "#8c8c8c"

_STYLE: Any = {
    "axes.prop_cycle": f"cycler(color={list(COLORS)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "figure.constrained_layout.use": True,
    "figure.dpi": 90,
    "figure.facecolor": "white",
    "figure.figsize": (7, 3),
    "font.size": 9,
    "legend.frameon": False,
}


def use_style() -> None:
    """Give pyplot's figures this look too. The notebooks' set-up cell calls it."""
    require("matplotlib", "Plotting").rcParams.update(_STYLE)


def figure(rows: int = 1, columns: int = 1, *, size: tuple[float, float] = (7, 3), **options: Any) -> Any:
    """(figure, axes), like pyplot's `subplots` but with no global state.

    A notebook shows the figure when it is a cell's last expression.
    """
    with require("matplotlib", "Plotting").rc_context(_STYLE):
        made = _figure_type()(figsize=size)
        return made, made.subplots(rows, columns, **options)


@cache
def _figure_type() -> type[Figure]:
    from matplotlib.figure import Figure

    class Picture(Figure):
        def _repr_png_(self) -> bytes:
            self.savefig(buffer := io.BytesIO(), format="png")
            return buffer.getvalue()

    return Picture
