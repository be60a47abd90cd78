"""Tune the CUDA kernels on this GPU, one choice at a time, and rewrite codegen/batchnorm/cuda/tuning.py.

python tools/tune_cuda.py

It takes about a minute. Afterwards run tests/codegen/test_nvrtc.py, which fails if a kernel spills.
"""

import itertools
import math
import os
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import bnlab
from bnlab.bench.cases import DTYPES, SHAPES, TRAFFIC, BenchCase
from bnlab.bench.operators import Operands
from bnlab.bench.timing import Replay
from bnlab.codegen.batchnorm.cuda import tuning
from bnlab.functional import prepare, programs

CHOICES = {
    "resident_ahead": (0, 8, 32),
    "split_ahead": (0, 4, 16),
    "sum_packs": (2, 4),
    "apply_packs": (1, 2, 4),
    "capacity": (512, 1024),
    "split_blocks": (1, 2, 4, 8),
    "split_depth": (8, 16, 32, 64),
    "strip": (4, 8, 16),
}
MORE_SHAPES = [(64, 256, 28, 28), (256, 512, 14, 14), (128, 512, 7, 7)]
WORTH_IT = 0.995  # a smaller gain is noise


def calls():
    """{case: bnlab's call}. float16 runs as bfloat16 does."""
    found = {}
    for work, shape, dtype in itertools.product(TRAFFIC, SHAPES[1:] + MORE_SHAPES, ("float32", "bfloat16")):
        for layout in ("nchw", "nhwc")[: len(shape) // 2]:
            case = BenchCase(work, shape, dtype, layout)
            found[case] = Operands(case, "cuda").ours(torch.Tensor.detach)
    return found


def row_of(case):
    family = "planes" if len(case.shape) > 2 and case.layout == "nchw" else "columns"
    return family, "backward" if "backward" in case.work else "forward", DTYPES[case.dtype]


def microseconds(cases):
    programs.program.cache_clear()
    prepare._prepared.clear()
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # first calls compile
        list(pool.map(partial.__call__, cases.values()))
    l2_bytes, times = torch.cuda.get_device_properties(0).L2_cache_size, {}
    with torch.cuda.stream(torch.cuda.Stream()):
        for case, call in cases.items():
            replay = Replay(call, math.prod(case.shape), TRAFFIC[case.work][0] * case.bytes, l2_bytes)
            times[case] = 1e6 * min(replay(), replay())
    torch.cuda.empty_cache()
    return times


def by_row(times):
    rows = defaultdict(list)
    for case, time in times.items():
        rows[row_of(case)].append(time)
    return {row: geometric_mean(values) for row, values in rows.items()}


def save():
    path = Path(tuning.__file__)
    head = path.read_text().partition("TUNINGS = {")[0]
    rows = [
        f"    {row}: Tuning{tuple(values)},\n".replace("'", '"') for row, values in tuning.TUNINGS.items()
    ]
    path.write_text(f"{head}TUNINGS = {{\n{''.join(rows)}}}\n")


def main():
    if bnlab.cuda_backend() != "cuda":
        sys.exit("Tuning needs an NVIDIA GPU: see `bnlab doctor`.")
    cases, table = calls(), tuning.TUNINGS
    times = first = microseconds(cases)
    for field, values in CHOICES.items():
        unused = {"capacity": "columns", "strip": "planes"}.get(field)
        for value in values:
            before = {
                row: old for row, old in table.items() if getattr(old, field) != value and row[0] != unused
            }
            table.update({row: old._replace(**{field: value}) for row, old in before.items()})
            trial = microseconds({case: call for case, call in cases.items() if row_of(case) in before})
            ratios = {row: time / by_row(times)[row] for row, time in by_row(trial).items()}
            table.update({row: before[row] for row, ratio in ratios.items() if ratio > WORTH_IT})
            times = times | {case: time for case, time in trial.items() if ratios[row_of(case)] <= WORTH_IT}
            print(field, value, *(f"{ratios.get(row, 1):.3f}" for row in table), flush=True)
            save()
    for case, time in times.items():
        print(f"{case}: {first[case]:.1f} -> {time:.1f} us")


if __name__ == "__main__":
    main()
