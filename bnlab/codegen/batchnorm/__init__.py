"""Batch Normalization as Steps. Every input is (outer, channels, inner), dense."""

from dataclasses import replace

from bnlab.codegen.activations import Activation
from bnlab.codegen.batchnorm import cpu, cuda
from bnlab.codegen.batchnorm.job import Job, Running, Shape
from bnlab.codegen.program import Buffer, Real, Step, Target

__all__ = ["Job", "Running", "Shape", "inference", "step", "train"]


def step(target: Target, job: Job) -> Step:
    """Every strategy for `job`, best first."""
    schedule = cuda.strategies if target == "cuda" else cpu.strategies
    return Step(job.variant.title, tuple(schedule(job)))


def inference(
    target: Target,
    shape: Shape,
    x: Buffer,
    y: Buffer,
    *,
    scale: Buffer | None,
    bias: Buffer | None,
    mean: Buffer,
    var: Buffer,
    eps: float | Real,
    residual: Buffer | None = None,
    activation: Activation | None = None,
    may_be_extreme: bool = True,
) -> Step:
    """y and the residual have x's dtype; each parameter may have any."""
    buffers = {"x": x, "residual": residual, "y": y, "scale": scale, "bias": bias, "mean": mean, "var": var}
    job = Job.of("inference", shape, buffers, eps=eps, activation=activation)
    return step(target, replace(job, may_be_extreme=may_be_extreme))


def train(
    target: Target,
    shape: Shape,
    x: Buffer,
    y: Buffer | None,
    *,
    scale: Buffer | None,
    bias: Buffer | None,
    eps: float | Real,
    mean: Buffer | None = None,
    var: Buffer | None = None,
    inv_std: Buffer | None = None,
    running: Running | None = None,
    residual: Buffer | None = None,
    activation: Activation | None = None,
) -> Step:
    """Writes whichever of y, the batch's mean, biased var and inv_std, and `running` it is given."""
    buffers = {
        "x": x,
        "residual": residual,
        "y": y,
        "scale": scale,
        "bias": bias,
        "mean": mean,
        "var": var,
        "inv_std": inv_std,
    }
    return step(target, Job.of("train", shape, buffers, eps=eps, activation=activation, running=running))
