"""Launches of the C++ kernels for columns, where each position in a sample has a line of its own."""

from collections.abc import Mapping
from functools import cached_property

from bnlab.codegen.batchnorm.cpu.scheduler import PAIR, CpuScheduler
from bnlab.codegen.expr import (
    Size,
    all_of,
    ceil_div,
    clamp,
    copies_to_fill,
    equal,
    floor_div,
    maximum,
    named,
    round_up,
    select,
)
from bnlab.codegen.program import Argument, Launch

MAX_SPLITS = 32
STRIP = 1024  # columns whose running sums stay in the first-level cache
ROW = 256  # values; narrower samples are joined into rows


class CpuColumns(CpuScheduler):
    name = "columns"

    @cached_property
    def width(self) -> Size:
        return self.job.shape.channels * self.job.shape.inner

    @cached_property
    def fold(self) -> Size:
        """Samples in a row: enough to make whole pairs, if they are narrow and many."""
        samples = named("whole_row", copies_to_fill(self.width, PAIR))
        worthwhile = all_of(samples * self.width <= ROW, self.job.shape.outer >= samples * 64)
        return named("fold", select(worthwhile, samples, 1), "samples that are taken as one row")

    @cached_property
    def period(self) -> Size:
        why = f"values after which the lines repeat: whole rows, and about {ROW} if there are as many"
        period = round_up(clamp(self.total, PAIR, ROW), self.width * self.fold)
        return named("period", period, why)

    @property
    def entries(self) -> Size:
        return maximum(self.period, self.job.shape.channels) + PAIR  # empty planes have no period

    @property
    def sizes(self) -> dict[str, Size]:
        return {**super().sizes, "period": self.period}

    @cached_property
    def group(self) -> Size:
        """Channels in a strip. The strips are of about one size."""
        _, channels, inner = self.job.shape
        even = ceil_div(channels, ceil_div(channels, floor_div(STRIP, inner)))
        return named("group", maximum(round_up(even, select(equal(inner, 1), PAIR, 1)), 1))

    @cached_property
    def groups(self) -> Size:
        return ceil_div(self.job.shape.channels, self.group)

    @cached_property
    def splits(self) -> Size:
        return self.parts(self.groups, floor_div(self.job.shape.outer, self.fold), MAX_SPLITS)

    def sums(self, extra: Mapping[str, Argument]) -> Launch:
        variant = self.job.variant
        names = variant.summed + variant.present(
            *(["eps"] if variant.forward else ["mean", "inv_std"]), "dresidual"
        )
        extra = {**extra, "group": self.group, "fold": self.fold, "past_cache": self.past_cache}
        grid = (self.groups * self.splits,)
        return self.job.launch("sum_columns.cpp", "sum_columns", names, extra, (grid,), strip=STRIP)
