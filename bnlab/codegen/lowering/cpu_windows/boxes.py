"""Cuts a window's positions into boxes, whose input a task stages. See cpu_windows/box.h."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bnlab.codegen.expr import Size, ceil_div, floor_div, maximum, named
from bnlab.codegen.operators.dims import product
from bnlab.codegen.operators.window import Axis

_FAR = 16  # taps this far apart share little of their input within a box


@dataclass(frozen=True)
class Cut:
    """An axis, in `boxes` parts of whole tiles. Position p gives element `first + p * step` of `results`."""

    axis: Axis
    tile: int = 1
    results: Size | None = None
    first: int = 0
    step: int = 1
    boxes: Size = 1

    @property
    def unfolds(self) -> bool:
        """Whether each tap's elements are staged by themselves, with those that no tap reads left out."""
        return self.axis.stride > self.axis.taps or self.axis.dilation >= _FAR or self.axis.taps == 0

    @property
    def tiles(self) -> Size:
        """In the largest box."""
        return ceil_div(ceil_div(self.axis.count, self.tile), self.boxes)

    @property
    def staged(self) -> Size:
        positions = maximum(self.tiles, 1) * self.tile
        if self.unfolds:
            return positions * self.axis.taps
        return positions * self.axis.stride + (self.axis.span - self.axis.stride)


@dataclass(frozen=True)
class Boxes:
    cuts: tuple[Cut, ...]

    @classmethod
    def of(cls, cuts: Sequence[Cut], tiles: Size, widest: Size | None = None) -> "Boxes":
        """About `tiles` tiles each, taken along the last axis first. A box's row has at most `widest`."""
        done: list[Cut] = []
        for cut in reversed(cuts):
            room = widest if widest and not done else tiles
            boxes = maximum(ceil_div(ceil_div(cut.axis.count, cut.tile), room), 1)
            done.insert(0, replace(cut, boxes=named("boxes", boxes)))
            tiles = maximum(floor_div(tiles, done[0].tiles), 1)
        return cls(tuple(done))

    @property
    def count(self) -> Size:
        return product(cut.boxes for cut in self.cuts)

    @property
    def tiles(self) -> Size:
        return named("tiles", product(cut.tiles for cut in self.cuts))

    @property
    def pixels(self) -> Size:
        return named("staged_pixels", product(cut.staged for cut in self.cuts))

    @property
    def stretches(self) -> Size:
        *outer, last = self.cuts
        return product([*(cut.staged for cut in outer), last.axis.taps if last.unfolds else 1])
