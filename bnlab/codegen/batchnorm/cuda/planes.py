"""Launches of the CUDA kernels for inner > 1, where neighbouring values share a channel."""

from collections.abc import Mapping
from functools import cached_property

from bnlab.codegen.batchnorm.cuda.family import MAX_DEPTH, PACKS, RESIDENT_THREADS, THREADS, Family
from bnlab.codegen.batchnorm.job import Job
from bnlab.codegen.expr import (
    Size,
    all_of,
    any_of,
    ceil_div,
    ceil_pow2,
    clamp,
    floor_div,
    maximum,
    minimum,
    named,
)
from bnlab.codegen.program import SHARED_BYTES, SMS, Argument, Buffer, Launch
from bnlab.dtypes import FLOAT64


class Planes(Family):
    name = "planes"

    def apply(self, job: Job, lines: Mapping[str, Argument]) -> Launch:
        _, channels, inner = job.shape
        tile = THREADS * self.tuning.apply_packs * self.lanes
        reach = clamp(inner, 2, tile)
        extra: dict[str, Argument] = dict(lines)
        extra.update(total=self.total, channels=channels, inner=inner, reciprocal=ceil_div(2**32, reach))
        shared = (tile // reach + 2) * self.line_bytes
        return self.launch(job, "apply", extra, (ceil_div(self.total, tile),), (THREADS,), shared)

    @cached_property
    def span(self) -> Size:
        """The most packs that a plane touches."""
        inner = self.job.shape.inner
        return named("span", ceil_div(inner + (self.lanes - 1) * self.ragged, self.lanes))

    def sizes(self, team: Size) -> dict[str, Argument]:
        """The shape, and the steps by which a team walks through a channel."""
        _, channels, inner = self.job.shape
        limit, carry = self.span * self.lanes, team % maximum(self.span, 1) * self.lanes
        stride = floor_div(team, self.span) * channels * inner + carry
        walk = {
            "stride": stride,
            "carry": carry,
            "jump": channels * inner - limit,
            "full": minimum(limit, 2**30),
        }
        return {**self.job.shape._asdict(), "span": self.span, **walk}

    def resident(self) -> tuple[Launch, Size, Size]:
        outer, channels, _ = self.job.shape
        packs = outer * self.span
        # As large as lets every channel run at once; larger if shared memory keeps the others out anyway.
        at_once = ceil_pow2(floor_div(SMS * self.tuning.capacity, channels) + 1) // 2
        crowding = ceil_pow2(packs * (self.held_bytes * self.tuning.capacity) // SHARED_BYTES)
        useful = ceil_pow2(ceil_div(packs, PACKS))
        team = named("team", clamp(minimum(maximum(at_once, crowding), useful), 32, RESIDENT_THREADS))
        teams = maximum(128 // team, 1)
        depth = named("depth", ceil_div(packs, team))
        kept = self.kept(depth, team * teams, 0)
        launch = self.launch(
            self.job,
            "resident",
            {**self.sizes(team), "depth": depth, "kept": kept},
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
        partial = Buffer("partial", FLOAT64, self.total_doubles * channels * splits, "scratch")
        # Equal parts, so that no block is left with a sliver.
        extra = {
            "partial": partial,
            **self.sizes(THREADS),
            "depth": ceil_div(packs, splits * THREADS),
            "splits": splits,
        }
        return self.launch(self.job, "sum", extra, (channels * splits,), (THREADS,)), partial, splits
