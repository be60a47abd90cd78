"""Known mistakes in the backward pass. Likelier ones come first."""

from collections.abc import Iterator

import numpy as np

from bnlab.dtypes import BFLOAT16, FLOAT16, FLOAT32
from bnlab.verify.diagnosis.faults.builders import fault, one, rounded, swap, zero
from bnlab.verify.diagnosis.faults.moments import wrong_axes
from bnlab.verify.diagnosis.formula import Fault


def backward() -> Iterator[Fault]:
    yield fault(
        "the eval-mode gradient is used in training: dx lacks the mean and variance terms",
        "training",
        lambda v, f: False,
    )
    yield fault("dx lacks the mean term, mean(dy)", "mean term", zero)
    yield fault("dx lacks the variance term, x_hat * mean(dy * x_hat)", "variance term", zero)
    yield fault("the terms of dx divide by n - 1, not n", "count", lambda v, f: v - 1)
    yield fault("the terms of dx are sums, never divided by the count n", "count", one)
    yield fault(
        "the variance term of dx divides by n - 1, not n", "variance term", lambda v, f: v * f.n / (f.n - 1)
    )
    yield fault(
        "the mean and variance terms of dx have the wrong sign", "mean term, variance term", lambda v, f: -v
    )
    yield fault(
        "the mean and variance terms of dx are not multiplied by scale",
        "mean term, variance term",
        lambda v, f: v / f["scale"],
    )
    yield from wrong_axes()


def backward_eval() -> Iterator[Fault]:
    yield fault(
        "the training gradient is used in eval mode, where the statistics are constants",
        "training",
        lambda v, f: True,
    )
    batch = {
        "mean": lambda v, f: f.batch_mean(f["x"]),
        "inv_std": lambda v, f: (f.batch_var(f["x"]) + 1e-5) ** -0.5,
    }
    yield Fault("the batch's own statistics are used in eval mode, not the ones given", batch)
    yield Fault(
        "the training gradient, with the batch's own statistics, is used in eval mode",
        {**batch, "training": lambda v, f: True},
    )


def gradients() -> Iterator[Fault]:
    yield fault(
        "inv_std is taken for an inverse variance, and its square root used",
        "inv_std",
        lambda v, f: np.sqrt(v),
    )
    yield fault(
        "inv_std is taken for the variance: 1 / sqrt(inv_std + eps) is used",
        "inv_std",
        lambda v, f: (v + 1e-5) ** -0.5,
    )
    yield fault(
        "inv_std is taken for the variance: 1 / sqrt(inv_std) is used", "inv_std", lambda v, f: v**-0.5
    )
    yield fault("inv_std is taken for the standard deviation, and divided by", "inv_std", lambda v, f: 1 / v)
    yield fault(
        "inv_std is squared: the inverse variance is used for the inverse standard deviation",
        "inv_std",
        lambda v, f: v * v,
    )
    yield fault(
        "eps is added twice: inv_std already holds it", "inv_std", lambda v, f: (v**-2 + 1e-5) ** -0.5
    )
    yield fault(
        "inv_std is recomputed from x with eps 1e-5, not taken as given",
        "inv_std",
        lambda v, f: (f.batch_var(f["x"]) + 1e-5) ** -0.5,
    )
    yield fault("dx is not multiplied by scale", "scale", one)
    yield fault("dx is not multiplied by inv_std", "factor", lambda v, f: f["scale"])
    yield fault("the sign of a negative scale is lost: |scale| is used", "scale", lambda v, f: np.abs(v))
    yield Fault(
        "dscale and dbias are swapped",
        {"dscale": lambda v, f: f["sum(dy)"], "dbias": lambda v, f: f["sum(dy * x_hat)"]},
    )
    yield fault("dscale and dbias are means over the batch, not sums", "dscale, dbias", lambda v, f: v / f.n)
    yield fault("dscale and dbias are divided by the batch size N", "dscale, dbias", lambda v, f: v / f.N)
    yield fault("dscale and dbias are multiplied by scale", "dscale, dbias", lambda v, f: v * f["scale"])
    yield fault(
        "dscale sums dy * x, with x not normalised to x_hat",
        "dscale",
        lambda v, f: f.batch_mean(f["dy"] * f["x"]) * f.n,
    )
    yield fault("dscale lacks inv_std: it sums dy * (x - mean)", "dscale", lambda v, f: v / f["inv_std"])
    yield fault(
        "dscale lacks the mean: it sums dy * x * inv_std",
        "dscale",
        lambda v, f: v + f["sum(dy)"] * f["mean"] * f["inv_std"],
    )
    yield fault("the mean is not subtracted in x_hat", "centred", lambda v, f: f["x"])
    yield fault("x is used for x_hat, without being normalised", "x_hat", lambda v, f: f["x"])
    yield fault(
        "dscale is NaN for a zero scale: x_hat is recovered from y by dividing by scale",
        "dscale",
        lambda v, f: v * f["scale"] / f["scale"],
    )
    yield fault(
        "a zero scale gives NaN: x_hat is recovered from y by dividing by scale",
        "x_hat",
        lambda v, f: v * f["scale"] / f["scale"],
    )
    yield fault("dy is masked as if a ReLU followed (x_hat > 0)", "dy", lambda v, f: v * (f["x"] > f["mean"]))
    yield fault("dscale sums dy * x_hat * scale: y is used for x_hat", "dscale", lambda v, f: v * f["scale"])
    for which, part in (("last", np.s_[-1:]), ("first", np.s_[:1])):
        sums = {
            "dscale": lambda v, f, part=part: f.batch_mean((f["dy"] * f["x_hat"])[part]) * f.inner,
            "dbias": lambda v, f, part=part: f.batch_mean(f["dy"][part]) * f.inner,
        }
        for names in (["dscale", "dbias"], ["dscale"], ["dbias"]):
            text = f"the sum for {' and '.join(names)} holds only the {which} sample: it is overwritten"
            yield Fault(text, {name: sums[name] for name in names})
    yield swap("dy", "x")
    for dtype in (FLOAT16, BFLOAT16, FLOAT32):
        yield fault(
            f"the statistics (mean and inv_std) are cast to {dtype}, losing precision",
            "mean, inv_std",
            rounded(dtype),
        )
