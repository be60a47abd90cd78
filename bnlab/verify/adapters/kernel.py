"""A `bnlab.Kernel` as the thing to check. Its parameters are filled in by name."""

from collections.abc import Sequence
from typing import Any

from bnlab.dtypes import FLOATS
from bnlab.errors import InputError
from bnlab.runtime.backends import cuda_backend
from bnlab.verify.adapters.launch import launch_rule
from bnlab.verify.adapters.target import PointerTarget, sizes_of
from bnlab.verify.cases import Case
from bnlab.verify.modes import MODES, one_of
from bnlab.verify.names import canonical
from bnlab.verify.suite import Entry

# Just past the limit of grid.y. More would be slow to emulate.
_EMULATOR_BUDGET = 1 << 16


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

    def adjust(self, entries: list[Entry]) -> list[Entry]:
        """An empty batch is the host's business: a grid can't be empty."""
        return [entry for entry in entries if entry.case.size]

    def run(self, case: Case, values: dict[str, Any]) -> list[str]:
        grid, block, *shared = self.rule(case.shape)
        options = {"shared": shared[0]} if shared else {}
        self.kernel.launch(
            grid, block, *(values[role] for role in self.roles), backend=self.device, **options
        )
        return self.roles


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
