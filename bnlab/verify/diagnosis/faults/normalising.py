"""Known mistakes in applying the statistics. Likelier ones come first."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bnlab.dtypes import BFLOAT16, FLOAT16, FLOAT32
from bnlab.verify.diagnosis.faults.builders import fault, one, rounded, swap, zero
from bnlab.verify.diagnosis.formula import Change, Fault


def forward() -> Iterator[Fault]:
    yield fault("eps is missing: it is never added to the variance", "eps", zero)
    yield fault("eps is outside the square root", "std", lambda v, f: np.sqrt(f["var"]) + f["eps"])
    yield fault("eps is added twice", "eps", lambda v, f: 2 * v)
    yield fault("eps is added twice, inside and outside the square root", "std", lambda v, f: v + f["eps"])
    yield fault("eps is subtracted from the variance, not added", "eps", lambda v, f: -v)
    yield fault(
        "eps is a floor, max(var, eps), where it should be added",
        "var + eps",
        lambda v, f: np.maximum(f["var"], f["eps"]),
    )
    yield fault(
        "eps is a floor on the standard deviation, not added to the variance",
        "std",
        lambda v, f: np.maximum(np.sqrt(f["var"]), f["eps"]),
    )
    yield fault("the square root is missing: x is divided by var + eps", "std", lambda v, f: f["var + eps"])
    yield fault(
        "x is multiplied by the standard deviation (sqrt for rsqrt), not divided",
        "inv_std",
        lambda v, f: 1 / v,
    )
    yield fault("the mean is not subtracted", "centred", lambda v, f: f["x"])
    yield fault(
        "the mean has the wrong sign: it is added, not subtracted", "centred", lambda v, f: f["x"] + f["mean"]
    )
    yield fault(
        "the mean is subtracted after scaling, not before",
        "scaled",
        lambda v, f: f["x"] * f["inv_std"] * f["scale"] - f["mean"],
    )
    yield fault(
        "the folded bias lacks the scale: bias - mean / std",
        "y",
        lambda v, f: v + f["mean"] * f["inv_std"] * (f["scale"] - 1),
    )
    yield fault(
        "the folded bias lacks 1 / std: bias - mean * scale",
        "y",
        lambda v, f: v + f["mean"] * f["scale"] * (f["inv_std"] - 1),
    )
    yield fault("the variance is ignored: x is not divided by the standard deviation", "inv_std", one)
    yield fault("bias is ignored (never added)", "bias", zero)
    yield fault("scale is ignored", "scale", one)
    yield Fault("scale and bias are ignored", {"scale": one, "bias": zero})
    yield fault("bias is added before the scale is applied", "bias", lambda v, f: v * f["scale"])
    yield swap("scale", "bias")
    yield fault("the sign of a negative scale is lost: |scale| is used", "scale", lambda v, f: np.abs(v))
    yield fault("a scale of zero is replaced by 1", "scale", lambda v, f: np.where(v == 0, 1, v))
    yield fault("a ReLU is applied: negative outputs become zero", "y", lambda v, f: np.maximum(v, 0))
    yield fault("y is left at zero where x is zero", "y", lambda v, f: v * (f["x"] != 0))
    yield fault("y is a copy of x: nothing is normalised", "y", lambda v, f: f["x"])
    for dtype in (FLOAT16, BFLOAT16, FLOAT32):
        yield fault(
            f"the statistics (mean and var) are cast to {dtype}, losing precision",
            "mean, var",
            rounded(dtype),
        )


def inference() -> Iterator[Fault]:
    yield Fault(
        "the batch's own statistics are used (training mode), not the mean and var given",
        {"mean": lambda v, f: f.batch_mean(f["x"]), "var": lambda v, f: f.batch_var(f["x"])},
    )
    yield fault("the batch's own mean is used, not the mean given", "mean", lambda v, f: f.batch_mean(f["x"]))
    yield fault(
        "the batch's own variance is used, not the var given", "var", lambda v, f: f.batch_var(f["x"])
    )
    yield Fault(
        "the batch's own statistics are blended into those given, by momentum 0.9, as if in training mode",
        {
            "mean": lambda v, f: 0.9 * v + 0.1 * f.batch_mean(f["x"]),
            "var": lambda v, f: 0.9 * v + 0.1 * f.batch_var(f["x"]),
        },
    )
    yield swap("mean", "var")
    yield fault("var is taken for a standard deviation (no square root)", "std", lambda v, f: f["var"])
    yield fault("var is taken for a standard deviation, and squared", "var", lambda v, f: v * v)
    yield fault("var is taken for an inverse standard deviation", "inv_std", lambda v, f: f["var"])
    yield fault(
        "the given variance is rescaled by n / (n - 1), as if unbiased",
        "var",
        lambda v, f: v * f.n / (f.n - 1),
    )
    yield fault("eps of 0 is replaced by the default, 1e-5", "eps", lambda v, f: v or 1e-5)
    for dtype in (FLOAT16, BFLOAT16):
        yield fault(
            f"the parameters and statistics are cast to {dtype}", "scale, bias, mean, var", rounded(dtype)
        )


def activations() -> Iterator[Fault]:
    curves: dict[str, Any] = {
        "ReLU6 (a clip to 0..6)": lambda v: np.clip(v, 0, 6),
        "SiLU": lambda v: v / (1 + np.exp(-v)),
        "GELU": lambda v: v / 2 * (1 + np.tanh(0.7978845608 * (v + 0.044715 * v**3))),
        "hard-swish": lambda v: v * np.clip(v + 3, 0, 6) / 6,
        "ELU": lambda v: np.where(v > 0, v, np.expm1(v)),
        "sigmoid": lambda v: 1 / (1 + np.exp(-v)),
        "tanh": np.tanh,
    }
    for name, curve in curves.items():
        yield fault(f"an activation is applied to y: {name}", "y", lambda v, f, curve=curve: curve(v))
    yield fault("scale and bias are applied twice", "y", lambda v, f: v * f["scale"] + f["bias"])
    yield fault(
        "the whole normalisation is applied twice",
        "y",
        lambda v, f: (v - f["mean"]) * f["inv_std"] * f["scale"] + f["bias"],
    )


def fused(steps: list[str]) -> Iterator[Fault]:
    """Mistakes in the steps that follow y."""

    def without(step: str) -> Change:
        return lambda v, f: [other for other in v if other != step]

    if "relu" in steps:
        yield fault("the ReLU is missing", "fused", without("relu"))
        early = {"scaled": lambda v, f: np.maximum(v, 0), "fused": without("relu")}
        yield Fault("the ReLU comes before the bias is added", early)
    if "residual" in steps:
        yield fault("the residual is ignored (never added)", "fused", without("residual"))
        yield fault("the residual is subtracted", "residual", lambda v, f: -v)
    if len(steps) == 2:
        order = "before" if steps[1] == "relu" else "after"
        text = (
            f"the ReLU comes {order} the residual is added (if that is meant, pass fused={(*steps[::-1],)})"
        )
        yield fault(text, "fused", lambda v, f: v[::-1])
