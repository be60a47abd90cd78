"""Schedules BN on a GPU: which kernels run, on what grid, and why.

There are two families of kernel. In `planes` (inner > 1), neighbouring values share a channel. In
`columns` (inner = 1), they run through the channels. Each moves 16 bytes an access where it can.
"""

from collections.abc import Iterator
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
    maximum,
    minimum,
    named,
    round_up,
    select,
)
from bnlab.codegen.program import ALIGNED, SHARED_BYTES, SMS, Argument, Buffer, Launch, Strategy
from bnlab.dtypes import FLOAT64, compute_type

THREADS = 256
RESIDENT_THREADS = 512
PACKS = 4  # of each tensor, that a thread has in flight while it sums
APPLY_PACKS = 4
BLOCKS = 1
MAX_DEPTH = 64  # packs that a thread may sum in the working type before rounding shows
SPLIT_DEPTH = 16
SPLIT_BLOCKS = 4  # a multiprocessor, before a split's parts grow
APPLY_STRIP = 16  # packs across a block, in columns
SUM_STRIP = 8
RESIDENT_STRIP = 2
RESIDENT_DEPTH = 8
STATIC_SHARED = 2048  # an upper bound on what the kernels declare themselves


def strategies(job: Job) -> Iterator[Strategy]:
    outer, channels, inner = job.shape
    pack = 16 // job.variant.dtype.itemsize
    packable = all_of(ALIGNED, equal(outer * channels * inner % pack, 0))
    by_column = equal(inner, 1)
    by_plane = equal(by_column, 0)
    whole = equal(inner % pack, 0)
    families: list[tuple[Size, type[_Family], int, bool]] = [
        (all_of(by_column, packable), _Columns, pack, False),
        (all_of(by_plane, packable, whole), _Planes, pack, False),
        (all_of(by_plane, packable, inner >= pack), _Planes, pack, True),
        (by_column, _Columns, 1, False),
        (by_plane, _Planes, 1, False),
    ]
    for fits, family, lanes, ragged in families:
        if fits != 0:
            yield from family(job, lanes, ragged).strategies(fits)


@dataclass(frozen=True)
class _Family:
    job: Job
    lanes: int
    ragged: bool

    def strategies(self, fits: Size) -> Iterator[Strategy]:
        variant = self.job.variant
        width = self.lanes * variant.dtype.itemsize
        access = f"{width}-byte accesses" + (
            "" if self.lanes > 1 else ", as the data is not whole aligned packs"
        )
        if not variant.needs_sums:
            yield Strategy(self.name, f"one pass; {access}", (self.apply(self.job, None),), fits)
            return
        if variant.writes:
            launch, possible, preferred = self.resident()
            why = (
                f"a channel stays on chip between its sums and its results: one launch; {self.name}, {access}"
            )
            yield Strategy("resident", why, (launch,), all_of(fits, self.count > 0, possible), preferred)
        why = f"channels are split over the device, summed, then read again; {self.name}, {access}"
        yield Strategy("split", why, tuple(self.split()), fits)

    @property
    def name(self) -> str:
        raise NotImplementedError

    def apply(self, job: Job, lines: Buffer | None) -> Launch:
        raise NotImplementedError

    def resident(self) -> tuple[Launch, Size, Size]:
        """The launch, when it is possible, and when it is preferred."""
        raise NotImplementedError

    def sums(self) -> tuple[Launch, Buffer, Size]:
        """The launch, its partial sums, and how many of them a channel has."""
        raise NotImplementedError

    def split(self) -> Iterator[Launch]:
        job, variant = self.job, self.job.variant
        _, channels, inner = job.shape
        launch, partial, parts = self.sums()
        yield launch
        extra: dict[str, Argument] = {"partial": partial}
        if variant.writes:
            extra["lines"] = lines = Buffer("lines", compute_type(variant.dtype), 4 * channels, "scratch")
        extra.update(channels=channels, inner=inner, count=self.count, parts=parts)
        team = named("finish_team", clamp(ceil_pow2(ceil_div(parts, 2)), 32, THREADS))
        geometry = (ceil_div(channels, THREADS // team),), (team, THREADS // team)
        yield job.launch(
            "finish.cu", "finish", ("x", *variant.per_channel), extra, geometry, threads=THREADS, blocks=1
        )
        if variant.writes:
            yield self.apply(job.reading_masked_gradient() if variant.has("dresidual") else job, lines)

    @cached_property
    def count(self) -> Size:
        return named("count", self.job.shape.outer * self.job.shape.inner)

    @cached_property
    def total(self) -> Size:
        return named("total", self.count * self.job.shape.channels)

    @property
    def line_bytes(self) -> int:
        return 4 * compute_type(self.job.variant.dtype).itemsize

    @property
    def held_bytes(self) -> int:
        """Shared memory for one pack of each tensor that the second pass needs."""
        return self.lanes * self.job.variant.dtype.itemsize * (2 if self.job.kind == "backward" else 1)

    def split_depth(self, packs: Size) -> Size:
        """Packs a thread: few enough to give every multiprocessor several blocks."""
        wanted = round_up(packs // (SMS * (SPLIT_BLOCKS * THREADS)), PACKS)
        return named("split_depth", clamp(wanted, PACKS, SPLIT_DEPTH))

    def kept(self, depth: Size, threads: Size, other_bytes: Size) -> Size:
        room = maximum(SHARED_BYTES - STATIC_SHARED - other_bytes, 0)
        return named("kept", minimum(depth, room // (threads * self.held_bytes)))

    def launch(
        self, job: Job, stage: str, extra: dict[str, Argument], *geometry: tuple[Size, ...] | Size
    ) -> Launch:
        variant = job.variant
        names = {
            "apply": variant.reads + variant.writes + (() if "lines" in extra else variant.per_channel),
            "sum": variant.summed + variant.writes[1:] + variant.per_channel,
            "resident": (*variant.summed, *variant.reads, *variant.writes, *variant.per_channel),
        }[stage]
        suffix = "_ragged" if self.ragged else "_scalar" if self.lanes == 1 else ""
        return job.launch(
            f"{'apply' if stage == 'apply' else 'sum'}_{self.name}.cu",
            f"{stage}_{self.name}{suffix}".removeprefix("apply_"),
            names,
            extra,
            geometry,
            V=self.lanes,
            U=APPLY_PACKS if stage == "apply" else PACKS if len(variant.summed) < 3 else PACKS // 2,
            ragged=self.ragged,
            blocks=BLOCKS,
            resident=stage == "resident",
            threads=RESIDENT_THREADS if stage == "resident" else THREADS,
        )


class _Planes(_Family):
    name = "planes"

    def apply(self, job: Job, lines: Buffer | None) -> Launch:
        _, channels, inner = job.shape
        tile = THREADS * APPLY_PACKS * self.lanes
        reach = clamp(inner, 2, tile)
        extra: dict[str, Argument] = {"lines": lines} if lines else {}
        extra.update(total=self.total, channels=channels, inner=inner, reciprocal=ceil_div(2**32, reach))
        shared = (tile // reach + 2) * self.line_bytes
        return self.launch(job, "apply", extra, (ceil_div(self.total, tile),), (THREADS,), shared)

    @cached_property
    def span(self) -> Size:
        """The most packs that a plane touches."""
        inner = self.job.shape.inner
        return named("span", ceil_div(inner + (self.lanes - 1) * self.ragged, self.lanes))

    def sizes(self) -> dict[str, Argument]:
        return {**self.job.shape._asdict(), "span": self.span}

    def resident(self) -> tuple[Launch, Size, Size]:
        outer, channels, _ = self.job.shape
        packs = outer * self.span
        # With few channels, a larger team makes each one quicker.
        wanted = select(channels < SMS * 4, PACKS, RESIDENT_DEPTH)
        team = named("team", clamp(ceil_pow2(ceil_div(packs, wanted)), 32, RESIDENT_THREADS))
        teams = maximum(128 // team, 1)
        depth = named("depth", ceil_div(packs, team))
        kept = self.kept(depth, team * teams, 0)
        launch = self.launch(
            self.job,
            "resident",
            {**self.sizes(), "depth": depth, "kept": kept},
            (ceil_div(channels, teams),),
            (team, teams),
            kept * team * teams * self.held_bytes,
        )
        busy = any_of(channels * 3 >= SMS, depth <= 2 * PACKS)
        return launch, depth <= MAX_DEPTH, all_of(kept * 2 >= depth, busy)

    def sums(self) -> tuple[Launch, Buffer, Size]:
        outer, channels, _ = self.job.shape
        packs = outer * self.span
        depth = self.split_depth(packs * channels)
        splits = named("splits", ceil_div(packs, depth * THREADS))
        partial = Buffer("partial", FLOAT64, 2 * channels * splits, "scratch")
        # Equal parts, so that no block is left with a sliver.
        extra = {
            "partial": partial,
            **self.sizes(),
            "depth": ceil_div(packs, splits * THREADS),
            "splits": splits,
        }
        return self.launch(self.job, "sum", extra, (channels * splits,), (THREADS,)), partial, splits


class _Columns(_Family):
    name = "columns"

    @cached_property
    def repeat(self) -> Size:
        """How many samples make a row that is a whole number of packs."""
        repeat: Size = self.lanes
        for factor in (2, 4, 8):
            if factor <= self.lanes:
                repeat = select(equal(self.job.shape.channels % factor, 0), self.lanes // factor, repeat)
        return named("repeat", repeat)

    @cached_property
    def rows(self) -> Size:
        return named("rows", self.job.shape.outer // self.repeat)

    def strip(self, most: Size) -> tuple[Size, Size, dict[str, Argument]]:
        """Packs across a block, the number of strips, and the kernel's sizes."""
        channels = self.job.shape.channels
        width = named("width", channels * self.repeat)
        across = named("across", minimum(ceil_pow2(width // self.lanes), most))
        strips = named("strips", ceil_div(width, across * self.lanes))
        return across, strips, {"rows": self.rows, "width": width, "channels": channels, "strips": strips}

    def apply(self, job: Job, lines: Buffer | None) -> Launch:
        across, strips, sizes = self.strip(APPLY_STRIP if self.lanes > 1 else 64)
        down = THREADS // across
        grid = (strips * ceil_div(self.rows, down * APPLY_PACKS),)
        extra = {"lines": lines, **sizes} if lines else sizes
        return self.launch(job, "apply", extra, grid, (across, down), across * self.lanes * self.line_bytes)

    def resident(self) -> tuple[Launch, Size, Size]:
        # The narrowest strip that reads whole 32-byte sectors, or wider if that leaves blocks to spare.
        sector = RESIDENT_STRIP * 16 // (self.lanes * self.job.variant.dtype.itemsize)
        spare = ceil_pow2(self.job.shape.channels // (SMS * self.lanes))
        across, strips, sizes = self.strip(clamp(spare, sector, max(sector, SUM_STRIP)))
        threads = clamp(ceil_pow2(ceil_div(self.rows, PACKS)) * across, 64, RESIDENT_THREADS)
        threads = named("threads", threads)
        depth = named("depth", ceil_div(self.rows, threads // across))
        tables = across * self.lanes * (threads // 32 * 16 + self.line_bytes)
        kept = self.kept(depth, threads, tables)
        launch = self.launch(
            self.job,
            "resident",
            {**sizes, "depth": depth, "kept": kept},
            (strips,),
            (across, threads // across),
            tables + kept * threads * self.held_bytes,
        )
        busy = any_of(strips * 3 >= SMS, depth <= 2 * PACKS)
        return launch, all_of(equal(self.repeat, 1), depth <= MAX_DEPTH), all_of(kept * 2 >= depth, busy)

    def sums(self) -> tuple[Launch, Buffer, Size]:
        across, strips, sizes = self.strip(SUM_STRIP if self.lanes > 1 else 32)
        down = THREADS // across
        splits = named("splits", ceil_div(self.rows, self.split_depth(self.total // self.lanes) * down))
        parts = splits * self.repeat
        partial = Buffer("partial", FLOAT64, 2 * self.job.shape.channels * parts, "scratch")
        extra = {"partial": partial, **sizes, "depth": ceil_div(self.rows, splits * down), "splits": splits}
        shared = across * (self.lanes * THREADS // 32 * 16)
        return self.launch(self.job, "sum", extra, (strips * splits,), (across, down), shared), partial, parts
