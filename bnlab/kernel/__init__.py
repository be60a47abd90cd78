"""`bnlab.Kernel`: a user's own CUDA, run on a GPU or the emulator, in a child process."""

from __future__ import annotations

import re
import sys
import warnings
from dataclasses import dataclass
from numbers import Real
from typing import Any

from bnlab.errors import BackendError, InputError
from bnlab.kernel import child
from bnlab.kernel.accesses import Accesses
from bnlab.kernel.arguments import Binding
from bnlab.kernel.job import Job, Outcome, State
from bnlab.runtime import backends
from bnlab.runtime.emulator.limits import check_launch
from bnlab.runtime.emulator.signature import Parameter, plain
from bnlab.runtime.emulator.source import code_of, kernels
from bnlab.show import Code, Displayable, Document, Text

__all__ = ["Accesses", "Kernel", "Launch", "Parameter"]

TIMEOUT = 10.0
UNJUDGED = "NVIDIA's compiler has not seen this text: NVRTC, or a header that it needs, is not installed."


@dataclass(frozen=True)
class Launch(Displayable):
    """A launch that went well. Its results are in the arrays."""

    name: str
    backend: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    nvrtc: bool = True  # NVIDIA's compiler has accepted the text

    def document(self) -> Document:
        where = "the GPU" if self.backend == "cuda" else "the emulator"
        ran = f"{self.name} ran on {where}: grid {self.grid}, block {self.block}."
        return Document("", ran, None if self.nvrtc else Text(UNJUDGED, "muted"))


class Kernel(Displayable):
    """The `__global__` function `name` of `cuda_source`. Name a template with its arguments: "k<float>"."""

    def __init__(self, cuda_source: str, name: str) -> None:
        if not isinstance(cuda_source, str) or not isinstance(name, str):
            raise InputError("Kernel takes two strings: the CUDA text (not a path), and the kernel's name.")
        if not re.fullmatch(r"[\w:]+(<[\w:<>,*\- ]*>)?", name):
            raise InputError(f"{name!r} is not a kernel's name. Write it as `scale` or `scale<float, 4>`.")
        self.source, self.name = Code(cuda_source.replace("\r\n", "\n").removeprefix("\ufeff"), "cuda"), name
        found = kernels(self.source)
        if plain(name) not in found and "#define" not in code_of(self.source):  # a macro may make it
            has = f"It has: {', '.join(found)}." if found else "Declare one: `__global__ void name(...)`."
            raise InputError(f"The source has no __global__ function named {name!r}. {has}")
        self._parameters: dict[str, tuple[Parameter, ...]] = {}
        self._states: dict[str, State | None] = {}  # by back end

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """The signature, as the compiler sees it."""
        return self.compile()

    def compile(self, backend: str | None = None) -> tuple[Parameter, ...]:
        """Compile now rather than at the first launch, and return the parameters."""
        backend = _choose(backend)
        if backend not in self._parameters:
            self._parameters[backend] = child.ask(backend, "parameters", str(self.source), self.name)
        return self._parameters[backend]

    def launch(
        self,
        grid: Any,
        block: Any,
        *args: Any,
        backend: str | None = None,
        shared: int = 0,
        timeout: float = TIMEOUT,
    ) -> Launch:
        """Run the kernel, and update the arrays in place. After an error they are as they were.

        `shared` is the size of `extern __shared__` memory, in bytes. `timeout` is in seconds: for the launch
        on a GPU, for each block on the emulator.
        """
        backend = _choose(backend)
        job, outcome = self._run(backend, grid, block, args, shared, timeout)
        return Launch(self.name, backend, job.grid, job.block, outcome.nvrtc)

    def record(
        self, grid: Any, block: Any, *args: Any, shared: int = 0, timeout: float = TIMEOUT
    ) -> Accesses:
        """Launch on the emulator, and return every access to global and shared memory."""
        job, outcome = self._run("emulator", grid, block, args, shared, timeout, record=True)
        assert outcome.findings.records is not None
        return Accesses(self.name, job.grid, job.block, outcome.findings.records, outcome.findings.buffers)

    def time(self, grid: Any, block: Any, *args: Any, shared: int = 0, timeout: float = TIMEOUT) -> float:
        """Launch on the GPU, then return the seconds that one more launch takes there, copies left out."""
        if backends.cuda_backend() != "cuda":
            raise BackendError(
                "Kernel.time needs a GPU: the emulator's time says nothing about a GPU's. "
                "Kernel.record gives bytes and coalescing on any machine."
            )
        return self._run("cuda", grid, block, args, shared, timeout, timed=True)[1].seconds

    def document(self) -> Document:
        return Document(f"Kernel {self.name}", self.source)

    def __repr__(self) -> str:
        return f"<bnlab.Kernel {self.name}>"

    def _run(
        self,
        backend: str,
        grid: Any,
        block: Any,
        args: Any,
        shared: int,
        timeout: Any,
        record: bool = False,
        timed: bool = False,
    ) -> tuple[Job, Outcome]:
        grid, block = check_launch(self.name, grid, block, shared)
        if not isinstance(timeout, Real) or not float(timeout) > 0:
            raise InputError(f"timeout is a positive number of seconds, not {timeout!r}.")
        binding = Binding(self.name, self.compile(backend), args)
        data = binding.memories, binding.arguments
        job = Job(str(self.source), self.name, grid, block, int(shared), float(timeout), *data, record, timed)
        job.state = self._states.get(backend)
        outcome: Outcome = child.ask(backend, "launch", job)
        sys.stdout.write(outcome.printed)
        if outcome.error:
            raise outcome.error
        binding.write_back(outcome.changed)
        self._states[backend] = outcome.state
        if job.state and not (outcome.state and outcome.state.home == job.state.home):
            cause = (
                "the process that runs kernels was renewed" if backend == "cuda" else "the compiler changed"
            )
            message = f"The __device__ variables of {self.name} went back to their initial values: {cause}."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        if outcome.findings.warning:
            warnings.warn(outcome.findings.warning, RuntimeWarning, stacklevel=3)
        return job, outcome


def _choose(backend: str | None) -> str:
    if backend is None or backend == "auto":
        return backends.cuda_backend()
    if backend not in ("cuda", "emulator"):
        raise InputError(f'CUDA text runs on backend="cuda" or "emulator", not on {backend!r}.')
    return backends.resolve(backend).name
