"""Faults planted in Python implementations, each with the words that a right diagnosis must hold."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from bnlab.verify.comparing.patterns import poisoned
from tests.verify import plain
from tests.verify.plain import axes, col, count, inference, moments


@dataclass
class Planted:
    mode: str
    fn: object
    cause: str  # a regular expression
    options: dict = field(default_factory=dict)


def registry():
    faults = {}

    def planted(mode, cause, **options):
        def register(fn):
            faults[fn.__name__] = Planted(mode, fn, cause, {"budget": 800} | options)
            return fn

        return register

    return faults, planted


FAULTS, planted = registry()


@planted("inference", "eps is outside the square root")
def eps_outside(x, scale, bias, mean, var, eps):
    return inference(x, scale, bias, mean, (np.sqrt(var) + eps) ** 2, 0)


@planted("inference", "eps is missing")
def eps_missing(x, scale, bias, mean, var, eps):
    return inference(x, scale, bias, mean, var, 0)


@planted("inference", "eps is added twice")
def eps_twice(x, scale, bias, mean, var, eps):
    return inference(x, scale, bias, mean, var + eps, eps)


@planted("inference", "eps is 1e-3")
def keras_eps(x, scale, bias, mean, var, eps):
    return inference(x, scale, bias, mean, var, 1e-3)


@planted("inference", "eps is 1e-5")
def fixed_eps(x, scale, bias, mean, var, eps):
    return inference(x, scale, bias, mean, var)


@planted("inference", "batch's own statistics")
def training_mode(x, scale, bias, mean, var, eps):
    return plain.train(x, scale, bias, eps)[0]


@planted("inference", "negative scale")
def absolute_scale(x, scale, bias, mean, var, eps):
    return inference(x, abs(scale), bias, mean, var, eps)


@planted("inference", "cast to float16")
def half_statistics(x, scale, bias, mean, var, eps):
    return inference(x, scale, bias, *(a.astype("f2").astype("f4") for a in (mean, var)), eps)


@planted("inference", "cast to float16", dtypes="float16")
def half_statistics_of_half_data(x, scale, bias, mean, var, eps):
    return half_statistics(x, scale, bias, mean, var, eps).astype(x.dtype)


@planted("inference", "channels-last")
def channel_is_the_fastest_index(x, scale, bias, mean, var, eps):
    return inference(x.reshape(-1, x.shape[1]), scale, bias, mean, var, eps).reshape(x.shape)


@planted("inference", "only for N > 1024", budget=6200)
def batch_limit(x, scale, bias, mean, var, eps):
    y = np.zeros_like(x)
    y[:1024] = inference(x[:1024], scale, bias, mean, var, eps)
    return y


@planted("inference", "exception only for N > 65535.*NOT_SUPPORTED", budget=70_000)
def grid_limit(x, scale, bias, mean, var, eps):
    if len(x) > 65535:
        raise RuntimeError("NOT_SUPPORTED")
    return inference(x, scale, bias, mean, var, eps)


@planted("inference", "only the last C % 4 channels")
def channel_tail(x, scale, bias, mean, var, eps):
    y, whole = x.copy(), x.shape[1] // 4 * 4
    y[:, :whole] = inference(x, scale, bias, mean, var, eps)[:, :whole]
    return y


@planted("inference", "never written.*last size % 8 elements")
def unwritten_tail(x, scale, bias, mean, var, eps):
    y, whole = np.empty_like(x), x.size // 8 * 8
    y.reshape(-1)[:whole] = inference(x, scale, bias, mean, var, eps).reshape(-1)[:whole]
    return y


@planted("inference", "last size % 8 elements.*eps is outside")
def formula_and_unwritten_tail(x, scale, bias, mean, var, eps):
    y = eps_outside(x, scale, bias, mean, var, eps)
    y.reshape(-1)[x.size // 8 * 8 :] = poisoned((x.size % 8,), x.dtype)
    return y


@planted("inference", r"changes .* input var")
def changes_var(x, scale, bias, mean, var, eps):
    var += eps
    return inference(x, scale, bias, mean, var, 0)


@planted("inference", "varies between runs")
def noisy(x, scale, bias, mean, var, eps, calls=itertools.count()):  # noqa: B008
    y = inference(x, scale, bias, mean, var, eps)
    return np.nextafter(y, np.inf) if next(calls) % 7 == 0 else y


@planted("inference", "stale state", budget=1600)
def caches_parameters(x, scale, bias, mean, var, eps, cache={}):  # noqa: B006
    return inference(x, *cache.setdefault(len(scale), (scale, bias, mean, var)), eps)


@planted("inference", "exception only for an empty batch")
def no_empty_batch(x, scale, bias, mean, var, eps):
    x.max()
    return inference(x, scale, bias, mean, var, eps)


@planted("inference", "exception only for rank 2", ranks=(2, 3, 4, 5))
def no_rank_two(x, scale, bias, mean, var, eps):
    return inference(x, scale, bias, mean, var, eps + 0 * x.shape[2])


@planted("inference", "exception only for a missing scale", optional_affine=True)
def needs_affine(x, scale, bias, mean, var, eps):
    return inference(x, scale, bias, mean, var, eps)


@planted("inference", "ignoring the strides", layouts=("contiguous", "channels_last"))
def ignores_strides(x, scale, bias, mean, var, eps):
    y = np.empty_like(x)
    y.ravel("K")[:] = inference(x.ravel("K").reshape(x.shape), scale, bias, mean, var, eps).ravel()
    return y


@planted("inference", "can't tell")
def nonsense(x, scale, bias, mean, var, eps):
    return inference(x, scale, bias, mean, var, eps) + np.sin(37 * x)


@planted("train", "variance divides by n - 1")
def unbiased(x, scale, bias, eps):
    return inference(x, scale, bias, x.mean(axes(x)), x.var(axes(x), ddof=1), eps)


@planted("train", "n - 1.*eps is outside|eps is outside.*n - 1")
def two_at_once(x, scale, bias, eps):
    return inference(x, scale, bias, x.mean(axes(x)), (x.std(axes(x), ddof=1) + eps) ** 2, 0)


@planted("train", "n - 1.*N > 1024", budget=6200)
def formula_and_limit(x, scale, bias, eps):
    y = unbiased(x, scale, bias, eps)
    y[1024:] = 0
    return y


@planted("train", r"E\[x\^2\] - E\[x\]\^2")
def one_pass(x, scale, bias, eps):
    mean = x.mean(axes(x))
    return inference(x, scale, bias, mean, (x * x).mean(axes(x)) - mean * mean, eps)


@planted("train", "instance norm", ranks=(3, 4))
def per_sample(x, scale, bias, eps):
    return np.concatenate([plain.train(s[None], scale, bias, eps)[0] for s in x] or [x])


@planted("train", "first 1024 values", budget=6200)
def one_block(x, scale, bias, eps):
    rows = np.moveaxis(x, 1, -1).reshape(-1, x.shape[1])
    return inference(x, scale, bias, *moments(rows[:1024]), eps)


@planted("train", "inverse variance")
def saves_inverse_variance(x, scale, bias, eps):
    y, mean, var, _ = plain.train(x, scale, bias, eps)
    return y, mean, var, 1 / (var + eps)


@planted("train", "NaN only for a count of one value")
def nan_for_one_value(x, scale, bias, eps):
    return plain.train(x, scale, bias, eps)[0] * (np.nan if count(x) == 1 else 1)


@planted("backward", "eval-mode gradient")
def constant_statistics(dy, x, scale, mean, inv_std):
    return plain.backward_eval(dy, x, scale, mean, inv_std)


@planted("backward", "inverse variance")
def reads_inverse_variance(dy, x, scale, mean, inv_std):
    return plain.backward(dy, x, scale, mean, np.sqrt(inv_std))


@planted("backward", "lacks the mean term")
def no_mean_term(dy, x, scale, mean, inv_std):
    dx, dscale, dbias = plain.backward(dy, x, scale, mean, inv_std)
    return dx + col(scale * inv_std * dbias / count(x), x), dscale, dbias


@planted("backward", "zero scale")
def recovers_x_hat_from_y(dy, x, scale, mean, inv_std):
    dx, dscale, dbias = plain.backward(dy, x, scale, mean, inv_std)
    return dx, dscale * scale / scale, dbias


@planted("backward", "layout", layouts=("contiguous", "channels_last"))
def dy_follows_x(dy, x, scale, mean, inv_std):
    like_x = np.empty_like(x)
    like_x.ravel("K")[:] = dy.ravel("K")
    return plain.backward(like_x, x, scale, mean, inv_std)


@planted("backward_eval", "training gradient is used in eval mode")
def training_gradient(dy, x, scale, mean, inv_std):
    return plain.backward(dy, x, scale, mean, inv_std)


@planted("running", "momentum is 0.1")
def fixed_momentum(x, running_mean, running_var, momentum):
    return plain.running(x, running_mean, running_var)


@planted("running", "standard deviation is used for the variance")
def tracks_std(x, running_mean, running_var, momentum):
    new_mean, _ = plain.running(x, running_mean, running_var, momentum)
    return new_mean, (1 - momentum) * running_var + momentum * x.std(axes(x))


@planted("running", "follows ONNX's.*not PyTorch's", convention="pytorch")
def other_convention(x, running_mean, running_var, momentum):
    return plain.running(x, running_mean, running_var, 1 - momentum, unbiased=False)


@planted("running", "mixes conventions")
def half_converted(x, running_mean, running_var, momentum):
    return plain.running(x, running_mean, running_var, 1 - momentum)
