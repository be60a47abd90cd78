"""Runs a job on the GPU. This is the child's side: a fault spoils a CUDA context for good."""

import ctypes
import os
import re
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from bnlab.errors import KernelError
from bnlab.kernel.job import Job, Outcome, State
from bnlab.kernel.nvidia import build
from bnlab.optional import require
from bnlab.runtime.cuda import devices
from bnlab.runtime.emulator import signature
from bnlab.runtime.emulator.lexical import code_of, without_attributes
from bnlab.runtime.emulator.preprocess import Source, Unit

_HINT = (
    'Your arrays are unchanged. Launch with backend="emulator" to learn the thread, the buffer and the line.'
)
_REFUSED = (1, 701)  # CUDA_ERROR_INVALID_VALUE and CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
_NOT_READY = 600  # cudaErrorNotReady
_ROUNDS, _LAUNCHES = 5, 20
_homes: set[str] = set()


@cache
def _built(source: str | Source | Unit, name: str) -> tuple[bytes, str, tuple[signature.Parameter, ...]]:
    return build(source, name, devices.architecture(devices.current()))


@cache
def _load(source: str | Source | Unit, name: str, home: str) -> Any:
    """Each `home` is a module of its own, with its own __device__ variables."""
    cubin, symbol, _ = _built(source, name)
    module = require("cupy", "The cuda back end").cuda.Module()
    module.load(cubin)
    return module.get_function(symbol)


def parameters(source: str | Source | Unit, name: str) -> tuple[signature.Parameter, ...]:
    _load(source, name, "")
    return _built(source, name)[2]


def _state(job: Job) -> State | None:
    """Where the kernel's variables live: where they did, if that was in this process."""
    if job.state and job.state.home in _homes:
        return job.state
    if not _has_variables(job.source.text):
        return None
    _homes.add(home := uuid.uuid4().hex)
    return State(home)


def launch(job: Job) -> Outcome:
    cupy = require("cupy", "The cuda back end")
    outcome = Outcome(state=_state(job))
    try:
        copies = [cupy.asarray(np.frombuffer(bytes(m.skew) + m.data + b"\0", np.uint8)) for m in job.memories]
    except cupy.cuda.memory.OutOfMemoryError as error:
        return Outcome(
            error=KernelError(f"The arrays of {job.name} do not fit on the GPU: {error}"), spoilt=True
        )
    starts = [copy.data.ptr + m.skew for copy, m in zip(copies, job.memories, strict=True)]
    args = tuple(
        # CuPy passes a NumPy array of one element by value, whatever its type.
        np.frombuffer(a, f"V{len(a)}")
        if isinstance(a, bytes)
        else np.uint64(starts[a.memory] + a.offset if a else 0)
        for a in job.arguments
    )

    def run(times: int, home: str = "") -> float:
        """Seconds a launch."""
        function = _load(job.source, job.name, home)
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        start.record()
        for _ in range(times):
            function(job.grid, job.block, args, job.shared)
        end.record()
        deadline = time.monotonic() + times * job.timeout
        while cupy.cuda.runtime.eventQuery(end.ptr) == _NOT_READY:  # Event.done would wait out a crash
            if time.monotonic() > deadline:
                raise KernelError(
                    f"Timeout in {job.name}: it was still running after {job.timeout:g} s. {_HINT}"
                )
            time.sleep(1e-4)
        cupy.cuda.Device().synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1e3 / times

    try:
        outcome.printed = _printed_by(lambda: run(1, outcome.state.home if outcome.state else ""))
        after = [copy.get()[m.skew : -1].tobytes() for copy, m in zip(copies, job.memories, strict=True)]
        outcome.changed = job.changes(after)
        if job.timed:  # on a spare module, so that the kernel's variables see one launch
            outcome.seconds = statistics.median(run(_LAUNCHES) for _ in range(_ROUNDS))
    except KernelError as error:
        outcome.error = error
    except (cupy.cuda.driver.CUDADriverError, cupy.cuda.runtime.CUDARuntimeError) as error:
        if error.status in _REFUSED:
            message = "Illegal launch of {}: {}. Check its __launch_bounds__, registers and shared memory."
        else:
            message = "Crash in {} on the GPU: {}. " + _HINT
        outcome.error = KernelError(message.format(job.name, error))
    outcome.spoilt = outcome.error is not None
    del copies[:]
    if not outcome.spoilt:
        cupy.get_default_memory_pool().free_all_blocks()  # the parent may want the memory
    return outcome


def _printed_by(run: Callable[[], object]) -> str:
    """The driver hands a kernel's printf to the C library's standard output."""
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 1)
        try:
            run()
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(2, 1)
        file.seek(0)
        return file.read(2**20).decode(errors="replace")


def _has_variables(source: str) -> bool:
    """Whether it declares a __device__ variable that a launch can write."""
    heads = re.findall(r"([^(){};=]*\b__device__\b[^(;{=]*)[;{=]", without_attributes(code_of(source)))
    return any(
        not re.search(r"\b(?:operator|__constant__|__shared__)\b|\bconst\w*\b[^*]*$", h) for h in heads
    )
