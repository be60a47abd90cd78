"""What someone's CUDA is taken to compute: by its names, and where they leave a doubt, by a small run."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from bnlab.errors import InputError, KernelError
from bnlab.runtime.emulator.signature import plain
from bnlab.verify.adapters import binding
from bnlab.verify.adapters.binding import Meanings
from bnlab.verify.adapters.cuda_call import CudaCall
from bnlab.verify.cases import Case
from bnlab.verify.comparing import patterns
from bnlab.verify.comparing.difference import Array
from bnlab.verify.suite.modes import MODES
from bnlab.verify.suite.names import canonical, undecorated

_OTHER_ACTIVATION = re.compile(r"leaky|[lp]relu|relu6|gelu|silu|swish|mish|sigmoid|tanh")


class CudaTarget(CudaCall):
    """With no `mode`, it is inference, unless the code can only be computing the statistics itself."""

    fuses = True

    def __init__(
        self, code: Any, mode: str | None, backend: str | None, bind: Mapping[str, str], fused: Any
    ) -> None:
        super().__init__(code, backend)
        self.given, self._assumed = bind, list[str]()
        self.default_mode = self._settle(mode) if mode else self._likely_mode()
        self._pin(self.default_mode, fused)

    def notes(self) -> list[str]:
        return self._assumed + super().notes()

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
        self._settle("train")
        if self._is_elementwise():
            raise InputError(
                f"{self.name} takes no mean and computes none, so it is only a part of a BatchNorm, such as "
                "a folded scale and shift. Name the function that does the whole step, or give the mode."
            )
        return "train"

    def _is_elementwise(self) -> bool:
        """Whether a change to one element of x reaches its own result, and no other."""
        case = self._probe("train")
        inputs = case.inputs()
        before = self._try(case, inputs)
        inputs["x"].flat[0] += 64
        after = self._try(case, inputs)
        if isinstance(before, KernelError) or isinstance(after, KernelError):
            return False
        return np.flatnonzero(before[0] != after[0]).tolist() == [0]

    def _computes_the_mean(self) -> bool:
        if all(p.const for p in self.parameters if self.bindings[p.name] == "mean"):
            return False
        case = self._probe("inference")
        inputs = case.inputs()
        inputs["x"][...], inputs["mean"][...] = 2, 0
        self._try(case, inputs)
        return bool(np.allclose(inputs["mean"].astype("f"), 2, 0.02))

    def _settle(self, mode: str) -> str:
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
        return mode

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
            return self.function(case)(*arrays)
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
