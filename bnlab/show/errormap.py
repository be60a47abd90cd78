"""A map of errors, one row for each channel, for terminals and notebooks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

from bnlab.show.blocks import Text

if TYPE_CHECKING:
    from rich.text import Text as RichText

# (largest error / tolerance, character, colour, legend)
_LEVELS = (
    (1.0, ".", "rgba(0,158,115,.35)", "right"),
    (100.0, "o", "#e69f00", "up to 100 times the tolerance"),
    (1e308, "#", "#d55e00", "more"),
    (float("inf"), "!", "#9b4fc4", "NaN or infinite"),
)


def _level(ratio: float) -> tuple[float, str, str, str]:
    return next(level for level in _LEVELS if ratio <= level[0])


@dataclass(frozen=True)
class ErrorMap(Text):
    """`text` is the caption; `ratios` has a row of error / tolerance for each label."""

    ratios: Any = ()
    labels: Sequence[str] = ()

    def html(self) -> str:
        height = 14 if len(self.labels) <= 16 else 10
        rows = "".join(
            f'<div style="display:flex;gap:1px;height:{height}px;margin-top:1px;font-size:{height - 2}px;'
            f'line-height:1"><span style="flex:0 0 70px;text-align:right;padding-right:6px">'
            f"{escape(label)}</span>"
            + "".join(f'<i style="flex:0 1 {height}px;background:{_level(r)[2]}"></i>' for r in row)
            + "</div>"
            for label, row in zip(self.labels, self.ratios, strict=True)
        )
        legend = " ".join(
            f'<span style="background:{color};padding:0 6px;margin:0 4px 0 10px"></span>{words}'
            for _, _, color, words in _LEVELS
        )
        legend = f'<div style="margin:4px 0 4px 66px;font-size:85%">{legend}</div>'
        return f"{super().html()}<div>{rows}</div>{legend}"

    def terminal(self) -> RichText:
        text = super().terminal()
        width = max(map(len, self.labels))
        for label, row in zip(self.labels, self.ratios, strict=True):
            text.append(f"\n  {label:>{width}} ")
            for ratio in row:
                text.append(_level(ratio)[1], "dim" if ratio <= 1 else "red")
        text.append("\n  " + "   ".join(f"{sign} {words}" for _, sign, _, words in _LEVELS), "dim")
        return text
