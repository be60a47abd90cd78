"""Whether an ONNX model and a PyTorch module give the same outputs."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from bnlab.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS, DType
from bnlab.errors import InputError
from bnlab.optional import require
from bnlab.runtime.arrays import from_numpy
from bnlab.verify.comparing.compare import describe, host_array
from bnlab.verify.comparing.difference import Difference, measure
from bnlab.verify.comparing.files import Arrays, Ordered, arrange
from bnlab.verify.models.activations import Activations, Unavailable
from bnlab.verify.tolerance import for_models, from_outputs

AGAIN = "Export the model again from this module."


@dataclass(frozen=True)
class Outputs:
    """`problem` is None if those compared agree. `left` names the module's outputs that the model lacks."""

    compared: list[Difference]
    problem: str | None = None
    remedy: str = AGAIN
    left: tuple[str, ...] = ()


def run_copy(module: Any, feeds: Arrays, prepare: Callable[[Any], Any], dtype: DType | None = None) -> Arrays:
    """The outputs of a copy of the module, after `prepare(copy)`. With `dtype`, it computes in that type."""
    torch = require("torch", "Comparing with a PyTorch module")
    from bnlab.torch_modules import cpu_copy, leaves, name_of

    if not isinstance(module, torch.nn.Module):
        raise InputError(f"module must be a torch.nn.Module, not {type(module).__name__}.")
    tensors = {
        name: from_numpy(np.array(x, dtype if x.dtype in FLOATS else None), "torch")
        for name, x in feeds.items()
    }
    try:
        copy = cpu_copy(module)  # a run in training mode would change the user's statistics
        if dtype is not None:
            copy.to(getattr(torch, dtype.name))
        prepare(copy)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            result = copy(**tensors) if _takes(copy, feeds) else copy(*tensors.values())
    except Exception as error:  # it is the user's code
        raise InputError(
            f"The module fails on the model's inputs {list(feeds)}: {error}. "
            "Pass the module that the model was exported from."
        ) from error
    outputs = Ordered()  # as PyTorch's exporters flatten them
    for keys, leaf in leaves(result, torch.Tensor | int | float).items():
        name = name_of(keys) or f"result{''.join(f'[{key}]' for key in keys)}"
        outputs[name] = host_array(leaf, f"The module's {name}")
    return outputs


def _takes(module: Any, names: Mapping[str, Any]) -> bool:
    """Whether forward() has a parameter for each of these names."""
    with suppress(ValueError):  # a compiled forward() has no signature
        parameters = inspect.signature(module.forward).parameters.values()
        return names.keys() <= {
            p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        }
    return False


def compare_outputs(
    model: ir.Model, activations: Activations, theirs: Arrays, module: Any, feeds: Arrays
) -> Outputs:
    """`theirs` are the module's outputs."""
    try:
        ours = _flat(model, activations.outputs())
    except Unavailable as error:
        problem = f"The outputs could not be compared, since the model does not run to its end. {error}"
        return Outputs(
            [], problem.strip(), "Audit it without the module, or compare the outputs of your engine."
        )
    if (paired := _paired(theirs, ours)) is None:
        problem = f"The outputs can't be paired: the model gives {list(ours)}, and the module {list(theirs)}."
        return Outputs([], problem, "Pass a module that returns the model's outputs, in the same order.")
    stored = {v.dtype.numpy() for v in model.graph.initializers.values() if v.dtype is not None}
    dtype = for_models.working_dtype([*stored, *(y.dtype for y in (*ours.values(), *paired.values()))])
    compared, causes = _judge(ours, paired, dtype)
    left = tuple(name for name in theirs if name not in ours) if len(theirs) > len(ours) else ()
    if not causes:
        return Outputs(compared, left=left)

    def again(prepare: Callable[[Any], Any], dtype: DType | None = None) -> Arrays | None:
        with suppress(InputError):  # it may run only as it was given
            return _paired(run_copy(module, feeds, prepare, dtype), ours)
        return None

    worst = max((d for d in compared if not d.ok), key=lambda d: d.max_error)
    amount = f", by up to {worst.max_error:.3g}" if np.isfinite(worst.max_error) else ""
    problem = f"The outputs differ from the module's{amount}: {'; '.join(causes)}."
    if any(part.training for part in module.modules()):
        if (evaluated := again(lambda copy: copy.eval())) and not _judge(ours, evaluated, dtype)[1]:
            problem += " The module is in training mode, and in eval mode they agree."
            return Outputs(compared, problem, "Call module.eval().", left)
        if evaluated:  # each run in training mode has moved its statistics since the export
            problem += " The module is in training mode, but they differ in eval mode too."
            return Outputs(compared, problem, f"Call module.eval(). {AGAIN}", left)
    elif dtype in (FLOAT16, BFLOAT16):
        narrow, wide = again(lambda _: None, dtype), again(lambda _: None, FLOAT32)
        if narrow and wide:
            compared = [d if d.ok else _by_own_rounding(d, ours, paired, narrow, wide) for d in compared]
            if all(d.ok for d in compared):
                return Outputs(compared, left=left)
    return Outputs(compared, problem, AGAIN, left)


def _flat(model: ir.Model, results: list[Any]) -> Arrays:
    arrays: Arrays = {}
    for value, result in zip(model.graph.outputs, results, strict=True):
        name = value.name or ""
        while name in arrays:  # a value that is returned twice
            name += "'"
        items = (
            {f"{name}[{i}]": y for i, y in enumerate(result)} if isinstance(result, list) else {name: result}
        )
        arrays |= {name: host_array(y, f"Output {name!r}") for name, y in items.items()}
    return arrays


def _paired(theirs: Arrays, ours: Arrays) -> Arrays | None:
    if theirs.keys() >= ours.keys():
        return {name: theirs[name] for name in ours}
    return arrange(theirs, list(ours))


def _judge(ours: Arrays, theirs: Arrays, dtype: DType) -> tuple[list[Difference], list[str]]:
    compared, causes = [], []
    for name, actual in ours.items():
        allowed, _ = from_outputs.allowed(actual, theirs[name], dtype)
        compared.append(measure(name, actual, theirs[name], allowed))
        causes += describe(replace(compared[-1], name=f"output {name!r}"), actual, theirs[name], allowed)
    return compared, causes


def _by_own_rounding(d: Difference, ours: Arrays, theirs: Arrays, narrow: Arrays, wide: Arrays) -> Difference:
    """A deep network rounds a lot in 16 bits. The module's own run in them shows how much."""
    if d.shape != d.expected_shape or ours[d.name].dtype not in FLOATS:
        return d
    allowed = for_models.half_bound(ours[d.name], narrow[d.name], wide[d.name])
    return d if allowed is None else measure(d.name, ours[d.name], theirs[d.name], allowed)
