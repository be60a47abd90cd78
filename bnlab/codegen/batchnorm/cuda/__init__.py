"""Schedules BN on a GPU: which kernels run, on what grid, and why.

There are two families of kernel. In `planes` (inner > 1), neighbouring values share a channel. In
`columns` (inner = 1), they run through the channels. Each moves 16 bytes an access where it can.
"""

from collections.abc import Iterator

from bnlab.codegen.batchnorm.cuda.columns import CudaColumns
from bnlab.codegen.batchnorm.cuda.planes import CudaPlanes
from bnlab.codegen.batchnorm.cuda.scheduler import CudaScheduler
from bnlab.codegen.batchnorm.job import Job
from bnlab.codegen.expr import Size, all_of, equal
from bnlab.codegen.program import ALIGNED, Strategy

TINY_ROWS, TINY_VALUES = 256, 2**15


def strategies(job: Job) -> Iterator[Strategy]:
    outer, channels, inner = job.shape
    pack = 16 // job.variant.dtype.itemsize
    packable = all_of(ALIGNED, equal(outer * channels * inner % pack, 0))
    by_column = equal(inner, 1)
    by_plane = equal(by_column, 0)
    whole = equal(inner % pack, 0)
    candidates: list[tuple[Size, type[CudaScheduler], int, bool]] = [
        (all_of(by_column, packable), CudaColumns, pack, False),
        (all_of(by_plane, packable, whole), CudaPlanes, pack, False),
        (all_of(by_plane, packable, inner >= pack), CudaPlanes, pack, True),
        (by_column, CudaColumns, 1, False),
        (by_plane, CudaPlanes, 1, False),
    ]
    # Rows that aren't whole packs can be resident only as single values. For a tiny tensor, one launch
    # matters more than wide accesses.
    uneven = all_of(by_column, packable, channels % pack > 0)
    tiny = all_of(uneven, outer <= TINY_ROWS, outer * channels <= TINY_VALUES)
    if tiny != 0:
        yield from (each for each in CudaColumns(job, 1, False).strategies(tiny) if each.name == "resident")
    for fits, scheduler, lanes, ragged in candidates:
        if fits != 0:
            yield from scheduler(job, lanes, ragged).strategies(fits)
