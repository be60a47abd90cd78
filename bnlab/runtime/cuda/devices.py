"""The GPUs: what each is, and how to work on one without touching another.

From CUDA 12, `cudaSetDevice` creates a context, which takes hundreds of megabytes. So going back to a
thread's default device, as `with cupy.cuda.Device(1)` does, would put one on GPU 0. We swap contexts instead.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from bnlab.errors import BackendError
from bnlab.optional import require
from bnlab.runtime.cuda import nvrtc

_WITHOUT = "With no GPU, backend='emulator' runs the same CUDA text, and backend='cpu' is fast."
# cudaDeviceAttr
_MAJOR, _MINOR = 75, 76
_FACTS = {"sms": 16, "shared_bytes": 97, "cache_bytes": 38}


@cache
def _open() -> tuple[Any, int]:
    try:
        import cupy
    except ImportError:
        raise BackendError(
            "The cuda back end needs an NVIDIA GPU and CuPy, and CuPy is not installed. Install bnlab's "
            f"cuda13 extra, or cuda12 for an older driver or a card before Turing. {_WITHOUT}"
        ) from None
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise BackendError(f"No NVIDIA GPU can be used ({error}): check nvidia-smi. {_WITHOUT}") from None
    nvrtc.version()
    return cupy, os.getpid()


def cupy() -> Any:
    """CuPy, if it has a GPU to work on."""
    module, process = _open()
    if process != os.getpid():
        raise BackendError("CUDA can't be used after a fork: start the process with the 'spawn' method.")
    return module


def current() -> int:
    return cupy().cuda.runtime.getDevice()


def _attribute(code: int, device: int) -> int:
    return cupy().cuda.runtime.deviceGetAttribute(code, device)


@cache
def capability(device: int) -> int:
    """75 stands for compute capability 7.5."""
    return 10 * _attribute(_MAJOR, device) + _attribute(_MINOR, device)


@cache
def facts(device: int) -> dict[str, int]:
    return {fact: _attribute(code, device) for fact, code in _FACTS.items()}


def architecture(device: int) -> str:
    """What to compile for. Machine code runs on the later cards of its own major version too."""
    card, known = capability(device), nvrtc.architectures()
    if fitting := [arch for arch in known if arch // 10 == card // 10 and arch <= card]:
        return f"sm_{fitting[-1]}"
    remedy = (
        "CUDA 12 serves cards from 5.0: install bnlab's cuda12 extra in a new environment (make lab CUDA=12)."
        if card < known[0]
        else "Install a newer NVRTC, as bnlab's cuda13 extra does."
    )
    raise BackendError(
        f"GPU {device} has compute capability {card / 10}, but NVRTC {nvrtc.version()} compiles only for "
        f"{known[0] / 10} to {known[-1] / 10}. {remedy} {_WITHOUT}"
    )


@cache
def context(device: int) -> int:
    """The primary context, which CuPy and PyTorch use too."""
    cupy()
    driver = require("cuda.bindings.driver", "The cuda back end", "cuda-bindings")
    status, handle = driver.cuDevicePrimaryCtxRetain(device)
    if status:
        raise BackendError(f"GPU {device} can't be used ({status.name}): check nvidia-smi. {_WITHOUT}")
    return int(handle)


@contextmanager
def on(device: int | None) -> Iterator[None]:
    """Make `device` this thread's, and then put back what it had."""
    driver, default = cupy().cuda.driver, current()
    before, wanted = driver.ctxGetCurrent(), context(default if device is None else device)
    if before != wanted:
        driver.ctxSetCurrent(wanted)
    try:
        yield
    finally:
        # A thread that had none keeps its own device's: CuPy binds a context once, and never looks again.
        if before != wanted and (before or device not in (None, default)):
            driver.ctxSetCurrent(before)
