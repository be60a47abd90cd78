"""What the two families of CUDA kernel share: the strategies, and how their launches are put together."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from bnlab.codegen.batchnorm.cuda.tuning import TUNINGS, Tuning
from bnlab.codegen.batchnorm.job import Job
from bnlab.codegen.expr import (
    Size,
    all_of,
    ceil_div,
    ceil_pow2,
    clamp,
    maximum,
    minimum,
    named,
)
from bnlab.codegen.program import SHARED_BYTES, SMS, Argument, Buffer, Launch, Strategy
from bnlab.dtypes import FLOAT64, compute_type

WARP = 32
THREADS = 256
RESIDENT_THREADS = 512
PACKS = 4  # the fewest packs that are worth a thread
MAX_DEPTH = 64  # packs that a thread may sum in the working type before rounding shows
STATIC_SHARED = 2048  # bytes; no kernel's own __shared__ variables take more


@dataclass(frozen=True)
class CudaScheduler:
    """`lanes` is the values in a pack. If `ragged`, a plane may start anywhere within a pack."""

    job: Job
    lanes: int
    ragged: bool
    name: ClassVar[str]

    def strategies(self, fits: Size) -> Iterator[Strategy]:
        variant = self.job.variant
        access = self.access
        if not variant.needs_sums:
            yield Strategy(self.name, f"one pass; {access}", (self.apply(self.job, {}),), fits)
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
    def access(self) -> str:
        width = f"{self.lanes * self.job.variant.dtype.itemsize}-byte accesses"
        if self.lanes == 1:
            return f"{width}, as the data is not whole aligned packs"
        return f"{width}, which may cross from one plane into the next" if self.ragged else width

    def apply(self, job: Job, lines: Mapping[str, Argument]) -> Launch:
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
        lines = {
            "lines": Buffer("lines", compute_type(variant.dtype), 4 * channels, "scratch"),
            "reduced": Buffer("reduced", FLOAT64, 2 * channels, "scratch"),
        }
        extra: dict[str, Argument] = {"partial": partial, **(lines if variant.writes else {})}
        extra.update(channels=channels, inner=inner, count=self.count, parts=parts)
        team = named("finish_team", clamp(ceil_pow2(ceil_div(parts, 2)), WARP, THREADS))
        geometry = (ceil_div(channels, THREADS // team),), (team, THREADS // team)
        names = variant.finish_reads + variant.per_channel
        finish = job.launch("finish.cu", "finish", names, extra, geometry, threads=THREADS)
        yield replace(finish, overlaps=True)
        if variant.writes:
            rest = job.reading_masked_gradient() if variant.has("dresidual") else job
            yield replace(self.apply(rest, lines), overlaps=True)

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
    def total_doubles(self) -> int:
        return len(self.job.variant.total_fields)

    @property
    def held_bytes(self) -> int:
        """Shared memory for one pack of each tensor that the second pass needs."""
        return self.lanes * self.job.variant.dtype.itemsize * (2 if self.job.kind == "backward" else 1)

    @property
    def tuning(self) -> Tuning:
        variant = self.job.variant
        return TUNINGS[
            self.name, "forward" if variant.forward else "backward", min(variant.dtype.itemsize, 4)
        ]

    def split_depth(self, packs: Size) -> Size:
        """Packs for each thread of a split: few enough to give every multiprocessor several blocks."""
        blocks, most = self.tuning.split_blocks, self.tuning.split_depth
        return named("split_depth", clamp(ceil_div(packs, SMS * (blocks * THREADS)), PACKS, most))

    def kept(self, depth: Size, threads: Size, other_bytes: Size) -> Size:
        """How many of each thread's `depth` packs fit in shared memory between the sums and the results."""
        room = maximum(SHARED_BYTES - STATIC_SHARED - other_bytes, 0)
        return named("kept", minimum(depth, room // (threads * self.held_bytes)))

    def launch(
        self, job: Job, stage: str, extra: dict[str, Argument], *geometry: tuple[Size, ...] | Size
    ) -> Launch:
        variant = job.variant
        names = {
            "apply": variant.reads + variant.writes + variant.given_terms,
            "sum": variant.summed + variant.writes[1:] + variant.per_channel,
            "resident": (*variant.summed, *variant.reads, *variant.writes, *variant.per_channel),
        }[stage]
        # Three tensors in flight leave registers for two packs of each.
        packs = min(self.tuning.sum_packs, 2 if len(variant.summed) > 2 else PACKS)
        # With so little in flight, a multiprocessor has the registers to run four blocks at once.
        light = (stage, self.name) == ("sum", "planes") and len(variant.summed) == 2 and packs <= 2
        roles = {"apply": "last pass" * variant.needs_sums, "sum": "first pass", "resident": "in one launch"}
        suffix = "_ragged" if self.ragged else "_scalar" if self.lanes == 1 else ""
        return job.launch(
            f"{'apply' if stage == 'apply' else 'sum'}_{self.name}.cu",
            f"{stage}_{self.name}{suffix}".removeprefix("apply_"),
            names,
            extra,
            geometry,
            role=roles[stage],
            access=f"{self.name}, with {self.access}",
            V=self.lanes,
            U=self.tuning.apply_packs if stage == "apply" else packs,
            ahead={"apply": 0, "sum": self.tuning.split_ahead, "resident": self.tuning.resident_ahead}[stage],
            reads_result=job.values is not self.job.values,
            blocks=4 if light else 1,
            ragged=self.ragged,
            resident=stage == "resident",
            threads=RESIDENT_THREADS if stage == "resident" else THREADS,
        )
