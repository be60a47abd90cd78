"""Launches of the C++ kernels for planes, where neighbouring values share a channel."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from bnlab.codegen.batchnorm.cpu.scheduler import MAX_TASKS, PAIR, CpuScheduler
from bnlab.codegen.expr import (
    Size,
    all_of,
    any_of,
    ceil_div,
    clamp,
    copies_to_fill,
    floor_div,
    maximum,
    named,
    round_up,
    select,
)
from bnlab.codegen.program import Argument, Launch, Strategy

GROUP_BYTES = 128 * 1024  # the most that a group of channels may take, to stay in a core's own cache
RESIDENT_BYTES = 8 * 1024 * 1024  # the most that one channel may take, to stay in the shared cache


class CpuPlanes(CpuScheduler):
    name = "planes"

    @property
    def entries(self) -> Size:
        return self.job.shape.channels

    def stretch(self, size: int) -> Size:
        """Enough neighbouring channels that each sample gives `size` bytes in a row."""
        return ceil_div(size // self.job.variant.dtype.itemsize, self.job.shape.inner)

    @cached_property
    def group(self) -> Size:
        """Channels that a task of the split strategy sums. The groups are of about one size."""
        channels = self.job.shape.channels
        groups = clamp(floor_div(channels, self.stretch(8192)), 1, self.tasks)
        return named("group", maximum(ceil_div(channels, groups), 1))

    @cached_property
    def splits(self) -> Size:
        outer, channels, inner = self.job.shape
        return self.parts(ceil_div(channels, self.group), floor_div(outer * inner, PAIR), MAX_TASKS)

    def launch(self, stage: str, extra: Mapping[str, Argument], group: Size, splits: Size) -> Launch:
        variant, resident = self.job.variant, stage == "resident"
        tensors = variant.reads + variant.writes if resident else variant.present("dresidual")
        names = variant.summed + tensors + variant.per_channel
        grid = (ceil_div(self.job.shape.channels, group) * splits,)
        extra = {**extra, "group": group}
        return self.job.launch("sum_planes.cpp", f"{stage}_planes", names, extra, (grid,), resident=resident)

    def sums(self, extra: Mapping[str, Argument]) -> Launch:
        return self.launch("sum", extra, self.group, self.splits)

    def resident(self, fits: Size) -> Iterator[Strategy]:
        variant = self.job.variant
        if not variant.writes:
            return
        outer, channels, inner = self.job.shape
        channel_bytes = named("channel_bytes", outer * inner * (variant.dtype.itemsize * len(variant.summed)))
        least = clamp(self.stretch(2048), 1, channels // 8)
        group = clamp(floor_div(GROUP_BYTES, channel_bytes), least, ceil_div(channels, self.tasks))
        # A group that is whole pairs needs no partial stores, but must still fit the cache.
        whole = named("whole_group", round_up(group, copies_to_fill(inner, PAIR)))
        group = named(
            "group", select(all_of(inner <= 1024, whole * channel_bytes <= RESIDENT_BYTES // 4), whole, group)
        )
        extra = {**self.table, "past_cache": self.past_cache, **self.job.shape._asdict()}
        enough = any_of(channels >= 16, channels >= self.tasks)
        # Short planes of many samples suffer false sharing between the threads, unless the stores stream.
        apart = any_of(outer <= 16, inner >= 1024, all_of(self.past_cache, outer <= 512))
        yield Strategy(
            "resident",
            "a group of channels stays in the cache between its sums and its results",
            (self.launch("resident", extra, group, 1),),
            all_of(fits, outer * inner > 0),
            all_of(channel_bytes <= RESIDENT_BYTES, enough, apart),
        )
