"""A `bnlab.Kernel` as the thing to check. Its parameters are filled in by name."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from bnlab.dtypes import FLOATS, compute_type
from bnlab.errors import InputError, KernelError
from bnlab.kernel import UNJUDGED
from bnlab.runtime.backends import cuda_backend
from bnlab.runtime.emulator.limits import check_launch
from bnlab.verify.adapters.launch import Cap, caps, grid_of, launch_rule
from bnlab.verify.adapters.target import PointerTarget, sizes_of
from bnlab.verify.cases import DTYPES, Case
from bnlab.verify.comparing import patterns
from bnlab.verify.suite.entries import Entry, fit
from bnlab.verify.suite.modes import MODES, TENSORS, one_of
from bnlab.verify.suite.names import canonical

# Just past the limit of grid.y. More would be slow to emulate.
_EMULATOR_BUDGET = 1 << 16
# The suite's longest axes, and tensors of real networks. To judge their launches takes no arrays.
_LARGE = (
    *((880802, 2, 1, 1), (2, 65537, 1, 1), (1, 2, 1025, 1024), (1025, 512, 1, 1)),
    *((256, 64, 112, 112), (256, 2048, 7, 7), (2, 16, 2048, 2048)),
)
_MAX_ELEMENTS = (1 << 26) + (1 << 20)  # elements in a run that shows what a capped grid leaves out


class KernelTarget(PointerTarget):
    kind = "a CUDA kernel"

    def __init__(self, kernel: Any, mode: str, launch: Any, backend: str | None) -> None:
        self.kernel, self.rule, self.name = kernel, launch_rule(launch), kernel.name
        self.device = one_of(backend or cuda_backend(), ("cuda", "emulator"), "back end for a kernel")
        self.backend = "on the GPU (cuda)" if self.device == "cuda" else "on the emulator, not a GPU"
        self.arguments = f", launch={launch!r}" if isinstance(launch, str) else ", launch=launch"
        self.arguments += f", backend={backend!r}" if backend else ""
        if self.device == "emulator":  # which is deterministic, and looks for races itself
            self.budget, self.repeat = _EMULATOR_BUDGET, False
        parameters = kernel.compile(self.device)
        self.roles = _roles(kernel, parameters, mode)
        dtypes = {role: p.dtype for role, p in zip(self.roles, parameters, strict=True) if p.pointer}
        if (dtype := dtypes.get("x", dtypes.get("dy"))) is not None and dtype in FLOATS:
            self.dtypes = (dtype.name,)
            self.mixed = dtypes.get(MODES[mode].inputs[-1]) != dtype or dtype.itemsize > 2
        # If neither its parameters nor its launch depend on H or W, the kernel is for (N, C).
        if {"inner", "H", "W", "count", "total"}.isdisjoint(self.roles) and all(
            self.rule((3, 5, *plane)) == self.rule((3, 5, 1, 1)) for plane in ((2, 4), (1024, 1024))
        ):
            self.ranks = (2,) if "C" in self.roles else self.ranks
        self.caps = {cap.past: cap for cap in caps(self.rule) if math.prod(cap.past) <= _MAX_ELEMENTS}
        self._one_block_along: int | None = None
        self._nvrtc = True

    def adjust(self, entries: list[Entry]) -> list[Entry]:
        """Adds the launch limits, and drops empty batches: a grid can't be empty, so the host skips them."""
        ranks = [len(entry.case.shape) for entry in entries if entry.group == "ranks"]
        large = [entries[0].case.but(shape=fit(shape, ranks)) for shape in (*self.caps, *_LARGE)]
        if ranks == [2] * len(ranks):  # folding H and W into N gives unrealistic batches
            large = [case for case in large if case.shape[0] <= _LARGE[0][0] or _nchw(case) in self.caps]
        known = {entry.case for entry in entries}
        limits = [Entry("launch limits", case) for case in large if case not in known]
        return [entry for entry in entries if entry.case.size] + limits

    def launch_symptoms(self, case: Case) -> dict[str, str]:
        try:
            check_launch(self.name, *self.rule(case.shape))
            cap = self.caps.get(_nchw(case))
            if cap and not self._loops(case, cap) and (name := self._left_out(case)):
                return {
                    "capped": f"the launch caps grid.{'xyz'[cap.axis]} at {cap.blocks} blocks, and the "
                    f"kernel does not loop over the rest: part of {name} is never written "
                    f"at shape {case.shape}"
                }
        except (KernelError, ArithmeticError, LookupError) as error:  # the last two are the rule's own
            return {"raises": f"{type(error).__name__}: {error}"}
        return {}

    def run(self, case: Case, values: dict[str, Any]) -> list[str]:
        _, block, *shared = self.rule(case.shape)
        grid = [1 if i == self._one_block_along else n for i, n in enumerate(grid_of(self.rule, case.shape))]
        options = {"shared": shared[0]} if shared else {}
        launch = self.kernel.launch(
            grid, block, *(values[role] for role in self.roles), backend=self.device, **options
        )
        self._nvrtc &= launch.nvrtc
        return self.roles

    def notes(self) -> list[str]:
        return [] if self._nvrtc else [UNJUDGED]

    def _loops(self, case: Case, cap: Cap) -> bool:
        """Detects a grid-stride loop, by running one block where three are needed. It avoids a large run."""
        self._one_block_along = cap.axis
        try:
            with suppress(KernelError):
                return not self._left_out(case.but(shape=cap.few))
            return False
        finally:
            self._one_block_along = None

    def _left_out(self, case: Case) -> str | None:
        """An output that a run on constants does not write in full."""
        mode, dtype = MODES[case.mode], DTYPES[case.dtype]
        arrays = [
            np.full(case.shape, 2, dtype)
            if name in TENSORS
            else np.ones(case.shape[1], compute_type(dtype) if case.mixed else dtype)
            for name in mode.inputs
        ]
        results = self.function(case)(*arrays, **({mode.keyword: 0.5} if mode.keyword else {}))
        if results is None:
            return "running_mean" if (arrays[1] == 1).any() else None
        written = zip(mode.outputs, results, strict=True)
        return next((name for name, a in written if a is not None and patterns.is_poison(a).any()), None)


def _nchw(case: Case) -> tuple[int, ...]:
    return tuple(sizes_of(case.shape)[name] for name in "NCHW")


def _roles(kernel: Any, parameters: Sequence[Any], mode: str) -> list[str]:
    spec = MODES[mode]
    arrays = spec.inputs if mode == "running" else spec.inputs + spec.outputs
    numbers = [*sizes_of((1, 1)), *filter(None, [spec.keyword])]
    roles = []
    for parameter in parameters:
        role = canonical(parameter.name, arrays if parameter.pointer else numbers)
        if role is None or role in roles:
            raise InputError(
                f"Can't tell what to pass for the parameter {parameter.name!r} of {kernel.name}. "
                f"In mode {mode!r}, "
                f"name the arrays {', '.join(arrays)} and the numbers {', '.join(numbers)}, in any order."
            )
        roles.append(role)
    names = {parameter.name for parameter in parameters}
    if "n" in names and "c" not in names and "total" not in roles:
        raise InputError(
            f"The parameter n of {kernel.name} may be the batch size or the total. Name it N or total."
        )
    if missing := [
        name for name in (arrays[1:] if mode == "running" else spec.outputs[:1]) if name not in roles
    ]:
        raise InputError(
            f"{kernel.name} has no parameter for the result {missing[0]}. Add one, or choose another mode."
        )
    return roles
