"""Schedules BN on a CPU.

Work is cut into tasks by shape and cache size alone, so the result does not depend on the number of threads.
Short planes are treated as columns, with one line for each position in a sample.
"""

from collections.abc import Iterator

from bnlab.codegen.batchnorm.cpu.columns import CpuColumns
from bnlab.codegen.batchnorm.cpu.planes import CpuPlanes
from bnlab.codegen.batchnorm.cpu.scheduler import PAIR
from bnlab.codegen.batchnorm.job import Job
from bnlab.codegen.expr import all_of, any_of, equal
from bnlab.codegen.program import Strategy


def strategies(job: Job) -> Iterator[Strategy]:
    outer, _, inner = job.shape
    # Columns have an overhead for each position in a plane, and planes have one for each sample.
    many_samples = all_of(inner < 2 * PAIR, outer >= inner * 5) if job.variant.needs_sums else 0
    by_column = any_of(inner < PAIR, many_samples)
    for scheduler, fits in ((CpuPlanes, equal(by_column, 0)), (CpuColumns, by_column)):
        if fits != 0:
            yield from scheduler(job).strategies(fits)
