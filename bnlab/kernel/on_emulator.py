"""Runs a job on the emulator, with every check on. This is the child's side."""

from functools import cache

import numpy as np

from bnlab.errors import KernelError
from bnlab.kernel import portable
from bnlab.kernel.job import Job, Outcome, Pointer
from bnlab.runtime.emulator.checked import CheckedModule
from bnlab.runtime.emulator.faults import Crash
from bnlab.runtime.emulator.signature import Parameter


@cache
def _load(source: str, name: str) -> CheckedModule:
    prelude, source = portable.split(source)
    return CheckedModule(source, [name], prelude)


def parameters(source: str, name: str) -> tuple[Parameter, ...]:
    return _load(source, name).parameters[name]


def launch(job: Job) -> Outcome:
    module = _load(job.source, job.name)
    module.timeout, module.record = job.timeout, job.record
    copies = [np.frombuffer(bytearray(m.skew) + m.data, np.uint8)[m.skew :] for m in job.memories]
    args = [
        copies[a.memory][a.offset : a.offset + a.bytes].view(f"V{a.itemsize}")
        if isinstance(a, Pointer)
        else a
        for a in job.arguments
    ]
    try:
        findings = module.launch(job.name, job.grid, job.block, args, job.shared)
    except KernelError as error:
        return Outcome(printed=module.printed(), error=error, spoilt=isinstance(error, Crash))
    return Outcome(job.changes([copy.tobytes() for copy in copies]), findings, module.printed())
