"""From a BN function's arguments to a prepared call, which is kept for arguments like them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from bnlab.codegen.program import Program, Strategy
from bnlab.dtypes import FLOAT64, compute_type
from bnlab.errors import InputError
from bnlab.functional.programs import TASKS, program
from bnlab.functional.validate import TENSORS, channel_axis_of, check_arrays
from bnlab.optional import tracing_compiler
from bnlab.runtime import backends
from bnlab.runtime.arrays import Description, as_array, describe
from bnlab.runtime.arrays.call_cache import CallCache
from bnlab.runtime.arrays.libraries import Dims
from bnlab.runtime.arrays.prepared import prepare
from bnlab.runtime.interface import Backend

STRATEGIES = ("resident", "split")
_OPTIONAL = ("scale", "bias", "residual", "y", "running_mean", "running_var", "mean_dscale", "mean_dbias")

_prepared: CallCache[Callable[..., Any]] = CallCache()


class Options(NamedTuple):
    """All that a prepared call depends on besides its arrays."""

    task: str
    activation: str | None = None
    channel_axis: int = 1
    backend: str = "auto"
    strategy: str | None = None
    poison: bool = False


def prepared(
    arrays: tuple[Any, ...],
    task: str,
    activation: str | None = None,
    channel_axis: int = 1,
    backend: str = "auto",
    strategy: str | None = None,
    poison: bool = False,
) -> Callable[..., Any]:
    """A function of `arrays`, which are in the order of TASKS[task], then the task's scalars, then `out`."""
    key = task, activation, channel_axis, backend, strategy, poison  # an Options takes too long to build
    if compiler := tracing_compiler():
        return partial(compiler.disable(_untraced), key, len(arrays))
    if call := _prepared.find(key, arrays):
        return call
    named = _named(task, arrays)
    converted = tuple(map(named.get, TASKS[task].arrays))
    if any(new is not old for new, old in zip(converted, arrays, strict=True)):
        return lambda *args: prepared(converted, *key)(*converted, *args[len(arrays) :])
    call = _prepare(Options(*key), named, arrays)
    _prepared.add(key, arrays, call)
    return call


def _untraced(options: tuple[Any, ...], count: int, *args: Any) -> Any:
    """A call that torch.compile leaves out of its graph: it can't follow pointers into a kernel."""
    return prepared(args[:count], *options)(*args)


def _named(task: str, arrays: tuple[Any, ...]) -> dict[str, Any]:
    named = {}
    for name, value in zip(TASKS[task].arrays, arrays, strict=True):
        if value is None and name not in _OPTIONAL:
            raise InputError(f"{name} is None, but it must be an array. Only scale and bias can be left out.")
        if value is not None:
            named[name] = as_array(value, name)
            if name.startswith("running_") and named[name] is not value:
                raise InputError(f"{name} is updated in place, so it must be a NumPy, PyTorch or CuPy array.")
    return named


@dataclass(frozen=True)
class _Problem:
    backend: Backend
    program: Program
    sizes: dict[str, int]
    order: Dims


def _problem(options: Options, arrays: Mapping[str, Description]) -> _Problem:
    task, activation = options.task, options.activation
    if activation not in (None, "relu"):
        raise InputError(f"Unknown activation {activation!r}: use 'relu' or None.")
    if activation and "dy" in arrays and "y" not in arrays:
        raise InputError("The gradient of a fused ReLU needs the forward's output: pass y=.")
    x = arrays["x"]
    axis = channel_axis_of(x, options.channel_axis)
    check_arrays(arrays, axis)

    # Whatever order x's axes have in memory, it is (outer, channels, inner).
    order = x.order
    dims = [x.shape[each] for each in order]
    if axis is None or x.shape[axis] == 1:
        outer, channels, inner = 1, 1, math.prod(dims)
    else:
        at = order.index(axis)
        outer, channels, inner = math.prod(dims[:at]), dims[at], math.prod(dims[at + 1 :])
    if task == "train" and outer * inner == 1:
        raise InputError(
            f"Training needs more than one value per channel to take a variance, but x has shape {x.shape}. "
            "Use a larger batch, or batch_norm with stored statistics."
        )
    backend = backends.resolve(options.backend, x.on_device)
    dtypes = tuple((name, array.dtype) for name, array in arrays.items())
    code = program(backend.target, task, dtypes, activation is not None, inner == 1)
    return _Problem(backend, code, {"outer": outer, "channels": channels, "inner": inner}, order)


def _prepare(options: Options, named: Mapping[str, Any], arrays: tuple[Any, ...]) -> Callable[..., Any]:
    problem = _problem(options, {name: describe(array) for name, array in named.items()})
    shape, per_channel = tuple(named["x"].shape), (problem.sizes["channels"],)
    outputs = problem.program.outputs
    return prepare(
        problem.program,
        problem.backend,
        arrays,
        [shape if buffer.name in TENSORS else per_channel for buffer in outputs],
        problem.sizes,
        strategy=options.strategy,
        poison=options.poison,
        order=problem.order,
        in_place=outputs[0].name in TENSORS,
    )


def explain(pass_name: str, x: Any, *, channel_axis: int = 1, backend: str = "auto") -> Strategy:
    """The strategy that the scheduler picks for x: its `name`, `why` and `launches`. Nothing runs.

    `pass_name` is "inference", "train", "backward" or "backward_eval".
    """
    if pass_name not in ("inference", "train", "backward", "backward_eval"):
        raise InputError(
            f"Unknown pass {pass_name!r}: use 'inference', 'train', 'backward' or 'backward_eval'."
        )
    tensor = describe(as_array(x, "x"))
    axis = channel_axis_of(tensor, channel_axis)
    dtype = compute_type(tensor.dtype) if pass_name == "inference" else FLOAT64
    vector = Description(tensor.kind, (1 if axis is None else tensor.shape[axis],), dtype, (dtype.itemsize,))
    arrays = {
        name: tensor if name in TENSORS else vector
        for name in TASKS[pass_name].arrays
        if name not in _OPTIONAL
    }
    problem = _problem(Options(pass_name, channel_axis=channel_axis, backend=backend), arrays)
    facts = problem.backend.facts(problem.backend.workplace(tensor.kind))
    return problem.program.steps[0].choose(problem.sizes | facts)
