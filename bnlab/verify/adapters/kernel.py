"""A `bnlab.Kernel` as the thing to check, with the rule that launches it."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from bnlab.dtypes import compute_type
from bnlab.errors import InputError, KernelError
from bnlab.runtime.emulator.limits import check_launch
from bnlab.verify.adapters.binding import Meanings, in_place
from bnlab.verify.adapters.cuda import CudaTarget
from bnlab.verify.adapters.launch import SIZES, Cap, caps, grid_of, launch_rule, names_in, require_rule
from bnlab.verify.adapters.target import sizes_of
from bnlab.verify.cases import DTYPES, Case
from bnlab.verify.comparing import patterns
from bnlab.verify.suite.entries import Entry, fit
from bnlab.verify.suite.modes import MODES, TENSORS

# The suite's longest axes, and tensors of real networks. To judge their launches takes no arrays.
_LARGE = (
    *((880802, 2, 1, 1), (2, 65537, 1, 1), (1, 2, 1025, 1024), (1025, 512, 1, 1)),
    *((256, 64, 112, 112), (256, 2048, 7, 7), (2, 16, 2048, 2048)),
)
_MAX_ELEMENTS = (1 << 26) + (1 << 20)  # elements in a run that shows what a capped grid leaves out


class KernelTarget(CudaTarget):
    kind = "a CUDA kernel"

    def __init__(
        self,
        kernel: Any,
        mode: str | None,
        launch: Any,
        backend: str | None,
        bind: Mapping[str, str],
        fused: Any,
    ) -> None:
        self.launch = require_rule(launch)
        self._one_block_along: int | None = None
        super().__init__(kernel, mode, backend, bind, fused)
        for name in names_in(launch) & set(SIZES):
            if (ours := self.bindings.get(name, name)) != name:
                raise InputError(
                    f"In the launch rule, {name} may be bnlab's {name} or the kernel's, which is {ours}. "
                    f"Write {ours} for the kernel's, or batch, channels or spatial for bnlab's."
                )
        self.caps = {cap.past: cap for cap in caps(self.rule) if math.prod(cap.past) <= _MAX_ELEMENTS}

    def adopt(self, meanings: Meanings) -> None:
        self.rule = launch_rule(
            self.launch, {p.name: meanings[p.name] for p in self.parameters if not p.pointer}
        )
        super().adopt(meanings)

    def knows_planes(self) -> bool:
        planes = (2, 4), (1024, 1024)
        return super().knows_planes() or any(self.rule((3, 5, *p)) != self.rule((3, 5, 1, 1)) for p in planes)

    def adjust(self, entries: list[Entry]) -> list[Entry]:
        """Adds the launch limits."""
        entries = super().adjust(entries)
        ranks = [len(entry.case.shape) for entry in entries if entry.group == "ranks"]
        large = [entries[0].case.but(shape=fit(shape, ranks)) for shape in (*self.caps, *_LARGE)]
        if ranks == [2] * len(ranks):  # folding H and W into N gives unrealistic batches
            large = [case for case in large if case.shape[0] <= _LARGE[0][0] or _nchw(case) in self.caps]
        known = {entry.case for entry in entries}
        limits = [Entry("launch limits", case) for case in large if case not in known]
        return entries + limits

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

    def invoke(self, shape: tuple[int, ...], arguments: list[Any]) -> Any:
        _, block, *shared = self.rule(shape)
        grid = [1 if i == self._one_block_along else n for i, n in enumerate(grid_of(self.rule, shape))]
        return self.code.launch(
            grid, block, *arguments, backend=self.device, shared=shared[0] if shared else 0
        )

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
        if in_place(self.bindings, case.mode) and (results[0] == 2).any():
            return mode.outputs[0]
        return next((name for name, a in written if a is not None and patterns.is_poison(a).any()), None)


def _nchw(case: Case) -> tuple[int, ...]:
    return tuple(sizes_of(case.shape)[name] for name in "NCHW")
