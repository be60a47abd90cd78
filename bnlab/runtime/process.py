"""Child processes, for code that may crash or hang: a Python that exchanges pickles over pipes, or a program.

It imports only the standard library, so that a child starts fast.
"""

import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any


class Child:
    """Runs `script`, which calls `connect_to_parent`. `env` adds to the environment.

    What the child prints is kept for `output`, or with `echo` goes to our stderr.
    With `detach`, Ctrl-C at the terminal reaches only the parent.
    """

    def __init__(
        self,
        script: Path,
        *arguments: object,
        env: dict[str, str] | None = None,
        echo: bool = False,
        detach: bool = False,
    ) -> None:
        self._detached = detach
        self._log = None if echo else tempfile.TemporaryFile()  # noqa: SIM115
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", script, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": _import_path()} | (env or {}),
            start_new_session=detach,
        )

    def send(self, message: Any) -> None:
        with suppress(BrokenPipeError):  # the child has ended, which `receive` reports
            _write(self.process.stdin, message)

    def receive(self, timeout: float | None = None) -> Any:
        """The next message. Raises EOFError if the child has ended, or TimeoutError.

        `timeout` needs one reply to each request: it can't see a message that is already buffered.
        """
        if timeout is not None:
            poll = select.poll()
            poll.register(self.process.stdout, select.POLLIN)
            if not poll.poll(1000 * timeout):
                raise TimeoutError
        try:
            return pickle.load(self.process.stdout)
        except pickle.UnpicklingError:  # it ended in the middle of a message
            raise EOFError from None

    def output(self) -> str:
        if self._log is None:
            return ""
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def close(self) -> None:
        if self._detached and self.process.poll() is None:  # a compiler that it started would run on
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        for file in filter(None, (self.process.stdin, self.process.stdout, self._log)):
            with suppress(BrokenPipeError):
                file.close()

    def disown(self) -> None:
        """After a fork: close our copies of the pipes, and leave the child to the process that started it."""
        self.process.returncode = 0
        for pipe in (self.process.stdin, self.process.stdout):
            pipe.raw.close()  # without a flush: the buffer may hold half a request


@contextmanager
def supervised(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a program. Neither it nor what it starts outlives the block, even if this process is killed."""
    # The guard kills its process group once its input closes, which it does however this process ends.
    script = "read line; kill -9 0"
    with (
        subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE, process_group=0) as guard,
        subprocess.Popen(command, process_group=guard.pid, **options) as process,
    ):
        try:
            yield process
        finally:
            os.killpg(guard.pid, signal.SIGKILL)
            process.kill()  # it may have left the group


def connect_to_parent() -> tuple[Iterator[Any], Callable[[Any], None]]:
    """In the child: the parent's messages, and a function that sends one back."""
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Keep the pipes away from code that prints or reads.
    os.dup2(2, 1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)

    def messages() -> Iterator[Any]:
        while incoming.peek(1):
            yield pickle.load(incoming)

    return messages(), partial(_write, outgoing)


def _write(pipe: IO[bytes], message: Any) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _import_path() -> str:
    """The child imports what we do, and this same bnlab, whether or not it is installed."""
    root = str(Path(__file__).parents[2])
    return os.pathsep.join(filter(None, sys.path if root in sys.path else [root, *sys.path]))
