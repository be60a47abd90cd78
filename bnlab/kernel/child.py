"""The processes that run users' kernels: one for each back end, kept between launches, replaced if lost."""

import atexit
import os
import sys
import threading
from pathlib import Path
from typing import Any

from bnlab.errors import BackendError, BnlabError, KernelError
from bnlab.runtime import cxx
from bnlab.runtime.process import Child

_SETTINGS = ("BNLAB_CACHE_DIR", "CXX", "PATH", "CUDA_VISIBLE_DEVICES")
_MOST_KERNELS = 100  # a loaded library is never unloaded, so a child is renewed now and then


class _KernelProcess(Child):
    def __init__(self, backend: str) -> None:
        self.settings = _settings()
        self.kernels = 0
        # One thread, so that the watchdog's signal reaches the kernel.
        env = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        super().__init__(Path(__file__).with_name("worker.py"), backend, env=env, detach=True)

    def usable(self) -> bool:
        return self.process.poll() is None and self.settings == _settings() and self.kernels < _MOST_KERNELS

    def exchange(self, request: tuple[Any, ...]) -> Any:
        self.kernels += request[0] == "parameters"
        self.send(request)
        try:
            return self.receive()
        except EOFError:
            status = self.process.wait()
        log = self.output()[-2000:]
        if status > 0:
            raise BackendError(f"The process that runs kernels failed:\n{log}")
        raise KernelError(
            f"Crash: the process that ran the kernel was ended by signal {-status}. "
            "Your arrays are unchanged. "
            f"Look for a wild pointer, or for arrays too large for this machine's memory.\n{log}".strip()
        )


_children: dict[str, _KernelProcess] = {}
_lock = threading.Lock()


def ask(backend: str, *request: Any) -> Any:
    """Call a function of worker.py's back end in the child."""
    cxx.refuse_windows()
    with _lock:
        if backend in _children and not _children[backend].usable():
            _children.pop(backend).close()
        if backend not in _children:
            _children[backend] = _KernelProcess(backend)
        keep = False  # after an interrupt, the kernel may still be running
        try:
            reply = _children[backend].exchange(request)
            keep = not getattr(reply, "spoilt", False)
        finally:
            if not keep:
                _children.pop(backend).close()
    if isinstance(reply, BnlabError):
        raise reply
    return reply


def _settings() -> list[str | None]:
    return [os.environ.get(name) for name in _SETTINGS]


@atexit.register
def _close_all() -> None:
    while _children:
        _children.popitem()[1].close()


def _disown() -> None:
    """A forked process starts children of its own, and must not hold the parent's pipes open."""
    global _lock
    _lock = threading.Lock()
    while _children:
        _children.popitem()[1].disown()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown)
