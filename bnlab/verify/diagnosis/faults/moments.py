"""Known mistakes in computing and tracking the statistics. Likelier ones come first."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bnlab.dtypes import BFLOAT16, FLOAT16
from bnlab.verify.comparing.difference import by_channel
from bnlab.verify.diagnosis.faults.builders import fault, one, rounded, swap, zero
from bnlab.verify.diagnosis.formula import Fault, Formula

# Each of these turns one convention for the running statistics into another.
UNBIASED = "the variance divides by n - 1 (unbiased), not n"
BIASED = "the variance divides by n (biased), not n - 1"
REVERSED = "momentum is reversed: 1 - momentum is used"


def wrong_axes() -> Iterator[Fault]:
    def over(text: str, keep: Any) -> Fault:
        return fault(
            f"the sums run over the wrong axes: {text}",
            "axes",
            lambda v, f: tuple(filter(keep, range(len(f.shape)))),
        )

    yield over("each sample has its own statistics, as in instance norm", lambda axis: axis > 1)
    yield over("the batch axis only, so each spatial position has its own statistics", lambda axis: axis == 0)
    yield over("channels too, within each sample, as in layer norm", lambda axis: axis > 0)
    yield over("the whole tensor, so all channels share their statistics", lambda axis: True)
    yield over("the channel axis only", lambda axis: axis == 1)
    yield fault(
        "the sums run over the wrong axes: the last is left out, as if it held the channels",
        "axes",
        lambda v, f: tuple(range(len(f.shape) - 1)),
    )
    yield fault(
        "the sums run over the wrong axes: the last spatial axis is left out",
        "axes",
        lambda v, f: v[:-1] or v,
    )
    yield fault(
        "the sums run over the wrong axes: those after the fourth are left out", "axes", lambda v, f: v[:3]
    )
    yield fault("the count is the batch size N, not N*H*W", "count", lambda v, f: f.N)
    yield fault("the count is H*W, not N*H*W", "count", lambda v, f: f.inner)
    yield fault("the count is the size of the whole tensor, not N*H*W", "count", lambda v, f: v * f.C)


def statistics() -> Iterator[Fault]:
    yield fault(UNBIASED, "var count", lambda v, f: f["count"] - 1)
    yield fault(BIASED, "var count", lambda v, f: f.n)
    yield fault("the variance divides by n + 1", "var count", lambda v, f: f.n + 1)
    yield fault(
        "the variance is corrected by N / (N - 1), with the batch size for the count N*H*W",
        "var count",
        lambda v, f: np.float64(f.n - f.inner),
    )
    yield fault("the variance is a sum that is never divided by the count", "var count", one)
    yield fault("the variance is E[x^2]: it is not centred on the mean", "var centre", zero)
    yield fault(
        "the variance is centred on each sample's own mean, so the spread between samples is lost",
        "var centre",
        lambda v, f: f["x"].mean(f["axes"][1:], keepdims=True),
    )
    yield fault("the variance is the mean absolute deviation", "squares", lambda v, f: np.sqrt(v))
    yield fault("the standard deviation is used for the variance", "var", lambda v, f: np.sqrt(v))
    yield fault("the mean divides by n - 1, not n", "mean count", lambda v, f: v - 1)
    yield fault("the mean and the variance both divide by n - 1", "count", lambda v, f: v - 1)
    yield fault(
        "the median is used for the mean", "mean", lambda v, f: np.median(f["x"], f["axes"], keepdims=True)
    )
    yield fault(
        "the variance is E[x^2] - E[x]: the mean is not squared",
        "var",
        lambda v, f: v + f["mean"] ** 2 - f["mean"],
    )
    for new in (False, True):
        yield fault(
            f"Welford's update squares the distance to the {'new' if new else 'old'} mean: the "
            "variance needs (x - old) * (x - new)",
            "squares",
            lambda v, f, new=new: _welford(f, new),
        )
    yield from wrong_axes()


def train() -> Iterator[Fault]:
    for dtype in (FLOAT16, BFLOAT16):  # after both are computed, where the forward list casts each at once
        yield fault(
            f"the statistics (mean and var) are cast to {dtype}, losing precision",
            "final mean, final var",
            rounded(dtype),
        )
    yield Fault(
        "mean 0 and variance 1 are used (inference mode), not the batch's statistics",
        {"mean": zero, "var": one},
    )
    yield fault(
        "the returned variance divides by n - 1 (unbiased), not n",
        "returned var",
        lambda v, f: v * f.n / (f.n - 1),
    )
    yield fault("the returned variance includes eps", "returned var", lambda v, f: v + f["eps"])
    yield fault(
        "the returned inv_std is an inverse variance, with no square root",
        "returned inv_std",
        lambda v, f: v * v,
    )
    yield fault(
        "the returned inv_std is the standard deviation, not its inverse",
        "returned inv_std",
        lambda v, f: 1 / v,
    )
    yield fault("the returned inv_std lacks eps", "returned inv_std", lambda v, f: f["var"] ** -0.5)
    yield Fault(
        "var and inv_std are returned in each other's place",
        {"returned var": lambda v, f: f["inv_std"], "returned inv_std": lambda v, f: f["var"]},
    )
    yield Fault(
        "mean and var are returned in each other's place",
        {"returned var": lambda v, f: f["mean"], "returned mean": lambda v, f: f["var"]},
    )


def running() -> Iterator[Fault]:
    for name in ("mean", "var"):
        yield fault(f"running_{name} is never updated", f"{name} weight", zero)
        yield fault(
            f"momentum is reversed (1 - momentum) for running_{name} only",
            f"{name} weight",
            lambda v, f: 1 - v,
        )
        yield fault(f"running_{name} is replaced by the batch's: momentum is ignored", f"{name} weight", one)
    both = "mean weight, var weight"
    yield fault("the running statistics are never updated", both, zero)
    yield fault("the running statistics are replaced by the batch's: momentum is ignored", both, one)
    yield fault(REVERSED, both, lambda v, f: 1 - v)
    yield fault("the update is applied twice", both, lambda v, f: 1 - (1 - v) ** 2)
    yield fault(
        "the old value is not decayed: momentum scales only the batch's statistics",
        "mean kept, var kept",
        one,
    )
    yield fault("the old running statistics are dropped", "mean kept, var kept", zero)
    yield fault("the running variance includes eps (1e-5)", "var", lambda v, f: v + 1e-5)
    yield fault(
        "the running variance is fed inv_std, not the variance", "var", lambda v, f: (v + 1e-5) ** -0.5
    )
    yield fault(
        "the variance is centred on the old running mean, not the batch's",
        "var centre",
        lambda v, f: f["running_mean"],
    )
    yield fault(
        "the variance is centred on the updated running mean, not the batch's",
        "var centre",
        lambda v, f: f["running_mean"] + f["weight"] * (v - f["running_mean"]),
    )
    yield Fault(
        "standard deviations are averaged, not variances",
        {
            "var": lambda v, f: np.sqrt(v),
            "running_var": lambda v, f: np.sqrt(v),
            "new_var": lambda v, f: v * v,
        },
    )
    yield swap("running_mean", "running_var")


def _welford(f: Formula, new: bool) -> Any:
    rows = by_channel(f["x"])
    means = np.cumsum(rows, axis=1) / np.arange(1, f.n + 1)
    means = means if new else np.concatenate([rows[:, :1], means[:, :-1]], axis=1)
    return np.square(rows - means).reshape(f.C, f.N, *f.shape[2:]).swapaxes(0, 1)
