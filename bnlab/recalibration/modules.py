"""Recalibrates a PyTorch module."""

import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from bnlab.dtypes import Array
from bnlab.errors import InputError
from bnlab.recalibration.lockstep import Arrival, Start, Stop, Stops, estimate, too_large
from bnlab.torch_modules import private_copy
from bnlab.torch_norms import Norm, find, watch
from bnlab.verify.training import feeding
from bnlab.verify.training.batches import Batch, batches_of

_MOST_THREADS = 1024  # each stopped run is a thread, which has its own OpenMP pool


def recalibrate_module(
    module: torch.nn.Module, batches: Any, exact: bool, frozen: bool | None
) -> torch.nn.Module:
    feeding.require_plain(module)
    result = private_copy(module)

    def starts() -> Iterator[Start]:
        for batch in batches_of(batches, feeding.parameters_of(module)):
            feeding.require_finite(batch := feeding.owned(batch, "cpu"))
            yield partial(runner.stops, batch), sum(x.nbytes for x in feeding.tensors_of(batch).values())

    most_stopped = max(_MOST_THREADS // max(torch.get_num_threads(), 4), 1)
    with feeding.isolated():
        runner = _Runner(result, frozen)
        done = estimate(starts(), len(runner.wanted), exact, most_stopped)
    if not done:
        raise InputError(
            "Nothing was recalibrated: the batches gave no BatchNorm with running statistics two values "
            "for each channel."
        )
    if left := [repr(name) for name in runner.wanted if name not in done]:
        message = (
            f"bnlab.recalibrate left {', '.join(left)}: the batches gave them under two values for "
            "each channel."
        )
        warnings.warn(message, stacklevel=3)
    for norm in runner.norms:
        # A plain average (momentum=None) would otherwise take the next batch for the first, and start again.
        if norm.name in done and isinstance(
            counter := getattr(norm.module, "num_batches_tracked", None), Tensor
        ):
            counter.fill_(runner.batches)
    return result


class _Runner:
    """Runs each batch on a replica with the result's tensors: forward() may keep state on a module."""

    def __init__(self, result: torch.nn.Module, frozen: bool | None) -> None:
        self.template = private_copy(result, share=True).eval()
        self.idle = [self.template]
        self.result, self.norms = result, find(self.template)
        tracked = [norm for norm in self.norms if "mean" in norm.tensors]
        thaw = all(norm.frozen for norm in tracked) if frozen is None else frozen
        self.wanted = [norm.name for norm in tracked if thaw or not norm.frozen]
        self.skipped = {norm.name for norm in tracked} - set(self.wanted)
        self.device = next(chain(result.parameters(), result.buffers()), torch.empty(0)).device
        self.storages, self.batches = feeding.storages(result), 0

    def stops(self, batch: Batch) -> Stops:
        self.batches = max(self.batches, batch.number)
        replica = self.idle.pop() if self.idle else private_copy(self.result, share=True).eval()
        norms = [replace(norm, module=replica.get_submodule(norm.name)) for norm in self.norms]

        def run(pause: Callable[[Arrival], None]) -> None:
            def before(norm: Norm, x: Tensor) -> None:
                if "mean" in norm.tensors and not norm.uses_batch and norm.name not in self.skipped:
                    if (
                        not {feeding.storage_of(norm.tensors[role]) for role in ("mean", "var")}
                        <= self.storages
                    ):
                        raise InputError(
                            f"Can't set the statistics of {norm.name!r}: the module computes or copies "
                            "them. Pass its buffers themselves to batch_norm."
                        )
                    pause((Stop(norm.name, norm.name, partial(_write, norm)), partial(_host, x, norm.axis)))

            with watch(replica, before, norms=norms):
                feeding.run(replica, batch, self.device)

        try:
            yield from _paused(run)
        finally:
            self.idle.append(replica)


def _host(x: Tensor, axis: int) -> Array:
    return x.movedim(axis, 1).to("cpu", torch.promote_types(x.dtype, torch.float32)).numpy()


def _write(norm: Norm, mean: Array, var: Array) -> None:
    for role, values in (("mean", mean), ("var", var)):
        held = norm.tensors[role].data
        if not held.copy_(torch.from_numpy(values).view(held.shape)).isfinite().all():
            raise too_large(norm.name, var, held.dtype)


class _Abandoned(BaseException):
    """Unwinds a run that is no longer wanted, past any `except Exception` of the user's."""


def _paused(run: Callable[[Callable[[Arrival], None]], None]) -> Stops:
    """A function that calls back, as a generator. It runs in a thread, in turns with the caller."""
    to_caller: SimpleQueue[Arrival | BaseException | None] = SimpleQueue()
    go_on: SimpleQueue[bool] = SimpleQueue()

    def pause(arrival: Arrival) -> None:
        to_caller.put(arrival)
        if not go_on.get():
            raise _Abandoned

    def work() -> None:
        try:
            run(pause)
        except BaseException as error:
            to_caller.put(error)
        else:
            to_caller.put(None)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        while isinstance(item := to_caller.get(), tuple):
            yield item
            del item
            go_on.put(True)
    finally:
        go_on.put(False)
        thread.join()
    if item is not None:
        raise item
