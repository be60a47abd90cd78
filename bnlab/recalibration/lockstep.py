"""Exact statistics: all batches stop at a layer, its statistics are set, and only then do they go on.

A stopped run holds its live activations, so memory follows the data and not the depth. A run that finds no
room is dropped, and starts again for each layer.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from bnlab.dtypes import Array
from bnlab.errors import InputError
from bnlab.show.progress import progress_bar
from bnlab.verify.training.moments import Moments

ACTIVATION_BYTES = 2**31  # held by all stopped runs
INPUT_BYTES = 2**32
_LIVE_TENSORS = 3  # what a stopped run holds, in inputs of a layer: that input, its source, and a shortcut


@dataclass(frozen=True)
class Stop:
    """A layer that a run has reached."""

    layer: Any  # its identity
    name: str
    write: Callable[[Array, Array], None]  # sets its mean and variance


Arrival = tuple[Stop, Callable[[], Array]]  # with what fetches the layer's input, as (N, C, ...)
Stops = Generator[Arrival, None, None]
Start = tuple[Callable[[], Stops], int]  # begins a run of one batch; and the batch's bytes


def estimate(starts: Iterable[Start], layers: int, exact: bool, most_stopped: int) -> set[Any]:
    """Set the statistics of each layer that the batches reach, and return those layers."""
    totals: dict[Any, Moments] = defaultdict(Moments)
    with np.errstate(all="ignore"):
        if exact:
            _in_lockstep(_kept(starts), totals, layers, most_stopped)
        else:
            for start, _ in progress_bar(starts, desc="bnlab.recalibrate", unit="batch", delay=1):
                with closing(start()) as stops:
                    for stop, x in stops:
                        totals[stop.layer] += Moments.of(x())
                        _write(stop, totals[stop.layer])
    return {layer for layer, total in totals.items() if total.count > 1}


def _kept(starts: Iterable[Start]) -> list["_Run"]:
    runs, total = [], 0
    for start, size in starts:
        runs.append(_Run(start))
        if (total := total + max(size, 2**16)) > INPUT_BYTES:
            raise InputError(
                f"Exact statistics keep the batches, and the first {len(runs):,} pass the limit of "
                f"{INPUT_BYTES / 2**30:g} GiB. Pass fewer, with itertools.islice, or pass exact=False."
            )
    return runs


class _Run:
    def __init__(self, start: Callable[[], Stops]) -> None:
        self.start, self.passed, self.size = start, 0, 0
        self.stops: Stops | None = None
        self.at: Stop | None = None
        self.moments = Moments()

    def advance(self) -> None:
        skipped = 0 if self.stops else self.passed
        self.stops = self.stops or self.start()
        self.at = None
        if arrival := next(islice(self.stops, skipped, None), None):
            self.at, x = arrival[0], arrival[1]()
            self.moments = Moments.of(x)
            self.passed, self.size = self.passed + 1, _LIVE_TENSORS * x.nbytes

    def drop(self) -> None:
        if self.stops:
            self.stops.close()
        self.stops = None


def _in_lockstep(runs: list[_Run], totals: dict[Any, Moments], layers: int, most_stopped: int) -> None:
    stopped: dict[_Run, int] = {}
    with ExitStack() as stack:
        bar = stack.enter_context(progress_bar(total=layers * len(runs), desc="bnlab.recalibrate", delay=1))
        for run in runs:
            stack.callback(run.drop)
        ready = runs
        while True:
            for run in ready:
                stopped.pop(run, None)
                run.advance()
                bar.update()
                has_room = (
                    len(stopped) < most_stopped and sum(stopped.values()) + run.size <= ACTIVATION_BYTES
                )
                if run.at and (has_room or not stopped):
                    stopped[run] = run.size
                else:
                    run.drop()
            runs = [run for run in runs if run.at]
            if not runs:
                return
            # Batches may take different paths, so the one that is furthest behind goes first.
            stop = min(runs, key=lambda run: run.passed).at
            assert stop is not None
            ready = [run for run in runs if run.at and run.at.layer == stop.layer]
            totals[stop.layer] = sum((run.moments for run in ready), totals[stop.layer])
            _write(stop, totals[stop.layer])


def _write(stop: Stop, total: Moments) -> None:
    if total.count < 2:
        return
    if not np.isfinite([total.mean, total.var]).all():
        raise InputError(
            f"The input of {stop.name!r} is not finite on these batches. Check the data and the weights "
            "before it; in float16, recalibrate a float32 copy."
        )
    stop.write(total.mean, total.var)


def too_large(name: str, var: Array, dtype: object) -> InputError:
    return InputError(
        f"The statistics of {name!r} overflow {dtype}: the variance reaches {var.max():.3g}. Keep them in "
        "float32."
    )
