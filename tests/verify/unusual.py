"""Right implementations written in unusual ways. None may raise an alarm."""

import numpy as np

from tests.verify import plain
from tests.verify.plain import axes, col, count, inference, moments

RIGHT = {}
F = np.float32


def right(mode, **options):
    def register(fn):
        RIGHT[fn.__name__] = mode, fn, options
        return fn

    return register


def rows(x):
    return np.moveaxis(x, 1, 0).reshape(x.shape[1], count(x))


def in_order(a):
    """Each channel's sum, added one value at a time in float32."""
    return np.cumsum(rows(a), axis=1, dtype=F)[:, -1:].sum(1)


@right("inference")
def folded(x, scale, bias, mean, var, eps):
    a = scale / np.sqrt(var + eps)
    return x * col(a, x) + col(bias - mean * a, x)


@right("inference")
def multiplied_out(x, scale, bias, mean, var, eps):
    std = col(np.sqrt(var + eps), x)
    return (x * col(scale, x) - col(mean * scale, x) + col(bias, x) * std) / std


@right("inference")
def by_logarithm(x, scale, bias, mean, var, eps):
    return (x - col(mean, x)) * col(scale * np.exp(-0.5 * np.log(var + eps)), x) + col(bias, x)


@right("inference")
def newton_rsqrt(x, scale, bias, mean, var, eps):
    v = var + F(eps)
    r = (1 / np.sqrt(v)).view(np.int32) & ~0x7FF  # a hardware estimate has 12 bits
    r = r.view(F)
    return (x - col(mean, x)) * col(scale * r * (1.5 - 0.5 * v * r * r), x) + col(bias, x)


@right("inference")
def in_double(x, *parameters, eps):
    return inference(*(a.astype(np.float64) for a in (x, *parameters)), eps)


@right("inference")
def reuses_its_buffer(x, scale, bias, mean, var, eps, buffer=np.empty(1 << 21, F)):  # noqa: B008
    y = buffer[: x.size].reshape(x.shape)
    y[...] = inference(x, scale, bias, mean, var, eps)
    return y


@right("inference")
def transposed_result(x, scale, bias, mean, var, eps):
    return np.moveaxis((np.moveaxis(x, 1, -1) - mean) * (var + eps) ** -0.5 * scale + bias, -1, 1)


@right("inference")  # reshape(..., -1) raises on an empty batch, which only warns
def flattens_the_plane(x, scale, bias, mean, var, eps):
    return inference(x.reshape(*x.shape[:2], -1), scale, bias, mean, var, eps).reshape(x.shape)


@right("inference", dtypes=("float16", "bfloat16", "float64"), budget=20_000)
def rounds_to_the_input_type(x, scale, bias, mean, var, eps):
    return folded(x.astype(scale.dtype), scale, bias, mean, var, eps).astype(x.dtype)


@right("train")
def sequential(x, scale, bias, eps):
    mean = in_order(x) / F(count(x))
    return inference(x, scale, bias, mean, in_order(np.square(x - col(mean, x))) / F(count(x)), eps)


@right("train")
def times_reciprocal(x, scale, bias, eps):
    r = F(1) / F(count(x))
    mean = in_order(x) * r
    return folded(x, scale, bias, mean, in_order(np.square(x - col(mean, x))) * r, eps)


@right("train")
def divides_each_term(x, scale, bias, eps):
    mean = (x / F(count(x))).sum(axes(x))
    return inference(x, scale, bias, mean, (np.square(x - col(mean, x)) / F(count(x))).sum(axes(x)), eps)


@right("train")
def one_pass_in_double(x, scale, bias, eps):
    wide = x.astype(np.float64)
    mean = wide.mean(axes(x))
    return inference(
        x, scale, bias, mean.astype(F), ((wide * wide).mean(axes(x)) - mean * mean).astype(F), eps
    )


@right("train")
def shifted_by_the_first_value(x, scale, bias, eps):
    shift = rows(x)[:, :1].sum(1)
    d = x - col(shift, x)
    mean = in_order(d) / F(count(x))
    return inference(
        x, scale, bias, mean + shift, np.maximum(in_order(d * d) / F(count(x)) - mean * mean, 0), eps
    )


@right("train", budget=9000)
def welford(x, scale, bias, eps):
    mean, squares = np.zeros_like(scale), np.zeros_like(scale)
    for n, value in enumerate(rows(x).T, 1):
        delta = value - mean
        mean += delta / F(n)
        squares += delta * (value - mean)
    return inference(x, scale, bias, mean, squares / F(count(x)), eps)


@right("train")
def mean_of_means(x, scale, bias, eps):
    planes = x.reshape(*x.shape[:2], int(np.prod(x.shape[2:])))
    means = planes.mean(2)
    mean = means.mean(0)
    return inference(x, scale, bias, mean, planes.var(2).mean(0) + np.square(means - mean).mean(0), eps)


@right("train")
def by_einsum(x, scale, bias, eps):
    d = rows(x) - rows(x).mean(1, keepdims=True)
    mean, var = x.mean(axes(x)), np.einsum("ck,ck->c", d, d) / F(count(x))
    return inference(x, scale, bias, mean, var, eps), col(mean, x), col(var, x)


@right("train")
def returns_like_pytorch(x, scale, bias, eps):
    if count(x) == 1:
        raise ValueError("Expected more than 1 value per channel when training")
    y, mean, _, inv_std = plain.train(x, scale, bias, eps)
    return [y, mean, inv_std]


@right("train")
def python_division(x, scale, bias, eps):
    r = 1.0 / count(x)
    mean = x.sum(axes(x)) * r
    return inference(x, scale, bias, mean, np.square(x - col(mean, x)).sum(axes(x)) * r, eps)


@right("backward")
def step_by_step(dy, x, scale, mean, inv_std):
    n, d, r = count(x), x - col(mean, x), col(inv_std, x)
    d_x_hat = dy * col(scale, x)
    d_var = (d_x_hat * d * -0.5 * r**3).sum(axes(x), keepdims=True)
    d_mean = (d_x_hat * -r).sum(axes(x), keepdims=True) + d_var * (-2 * d).mean(axes(x), keepdims=True)
    return d_x_hat * r + d_var * 2 * d / n + d_mean / n, (dy * d * r).sum(axes(x)), dy.sum(axes(x))


@right("backward")
def three_coefficients(dy, x, scale, mean, inv_std):
    dbias = in_order(dy)
    dscale = (in_order(dy * x) - mean * dbias) * inv_std
    a = scale * inv_std
    b = -a * inv_std * dscale / F(count(x))
    return col(a, x) * dy + col(b, x) * x + col(-b * mean - a * dbias / F(count(x)), x), dscale, dbias


@right("backward")
def recomputes_the_statistics(dy, x, scale, mean, inv_std):
    mean, var = moments(x)
    return plain.backward(dy, x, scale, mean, 1 / np.sqrt(var + 1e-5))


@right("backward_eval")
def sums_raw_products(dy, x, scale, mean, inv_std):
    return (
        dy * col(scale, x) / col(1 / inv_std, x),
        (in_order(dy * x) - mean * in_order(dy)) * inv_std,
        in_order(dy),
    )


@right("running")
def in_place(x, running_mean, running_var, momentum):
    mean, var = moments(x)
    running_mean -= (running_mean - mean) * (1 - momentum)
    running_var -= (running_var - var) * (1 - momentum)


@right("running")
def with_ddof(x, running_mean, running_var, momentum):
    stats = x.mean(axes(x)), x.var(axes(x), ddof=1)
    return [old + momentum * (new - old) for old, new in zip((running_mean, running_var), stats, strict=True)]
