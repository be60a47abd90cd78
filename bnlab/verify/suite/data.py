"""The values of a test case. Each kind of data stresses one thing, at any shape."""

import math

import numpy as np

from bnlab.verify.comparing.difference import Array
from bnlab.verify.suite.modes import Inputs, count_of

# kind: how a report says that only this data fails
KINDS = {
    "plain": "ordinary random values",
    "exact": "small whole numbers, which sum exactly",
    "negative scale": "a negative scale",
    "zero scale": "a scale of zero",
    "defaults": "scale 1, bias 0, mean 0 and variance 1",
    "small variance": "a small variance (1e-4)",
    "tiny variance": "a tiny variance (1e-10)",
    "zero variance": "a variance of zero",
    "large variance": "large values (a variance of 1e5 or more)",
    "large outputs": "large outputs",
    "offset": "a mean that is large beside the spread",
    "negative": "values that are all negative",
    "sparse": "data with exact zeros",
    "periodic": "offsets past 2^31, which overflow a 32-bit index",
    "scaled x": "an x of extreme magnitude",
    "scaled parameters": "a scale and bias of extreme magnitude",
    "scaled dy": "a dy of extreme magnitude",
    "outliers": "an x very far from the given mean",
    "unequal channels": "channels of very different magnitudes",
    "exact offset": "a mean that is large beside the spread",
}
FAR = ("offset", "exact offset")
# The kinds that a case's magnitude stretches, and what it is the magnitude of.
STRETCHED = {
    "scaled x": "the spread of x",
    "scaled parameters": "the magnitude of scale and bias",
    "scaled dy": "the magnitude of dy",
    "outliers": "|x - mean| / std",
}
OFFSETS = {"float16": 100.0, "bfloat16": 20.0, "float32": 1e4, "float64": 1e9}
PERIOD = 251  # of "periodic" data: a prime, so that a wrapped index reads another value
_SPREADS = {"small variance": 1e-2, "tiny variance": 1e-5, "large variance": 700.0}
_EXACT_OFFSETS = {"float32": 8000}  # 2048 such values still sum exactly
_UNEQUAL = (1e6, 1.0, 1e-2)


def extent(of: str, kind: str, magnitude: float) -> tuple[float, float]:
    """The range of magnitudes, in data of this kind, of the quantity that the kind `of` scales."""
    if kind == of:
        return magnitude, magnitude
    if of == "scaled x":
        size = _SPREADS.get(kind, 1.0)
        special = {"unequal channels": (min(_UNEQUAL), max(_UNEQUAL)), "zero variance": (0.0, 1.0)}
        return special.get(kind, (size, size))
    return float((of, kind) != ("scaled parameters", "zero scale")), 30.0 if kind == "large outputs" else 1.0


def draw(
    kind: str, mode: str, shape: tuple[int, ...], dtype: str, seed: int, magnitude: float = 1.0
) -> dict[str, Array]:
    """Every array that any mode needs, in float64. Values have three decimals, to be easy to read."""
    rng = np.random.default_rng([seed, list(KINDS).index(kind)])
    channels, count = shape[1], count_of(shape)

    def uniform(low: float, high: float, signed: bool = False) -> Array:
        values = rng.uniform(low, high, (channels, 1)).round(3)
        return values * rng.choice([-1, 1], (channels, 1)) if signed else values

    def noise() -> Array:
        return rng.integers(-2000, 2001, (channels, count)) / 1000

    scale, bias, centre, spread = (
        uniform(1.2, 2.5),
        uniform(0.3, 2, True),
        uniform(0.5, 2, True),
        uniform(0.5, 2),
    )
    scale[1::3] = (scale[1::3] / 4).round(3)
    size: float | Array = magnitude if kind == "scaled x" else _SPREADS.get(kind, 1.0)
    if kind == "unequal channels":
        size = np.resize(_UNEQUAL, (channels, 1))
    spread = spread.round(1) * size
    centre = centre * size
    if kind == "offset":
        centre = centre + magnitude * OFFSETS[dtype] * np.where(np.arange(channels) % 3 == 2, -1, 1)[:, None]
    elif kind == "negative":
        centre = -np.abs(centre) - 2 * spread
    # Given statistics differ from the batch's, so that the two modes can't be confused.
    mean, var = centre + spread * uniform(0.2, 0.6, True), np.square(spread) * uniform(0.4, 1.6)
    x, dy = centre + spread * noise(), noise() + uniform(0.3, 1, True)
    if kind in ("exact", "exact offset"):
        x = _balanced(rng, channels, count, dtype) + rng.integers(-2, 3, (channels, 1))
        x += round(magnitude * _EXACT_OFFSETS.get(dtype, OFFSETS[dtype])) if kind == "exact offset" else 0
        # In a long sum dy is centred, so that partial sums stay small whatever it is multiplied by.
        dy = rng.integers(-2, 3, (channels, count)) + rng.choice([-1.0, 1.0], (channels, 1)) * (count <= 128)
        dy[:, -1:] = _spike(count, dtype)
    elif kind == "negative scale":
        scale[::2] *= -1
    elif kind == "zero scale":
        scale[::2] = 0
    elif kind == "defaults":
        scale[:], bias[:], mean[:], var[:] = 1, 0, 0, 1
    elif kind == "zero variance":
        var[::2] = 0
        if mode not in ("inference", "backward_eval"):
            x[::2] = centre[::2]
    elif kind == "large outputs":
        scale, bias, dy = scale * 30, bias * 300, dy * 30
        x[:, -1:] += 40 * spread
    elif kind == "sparse":
        x[:, ::3], dy[:, 1::3], bias[1::2], mean[::3] = 0, 0, 0, 0
    elif kind == "scaled parameters":
        scale, bias = scale * magnitude, bias * magnitude
    elif kind == "scaled dy":
        dy = dy * magnitude
    elif kind == "outliers":
        x = x * magnitude

    def tensor(rows: Array) -> Array:
        return rows.reshape(channels, shape[0], math.prod(shape[2:])).swapaxes(0, 1).reshape(shape)

    vectors = {"scale": scale, "bias": bias, "mean": mean, "var": var}
    return {"x": tensor(x), "dy": tensor(dy)} | {name: v.reshape(-1) for name, v in vectors.items()}


def residual(inputs: Inputs, seed: int) -> Array:
    """Values as large as y, so that neither hides the other."""
    x = inputs["x"]
    size = sum(np.abs(inputs[k].astype(np.float64)) for k in ("scale", "bias") if inputs[k] is not None)
    size = np.reshape(size + (inputs["scale"] is None), (-1, *[1] * (x.ndim - 2)))
    return (np.random.default_rng(seed).integers(-1000, 1001, x.shape) / 1000 * size).astype(x.dtype)


def _spike(count: int, dtype: str) -> float:
    """About the root of the count: one such value weighs as much in a sum of squares as all the rest."""
    return min(2.0 ** max(2, count.bit_length() // 2), 128 if "16" in dtype else 1024)


def _balanced(rng: np.random.Generator, channels: int, count: int, dtype: str) -> Array:
    """Whole numbers whose rows sum to zero, and whose squares sum to under 2^24: exactly, in float32.

    The last is large, so that a sum which stops early shows at any length.
    """
    rows = np.zeros((channels, count))
    if count > 1:
        half = (count - 2) // 2
        values = rng.integers(1, 3, (channels, half))
        rows[:, :half], rows[:, half : 2 * half] = values, -values
        rows[:, :-2] = rng.permuted(rows[:, :-2], axis=1)
        rows[:, -2] = rows[:, count // 2 - (count == 2)]
        rows[:, count // 2 - (count == 2)], rows[:, -1] = -_spike(count, dtype), _spike(count, dtype)
    return rows
