"""Runs a job on the emulator, with every check on. This is the child's side."""

from functools import cache

import numpy as np

from bnlab.errors import KernelError
from bnlab.kernel import nvidia
from bnlab.kernel.job import Job, Outcome, Pointer, State
from bnlab.runtime.emulator import variables
from bnlab.runtime.emulator.checked import CheckedModule
from bnlab.runtime.emulator.faults import Crash
from bnlab.runtime.emulator.preprocess import Source, Unit
from bnlab.runtime.emulator.signature import Parameter


@cache
def _load(source: Source | Unit, name: str) -> tuple[CheckedModule, bool]:
    module = CheckedModule(source, [name])  # first, so that its errors read the same on every machine
    return module, nvidia.accepts(module.unit, name)


def parameters(source: Source | Unit, name: str) -> tuple[Parameter, ...]:
    return _load(source, name)[0].parameters[name]


def launch(job: Job) -> Outcome:
    module, judged = _load(job.source, job.name)
    module.timeout, module.record = job.timeout, job.record
    copies = [np.frombuffer(bytearray(m.skew) + m.data, np.uint8)[m.skew :] for m in job.memories]
    args = [
        copies[a.memory][a.offset : a.offset + a.bytes].view(a.dtype) if isinstance(a, Pointer) else a
        for a in job.arguments
    ]
    # The Kernel keeps the variables, so that they outlive this process. The library stays as it was loaded.
    home = module.path.name
    before = job.state.variables if job.state and job.state.home == home else None
    initial = variables.swap_in(module, before) if before else None
    try:
        findings = module.launch(job.name, job.grid, job.block, args, job.shared)
        after = variables.take(module, before)
    except KernelError as error:
        return Outcome(printed=module.printed, error=error, spoilt=isinstance(error, Crash))
    finally:
        if initial:
            variables.swap_in(module, initial)
    changed = job.changes([copy.tobytes() for copy in copies])
    return Outcome(
        changed, findings, module.printed, nvrtc=judged, state=State(home, after) if after else None
    )
