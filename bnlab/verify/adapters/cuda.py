"""A CUDA kernel or host function as the thing to check: how it is called, and what it is taken to compute."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bnlab.dtypes import FLOATS, compute_type
from bnlab.errors import InputError, KernelError
from bnlab.kernel import UNJUDGED, Parameter
from bnlab.runtime.backends import cuda_backend
from bnlab.runtime.emulator.signature import plain
from bnlab.verify.adapters import binding
from bnlab.verify.adapters.binding import Meanings
from bnlab.verify.adapters.launch import evaluate, names_in
from bnlab.verify.adapters.target import PointerTarget
from bnlab.verify.cases import Case
from bnlab.verify.comparing import patterns
from bnlab.verify.comparing.difference import Array
from bnlab.verify.suite.entries import Entry
from bnlab.verify.suite.modes import MODES, TENSORS, one_of
from bnlab.verify.suite.names import canonical, undecorated

# Just past the limit of grid.y. More would be slow to emulate.
_EMULATOR_BUDGET = 1 << 16
_PLANE = ("inner", "H", "W", "count", "total")
_OTHER_ACTIVATION = re.compile(r"leaky|[lp]relu|relu6|gelu|silu|swish|mish|sigmoid|tanh")


class CudaTarget(PointerTarget):
    """With no `mode`, it is inference, unless the code can only be computing the statistics itself."""

    fuses = True

    def __init__(
        self, code: Any, mode: str | None, backend: str | None, bind: Mapping[str, str], fused: Any
    ) -> None:
        self.code, self.name, self.given = code, code.name, bind
        self.device = one_of(backend or cuda_backend(), ("cuda", "emulator"), "back end for a kernel")
        self.backend = "on the GPU (cuda)" if self.device == "cuda" else "on the emulator, not a GPU"
        if self.device == "emulator":  # which is deterministic, and looks for races itself
            self.budget, self.repeat = _EMULATOR_BUDGET, False
        self.parameters: Sequence[Parameter] = code.compile(self.device)
        self._nvrtc, self._assumed = True, list[str]()
        self.default_mode = mode or self._likely_mode()
        if mode or self.default_mode != "inference":  # or that has been done
            self._settle(self.default_mode)
        self._pin(self.default_mode, fused)

    def invoke(self, shape: tuple[int, ...], arguments: list[Any]) -> Any:
        raise NotImplementedError

    def knows_planes(self) -> bool:
        used = {canonical(name, _PLANE) for ours in self.bindings.values() for name in names_in(ours)}
        return used != {None}

    def adopt(self, meanings: Meanings) -> None:
        self.bindings = meanings
        self.roles = set(meanings.values())
        arrays = {meanings[p.name]: p for p in self.parameters if p.pointer and p.dtype is not None}
        types = {role: p.dtype for role, p in arrays.items() if role.isidentifier() and role != "null"}
        x = next((types[role] for role in TENSORS if role in types), np.dtype("f"))
        for role, dtype in types.items():
            if dtype not in FLOATS or (dtype.itemsize < x.itemsize) or (role in TENSORS and dtype != x):
                raise InputError(
                    f"Can't check {self.name} with {arrays[role]} beside tensors of {x}. The tensors need "
                    "one floating-point type, and the other arrays one that is no narrower."
                )
        self.dtypes = (x.name,)
        self.mixed = x.itemsize > 2 or all(t != x for role, t in types.items() if role not in TENSORS)
        self.ranks = PointerTarget.ranks if self.knows_planes() or "C" not in self.roles else (2,)

    def adjust(self, entries: list[Entry]) -> list[Entry]:
        """Drops empty batches: a grid can't be empty, so a caller skips them."""
        return [entry for entry in super().adjust(entries) if entry.case.size]

    def run(self, case: Case, values: dict[str, Any]) -> list[str]:
        mode = MODES[case.mode]
        first, result = mode.inputs[0], mode.outputs[0]
        shared = binding.in_place(self.bindings, case.mode)
        known = self._completed(self.pinned(case), values) | ({shared: values[first]} if shared else {})
        before = values[first].copy() if shared or self._normalises_x(case.mode) else None
        arguments = [self._argument(p, known, case.shape) for p in self.parameters]
        self._nvrtc &= self.invoke(case.shape, arguments).nvrtc
        for parameter, argument in zip(self.parameters, arguments, strict=True):
            array = known.get(self.bindings[parameter.name])
            if isinstance(array, np.ndarray) and array is not argument:
                written = ~patterns.is_poison(argument)
                array[written] = argument[written]
        if before is not None:
            if shared:
                values[result][...] = values[first]
            values[first][...] = before
        return [*self.roles, *([result] if shared else [])]

    def notes(self) -> list[str]:
        notes = [*self._assumed, *super().notes()]
        mode = MODES[self.default_mode]
        if self.default_mode in ("train", "running"):
            other = "running" if self.default_mode == "train" else "train"
            results = {"running": ("running_mean", "running_var"), "train": MODES["train"].outputs}[other]
            if unseen := [role for role in results if role in self.roles]:
                notes.append(f"mode {other!r} examines what this one does not: {', '.join(unseen)}")
        if binding.in_place(self.bindings, self.default_mode):
            notes.append(
                f"it works in place: {mode.outputs[0]} was read from the array that held {mode.inputs[0]}"
            )
        if scratch := [key for key, ours in self.bindings.items() if binding.ZEROS.fullmatch(ours)]:
            notes.append(f"what it leaves in {', '.join(scratch)} was not examined")
        return notes + ([] if self._nvrtc else [UNJUDGED])

    def _normalises_x(self, mode: str) -> bool:
        """A whole training step that works in place, of which only the running statistics are wanted."""
        return mode == "running" and "y" not in self.roles and bool(self.roles & {"scale", "bias", "eps"})

    def _completed(self, case: Case, values: dict[str, Any]) -> dict[str, Any]:
        """The mode's own values, those that follow from them, and harmless ones for the rest."""
        x = values["x"]
        dtype = compute_type(x.dtype) if case.mixed else x.dtype
        known = {"eps": case.eps, "momentum": case.momentum, "relu": int("relu" in case.fused)} | values
        with np.errstate(all="ignore"):
            if case.mode == "inference":
                std = np.sqrt(values["var"].astype(np.float64) + known["eps"])
                known |= {"std": std.astype(dtype), "inv_std": (1 / std).astype(dtype)}
            elif "dy" in values:
                known["var"] = (values["inv_std"].astype(np.float64) ** -2 - case.eps).astype(dtype)
        for role in self.roles.intersection(binding.ARRAYS[case.mode]).difference(known):
            ones = role in ("scale", "running_var")
            known[role] = np.zeros_like(x) if role in TENSORS else np.full(case.shape[1], ones, dtype)
        return known

    def _argument(self, parameter: Parameter, known: dict[str, Any], shape: tuple[int, ...]) -> Any:
        ours = self.bindings[parameter.name]
        if not parameter.pointer:
            return known[ours] if ours in known else evaluate(ours, shape)
        if zeros := binding.ZEROS.fullmatch(ours):
            return np.zeros(evaluate(zeros[1], shape), parameter.dtype or np.uint8)
        array = known.get(ours)
        if array is None or parameter.dtype is None or parameter.dtype == array.dtype:
            return array
        wide = patterns.poisoned(array.shape, parameter.dtype)
        given = ~patterns.is_poison(array)
        wide[given] = array[given]
        return wide

    def _likely_mode(self) -> str:
        names = [self.given.get(p.name) or undecorated(p.name) for p in self.parameters]

        def takes(role: str) -> bool:
            return any(canonical(name, [role]) for name in names)

        if takes("dy"):
            raise InputError(
                f"{self.name} takes a gradient. Give the mode: 'backward' if the statistics were the batch's "
                "own, or 'backward_eval' if they were constants."
            )
        if takes("mean") and not takes("momentum"):
            self._settle("inference")
            if not self._computes_the_mean():
                return "inference"
        elif takes("momentum") and not takes("y"):
            raise InputError(f"{self.name} takes a momentum. Give the mode: 'running', or 'train' for y.")
        self._assumed = ["no mode was given, and it computes the statistics itself: that is mode 'train'"]
        return "train"

    def _computes_the_mean(self) -> bool:
        if all(p.const for p in self.parameters if self.bindings[p.name] == "mean"):
            return False
        case = self._probe("inference")
        inputs = case.inputs()
        inputs["x"][...], inputs["mean"][...] = 2, 0
        self._try(case, inputs)
        return bool(np.allclose(inputs["mean"].astype("f"), 2, 0.02))

    def _settle(self, mode: str) -> None:
        """Of the readings of its names, adopts the only one under which it stays in bounds and writes all."""
        readings = binding.readings(self.name, self.parameters, mode, self.given)
        self.adopt(readings[0])
        for parameter in self.parameters:
            if parameter.const and self.bindings[parameter.name] in MODES[mode].outputs:
                raise InputError(
                    f"{parameter.name} is a result in mode {mode!r}, but {self.name} takes it as const. "
                    "Choose another mode, or say what it is with --bind."
                )
        if len(readings) > 1:
            self.adopt(self._only_fit(readings, mode))
        if binding.in_place(self.bindings, mode) == MODES[mode].inputs[0]:
            case = self._probe(mode)
            inputs = case.inputs()
            results = self._try(case, inputs)
            first, result = MODES[mode].inputs[0], MODES[mode].outputs[0]
            if not isinstance(results, KernelError) and np.array_equal(results[0], inputs[first]):
                raise InputError(
                    f"{self.name} has no parameter for the result {result}, and does not change {first}. "
                    "Name the function that does the whole step, or choose another mode."
                )

    def _only_fit(self, readings: list[Meanings], mode: str) -> Meanings:
        def words(meanings: Meanings) -> str:
            return " and ".join(f"{key} as {meanings[key]}" for key in doubtful)

        doubtful = [key for key in readings[0] if len({each[key] for each in readings}) > 1]
        fitting, rows, centred, misfits = [], [], [], []
        for meanings in readings:
            self.adopt(meanings)
            if misfit := self._misfit(mode):
                misfits.append(f"With {words(meanings)}: {misfit}")
                continue
            fitting.append(meanings)
            rows += [meanings] * (self.ranks == (2,))  # where the other readings come to the same
            centred += [meanings] * (mode == "inference" and self._finds_its_channels())
        documented = all(readings[0][key] == key for key in doubtful)
        if documented and (readings[0] in fitting or (not fitting and "N" in readings[0])):
            return readings[0]
        if len(best := rows or centred or fitting) == 1:
            self._assumed.append(
                f"it was called with {words(best[0])}, the one reading that fits its accesses"
            )
            return best[0]
        options = {key: list(dict.fromkeys(each[key] for each in best or readings)) for key in doubtful}
        options = {key: sizes for key, sizes in options.items() if len(sizes) > 1}
        choices = "; ".join(f"{key} may be {' or '.join(sizes)}" for key, sizes in options.items())
        raise InputError(
            f"The sizes of {self.name} are ambiguous: {choices}. "
            f"Say which with --bind {next(iter(options))}=OURS."
            + ("" if fitting else "\n".join([" It fails under each reading.", *misfits[:3]]))
        )

    def _finds_its_channels(self) -> bool:
        """With means far apart, only an element that is given its own stays small."""
        case = self._probe("inference").but(data="defaults")
        inputs = case.inputs()
        inputs["mean"][...] = 100 * np.arange(case.shape[1])
        inputs["x"][...] = inputs["mean"].reshape(-1, *[1] * (len(case.shape) - 2)) + 4
        results = self._try(case, inputs)
        return not isinstance(results, KernelError) and bool(np.abs(results[0].astype("f") - 4).max() < 3)

    def _misfit(self, mode: str) -> str | None:
        case = self._probe(mode)
        inputs = case.inputs()
        first = inputs[MODES[mode].inputs[0]]
        results = self._try(case, inputs)
        if isinstance(results, KernelError):
            return str(results)
        if mode != "running" and (patterns.is_poison(results[0]).any() or np.mean(results[0] == first) > 0.1):
            return f"part of {MODES[mode].outputs[0]} is never written."
        return None

    def _pin(self, mode: str, fused: Any) -> None:
        """Fixes what it takes no parameter for."""
        fixed: dict[str, Any] = {}
        if absent := tuple(r for r in ("scale", "bias") if r in MODES[mode].inputs and r not in self.roles):
            fixed["absent"] = absent
        if steps := self._fused(mode, fused):
            fixed["fused"] = steps
        self.fixed = fixed
        key = "momentum" if mode == "running" else "eps"
        if key in self.roles or not (mode in ("train", "running") or "var" in self.roles):
            return
        stated = [ours for theirs, ours in self.given.items() if canonical(theirs, [key])]
        if stated:
            try:
                fixed[key] = float(stated[0])
            except ValueError:
                raise InputError(f"Bind {key} to a number, not to {stated[0]!r}.") from None
        elif "y" not in MODES[mode].outputs:
            raise InputError(f"{self.name} takes no {key}. Say which it uses, as in --bind {key}=0.001.")
        else:
            fixed[key] = self._own_eps(mode)

    def _fused(self, mode: str, fused: tuple[str, ...] | None) -> tuple[str, ...]:
        name = plain(self.name).rpartition("::")[2].lower().replace("_", "")
        if mode == "running":
            return ()
        if fused is None:
            if other := _OTHER_ACTIVATION.search(name):
                raise InputError(
                    f"By its name, {self.name} fuses {other[0]}, and only a ReLU can be judged. "
                    "If it does not, pass --fused none or --fused relu."
                )
            flags = [ours for theirs, ours in self.given.items() if canonical(theirs, ["relu"])]
            named = not flags and bool(re.search(r"(?<!no)(?<!without)relu", name))
            fused = ("relu",) * (named or any(ours != "0" for ours in flags))
            if fused and "y" not in MODES[mode].outputs:
                raise InputError(
                    f"By its name, {self.name} fuses a ReLU, which can't be judged in a backward. "
                    "If it does not, pass --fused none."
                )
            self._assumed += [
                "its name says that it fuses a ReLU (--fused none says that it does not)"
            ] * named
        if "residual" in fused and "residual" not in self.roles:
            raise InputError(f"{self.name} has no parameter for the residual. Name it with --bind.")
        if "residual" in self.roles and "residual" not in fused:
            fused = (*fused, "residual") if re.search("relu.*(add|res|skip)", name) else ("residual", *fused)
        if "relu" in self.roles and "relu" not in fused:
            self._assumed.append("its ReLU was switched off, and not examined (--fused relu switches it on)")
        return fused

    def _own_eps(self, mode: str) -> float:
        """Where x is ±d and the variance d², y is ±d / sqrt(d² + eps)."""
        case = self._probe(mode)
        narrow = case.dtype == "float16"
        inputs, d = case.but(data="defaults").inputs(), 2.0 ** (-10 if narrow else -30)
        inputs["x"][::2], inputs["x"][1::2] = d, -d
        if mode == "inference":
            inputs["var"][...] = d * d
        results = self._try(case, inputs)
        with np.errstate(all="ignore"):
            y = (
                np.float64(np.nan)
                if isinstance(results, KernelError)
                else results[0].astype(np.float64).max()
            )
            eps = float(f"{(d / y) ** 2 - d * d:.{0 if '16' in case.dtype else 3}e}")
        if not d * d / 100 < eps < 1:  # it has none, or is wrong anyway
            return Case.eps
        self._assumed.append(
            "its eps was measured, from one run on a tiny variance (--bind eps=VALUE states it)"
        )
        return eps

    def _probe(self, mode: str) -> Case:
        """All sizes differ, and suit any vector."""
        shape = (12, 8) if self.ranks == (2,) else (4, 8, 4, 4)
        return Case(mode, shape, dtype=self.dtypes[0], mixed=self.mixed)

    def _try(self, case: Case, inputs: dict[str, Any]) -> list[Array] | KernelError:
        arrays = [inputs[name] for name in MODES[case.mode].inputs]
        try:
            return self.function(case)(*arrays)  # type: ignore[no-any-return]
        except KernelError as error:
            return error


class HostTarget(CudaTarget):
    kind = "a CUDA host function"

    def invoke(self, shape: tuple[int, ...], arguments: list[Any]) -> Any:
        return self.code.call(*arguments, backend=self.device)

    def notes(self) -> list[str]:
        return [
            *super().notes(),
            "its launches were judged only at the sizes that were run, and on no empty batch",
        ]
