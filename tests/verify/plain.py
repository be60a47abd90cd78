"""Plain two-pass float32 NumPy versions of each mode, from which the tests make their faults."""

import numpy as np


def col(p, x):
    return p.reshape(1, -1, *[1] * (x.ndim - 2))


def axes(x):
    return (0, *range(2, x.ndim))


def count(x):
    return x.size // x.shape[1]


def inference(x, scale, bias, mean, var, eps=1e-5):
    return (x - col(mean, x)) / np.sqrt(col(var, x) + eps) * col(scale, x) + col(bias, x)


def moments(x):
    mean = x.mean(axes(x))
    return mean, np.square(x - col(mean, x)).mean(axes(x))


def train(x, scale, bias, eps=1e-5):
    mean, var = moments(x)
    return inference(x, scale, bias, mean, var, eps), mean, var, 1 / np.sqrt(var + eps)


def backward(dy, x, scale, mean, inv_std, training=True):
    x_hat = (x - col(mean, x)) * col(inv_std, x)
    dscale, dbias = (dy * x_hat).sum(axes(x)), dy.sum(axes(x))
    if training:
        dy = dy - (col(dbias, x) + x_hat * col(dscale, x)) / count(x)
    return dy * col(scale * inv_std, x), dscale, dbias


def backward_eval(dy, x, scale, mean, inv_std):
    return backward(dy, x, scale, mean, inv_std, training=False)


def running(x, running_mean, running_var, momentum=0.1, unbiased=True):
    mean, var = moments(x)
    if unbiased:
        var = var * count(x) / (count(x) - 1)
    return (1 - momentum) * running_mean + momentum * mean, (1 - momentum) * running_var + momentum * var
