"""Wrong formulas made mechanically: every simple slip at every step, for faults that no list foresaw."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from bnlab.dtypes import BFLOAT16, FLOAT16, FLOAT32
from bnlab.verify.diagnosis.faults.builders import fault, rounded, swap, zero
from bnlab.verify.diagnosis.formula import Change, Fault

LIKELY = 2
_GUARDED = ("var", "std", "inv_std", "scale", "x", "dy", "mean", "centred", "x_hat", "y", "dx", "new_var")
_FORWARD = "eps scale bias mean var y x std inv_std centred x_hat scaled"
_BACKWARD = "dx dscale dbias scale mean inv_std dy x x_hat factor"
_FINAL = ("final mean", "final mean, final var")
_STEPS = {
    "inference": [*_FORWARD.split(), "var + eps"],
    "train": [
        *_FORWARD.split(),
        "var + eps",
        "count",
        "returned mean",
        "returned var",
        "returned inv_std",
        *_FINAL,
    ],
    "backward": [
        *_BACKWARD.split(),
        *("mean term", "variance term", "direct term", "mean term, variance term", "dscale, dbias", "count"),
        *("sum(dy)", "sum(dy * x_hat)"),
    ],
    "backward_eval": [*_BACKWARD.split(), "dscale, dbias"],
    "running": [
        *("momentum", "mean", "var", "new_mean", "new_var", "running_mean", "running_var", "x", "count"),
        *("mean weight", "var weight", "mean kept", "var kept", "new_mean, new_var", *_FINAL),
    ],
}
_WORDS = {
    "mean": "the mean",
    "var": "the variance",
    "final mean": "the mean, though not in the variance's sum,",
    "final mean, final var": "each of the mean and the variance",
    "std": "the standard deviation",
    "centred": "x - mean",
    "x_hat": "the normalised value x_hat",
    "scaled": "x_hat * scale",
    "y": "the output y",
    "x": "the input x",
    "factor": "dx's factor scale * inv_std",
    "count": "the count n",
    "mean term": "the mean term of dx, mean(dy),",
    "variance term": "the variance term of dx, x_hat * mean(dy * x_hat),",
    "direct term": "the direct term of dx, dy,",
    "mean term, variance term": "each of the mean and variance terms of dx",
    "dscale, dbias": "each of dscale and dbias",
    "new_mean, new_var": "each running statistic",
    **{f"returned {name}": f"the returned {name}" for name in ("mean", "var", "inv_std")},
    **{f"new_{name}": f"the new running_{name}" for name in ("mean", "var")},
    **{f"{name} weight": f"the momentum of running_{name}" for name in ("mean", "var")},
    **{f"{name} kept": f"the weight of the old running_{name}" for name in ("mean", "var")},
}

_SLIPS: dict[str, Change] = {
    "has the wrong sign": lambda v, f: -v,
    "is left out (zero)": lambda v, f: v * 0,
    "is ignored (taken as 1)": lambda v, f: v * 0 + 1,
    "loses its sign: its absolute value is used": lambda v, f: np.abs(v),
    "is clamped at zero: negative values are lost": lambda v, f: np.maximum(v, 0),
    "is squared (applied twice)": lambda v, f: v * v,
    "has its square root taken": lambda v, f: np.sqrt(v),
    "is inverted (divided by where it should multiply, or the reverse)": lambda v, f: 1 / v,
    "is exponentiated": lambda v, f: np.exp(v),
    "is truncated to an integer": lambda v, f: np.trunc(v),
    "is rounded down to an integer (integer division?)": lambda v, f: np.floor(v),
    "is rounded to an integer": lambda v, f: np.round(v),
    **{f"is rounded to {dtype}, losing precision": rounded(dtype) for dtype in (FLOAT16, BFLOAT16, FLOAT32)},
    "is truncated to bfloat16, losing precision": lambda v, f: (
        np.float32(v).view(np.uint32) >> 16 << 16
    ).view(FLOAT32),
    "is replaced by 1 where it is zero": lambda v, f: np.where(v == 0, 1, v),
    "is taken from channel 0 for every channel": lambda v, f: v[:, :1],
    "is taken from the last channel for every channel": lambda v, f: v[:, -1:],
    "is taken from the next channel: its index is off by one": lambda v, f: np.roll(v, -1, 1),
    "is taken from the previous channel: its index is off by one": lambda v, f: np.roll(v, 1, 1),
    "has its channels in reverse order": lambda v, f: v[:, ::-1],
    "is averaged over the channels": lambda v, f: np.mean(v, 1, keepdims=True),
    "accumulates over the channels: it is not reset between them": lambda v, f: np.cumsum(v, 1),
    "is taken from sample 0 for every sample": lambda v, f: v[:1],
    "has its samples in reverse order": lambda v, f: v[::-1],
    "has H and W transposed": lambda v, f: np.swapaxes(v, -1, -2).reshape(np.shape(v)),
    "is shifted by one element: its index is off by one": lambda v, f: np.roll(v, 1),
    "is shifted back by one element: its index is off by one": lambda v, f: np.roll(v, -1),
}
_SIZES: dict[str, Callable[[Any], Any]] = {
    "the count n": lambda f: f.n,
    "the batch size N": lambda f: f.N,
    "H*W": lambda f: f.inner,
    "the number of channels": lambda f: f.C,
    "n / (n - 1)": lambda f: f.n / (f.n - 1),
}
_QUANTITIES = ("scale", "bias", "mean", "var", "inv_std", "eps", "x", "dy", "running_mean", "running_var")


_PER_CHANNEL = {
    *("scale", "bias", "mean", "var", "inv_std", "sum(dy)", "sum(dy * x_hat)", "new_mean", "new_var"),
    *("returned mean", "returned var", "returned inv_std"),
}


def words(step: str) -> str:
    return _WORDS.get(step, step)


def number(value: float) -> str:
    """1e-3 (0.001) for a round small number, as people write eps both ways."""
    digits, _, exponent = f"{value:.6e}".partition("e")
    short = f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"
    return (
        short
        if 0 < abs(value) < 1e-5 or abs(value) >= 1e6
        else f"{short} ({value:.10f}".rstrip("0") + ")"
        if 0 < abs(value) < 0.01
        else f"{value:.7g}"
    )


@cache
def slips(mode: str) -> tuple[Fault, ...]:
    steps = _STEPS[mode]
    found = [
        fault(f"{words(step)} {text}", step, change) for text, change in _SLIPS.items() for step in steps
    ]
    for step in steps:
        found += [fault(f"{words(step)} {text}", step, change) for text, change in _mix_ups(step, steps)]
    found += [swap(a, b) for a, b in itertools.combinations(steps, 2) if {a, b} <= _PER_CHANNEL]
    for step in steps:
        found += [fault(f"{words(step)} {text}", step, change) for text, change in _clamps(step)]
    if "y" in steps:
        found += _shortcuts()
        text = "the root is taken of var and of eps apart: sqrt(var) + sqrt(eps)"
        found.append(fault(text, "std", lambda v, f: np.sqrt(f["var"]) + np.sqrt(f["eps"])))
        for low in (10.0**-k for k in range(3, 13)):
            text = f"eps is ignored: the variance is clamped to at least {number(low)} instead"
            found.append(fault(text, "var + eps", lambda v, f, low=low: np.maximum(f["var"], low)))
    return tuple(found)


def _shortcuts() -> Iterator[Fault]:
    """A special path for a zero variance, and coefficients that are folded ahead in 16 bits."""
    instead: dict[tuple[str, str], Callable[[Any], Any]] = {
        ("y", "a copy of x"): lambda f: f["x"],
        ("y", "0"): lambda f: 0,
        ("inv_std", "0"): lambda f: 0,
        ("inv_std", "1"): lambda f: 1,
    }
    for (step, value), get in instead.items():
        text = f"{words(step)} is {value} where the variance is zero"
        yield fault(text, step, lambda v, f, get=get: np.where(f["var"] == 0, get(f), v))

    def folded(f: Any, narrow: Change) -> Any:
        slope = f["scale"] * f["inv_std"]
        return f["x"] * narrow(slope, f) + narrow(f["bias"] - f["mean"] * slope, f)

    for dtype in (FLOAT16, BFLOAT16):
        text = f"the folded slope and offset are rounded to {dtype}, losing precision"
        yield fault(text, "y", lambda v, f, dtype=dtype: folded(f, rounded(dtype)))


def _mix_ups(step: str, steps: list[str]) -> Iterator[tuple[str, Change]]:
    others = {
        words(name): lambda f, name=name: f[name] for name in _QUANTITIES if name in steps and name != step
    }
    if step in ("mean", "inv_std") and "dx" in steps:
        yield (
            "is recomputed from the batch, not taken as given",
            lambda v, f: f.batch_mean(f["x"]) if step == "mean" else (f.batch_var(f["x"]) + 1e-5) ** -0.5,
        )
    if step == "var" and "count" in steps:
        yield "is E[x^2] + E[x]^2: the sign is wrong", lambda v, f: v + 2 * f["mean"] ** 2
        yield (
            "is sum(x^2) / (n - 1) - mean^2: only the first term divides by n - 1",
            lambda v, f: f.batch_mean(f["x"] ** 2) * f.n / (f.n - 1) - f["mean"] ** 2,
        )
    for name, get in {**_SIZES, **others}.items():
        yield f"is wrongly multiplied by {name}", lambda v, f, get=get: v * get(f)
        yield f"is wrongly divided by {name}", lambda v, f, get=get: v / get(f)
        if name in others:
            yield f"is replaced by {name}", lambda v, f, get=get: get(f)
            yield f"wrongly has {name} added", lambda v, f, get=get: v + get(f)
            yield f"wrongly has {name} subtracted", lambda v, f, get=get: v - get(f)


def _clamps(step: str) -> Iterator[tuple[str, Change]]:
    if step in ("y", "x", "dx", "scale", "mean", "var"):
        for k in (*(2**bits for bits in range(1, 17)), 10, 100, 1000, 10_000):
            yield f"is quantised: rounded to a multiple of 1/{k}", lambda v, f, k=k: np.round(v * k) / k
    if step in ("eps", "var", "var + eps", "std", "scale", "new_var", "momentum"):
        for low in (10.0**k for k in range(-12, 1)):
            yield f"is clamped to at least {number(low)}", lambda v, f, low=low: np.maximum(v, low)
    if step in ("y", "x", "x_hat", "dy", "dx", "inv_std", "var", "scale"):
        for high in (1, 2, 3, 4, 5, 6, 8, 10, 20, 50, 100, 127, 255, 1000, 10000, 65504):
            yield f"is clipped to a magnitude of {high}", lambda v, f, high=high: np.clip(v, -high, high)


@cache
def flushes(mode: str) -> tuple[Fault, ...]:
    """Thresholds that are felt only at tiny magnitudes."""
    return tuple(
        fault(
            f"{words(step)} is taken as zero below about 1e-{k}",
            step,
            lambda v, f, k=k: v * (np.abs(v) > 0.999999 * 10.0**-k),
        )
        for step in _GUARDED
        if step in _STEPS[mode]
        for k in range(3, 31)
    )


@dataclass(frozen=True)
class FittedFault:
    """Faults that differ in one constant, which is fitted from `start`.

    That may be a function of the magnitudes of the step's right values. The constant then stays positive.
    """

    text: str
    step: str
    apply: Callable[[Any, float], Any]
    start: float | Callable[[Any], float]
    ignores: str | None = None  # an argument that the constant stands in for

    def at(self, constant: float) -> Fault:
        text = self.text.format(step=words(self.step), k=number(constant))
        changes: dict[str, Change] = {self.ignores: zero} if self.ignores else {}
        return Fault(text, changes | {self.step: lambda v, f: self.apply(v, constant)}, fitted=True)


@cache
def guards(mode: str) -> tuple[FittedFault, ...]:
    """Limits that are felt only at extreme magnitudes."""
    found = []
    for step in (step for step in _GUARDED if step in _STEPS[mode]):
        found += [
            FittedFault(
                "{step} is clipped to a magnitude of {k}",
                step,
                lambda v, k: np.clip(v, -k, k),
                lambda a: a.max() / 2,
            ),
            FittedFault(
                "{step} is clamped to a magnitude of at least {k}",
                step,
                lambda v, k: np.copysign(np.maximum(np.abs(v), k), v),
                lambda a: 2 * a.min(),
            ),
            FittedFault("{step} has a constant added, {k}", step, lambda v, k: v + k, np.min),
        ]
    return tuple(found)


@cache
def fitted_faults(mode: str) -> tuple[FittedFault, ...]:
    """The first `LIKELY` are the likeliest."""
    steps = _STEPS[mode]
    found = [
        FittedFault("{step} is {k}, whatever value is passed", step, lambda v, k: np.float64(k), start)
        for step, start in (("eps", 1e-5), ("momentum", 0.5))
        if step in steps
    ]
    if "eps" in steps:
        text = "eps is outside the square root, and is {k} whatever value is passed"
        found.append(FittedFault(text, "std", lambda v, k: v + k, 1e-5, ignores="eps"))
    if "dx" in steps:
        found.append(
            FittedFault(
                "eps of {k} is added again: inv_std already holds it",
                "inv_std",
                lambda v, k: (v**-2 + k) ** -0.5,
                0,
            )
        )
    # An output comes first: "y is 2 times too large" is simpler than the same said of two parameters.
    for step in sorted(steps, key=lambda step: step not in ("y", "dx")):
        found.append(FittedFault("{step} is multiplied by {k}", step, lambda v, k: v * k, 1))
        found.append(FittedFault("{step} is off by a constant, {k}", step, lambda v, k: v + k, 0))
    if "y" in steps:
        found.append(
            FittedFault(
                "a leaky ReLU of slope {k} is applied", "y", lambda v, k: np.where(v < 0, v * k, v), 1
            )
        )
        found.append(
            FittedFault(
                "a constant of {k} is added outside the square root, beside eps", "std", lambda v, k: v + k, 0
            )
        )
    return tuple(found)
