"""The Program behind each BN function. Sizes are symbols, so one Program serves every shape."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from bnlab.codegen import batchnorm
from bnlab.codegen.activations import RELU
from bnlab.codegen.batchnorm.job import Job, Pass, Running, Shape
from bnlab.codegen.expr import symbol
from bnlab.codegen.program import Buffer, Program, Real, Target
from bnlab.dtypes import FLOAT64, DType, compute_type
from bnlab.functional.validate import TENSORS


class Task(NamedTuple):
    """One job of the functions: the pass that does it, and the arrays that its call takes, in order."""

    pass_name: Pass
    arrays: tuple[str, ...]

    def reorder(self, *names: str) -> Callable[[tuple[Any, ...]], Any]:
        """A function that puts arrays with these names into the task's order."""
        return itemgetter(*map(names.index, self.arrays))


_GRADIENT = ("x", "dy", "y", "scale", "mean", "inv_std", "mean_dscale", "mean_dbias")
TASKS = {
    "inference": Task("inference", ("x", "scale", "bias", "mean", "var", "residual")),
    "train": Task("train", ("x", "scale", "bias", "residual", "running_mean", "running_var")),
    "moments": Task("train", ("x",)),
    "backward": Task("backward", _GRADIENT),
    "backward+residual": Task("backward", _GRADIENT),
    "backward_eval": Task("backward_eval", _GRADIENT),
    "backward_eval+residual": Task("backward_eval", _GRADIENT),
    "gradient_sums": Task("backward", ("x", "dy", "y", "mean", "inv_std")),
}
# (training, residual_grad): task
BACKWARD = {
    (True, False): "backward",
    (True, True): "backward+residual",
    (False, False): "backward_eval",
    (False, True): "backward_eval+residual",
}
SIZES = OUTER, CHANNELS, INNER = symbol("outer"), symbol("channels"), symbol("inner")
EPS, WEIGHT, CORRECTION = Real("eps"), Real("weight"), Real("correction")


def _results(task: str, given: Mapping[str, DType]) -> dict[str, DType]:
    x = given["x"]
    if task == "inference":
        return {"y": x}
    if task == "train":
        return {"y": x, "mean": FLOAT64, "var": FLOAT64, "inv_std": FLOAT64}
    if task == "moments":
        return {"mean": FLOAT64, "var": FLOAT64}
    if task == "gradient_sums":
        return {"dscale": FLOAT64, "dbias": FLOAT64}
    sums = () if "mean_dscale" in given else ("dscale", "dbias")
    residual = {"dresidual": x} if task.endswith("+residual") else {}
    return {"dx": x, **dict.fromkeys(sums, given.get("scale", compute_type(x))), **residual}


@lru_cache(maxsize=512)
def program(
    target: Target, task: str, dtypes: tuple[tuple[str, DType], ...], relu: bool, flat: bool
) -> Program:
    """`dtypes` names the arguments that are given. `flat` says that inner is 1."""
    shape = Shape(OUTER, CHANNELS, 1 if flat else INNER)
    total = OUTER * CHANNELS * shape.inner

    def buffer(name: str, dtype: DType, role: Literal["input", "updated", "output"]) -> Buffer:
        return Buffer(name, dtype, total if name in TENSORS else CHANNELS, role, packed=name in TENSORS)

    inputs = {
        name: buffer(name, t, "updated" if name.startswith("running_") else "input") for name, t in dtypes
    }
    outputs = {name: buffer(name, t, "output") for name, t in _results(task, dict(dtypes)).items()}
    reals: tuple[Real, ...] = (EPS,) if task in ("inference", "train") else ()
    running = None
    if "running_mean" in inputs:
        mean, var = inputs["running_mean"], inputs["running_var"]
        running, reals = Running(mean, var, mean, var, WEIGHT, CORRECTION), (EPS, WEIGHT, CORRECTION)
    activation = RELU if relu else None
    job = Job.of(
        TASKS[task].pass_name,
        shape,
        inputs | outputs,
        eps=EPS if reals else None,
        activation=activation,
        running=running,
    )
    steps = (batchnorm.step(target, job),)
    return Program(target, tuple(inputs.values()), tuple(outputs.values()), steps, SIZES, reals)
