"""The ladder's last rung: bnlab's generated kernels, launched as any other Kernel is."""

from typing import Any, Literal

import numpy as np

from bnlab.codegen import render
from bnlab.codegen.program import Buffer, Real
from bnlab.course.ladder import Batch, Launcher
from bnlab.functional.programs import EPS, TASKS, program
from bnlab.kernel import Kernel
from bnlab.runtime import backends
from bnlab.runtime.arrays.libraries import NumPy
from bnlab.runtime.emulator.limits import MAX_SHARED
from bnlab.runtime.launches import LaunchList


def generated(launch: Launcher, task: Literal["inference", "moments"], batch: Batch) -> Any:
    """Make the launches that bnlab schedules for `task` on this machine, and return the result."""
    inputs = {name: getattr(batch, name) for name in TASKS[task].arrays if name != "residual"}
    code = program("cuda", task, tuple((name, a.dtype) for name, a in inputs.items()), False, batch.HW == 1)
    backend = backends.resolve(backends.cuda_backend())
    symbols = backend.facts(backend.workplace(NumPy())) | {"shared_bytes": MAX_SHARED}
    plan = LaunchList(code, symbols | {"outer": batch.N, "channels": batch.C, "inner": batch.HW}, None)

    values: dict[Any, Any] = {EPS: batch.eps} | {buffer: inputs[buffer.name] for buffer in code.inputs}
    values |= {b: np.full(plan.value(b.size), np.nan, b.dtype) for b in (*code.outputs, *plan.offsets)}
    source = render.source(plan.program)
    for each in plan.launches:
        args = (values[a] if isinstance(a, Buffer | Real) else a for a in each.args)
        launch(Kernel(source, str(each.name)), each.grid, each.block, *args, shared=each.shared)
    results = tuple(values[buffer] for buffer in code.outputs)
    return results[0].reshape(batch.x.shape) if task == "inference" else results
