"""The wrong formulas that people write, each with the words that name it. Likelier ones come first."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from bnlab.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from bnlab.verify.formula import Change, Fault, Formula

WIDTHS = (4, 2, 8, 16, 32, 64, 128, 256, 512, 1024)
LIMITS = (*WIDTHS[4:], 2048, 4096, 32768, 65535, 65536, 131070, 880801)


def fault(text: str, taps: str, change: Change) -> Fault:
    """The same change at each of the comma-separated taps."""
    return Fault(text, dict.fromkeys(taps.split(", "), change))


def rounded(dtype: DType) -> Change:
    return lambda v, f: np.asarray(v).astype(dtype).astype(np.float64)


def _swap(a: str, b: str) -> Fault:
    return Fault(f"{a} and {b} are swapped", {a: lambda v, f: f.given[b], b: lambda v, f: f.given[a]})


def _zero(v: Any, f: Formula) -> Any:
    return v * 0


def _one(v: Any, f: Formula) -> Any:
    return v * 0 + 1


@cache
def named(mode: str) -> tuple[Fault, ...]:
    """Mistakes in the mathematics."""
    parts = {
        "inference": (_forward, _inference, _indexing),
        "train": (_statistics, _forward, _train, _indexing),
        "running": (_statistics, _running),
        "backward": (_backward, _gradients, _indexing),
        "backward_eval": (_backward_eval, _gradients, _indexing),
    }
    return tuple(found for part in parts[mode] for found in part())


def _forward() -> Iterator[Fault]:
    yield fault("eps is missing: it is never added to the variance", "eps", _zero)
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
    yield fault("the variance is ignored: x is not divided by the standard deviation", "inv_std", _one)
    yield fault("bias is ignored (never added)", "bias", _zero)
    yield fault("scale is ignored", "scale", _one)
    yield Fault("scale and bias are ignored", {"scale": _one, "bias": _zero})
    yield fault("bias is added before the scale is applied", "bias", lambda v, f: v * f["scale"])
    yield _swap("scale", "bias")
    yield fault("the sign of a negative scale is lost: |scale| is used", "scale", lambda v, f: np.abs(v))
    yield fault("a scale of zero is replaced by 1", "scale", lambda v, f: np.where(v == 0, 1, v))
    yield fault("a ReLU is applied: negative outputs become zero", "y", lambda v, f: np.maximum(v, 0))
    yield fault("y is a copy of x: nothing is normalised", "y", lambda v, f: f["x"])
    for dtype in (FLOAT16, BFLOAT16, FLOAT32):
        yield fault(
            f"the statistics (mean and var) are cast to {dtype}, losing precision",
            "mean, var",
            rounded(dtype),
        )


def _inference() -> Iterator[Fault]:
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
    yield _swap("mean", "var")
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


def _axes() -> Iterator[Fault]:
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


def _statistics() -> Iterator[Fault]:
    yield fault(
        "the variance divides by n - 1 (unbiased), not n", "var count", lambda v, f: np.float64(f.n - 1)
    )
    yield fault("the variance divides by n (biased), not n - 1", "var count", lambda v, f: f.n)
    yield fault("the variance divides by n + 1", "var count", lambda v, f: f.n + 1)
    yield fault(
        "the variance is corrected by N / (N - 1), with the batch size for the count N*H*W",
        "var count",
        lambda v, f: np.float64(f.n - f.inner),
    )
    yield fault("the variance is a sum that is never divided by the count", "var count", _one)
    yield fault("the variance is E[x^2]: it is not centred on the mean", "var centre", _zero)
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
    yield from _axes()


def _train() -> Iterator[Fault]:
    yield Fault(
        "mean 0 and variance 1 are used (inference mode), not the batch's statistics",
        {"mean": _zero, "var": _one},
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


def _running() -> Iterator[Fault]:
    for name in ("mean", "var"):
        yield fault(f"running_{name} is never updated", f"{name} weight", _zero)
        yield fault(
            f"momentum is reversed (1 - momentum) for running_{name} only",
            f"{name} weight",
            lambda v, f: 1 - v,
        )
        yield fault(f"running_{name} is replaced by the batch's: momentum is ignored", f"{name} weight", _one)
    both = "mean weight, var weight"
    yield fault("the running statistics are never updated", both, _zero)
    yield fault("the running statistics are replaced by the batch's: momentum is ignored", both, _one)
    yield fault("momentum is reversed: 1 - momentum is used", both, lambda v, f: 1 - v)
    yield fault("the update is applied twice", both, lambda v, f: 1 - (1 - v) ** 2)
    yield fault(
        "the old value is not decayed: momentum scales only the batch's statistics",
        "mean kept, var kept",
        _one,
    )
    yield fault("the old running statistics are dropped", "mean kept, var kept", _zero)
    yield fault("the running variance includes eps (1e-5)", "var", lambda v, f: v + 1e-5)
    yield fault(
        "the running variance is fed inv_std, not the variance", "var", lambda v, f: (v + 1e-5) ** -0.5
    )
    yield fault(
        "the variance is centred on the old running mean, not the batch's",
        "var centre",
        lambda v, f: f["running_mean"],
    )
    yield _swap("running_mean", "running_var")


def _backward() -> Iterator[Fault]:
    yield fault(
        "the eval-mode gradient is used in training: dx lacks the mean and variance terms",
        "training",
        lambda v, f: False,
    )
    yield fault("dx lacks the mean term, mean(dy)", "mean term", _zero)
    yield fault("dx lacks the variance term, x_hat * mean(dy * x_hat)", "variance term", _zero)
    yield fault("the terms of dx divide by n - 1, not n", "count", lambda v, f: v - 1)
    yield fault("the terms of dx are sums, never divided by the count n", "count", _one)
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
    yield from _axes()


def _backward_eval() -> Iterator[Fault]:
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


def _gradients() -> Iterator[Fault]:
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
    yield fault("dx is not multiplied by scale", "scale", _one)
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
    yield _swap("dy", "x")
    for dtype in (FLOAT16, BFLOAT16, FLOAT32):
        yield fault(
            f"the statistics (mean and inv_std) are cast to {dtype}, losing precision",
            "mean, inv_std",
            rounded(dtype),
        )


def _as_last(v: Any, f: Formula) -> Any:
    return np.moveaxis(v.reshape(f.N, *f.shape[2:], f.C), -1, 1)


def _in_last_order(v: Any, f: Formula) -> Any:
    return np.moveaxis(np.broadcast_to(v, f.shape), 1, -1).reshape(f.shape)


def _indexing() -> Iterator[Fault]:
    def index(text: str, channel: Any) -> Fault:
        return fault(
            f"the channel index is wrong: {text}", "channel", lambda v, f: channel(f.flat(), f) % f.C
        )

    yield Fault(
        "the layout is misread: channels-first data (NCHW) is indexed as channels-last (NHWC), channel = i % C",
        {"x": _as_last, "dy": _as_last, "y": _in_last_order, "dx": _in_last_order},
    )
    yield Fault(
        "the layout is misread: channels-last memory (NHWC) is indexed as channels-first (NCHW), ignoring the strides",
        {"x": _in_last_order, "dy": _in_last_order, "y": _as_last, "dx": _as_last},
    )
    yield fault("dy is read in channels-last order, but x is not: their layouts differ", "dy", _in_last_order)
    yield fault("dy is read as if it had x's channels-last layout", "dy", _as_last)
    yield fault("the output is written in channels-last order (NHWC layout)", "y, dx", _in_last_order)
    yield index("it is i % C, as in a channels-last (NHWC) layout", lambda i, f: i)
    yield index("every channel uses the parameters of channel 0", lambda i, f: i * 0)
    yield index(
        "it is off by one, so each channel uses the next one's parameters", lambda i, f: i // f.inner + 1
    )
    yield index(
        "it is off by one, so each channel uses the previous one's parameters", lambda i, f: i // f.inner - 1
    )
    yield index("the channels' parameters are in reverse order", lambda i, f: -1 - i // f.inner)
    yield index("the sample's index n is used for it", lambda i, f: i // (f.inner * f.C))
    yield index("it is taken from the last axis", lambda i, f: i % f.shape[-1])
    yield index("it is (i / W) % C, where the stride should be H*W", lambda i, f: i // f.shape[-1])
    yield index("it is (i / H) % C, where the stride should be H*W", lambda i, f: i // f.shape[2])
    yield index("the plane is taken to be square, H*H for H*W", lambda i, f: i // f.shape[2] ** 2)
    yield index("the plane is taken to be square, W*W for H*W", lambda i, f: i // f.shape[-1] ** 2)
    yield index("the stride counts only two spatial axes", lambda i, f: i // (f.shape[2] * f.shape[3]))
    yield index("it is i / (N*H*W), as if channels came before samples (CNHW)", lambda i, f: i // f.n)
    yield index(
        "it lacks % C, so samples after the first use the last channel",
        lambda i, f: np.minimum(i // f.inner, f.C - 1),
    )
    for k in (4, 2, 8):
        yield index(
            f"a vector of {k} elements shares one channel, though it straddles two when H*W % {k} is not 0",
            lambda i, f, k=k: i // k * k // f.inner,
        )


@cache
def sized(mode: str) -> tuple[Fault, ...]:
    """Mistakes in loops and indices, which show only at some sizes."""
    found = []
    for k in (*WIDTHS, 2048, 4096, 65536):
        found.append(
            fault(
                f"the channel index wraps at {k}: channel c uses the parameters of c % {k}",
                "channel",
                lambda v, f, k=k: f.flat() // f.inner % f.C % k,
            )
        )
    return tuple(found) if mode == "inference" else (*_short_sums(), *found)


def _short_sums() -> Iterator[Fault]:
    def only(text: str, keep: Any) -> Iterator[Fault]:
        def weights(v: Any, f: Formula) -> Any:
            return keep(f.position(), f)

        yield fault(f"the sums {text}", "weights", weights)
        yield Fault(f"the statistics {text}", {"weights": weights, "count": lambda v, f: weights(v, f).sum()})
        yield fault(f"the sums of squares or products {text}", "var weights", weights)

    yield from only("skip the last value of each channel", lambda p, f: p < f.n - 1)
    yield from only("skip the first value of each channel", lambda p, f: p > 0)
    yield from only("cover only the first sample", lambda p, f: p < f.inner)
    yield from only("cover only the last sample", lambda p, f: p >= f.n - f.inner)
    yield from only("skip the last sample", lambda p, f: p < f.n - f.inner)
    yield from only("skip the last value of each plane", lambda p, f: p % f.inner < f.inner - 1)
    yield from only("cover only every second value", lambda p, f: p % 2 == 0)
    yield from only(
        "drop the tail when the count is not a power of two", lambda p, f: p < 1 << f.n.bit_length() - 1
    )
    for k in reversed(LIMITS):
        yield from only(f"cover only the first {k} values of each channel", lambda p, f, k=k: p < k)
        yield from only(f"cover only the first {k} samples", lambda p, f, k=k: p < k * f.inner)
        yield from only(f"cover only the first {k} values of each plane", lambda p, f, k=k: p % f.inner < k)
    for k in WIDTHS:
        yield from only(
            f"drop the tail: the last (N*H*W) % {k} values of each channel",
            lambda p, f, k=k: p < f.n - f.n % k,
        )
        yield from only(
            f"drop the tail: the last (H*W) % {k} values of each plane",
            lambda p, f, k=k: p % f.inner < f.inner - f.inner % k,
        )
        yield from only(
            f"drop the tail: the last N % {k} samples", lambda p, f, k=k: p < (f.N - f.N % k) * f.inner
        )
        yield fault(
            f"the count is rounded up to a multiple of {k}: padding is counted",
            "count",
            lambda v, f, k=k: -(-v // k) * k,
        )
        yield fault(
            f"chunks of {k} values are averaged with equal weight, though the last is shorter",
            "weights",
            lambda v, f, k=k: f.n / -(-f.n // k) / np.minimum(k, f.n - f.position() // k * k),
        )
    for k in (32, 64, 128, 256, 512, 1024):
        yield from only(
            f"keep only the first warp's share of a block of {k} threads", lambda p, f, k=k: p % k < 32
        )
        yield from only(
            f"keep only half of each {k} values: a reduction step is missing",
            lambda p, f, k=k: p % k < k // 2,
        )
