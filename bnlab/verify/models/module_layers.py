"""Where an ONNX model first differs from the PyTorch module that it came from, and why."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bnlab.dtypes import Array, DType
from bnlab.graph.batchnorm import PARAMETERS
from bnlab.verify.comparing.files import Arrays
from bnlab.verify.models.module_outputs import AGAIN, Outputs, run_copy
from bnlab.verify.models.report import Finding, Layer, count
from bnlab.verify.models.runtime_checks import NodeRun
from bnlab.verify.tolerance.for_models import (
    LAYER_OUTPUT_FACTOR,
    PARAMETER_RTOL,
    activation_rtol,
    same_parameter,
)

_SAMPLE = 2**14  # elements kept of each activation, so that a deep module costs little memory
_ATTRIBUTES = dict(zip(PARAMETERS, ("weight", "bias", "running_mean", "running_var"), strict=True))
_NAMES = {"scale": "scale (weight)", "bias": "bias", "mean": "running mean", "var": "running variance"}


@dataclass(frozen=True, eq=False)
class LayerCall:
    """One call of a BatchNorm submodule."""

    name: str
    shape: tuple[int, ...]
    x: Array
    y: Array | None  # None where the submodule does more than normalise
    training: bool
    eps: float
    values: dict[str, Array]  # without running statistics if it tracks none


class ModuleRun:
    """Runs a copy of the module once, then pairs each ONNX node with one of its calls."""

    def __init__(self, module: Any, feeds: Arrays) -> None:
        self.calls, self.outputs = _record(module, feeds)
        self.agreed: list[Layer] = []
        self.parting: Finding | None = None
        # These count only if the outputs differ, since a converter may have moved a layout or a factor.
        self.doubts: dict[LayerCall, Finding] = {}

    def compare(self, seen: NodeRun) -> None:
        if self.parting is not None or not self.calls:
            return
        x, y, held = _sample(seen.x), _sample(seen.y), seen.layer.values
        dtype = seen.x.dtype
        tolerance = activation_rtol(dtype)
        names = {(value.name or "").rpartition(".")[0] for value in seen.node.inputs[1:] if value is not None}

        def likeness(call: LayerCall) -> tuple[bool, ...]:
            same_input = call.shape == seen.x.shape and _gap(x, call.x) <= tolerance
            same_output = same_input and call.y is not None and _gap(y, call.y) <= tolerance
            same_values = all(same_parameter(held[role], array, dtype) for role, array in call.values.items())
            named = bool(call.name) and call.name in names
            return same_output, same_input and (named or same_values), named, same_input, same_values

        call = max(self.calls, key=likeness)  # the earliest, among equals
        if not any(alike := likeness(call)):
            return  # the module computes it in another way, such as by F.batch_norm
        cause, remedy = next(self._causes(seen, call, x, y, tolerance, dtype), ("", ""))
        message = f"This is the first BN where the model parts from the module ({call.name!r}): {cause}."
        finding = seen.layer.finding("error", "module_mismatch", message, remedy)
        if cause and not any(alike[:2]):
            self.doubts.setdefault(call, finding)
            return
        self.calls.remove(call)
        self.doubts.pop(call, None)  # that was another node's call
        if cause:
            self.parting = finding
        else:
            self.agreed.append(seen.layer)

    def findings(self, outputs: Outputs, nodes: int) -> Iterator[Finding]:
        """One error at most, which tells of the first BN that differs and of the outputs."""
        differ = not all(output.ok for output in outputs.compared)
        if parting := next(iter(self.doubts.values() if differ else ()), self.parting):
            remedy = parting.remedy if outputs.remedy == AGAIN or not differ else outputs.remedy
            yield replace(
                parting, message=f"{parting.message} {outputs.problem or ''}".strip(), remedy=remedy
            )
            return
        if outputs.problem:
            yield Finding(
                "error", "module_mismatch" if differ else "not_run", None, outputs.problem, outputs.remedy
            )
        if self.calls and len(self.agreed) == nodes:
            names = ", ".join(repr(call.name) for call in self.calls[:8]) + ", ..." * (len(self.calls) > 8)
            message = f"No node was compared with the module's {names}: the exporter probably folded them."
            yield Finding("note", "module_unmatched", None, message, "bnlab.export keeps every BN node.")
        if not outputs.problem and (filled := sum(0 not in output.shape for output in outputs.compared)):
            layers = f"at all {len(self.agreed)} BNs compared, and " * bool(self.agreed)
            yield Finding(
                "note", "module_agrees", None, f"The module agrees {layers}in {count(filled, 'output')}."
            )

    def _causes(
        self, seen: NodeRun, call: LayerCall, x: Array, y: Array, tolerance: float, dtype: DType
    ) -> Iterator[tuple[str, str]]:
        """Causes and remedies, the most telling first."""
        layer, after = seen.layer, f"after {self.agreed[-1].name!r}" if self.agreed else "before this one"
        if call.shape != seen.x.shape:
            yield f"its input has shape {seen.x.shape}, and the module's {call.shape}", AGAIN
        if (gap := _gap(x, call.x)) > tolerance:
            cause = f"its input already differs, by {gap:.2g} of the largest value, so the cause is upstream"
            yield f"{cause}, in a layer {after}", AGAIN
        tracked = "mean" in call.values
        if layer.mode == "train" and tracked and not call.training:
            yield "the node is in training mode, and the module in eval mode", "Export it in eval mode."
        if layer.mode == "inference" and call.training and tracked:
            yield "the module is in training mode, and the node in inference mode", "Call module.eval()."
        assert layer.eps is not None
        if not np.isclose(layer.eps, call.eps, rtol=PARAMETER_RTOL, atol=0):
            yield (
                f"epsilon is {layer.eps:g} in the node and {call.eps:g} in the module",
                AGAIN,
            )
        roles = [role for role in call.values if layer.mode == "inference" or role in ("scale", "bias")]
        for role in roles:
            if not same_parameter(layer.values[role], call.values[role], dtype):
                yield _mix_up(role, layer.values[role], call, dtype), AGAIN
        if call.y is not None and (gap := _gap(y, call.y)) > LAYER_OUTPUT_FACTOR * tolerance:
            if not tracked:
                cause = "only the module uses the batch's statistics (track_running_stats=False)"
                yield cause, AGAIN
            yield (
                f"inputs and parameters agree, yet the module is off from float64 by {gap:.2g} of the "
                "largest value",
                "Look for rounding at a large mean, or for a forward() that does more than normalise.",
            )


def _mix_up(role: str, held: Array, call: LayerCall, dtype: DType) -> str:
    initial = int(role in ("scale", "var"))
    if (held == initial).all():  # which other untrained parameters equal by chance
        return f"the node's {_NAMES[role]} still has its initial value, {initial}, and the module's differs"
    candidates = {f"the module's {_NAMES[other]}": array for other, array in call.values.items()}
    if role == "var":
        with np.errstate(all="ignore"):
            var, total = call.values["var"], call.values["var"] + call.eps
            candidates |= {
                "the variance with eps already added": total,
                "the standard deviation": np.sqrt(var),
                "sqrt(var + eps)": np.sqrt(total),
                "the inverse standard deviation": 1 / np.sqrt(total),
            }
    for what, array in candidates.items():
        if same_parameter(held, array, dtype):
            return f"in place of the {_NAMES[role]}, the node holds {what}"
    if held.shape != call.values[role].shape:
        return f"the {_NAMES[role]} has {held.size} values, and the module's {call.values[role].size}"
    gaps = np.abs(held - call.values[role])
    return f"the {_NAMES[role]} differs, by {gaps.max():.3g} in channel {gaps.argmax()}"


def _gap(a: Array, b: Array) -> float:
    """The largest difference as a share of the largest value; infinite if only one side is finite."""
    finite = np.isfinite(b)
    if not np.array_equal(np.isfinite(a), finite):
        return np.inf
    return float(np.abs(a[finite] - b[finite]).max(initial=0) / (np.abs(b[finite]).max(initial=0) or 1))


def _positions(size: int) -> Array:
    return np.arange(size) if size <= _SAMPLE else np.random.default_rng(0).integers(size, size=_SAMPLE)


def _sample(array: Array) -> Array:
    return array.reshape(-1)[_positions(array.size)].astype(np.float64)


def _record(module: Any, feeds: Arrays) -> tuple[list[LayerCall], Arrays]:
    calls: list[LayerCall] = []

    def host(tensor: Any) -> Array:
        return np.array(tensor.detach().double().numpy())

    def watch(name: str, norm: Any) -> None:
        channels = norm.num_features
        values = {"scale": np.ones(channels), "bias": np.zeros(channels)}
        values |= {r: host(t) for r, a in _ATTRIBUTES.items() if (t := getattr(norm, a, None)) is not None}

        def hook(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any], y: Any) -> None:
            x, *rest = [*args, *kwargs.values()]
            fused = rest or y.shape != x.shape or hasattr(norm, "act") or hasattr(norm, "activation")
            picked = [host(t.reshape(-1)[_positions(t.numel())]) for t in (x, y)]
            calls.append(
                LayerCall(
                    name,
                    tuple(x.shape),
                    picked[0],
                    None if fused else picked[1],
                    norm.training,
                    norm.eps,
                    values,
                )
            )

        norm.register_forward_hook(hook, with_kwargs=True)

    def watch_all(copy: Any) -> None:
        from bnlab.torch_modules import StockLayer

        for name, part in copy.named_modules():
            if isinstance(part, StockLayer):
                watch(name, part)

    return calls, run_copy(module, feeds, watch_all)
