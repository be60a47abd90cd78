"""Launches of the CUDA kernels for inner = 1, where neighbouring values run through the channels."""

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
    ceil_div,
    ceil_pow2,
    clamp,
    copies_to_fill,
    equal,
    explained,
    minimum,
    named,
    select,
)
from bnlab.codegen.program import SMS, Argument, Buffer, Launch
from bnlab.dtypes import FLOAT64

APPLY_STRIP = 16  # packs across a block
CACHE_LINE, SECTOR = 8, 2  # packs in 128 bytes, and in the 32 bytes that memory moves at the least


class CudaColumns(CudaScheduler):
    name = "columns"

    @cached_property
    def repeat(self) -> Size:
        """How many samples make a row that is a whole number of packs."""
        return named("repeat", copies_to_fill(self.job.shape.channels, self.lanes))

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

    def apply(self, job: Job, lines: Mapping[str, Argument]) -> Launch:
        across, strips, sizes = self.strip(APPLY_STRIP if self.lanes > 1 else 64)
        down = THREADS // across
        grid = (strips * ceil_div(self.rows, down * self.tuning.apply_packs),)
        extra = {**lines, **sizes}
        why = f"a {self.line_bytes}-byte line for each column of a strip"
        table_bytes = explained("table_bytes", across * self.lanes * self.line_bytes, why)
        return self.launch(job, "apply", extra, grid, (across, down), table_bytes)

    def resident(self) -> tuple[Launch, Size, Size]:
        # The narrowest strip that reads whole 32-byte sectors, or wider if that leaves blocks to spare.
        sector = SECTOR * 16 // (self.lanes * self.job.variant.dtype.itemsize)
        spare = ceil_pow2(self.job.shape.channels // (SMS * self.lanes))
        across, strips, sizes = self.strip(clamp(spare, sector, max(sector, CACHE_LINE)))
        threads = clamp(ceil_pow2(ceil_div(self.rows, PACKS)) * across, 64, RESIDENT_THREADS)
        threads = named("threads", threads)
        depth = named("depth", ceil_div(self.rows, threads // across))
        # For each column: each warp's sums, in doubles, and the line.
        tables = across * self.lanes * (threads // WARP * (8 * self.total_doubles) + self.line_bytes)
        kept = self.kept(depth, threads, tables)
        launch = self.launch(
            self.job,
            "resident",
            {**sizes, "depth": depth, "kept": kept},
            (strips,),
            (across, threads // across),
            explained("stash_bytes", tables + kept * threads * self.held_bytes, "sums, lines and kept packs"),
        )
        # Few strips leave multiprocessors idle. Only if they are short is that cheaper than a split.
        busy = depth <= select(strips * 3 >= SMS, 16, 2 * PACKS)
        return launch, all_of(equal(self.repeat, 1), depth <= MAX_DEPTH), all_of(kept * 2 >= depth, busy)

    def sums(self) -> tuple[Launch, Buffer, Size]:
        across, strips, sizes = self.strip(self.tuning.strip if self.lanes > 1 else 32)
        down = THREADS // across
        splits = named("splits", ceil_div(self.rows, self.split_depth(self.total // self.lanes) * down))
        parts = splits * self.repeat
        partial = Buffer("partial", FLOAT64, self.total_doubles * self.job.shape.channels * parts, "scratch")
        extra = {"partial": partial, **sizes, "depth": ceil_div(self.rows, splits * down), "splits": splits}
        column_bytes = THREADS // WARP * 8 * self.total_doubles
        shared = explained(
            "sum_bytes", across * (self.lanes * column_bytes), "each warp's sums of each column"
        )
        return self.launch(self.job, "sum", extra, (strips * splits,), (across, down), shared), partial, parts
