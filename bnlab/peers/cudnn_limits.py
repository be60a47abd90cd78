"""Experiments on a real cuDNN: the call that once failed at a batch of 1025, and a search for its limit."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bnlab.errors import InputError
from bnlab.peers.cudnn import BatchNorm
from bnlab.peers.cudnn_api import SUCCESS, CudnnError, Library

PASSES = ("inference", "train", "backward")
MODES = ("spatial", "per_activation")
SAMPLES = ((32,), (16, 2), (8, 2, 2), (4, 2, 2, 2))  # ranks 2 to 5, of one size
UNWRITTEN = "success, but the output is unwritten or not finite"
_BYTES_A_SAMPLE = 3 * 32 * 4  # x, dy and the result, in float32


@dataclass(frozen=True)
class Limit:
    """`refusal` is what happened at `largest + 1`. None means that the memory budget ended the search."""

    pass_name: str
    mode: str
    rank: int
    largest: int
    refusal: str | None


def forward_inference(library: Library, x: np.ndarray, y: np.ndarray, *parameters: np.ndarray) -> str:
    """One cudnnBatchNormalizationForwardInference on host float32 arrays, into `y`. Returns its status."""
    import cupy

    library.set_stream(cupy.cuda.get_current_stream().ptr)
    arrays = [cupy.asarray(array) for array in (x, y, *parameters)]
    try:
        BatchNorm(library, x.shape).inference(*arrays)
    except CudnnError as error:
        return error.status
    y[...] = cupy.asnumpy(arrays[1])
    return SUCCESS


def largest_accepted(attempt: Callable[[int], str], ceiling: int) -> tuple[int, str | None]:
    """Double the batch from 2 until `attempt` fails, then bisect. Returns it, and the status just past it."""
    good, bad, refusal = 0, ceiling + 1, None
    while bad - good > 1:
        batch = (good + bad) // 2 if refusal else min(max(2 * good, 2), ceiling)
        if (status := attempt(batch)) == SUCCESS:
            good = batch
        else:
            bad, refusal = batch, status
    return good, refusal


def search(library: Library, budget_mb: float = 512) -> list[Limit]:
    """The largest float32 batch of each pass, mode and rank whose tensors fit in `budget_mb`."""
    import cupy

    # Past 16 GB, cuDNN's 32-bit sizes would be the limit found.
    most = min(16384, int(0.9 * cupy.cuda.runtime.memGetInfo()[0]) // 2**20)
    if not 0.001 <= budget_mb <= most:
        raise InputError(
            f"The memory budget is {budget_mb:g} MB. On this GPU, give one from 0.001 to {most}."
        )
    ceiling = int(budget_mb * 2**20) // _BYTES_A_SAMPLE
    library.set_stream(cupy.cuda.get_current_stream().ptr)
    x, dy, result = (cupy.ones((ceiling, 32), np.float32) for _ in range(3))
    x[::2] = -1

    def attempt(pass_name: str, mode: str, sample: tuple[int, ...], batch: int) -> str:
        result[:batch] = math.nan
        one, zero, *saved = (cupy.full(32, value, np.float32) for value in (1, 0, 0, 0))
        arguments: dict[str, tuple[Any, ...]] = {
            "inference": (x, result, one, zero, zero, one),
            "train": (x, result, one, zero, *saved),
            "backward": (dy, x, result, one, zero, one, *saved),
        }
        try:
            getattr(BatchNorm(library, (batch, *sample), mode=mode), pass_name)(*arguments[pass_name])
        except CudnnError as error:
            return error.status
        return SUCCESS if math.isfinite(float(result[:batch].sum())) else UNWRITTEN

    return [
        Limit(name, mode, len(sample) + 1, *largest_accepted(partial(attempt, name, mode, sample), ceiling))
        for name, mode, sample in itertools.product(PASSES, MODES, SAMPLES)
    ]
