"""The parent's side of a `bench.worker` process."""

import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import bnlab


def child_environment(**variables: str) -> dict[str, str]:
    """For a Python that must import this same bnlab, whether or not it is installed."""
    paths = [str(Path(bnlab.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **variables}


class Worker:
    """A `bench.worker` process, which is killed at `deadline` or on leaving the `with` block."""

    def __init__(self, backend: str, threads: int, role: str, deadline: float = math.inf) -> None:
        extra = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": str(threads)}
        if role == "warm":
            extra["OMP_WAIT_POLICY"] = "passive"
        self.deadline = deadline
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", "bnlab.bench.worker", backend, str(threads), role],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.log, text=True,
            env=child_environment(**extra),
        )  # fmt: skip
        self.timer = threading.Timer(min(deadline - time.monotonic(), 1e6), self.process.kill)
        self.timer.daemon = True
        self.timer.start()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.timer.cancel()
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        self.process.stdin.close()
        self.log.close()

    def send(self, **job: Any) -> None:
        with suppress(BrokenPipeError), self.process.stdin as pipe:  # `events` then ends at once
            print(json.dumps(job), file=pipe)

    def events(self) -> Iterator[dict[str, Any]]:
        return (json.loads(line) for line in self.process.stdout if line.endswith("\n"))

    def last_words(self) -> str:
        status = self.process.wait()
        if time.monotonic() >= self.deadline:
            return "the time limit ran out. Give a longer one."
        self.log.seek(0)
        return f"the process ended with status {status}: {' '.join(self.log.read().split())[-400:]}"
