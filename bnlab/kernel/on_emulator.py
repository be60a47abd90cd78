"""Runs a job on the emulator, with every check on. This is the child's side."""

from functools import cache
from pathlib import Path

import numpy as np

from bnlab.errors import BackendError, CompileError, KernelError
from bnlab.kernel import on_cuda, portable
from bnlab.kernel.job import Job, Outcome, Pointer, State
from bnlab.runtime.cache import cached
from bnlab.runtime.cuda import nvrtc
from bnlab.runtime.emulator import variables
from bnlab.runtime.emulator.build import build
from bnlab.runtime.emulator.checked import CheckedModule
from bnlab.runtime.emulator.faults import Crash
from bnlab.runtime.emulator.signature import Parameter
from bnlab.runtime.emulator.source import includes


@cache
def _load(source: str, name: str) -> tuple[CheckedModule, bool]:
    prelude, text = portable.split(source)
    build(text, [name], "checked", prelude)  # first, so that its errors read the same on every machine
    judged = _nvrtc_accepts(source, name)
    return CheckedModule(text, [name], prelude), judged


def _nvrtc_accepts(source: str, name: str) -> bool:
    """A host compiler allows more than NVRTC, whose CompileError this raises. False if it can't judge."""
    try:
        if not (objection := _objection(source, name)):
            return True
        headers = "".join(f"{match[0]}\n" for match in includes(source))
        if _objection(headers + "__global__ void k() {}", "k"):  # it lacks a header, or has another version's
            return False
    except BackendError:
        return False
    raise CompileError(f"{objection}\nNVIDIA's compiler says so: the text would not run on a GPU.")


def _objection(source: str, name: str) -> str:
    def judge(path: Path) -> None:
        try:
            on_cuda.build(source, name, "sm_75")
        except CompileError:
            on_cuda.build(source, name, "sm_90")  # some of what the emulator runs needs a newer GPU
        path.touch()

    try:
        cached((source, name, nvrtc.version()), ".accepted", judge)
    except CompileError as error:
        return str(error)
    return ""


def parameters(source: str, name: str) -> tuple[Parameter, ...]:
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
