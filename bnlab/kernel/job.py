"""What passes between a Kernel and the child process that runs it."""

from dataclasses import dataclass, field

import numpy as np

from bnlab.errors import KernelError
from bnlab.runtime.emulator.checked import Findings
from bnlab.runtime.emulator.limits import Dim3
from bnlab.runtime.emulator.preprocess import Source, Unit
from bnlab.runtime.emulator.variables import Variables


@dataclass
class Memory:
    """The bytes of one array, or of several that overlap."""

    data: bytearray
    skew: int  # how far past an aligned address they must start


@dataclass(frozen=True)
class Pointer:
    memory: int
    offset: int
    bytes: int
    dtype: np.dtype


@dataclass(frozen=True)
class State:
    """What a launch left in a kernel's __device__ variables."""

    home: str  # where that is valid: one build of the text on the emulator, and one loaded module on a GPU
    variables: Variables | None = None  # a GPU's stay on the GPU


@dataclass
class Job:
    source: Source | Unit
    name: str
    grid: Dim3
    block: Dim3
    shared: int
    timeout: float
    memories: list[Memory]
    arguments: list[Pointer | bytes | None]
    record: bool = False
    timed: bool = False
    state: State | None = None

    def changes(self, after: list[bytes]) -> dict[int, bytes]:
        return {i: data for i, data in enumerate(after) if data != self.memories[i].data}


@dataclass
class Outcome:
    changed: dict[int, bytes] = field(default_factory=dict)  # by the memory's index
    findings: Findings = field(default_factory=Findings)
    printed: str = ""
    seconds: float = 0.0
    error: KernelError | None = None
    nvrtc: bool = True  # NVIDIA's compiler has accepted the text
    spoilt: bool = False  # the child can't be trusted with another launch
    state: State | None = None  # None if the kernel has no variables to keep
