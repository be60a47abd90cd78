"""The parent's side of a `bench.worker` process."""

import json
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import bnlab
from bnlab.runtime.process import Child


def child_environment(**variables: str) -> dict[str, str]:
    """For a Python that must import this same bnlab, whether or not it is installed."""
    paths = [str(Path(bnlab.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **variables}


class Worker:
    """A `bench.worker` process, which is killed at `deadline` or on leaving the `with` block."""

    def __init__(self, backend: str, threads: int, role: str, deadline: float = math.inf) -> None:
        extra = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": str(threads)}
        extra["NVIDIA_TF32_OVERRIDE"] = "0"  # or cuDNN convolves float32 with 10 bits of precision
        if role == "warm":
            extra["OMP_WAIT_POLICY"] = "passive"
        self.deadline = deadline
        self.child = Child(Path(__file__).with_name("worker.py"), backend, threads, role, env=extra)
        self.process = self.child.process
        self.timer = threading.Timer(min(deadline - time.monotonic(), 1e6), self.process.kill)
        self.timer.daemon = True
        self.timer.start()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.timer.cancel()
        self.child.close()

    def send(self, **job: Any) -> None:
        self.child.send(job)

    def events(self) -> Iterator[dict[str, Any]]:
        with suppress(EOFError):
            while True:
                yield json.loads(self.child.receive())

    def last_words(self) -> str:
        status = self.process.wait()
        if time.monotonic() >= self.deadline:
            return "the time limit ran out. Give a longer one."
        return f"the process ended with status {status}: {' '.join(self.child.output().split())[-400:]}"
