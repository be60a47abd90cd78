"""What the two families of C++ kernel share: the strategies, and how their launches are put together."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from bnlab.codegen.batchnorm.job import Job
from bnlab.codegen.expr import (
    Size,
    ceil_pow2,
    clamp,
    explained,
    floor_div,
    maximum,
    minimum,
    named,
    round_up,
)
from bnlab.codegen.program import CACHE_BYTES, Argument, Buffer, Launch, Strategy
from bnlab.dtypes import FLOAT64, compute_type

PAIR = 16  # values in two vectors, the most that a kernel moves at a time
TASK_VALUES = 24 * 1024  # less work than this is not worth another thread
MAX_TASKS = 256


@dataclass(frozen=True)
class CpuScheduler:
    job: Job
    name = ""

    def strategies(self, fits: Size) -> Iterator[Strategy]:
        if not self.job.variant.needs_sums:
            why = "one pass of vectors along " + ("the channels" if self.name == "columns" else "each plane")
            yield Strategy(self.name, why, (self.finish({}), self.apply()), fits)
            return
        yield from self.resident(fits)
        why = f"channels are split over the threads, summed, merged, then read again; {self.name}"
        yield Strategy("split", why, tuple(self.split()), fits)

    def resident(self, fits: Size) -> Iterator[Strategy]:
        return iter(())

    def sums(self, extra: Mapping[str, Argument]) -> Launch:
        raise NotImplementedError

    @property
    def splits(self) -> Size:
        """How many parts a channel is summed in."""
        raise NotImplementedError

    @property
    def entries(self) -> Size:
        """How many lines the table holds."""
        raise NotImplementedError

    @property
    def sizes(self) -> dict[str, Size]:
        """What `apply` needs to find a value's line."""
        return {"channels": self.job.shape.channels, "inner": self.job.shape.inner}

    @cached_property
    def total(self) -> Size:
        outer, channels, inner = self.job.shape
        return named("total", outer * channels * inner)

    @cached_property
    def tasks(self) -> Size:
        why = f"fewer than about {TASK_VALUES} values are not worth another thread"
        most = minimum(self.total, MAX_TASKS)  # none for an empty tensor
        return named("task_count", minimum(ceil_pow2(self.total // TASK_VALUES), most), why)

    def parts(self, groups: Size, depth: Size, limit: int) -> Size:
        """Splits of each of `groups`, whose sums are `depth` terms long."""
        # Saving and merging a part's sums costs time, so a part has 256 terms or more. A second is worth it
        # from 48 each, since it brings in a second thread.
        most = minimum(floor_div(self.tasks, groups), maximum(depth // 256, minimum(depth // 48, 2)))
        return named("splits", ceil_pow2(clamp(most, 1, limit)))  # a power of two suits the threads

    @cached_property
    def past_cache(self) -> Size:
        """Whether the tensors crowd the cache, which has other things to hold as well."""
        variant = self.job.variant
        touched = self.total * (variant.dtype.itemsize * len(variant.reads + variant.writes))
        why = "whether the tensors' bytes fill 7/8 of the last-level cache"
        return named("past_cache", touched * 8 >= CACHE_BYTES * 7, why)

    @cached_property
    def table(self) -> dict[str, Argument]:
        why = "values from one field of the lines to the next, padded to spread them over cache sets"
        pitch = explained("pitch", round_up(self.entries, 32) + 16, why)
        variant = self.job.variant
        lines = Buffer("lines", compute_type(variant.dtype), 5 * pitch, "scratch")  # 4 fields and a spare
        reduced = Buffer("reduced", FLOAT64, 2 * pitch, "scratch")
        return {"lines": lines, "pitch": pitch, **({"reduced": reduced} if variant.needs_sums else {})}

    @cached_property
    def shared_table(self) -> dict[str, Argument]:
        """The table, with the flag by which `finish` tells `apply` that a line is out of range."""
        if not self.job.may_be_extreme:
            return self.table
        return {**self.table, "any_extreme": Buffer("any_extreme", FLOAT64, 1, "scratch")}

    def finish(self, sums: Mapping[str, Argument]) -> Launch:
        variant = self.job.variant
        _, channels, inner = self.job.shape
        extra = {
            **sums,
            **(self.shared_table if variant.writes else {}),
            "channels": channels,
            "inner": inner,
        }
        names = (variant.finish_reads if sums else ()) + variant.per_channel
        label = f"{'finish' if sums else 'lines'}_{self.name}"
        return self.job.launch("finish.cpp", label, names, extra, ((1,),), columns=self.name == "columns")

    def apply(self) -> Launch:
        variant = self.job.variant
        extra = {**self.shared_table, "total": self.total, **self.sizes, "past_cache": self.past_cache}
        names = variant.reads + variant.writes + (variant.given_terms if variant.may_be_extreme else ())
        return self.job.launch(f"apply_{self.name}.cpp", self.name, names, extra, ((self.tasks,),))

    def split(self) -> Iterator[Launch]:
        outer, channels, inner = self.job.shape
        fields = len(self.job.variant.total_fields)
        stride = named("stride", round_up(channels, 8))
        partial = {
            "partial": Buffer("partial", FLOAT64, fields * stride * self.splits, "scratch"),
            "stride": stride,
        }
        yield self.sums({**partial, "splits": self.splits, **self.job.shape._asdict()})
        yield self.finish({**partial, "parts": self.splits, "count": outer * inner})
        if self.job.variant.writes:
            yield self.apply()
