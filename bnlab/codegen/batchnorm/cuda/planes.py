"""Launches of the CUDA kernels for inner > 1, where neighbouring values share a channel.

The worked example in the docstrings is float32 (32, 64, 14, 14), so inner = 196 and a pack is 4 values, in a
forward pass on a card with 132 multiprocessors and 227 KiB of shared memory a block.
"""

from collections.abc import Mapping
from functools import cached_property

from bnlab.codegen.batchnorm.cuda.scheduler import (
    MAX_DEPTH,
    PACKS,
    RESIDENT_THREADS,
    THREADS,
    WARP,
    CudaScheduler,
)
from bnlab.codegen.batchnorm.job import Job
from bnlab.codegen.expr import (
    Size,
    all_of,
    any_of,
    ceil_div,
    ceil_pow2,
    clamp,
    explained,
    floor_div,
    maximum,
    minimum,
    named,
)
from bnlab.codegen.program import SHARED_BYTES, SMS, Argument, Buffer, Launch
from bnlab.dtypes import FLOAT64

SMALLEST_BLOCK = 128  # threads; smaller teams share a block
MAX_ROOM = 2**30  # values; fits an int, and is more than a thread travels in MAX_DEPTH steps


class CudaPlanes(CudaScheduler):
    name = "planes"

    def apply(self, job: Job, lines: Mapping[str, Argument]) -> Launch:
        """A block for each tile of the flat tensor, with a table of the lines of the planes that it touches.

        Example: a tile is 256 threads x 2 packs x 4 = 2048 values, so 401408 values make 196 blocks.
        A tile holds 2048 // 196 = 10 whole planes and up to 2 cut ones, so its table is 12 x 16 = 192 bytes.
        """
        _, channels, inner = job.shape
        tile = THREADS * self.tuning.apply_packs * self.lanes
        # The most of one plane that a tile can hold. At least 2, so that 2^32 / it fits 32 bits.
        in_tile = clamp(inner, 2, tile)
        reciprocal = explained(
            "reciprocal",
            ceil_div(2**32, in_tile),
            f"2^32 / min(inner, {tile}), so that the kernel can multiply instead of dividing",
        )
        table_bytes = explained(
            "table_bytes",
            (tile // in_tile + 2) * self.line_bytes,
            f"a {self.line_bytes}-byte line for each of the {tile} / inner + 2 planes that a tile may touch",
        )
        extra = {**lines, "total": self.total, "channels": channels, "inner": inner, "reciprocal": reciprocal}
        return self.launch(job, "apply", extra, (ceil_div(self.total, tile),), (THREADS,), table_bytes)

    @cached_property
    def plane_packs(self) -> Size:
        """The most packs that a plane touches. A ragged one may start at a pack's last value. Example: 49."""
        lead = self.lanes - 1 if self.ragged else 0
        return named("plane_packs", ceil_div(self.job.shape.inner + lead, self.lanes))

    @cached_property
    def channel_packs(self) -> Size:
        """Example: 32 x 49 = 1568."""
        return self.job.shape.outer * self.plane_packs

    def walk(self, team: Size) -> dict[str, Argument]:
        """The shape, and how a thread gets from one of its packs to the next, which is `team` packs on.

        Example: 512 packs are 10 planes and 22 packs. So `stride_in_plane` is 22 x 4 = 88 values, and
        `stride` is 10 samples and those 88. Past a plane's end, `gap` skips 63 channels: 63 x 196 values.
        """
        _, channels, inner = self.job.shape
        plane_values = self.plane_packs * self.lanes
        whole_planes = floor_div(team, self.plane_packs)
        in_plane = team % maximum(self.plane_packs, 1) * self.lanes
        return {
            **self.job.shape._asdict(),
            "plane_packs": self.plane_packs,
            "stride": explained(
                "stride",
                whole_planes * channels * inner + in_plane,
                "values from a thread's pack to its next",
            ),
            "stride_in_plane": in_plane,
            "gap": explained(
                "gap",
                channels * inner - plane_values,
                "values from a plane's end to its channel's next plane",
            ),
            "plane_room": explained(
                "plane_room",
                minimum(plane_values, MAX_ROOM),
                "values in a plane's packs; at most 2^30, to fit an int",
            ),
        }

    @cached_property
    def team(self) -> Size:
        """Threads that share a channel in the resident kernel: a power of two from a warp to 512.

        Example: 132 x 512 / 64 = 1056 threads a channel could run at once, so `all_at_once` is 1024.
        `for_its_memory` is 64 and `useful` is 512, so the team is min(max(1024, 64), 512) = 512.
        """
        capacity = self.tuning.capacity
        # The largest team with which every channel runs at the same time.
        all_at_once = _floor_pow2(floor_div(SMS * capacity, self.job.shape.channels))
        # A channel's share of the shared memory keeps other channels out, so it gets that share of threads.
        for_its_memory = ceil_pow2(self.channel_packs * (self.held_bytes * capacity) // SHARED_BYTES)
        # More threads than this would have too little to do.
        useful = ceil_pow2(ceil_div(self.channel_packs, PACKS))
        wanted = minimum(maximum(all_at_once, for_its_memory), useful)
        return named("team", clamp(wanted, WARP, RESIDENT_THREADS))

    def resident(self) -> tuple[Launch, Size, Size]:
        """A team for each channel.

        Example: 64 blocks of one team. A thread has ceil(1568 / 512) = 4 packs, and keeps them all: 32 KiB.
        """
        channels, team = self.job.shape.channels, self.team
        teams = maximum(SMALLEST_BLOCK // team, 1)
        depth = named("depth", ceil_div(self.channel_packs, team))
        kept = self.kept(depth, team * teams, 0)
        launch = self.launch(
            self.job,
            "resident",
            {**self.walk(team), "depth": depth, "kept": kept},
            (ceil_div(channels, teams),),
            (team, teams),
            explained("stash_bytes", kept * team * teams * self.held_bytes, "the packs that a block keeps"),
        )
        mostly_kept = kept * 2 >= depth
        # Few channels leave multiprocessors idle. Only if they are short is that cheaper than a split.
        fills_device, short = channels * 3 >= SMS, depth <= 2 * PACKS
        return launch, depth <= MAX_DEPTH, all_of(mostly_kept, any_of(fills_device, short))

    def sums(self) -> tuple[Launch, Buffer, Size]:
        """A block for each part of each channel.

        Example: `split_depth` gives 4 packs a thread, so a channel has ceil(1568 / (4 x 256)) = 2 parts.
        """
        channels, packs = self.job.shape.channels, self.channel_packs
        splits = named("splits", ceil_div(packs, self.split_depth(packs * channels) * THREADS))
        depth = ceil_div(packs, splits * THREADS)  # evened out, so that the last part is no sliver
        partial = Buffer("partial", FLOAT64, self.total_doubles * channels * splits, "scratch")
        extra = {"partial": partial, **self.walk(THREADS), "depth": depth, "splits": splits}
        return self.launch(self.job, "sum", extra, (channels * splits,), (THREADS,)), partial, splits


def _floor_pow2(value: Size) -> Size:
    return ceil_pow2(value + 1) // 2
