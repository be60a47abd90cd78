"""The options that kernels, host functions and programs share."""

from numbers import Real

from bnlab.errors import InputError
from bnlab.runtime import backends


def choose_backend(backend: str | None) -> str:
    if backend is None or backend == "auto":
        return backends.cuda_backend()
    if backend not in ("cuda", "emulator"):
        raise InputError(f'CUDA text runs on backend="cuda" or "emulator", not on {backend!r}.')
    return backends.resolve(backend).name


def check_timeout(timeout: object) -> float:
    if not isinstance(timeout, Real) or not float(timeout) > 0:
        raise InputError(f"timeout is a positive number of seconds, not {timeout!r}.")
    return float(timeout)
