"""Schedules BN on a CPU.

Work is cut into tasks by shape alone, so the result does not depend on the number of threads.
Short planes are treated as columns, with one line for each position in a sample.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from bnlab.codegen.batchnorm.job import Job
from bnlab.codegen.expr import (
    Size,
    all_of,
    any_of,
    ceil_div,
    ceil_pow2,
    clamp,
    equal,
    floor_div,
    maximum,
    minimum,
    named,
    round_up,
    select,
)
from bnlab.codegen.program import CACHE_BYTES, Argument, Buffer, Launch, Strategy
from bnlab.dtypes import FLOAT64, compute_type

LANES = 8
SHORT_PLANE = 16
LONG_PLANE = 1024  # values; neighbouring channels with shorter planes are summed side by side
AHEAD = 2048  # bytes to prefetch, along a long plane
TASK_BYTES = 96 * 1024  # less work than this is not worth another thread
MAX_TASKS = 256
MAX_SPLITS = 32
GROUP_BYTES = 128 * 1024  # of channels, that stay in a core's own cache
RESIDENT_BYTES = 4 * 1024 * 1024  # of one channel, that stay in the shared cache
STRIP = 1024  # columns whose running sums stay in the first-level cache


def strategies(job: Job) -> Iterator[Strategy]:
    outer, _, inner = job.shape
    # Summing by column costs a little for each position, and by plane a little for each sample.
    many_samples = all_of(inner < 128, outer >= inner * 8) if job.variant.needs_sums else 0
    by_column = any_of(inner < SHORT_PLANE, many_samples)
    for columns, fits in ((False, equal(by_column, 0)), (True, by_column)):
        if fits != 0:
            yield from _Schedule(job, columns).strategies(fits)


@dataclass(frozen=True)
class _Schedule:
    job: Job
    columns: bool

    @property
    def family(self) -> str:
        return "columns" if self.columns else "planes"

    def strategies(self, fits: Size) -> Iterator[Strategy]:
        variant = self.job.variant
        outer, channels, inner = self.job.shape
        if not variant.needs_sums:
            why = "one pass of vectors along " + ("the channels" if self.columns else "each plane")
            yield Strategy(self.family, why, (self.finish({}), self.apply()), fits)
            return
        if variant.writes and not self.columns:
            why = "a group of channels stays in the cache between its sums and its results"
            enough = any_of(channels >= 16, channels >= self.tasks)
            preferred = all_of(self.channel_bytes <= RESIDENT_BYTES, enough)
            yield Strategy("resident", why, (self.resident(),), all_of(fits, outer * inner > 0), preferred)
        why = f"channels are split over the threads, summed, merged, then read again; {self.family}"
        yield Strategy("split", why, tuple(self.split()), fits)

    @cached_property
    def channel_bytes(self) -> Size:
        outer, _, inner = self.job.shape
        variant = self.job.variant
        return named("channel_bytes", outer * inner * (variant.dtype.itemsize * len(variant.summed)))

    @cached_property
    def total(self) -> Size:
        outer, channels, inner = self.job.shape
        return named("total", outer * channels * inner)

    @cached_property
    def tasks(self) -> Size:
        # Halves cost as much as floats: they are widened to work on.
        return named("task_count", minimum(ceil_div(self.total, TASK_BYTES // 4), MAX_TASKS))

    @cached_property
    def least_group(self) -> Size:
        """Enough neighbouring channels that each sample gives a stretch worth prefetching."""
        _, channels, inner = self.job.shape
        return clamp(ceil_div(512, inner), 1, channels // 8)

    @cached_property
    def past_cache(self) -> Size:
        variant = self.job.variant
        touched = self.total * (variant.dtype.itemsize * len(variant.reads + variant.writes))
        return touched >= CACHE_BYTES

    @cached_property
    def period(self) -> Size:
        width = self.job.shape.channels * self.job.shape.inner
        return named("period", round_up(clamp(self.total, LANES, 256), width))

    @cached_property
    def table(self) -> dict[str, Argument]:
        # An odd number of cache lines, so that the fields don't compete for the same cache sets.
        entries = self.period + LANES if self.columns else self.job.shape.channels
        pitch = named("pitch", round_up(entries, 32) + 16)
        return {
            "lines": Buffer("lines", compute_type(self.job.variant.dtype), 4 * pitch, "scratch"),
            "pitch": pitch,
        }

    def finish(self, sums: Mapping[str, Argument]) -> Launch:
        variant = self.job.variant
        _, channels, inner = self.job.shape
        extra = {**sums, **(self.table if variant.writes else {}), "channels": channels, "inner": inner}
        names = ("x", *variant.per_channel) if sums else variant.per_channel
        label = f"{'finish' if sums else 'lines'}_{self.family}"
        return self.job.launch("finish.cpp", label, names, extra, ((1,),), columns=self.columns)

    def apply(self) -> Launch:
        variant = self.job.variant
        _, channels, inner = self.job.shape
        sizes = {"period": self.period} if self.columns else {"channels": channels, "inner": inner}
        extra = {**self.table, "total": self.total, **sizes, "past_cache": self.past_cache}
        names = variant.reads + variant.writes
        return self.job.launch(f"apply_{self.family}.cpp", self.family, names, extra, ((self.tasks,),))

    def sum_planes(self, stage: str, extra: dict[str, Argument], group: Size, splits: Size) -> Launch:
        variant = self.job.variant
        _, channels, inner = self.job.shape
        resident = stage == "resident"
        names = variant.summed + (variant.reads + variant.writes if resident else ()) + variant.per_channel
        ahead = select(inner < LONG_PLANE, channels * inner, AHEAD // variant.dtype.itemsize)
        extra = {**extra, **self.job.shape._asdict(), "group": group, "ahead": ahead}
        grid = (ceil_div(channels, group) * splits,)
        return self.job.launch(
            "sum_planes.cpp",
            f"{stage}_planes",
            names,
            extra,
            (grid,),
            resident=resident,
            long_plane=LONG_PLANE,
        )

    def resident(self) -> Launch:
        _, channels, inner = self.job.shape
        group = clamp(
            floor_div(GROUP_BYTES, self.channel_bytes), self.least_group, ceil_div(channels, self.tasks)
        )
        # Groups of whole cache lines can be streamed, and share no line with another thread's.
        whole = select(any_of(equal(inner % 16, 0), inner > 1024), 1, select(equal(inner % 4, 0), 4, 16))
        group = named("group", round_up(group, whole))
        return self.sum_planes("resident", {**self.table, "past_cache": self.past_cache}, group, 1)

    def split(self) -> Iterator[Launch]:
        variant = self.job.variant
        outer, channels, inner = self.job.shape
        spread = inner if self.columns else 1
        stride = named("stride", round_up(channels * maximum(spread, 1), LANES))
        if self.columns:
            strips = ceil_div(channels * inner, STRIP)
            most = minimum(floor_div(self.tasks, strips), outer // 128)
            splits = named("splits", ceil_pow2(clamp(most, 1, MAX_SPLITS)))  # shares out evenly
        else:
            splits = named("splits", clamp(floor_div(self.tasks, channels), 1, MAX_TASKS))
        partial = Buffer("partial", FLOAT64, 2 * stride * splits, "scratch")
        extra: dict[str, Argument] = {"partial": partial, "stride": stride, "splits": splits}
        if self.columns:
            names = variant.summed + variant.present("eps" if variant.forward else "mean")
            extra.update(self.job.shape._asdict())
            yield self.job.launch(
                "sum_columns.cpp", "sum_columns", names, extra, ((strips * splits,),), strip=STRIP
            )
        else:
            yield self.sum_planes(
                "sum",
                extra,
                named("group", maximum(floor_div(channels, self.tasks), self.least_group)),
                splits,
            )
        sums = {
            "partial": partial,
            "stride": stride,
            "parts": splits,
            "spread": spread,
            "count": outer * inner,
        }
        yield self.finish(sums)
        if variant.writes:
            yield self.apply()
