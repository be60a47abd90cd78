"""The processes that run users' kernels: one for each back end, kept between launches, replaced when lost."""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from typing import Any

from bnlab.errors import BackendError, BnlabError, KernelError
from bnlab.runtime import cxx

_SETTINGS = ("BNLAB_CACHE_DIR", "CXX", "PATH", "CUDA_VISIBLE_DEVICES")
_MOST_KERNELS = 100  # a loaded library is never unloaded, so a child is renewed now and then


class _Child:
    def __init__(self, backend: str) -> None:
        self.settings = _settings()
        self.kernels = 0
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        path = os.pathsep.join(filter(None, sys.path)) + os.pathsep + __file__.rsplit(os.sep, 3)[0]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "bnlab.kernel.worker", backend],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            # One thread, so that the watchdog's signal reaches the kernel.
            env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is ours to handle
        )

    def usable(self) -> bool:
        return self.process.poll() is None and self.settings == _settings() and self.kernels < _MOST_KERNELS

    def exchange(self, request: tuple[Any, ...]) -> Any:
        assert self.process.stdin
        assert self.process.stdout
        self.kernels += request[0] == "parameters"
        try:
            pickle.dump(request, self.process.stdin, pickle.HIGHEST_PROTOCOL)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self.process.wait()
        self.log.seek(0)
        log = self.log.read().decode(errors="replace")[-2000:]
        if status > 0:
            raise BackendError(f"The process that runs kernels failed:\n{log}")
        raise KernelError(
            f"Crash: the process that ran the kernel was ended by signal {-status}. "
            "Your arrays are unchanged. "
            f"Look for a wild pointer, or for arrays too large for this machine's memory.\n{log}".strip()
        )

    def close(self) -> None:
        self.process.kill()
        with contextlib.suppress(BrokenPipeError), self.log, self.process:
            pass


_children: dict[str, _Child] = {}
_turn = threading.Lock()


def ask(backend: str, *request: Any) -> Any:
    """Call a function of worker.py's back end in the child."""
    cxx.refuse_windows()
    with _turn:
        if backend in _children and not _children[backend].usable():
            _children.pop(backend).close()
        if backend not in _children:
            _children[backend] = _Child(backend)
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
    global _turn
    _turn = threading.Lock()
    while _children:
        child = _children.popitem()[1]
        child.process.returncode = 0
        for pipe in (child.process.stdin, child.process.stdout):
            pipe.raw.close()  # type: ignore[union-attr]  # past the buffer, which may hold half a request


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown)
