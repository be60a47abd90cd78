"""A comparison's errors against depth."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bnlab.show.style import COLORS, FAIL, MUTED, figure

_FLOOR, _CEILING = 1e-9, 1e3  # where an error of zero, and an infinite one, are drawn


def plot_diff(layers: Sequence[Any]) -> Any:
    made, ax = figure(size=(7.5, 3.4))
    own, inherited, allowed = (
        np.clip(np.array([getattr(layer, field) for layer in layers], float), _FLOOR, _CEILING)
        for field in ("own", "inherited", "allowed")
    )
    depths, wrong = np.arange(len(layers)), np.array([not layer.ok for layer in layers], bool)
    ax.fill_between(
        depths, _FLOOR, allowed, step="mid", color=MUTED, alpha=0.15, linewidth=0, label="rounding"
    )
    ax.plot(depths, inherited, "-", color=COLORS[1], linewidth=1.2, label="inherited from its input")
    ax.plot(
        depths[~wrong], own[~wrong], "o", color=COLORS[0], markersize=3, label="own, given the right input"
    )
    title = "No layer's own error is more than rounding"
    if wrong.any():
        ax.plot(depths[wrong], own[wrong], "X", color=FAIL, markersize=7, label="wrong")
        ax.axvline(wrong.argmax(), color=FAIL, linewidth=0.6)
        title = f"The first wrong layer is {layers[int(wrong.argmax())].name}"
    ax.set_title(title, parse_math=False)
    ax.set(yscale="log", xlabel=f"layer, by depth (an error of zero is drawn at {_FLOOR:g})")
    ax.set_ylabel("error, as a share of a channel's size")
    ax.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    made.legend(loc="outside lower center", ncols=4)
    return made
