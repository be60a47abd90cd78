"""Several slips at once, misplaced brackets, extreme magnitudes and 16-bit arithmetic.

A pattern that is anchored at both ends also rules out invented causes.
"""

import numpy as np

from tests.verify import plain
from tests.verify.plain import axes, col, count, inference, moments
from tests.verify.planted import registry

FAULTS, _planted = registry()
F = np.float32


def planted(mode, cause, **options):
    return _planted(mode, cause, **{"budget": 300} | options)


def x_hat(x, mean, std):
    return (x - col(mean, x)) / col(std, x)


@planted("train", r"^[^|]*n - 1[^|]*\| eps is outside the square root, and is 1e-6[^|]*$")
def unbiased_with_a_constant_outside_the_root(x, scale, bias, eps):
    std = x.std(axes(x), ddof=1) + F(1e-6)
    return x_hat(x, x.mean(axes(x)), std) * col(scale, x) + col(bias, x)


def unbiased_with_eps_after_the_division(x, scale, bias, eps):
    return (x_hat(x, x.mean(axes(x)), x.std(axes(x), ddof=1)) + eps) * col(scale, x) + col(bias, x)


@planted("inference", r"^bias has the wrong sign \| scale is off by a constant, 1$")
def two_slips_that_no_list_holds(x, scale, bias, mean, var, eps):
    return inference(x, scale + 1, -bias, mean, var, eps)


@planted("train", r"^eps is outside the square root \| [^|]*cancellation when[^|]*$")
def one_pass_with_eps_outside(x, scale, bias, eps):
    mean = x.mean(axes(x))
    std = np.sqrt((x * x).mean(axes(x)) - mean * mean) + eps
    return x_hat(x, mean, std) * col(scale, x) + col(bias, x)


@planted("inference", r"^among the large errors.*last C % 4 channels.* \| smaller errors remain")
def a_tail_beside_a_small_fault(x, scale, bias, mean, var, eps):
    y = inference(x, scale, bias, mean, np.square(np.sqrt(var) + eps), 0)
    y[:, len(scale) // 4 * 4 :] = 0
    return y


@planted("train", r"^the variance is lost to cancellation when[^|]*$", budget=4096, ranks=2)
def one_pass_only_for_long_sums(x, scale, bias, eps):
    mean, var = moments(x)
    return inference(x, scale, bias, mean, (x * x).mean(0) - mean * mean if len(x) > 1024 else var, eps)


@planted("inference", r"^scale and bias are swapped$")
def swaps_scale_and_bias(x, scale, bias, mean, var, eps):
    return inference(x, bias, scale, mean, var, eps)


@planted("running", r"^(?!.*momentum is reversed)(?=.*never divided)(?=.*last channel)")
def two_slips_that_hide_the_convention(x, running_mean, running_var, momentum):
    mean, var = moments(x)
    return (1 - momentum) * running_mean[-1] + momentum * mean, (
        1 - momentum
    ) * running_var + momentum * var * count(x)


@planted("train", r"^in the mean, chunks of 20 samples are averaged with equal weight[^|]*$")
def mean_of_tile_means(x, scale, bias, eps):
    mean = np.mean([x[i : i + 20].mean(axes(x)) for i in range(0, max(len(x), 1), 20)], 0)
    return inference(x, scale, bias, mean, np.square(x - col(mean, x)).mean(axes(x)), eps)


@planted("inference", r"^brackets are misplaced: the output y is x - mean / sqrt\(var \+ eps\) \* scale")
def no_brackets_round_the_difference(x, scale, bias, mean, var, eps):
    return x - col(mean, x) / np.sqrt(col(var, x) + eps) * col(scale, x) + col(bias, x)


@planted("inference", r"brackets are misplaced: .* is \(var \+ eps\) \*\* 1 / 2")
def half_a_power(x, scale, bias, mean, var, eps):
    return x_hat(x, mean, (var + eps) ** 1 / 2) * col(scale, x) + col(bias, x)


@planted("backward", r"brackets are misplaced: dx is scale \* inv_std \* dy - dbias / n")
def factor_reaches_only_dy(dy, x, scale, mean, inv_std):
    _, dscale, dbias = plain.backward(dy, x, scale, mean, inv_std)
    terms = col(dbias, x) + x_hat(x, mean, 1 / inv_std) * col(dscale, x)
    return col(scale * inv_std, x) * dy - terms / count(x), dscale, dbias


@planted("running", r"brackets are misplaced: each running statistic is 1 - momentum \* old")
def one_minus_the_product(x, running_mean, running_var, momentum):
    pairs = zip((running_mean, running_var), moments(x), strict=True)
    return [1 - momentum * old + momentum * new for old, new in pairs]


@planted("inference", r"^the variance is clipped to a magnitude of 3e12")
def caps_the_variance(x, scale, bias, mean, var, eps):
    return inference(x, scale, bias, mean, np.minimum(var, 3e12), eps)


@planted("backward_eval", r"^dy is taken as zero below about 1e-12")
def flushes_small_gradients(dy, x, scale, mean, inv_std):
    return plain.backward_eval(np.where(np.abs(dy) < 1e-12, 0, dy), x, scale, mean, inv_std)


@planted("inference", r"^y is wrong only for .*magnitude.*can't tell.*overflows[^|]*$")
def squares_the_variance(x, scale, bias, mean, var, eps):
    v = var + F(eps)
    return x_hat(x, mean, np.sqrt(v * v) / np.sqrt(v)) * col(scale, x) + col(bias, x)


def narrow_one_pass(x, scale, bias, eps):
    wide = x.astype(F)
    mean = wide.mean(axes(x)).astype(x.dtype)
    var = (x * x).astype(F).mean(axes(x)).astype(x.dtype) - mean * mean
    return inference(wide, scale, bias, mean.astype(F), np.maximum(var.astype(F), 0), eps).astype(x.dtype)


planted("train", r"^the variance is lost to cancellation in bfloat16[^|]*$", dtypes="bfloat16")(
    narrow_one_pass
)


@planted("train", r"^the statistics \(mean and var\) are cast to bfloat16[^|]*$", dtypes="bfloat16")
def narrow_two_passes(x, scale, bias, eps):
    wide = x.astype(F)
    mean = wide.mean(axes(x)).astype(x.dtype).astype(F)
    var = np.square(wide - col(mean, x)).mean(axes(x)).astype(x.dtype).astype(F)
    return inference(wide, scale, bias, mean, var, eps).astype(x.dtype)
