"""A second batch of faults, written after the diagnosis was, as slips in whole implementations."""

import numpy as np

from tests.verify import plain
from tests.verify.plain import axes, col, count, inference, moments
from tests.verify.planted import registry

FAULTS, planted = registry()


def rows(x):
    return np.moveaxis(x, 1, 0).reshape(x.shape[1], count(x))


@planted("inference", "eps.*squared")
def eps_squared(x, scale, bias, mean, var, eps):
    return inference(x, scale, bias, mean, var, eps * eps)


@planted("inference", r"eps.*at least 1e-5")
def cudnn_minimum_eps(x, scale, bias, mean, var, eps):
    return inference(x, scale, bias, mean, var, max(eps, 1e-5))


@planted("inference", "scale.*constant, 1|1 \\+ scale")
def zero_centred_scale(x, scale, bias, mean, var, eps):
    return inference(x, 1 + scale, bias, mean, var, eps)


@planted("inference", "bias.*wrong sign")
def bias_subtracted(x, scale, bias, mean, var, eps):
    return inference(x, scale, -bias, mean, var, eps)


@planted("inference", "scale.*(inside|square root)")
def scale_inside_root(x, scale, bias, mean, var, eps):
    return (x - col(mean, x)) * col(np.sqrt(scale / (var + eps)), x) + col(bias, x)


@planted("inference", "ReLU6|clip.*6")
def relu6(x, scale, bias, mean, var, eps):
    return np.clip(inference(x, scale, bias, mean, var, eps), 0, 6)


@planted("inference", "SiLU|activation")
def silu(x, scale, bias, mean, var, eps):
    y = inference(x, scale, bias, mean, var, eps)
    return y / (1 + np.exp(-y))


@planted("inference", "twice")
def applied_twice(x, scale, bias, mean, var, eps):
    return inference(inference(x, scale, bias, mean, var, eps), scale, bias, mean, var, eps)


@planted("inference", "rsqrt")
def quake_rsqrt(x, scale, bias, mean, var, eps):
    v = var + np.float32(eps)
    r = (0x5F3759DF - (v.view(np.int32) >> 1)).view(np.float32)
    return (x - col(mean, x)) * col(scale * r * (1.5 - 0.5 * v * r * r), x) + col(bias, x)


@planted("inference", "C > 96")
def table_of_96(x, scale, bias, mean, var, eps):
    c = np.minimum(np.arange(len(scale)), 95)
    return inference(x, scale[c], bias[c], mean[c], var[c], eps)


@planted("inference", "(every|last).*sample")
def last_sample_of_an_odd_batch(x, scale, bias, mean, var, eps):
    y = inference(x, scale, bias, mean, var, eps)
    if len(x) % 2 and len(x) > 1:
        y[-1] = y[-2]
    return y


@planted("inference", "last row")
def skips_last_row(x, scale, bias, mean, var, eps):
    y = inference(x, scale, bias, mean, var, eps)
    if x.ndim == 4:
        y[:, :, -1] = 0
    return y


@planted("inference", r"H\*W > 300", budget=3100)
def plane_limit(x, scale, bias, mean, var, eps):
    y = inference(x, scale, bias, mean, var, eps)
    if np.prod(x.shape[2:]) > 300:
        y.reshape(*x.shape[:2], -1)[:, :, 300:] -= bias[:, None]
    return y


@planted("inference", "rank 5")
def five_dimensions_lose_the_mean(x, scale, bias, mean, var, eps):
    return inference(x, scale, bias, mean * (x.ndim < 5), var, eps)


@planted("inference", "shape")
def squeezes(x, scale, bias, mean, var, eps):
    return inference(x, scale, bias, mean, var, eps).squeeze()


@planted("inference", "variance.*zero|zero.*variance")
def zero_variance_means_one(x, scale, bias, mean, var, eps):
    return inference(x, scale, bias, mean, np.where(var == 0, 1, var), eps)


@planted("inference", "x is zero|exact zeros")
def skips_zeros(x, scale, bias, mean, var, eps):
    return np.where(x == 0, 0, inference(x, scale, bias, mean, var, eps))


@planted("inference", "C = W|last axis")
def broadcasts_when_it_can(x, scale, bias, mean, var, eps):
    if x.shape[-1] == len(scale):
        return (x - mean) / np.sqrt(var + eps) * scale + bias
    return inference(x, scale, bias, mean, var, eps)


@planted("inference", "pairs|neighbour|swapped|another channel")
def pairs_swapped(x, scale, bias, mean, var, eps):
    c = np.minimum(np.arange(len(scale)) ^ 1, len(scale) - 1)
    return inference(x, scale, bias[c], mean, var, eps)


@planted("inference", "65536|65535", budget=70_000)
def sixteen_bit_offset(x, scale, bias, mean, var, eps):
    wrapped = x.reshape(-1)[np.arange(x.size).astype(np.uint16)].reshape(x.shape)
    return inference(wrapped, scale, bias, mean, var, eps)


@planted("inference", "quanti[sz]ed|multiple of|rounded")
def fixed_point(x, scale, bias, mean, var, eps):
    return np.round(inference(x, scale, bias, mean, var, eps) * 16) / 16


@planted("inference", "NaN.*negative scale")
def log_domain(x, scale, bias, mean, var, eps):
    return (x - col(mean, x)) * col(np.exp(np.log(scale) - np.log(var + eps) / 2), x) + col(bias, x)


@planted("train", "RMS|mean is not subtracted|mean is left out")
def rms_norm(x, scale, bias, eps):
    return inference(x, scale, bias, 0 * bias, (x * x).mean(axes(x)), eps)


@planted("train", "variance.*(mean.*not squared|mean, not|E\\[x\\^2\\] - E\\[x\\](?!\\^))")
def mean_not_squared(x, scale, bias, eps):
    mean = x.mean(axes(x), dtype=np.float64)
    return inference(x, scale, bias, mean, np.square(x, dtype=np.float64).mean(axes(x)) - mean, eps)


@planted("train", "each chunk of 32 samples")
def ghost_batches(x, scale, bias, eps):
    return np.concatenate(
        [plain.train(x[i : i + 32], scale, bias, eps)[0] for i in range(0, max(len(x), 1), 32)]
    )


@planted("train", "between|merg|chunk|N\\*H\\*W > 256")
def merge_without_delta(x, scale, bias, eps):
    parts = [rows(x)[:, i : i + 256] for i in range(0, max(count(x), 1), 256)]
    var = sum(p.var(1) * p.shape[1] for p in parts) / max(count(x), 1)
    return inference(x, scale, bias, x.mean(axes(x)), var, eps)


@planted("train", "float16|low precision")
def half_accumulator(x, scale, bias, eps):
    def mean(a):
        return np.cumsum(rows(a), 1, dtype=np.float16)[:, -1:].sum(1, dtype=np.float32) / max(count(x), 1)

    return inference(x, scale, bias, mean(x), mean(np.square(x - col(mean(x), x))), eps)


@planted("train", "Welford")
def welford_old_mean_twice(x, scale, bias, eps):
    r = rows(x).astype(np.float64)
    before = np.cumsum(r, 1)[:, :-1] / np.arange(1, max(count(x), 1))
    return inference(x, scale, bias, r.mean(1), np.square(r[:, 1:] - before).sum(1) / max(count(x), 1), eps)


@planted("train", "mean is wrong.*can't tell.*y and var and inv_std are right")
def shift_not_undone(x, scale, bias, eps):
    y, mean, var, inv_std = plain.train(x, scale, bias, eps)
    return y, mean - rows(x)[:, :1].sum(1), var, inv_std


@planted("train", "reset|accumulates")
def sum_not_reset(x, scale, bias, eps):
    mean = np.cumsum(x.mean(axes(x), dtype=np.float64))
    return inference(x, scale, bias, mean, np.square(x - col(mean, x)).mean(axes(x)), eps)


@planted("train", "pad")
def padding_counts_in_variance(x, scale, bias, eps):
    mean = x.mean(axes(x))
    padded = np.pad(rows(x), ((0, 0), (0, -count(x) % 32)))
    return inference(x, scale, bias, mean, np.square(padded - mean[:, None]).sum(1) / max(count(x), 1), eps)


@planted("train", "changes .* input x")
def centres_in_place(x, scale, bias, eps):
    mean, var = moments(x)
    x -= col(mean, x)
    return inference(x, scale, bias, 0 * mean, var, eps)


@planted("train", "x of another channel")
def two_channels_share(x, scale, bias, eps):
    c = np.minimum(np.arange(x.shape[1]) ^ 1, x.shape[1] - 1)
    return inference(x, scale, bias, *moments(np.concatenate([x, x[:, c]])), eps)


@planted("train", "N > 1024.*n - 1|n - 1.*N > 1024", budget=6200)
def other_path_for_large_batches(x, scale, bias, eps):
    return inference(x, scale, bias, x.mean(axes(x)), x.var(axes(x), ddof=int(len(x) > 1024)), eps)


@planted("backward", "variance term.*(2|twice)")
def missing_half(dy, x, scale, mean, inv_std):
    dx, dscale, dbias = plain.backward(dy, x, scale, mean, inv_std)
    return dx - (x - col(mean, x)) * col(inv_std**2 * scale * dscale / count(x), x), dscale, dbias


@planted("backward", "variance term.*inv_std")
def wrong_power(dy, x, scale, mean, inv_std):
    _, dscale, dbias = plain.backward(dy, x, scale, mean, inv_std)
    inside = dy - (col(dbias, x) + (x - col(mean, x)) * col(dscale, x)) / count(x)
    return inside * col(scale * inv_std, x), dscale, dbias


@planted("backward", "dbias.*dx|dbias")
def dbias_sums_dx(dy, x, scale, mean, inv_std):
    dx, dscale, _ = plain.backward(dy, x, scale, mean, inv_std)
    return dx, dscale, dx.sum(axes(x))


@planted("backward", "ReLU")
def stray_relu_mask(dy, x, scale, mean, inv_std):
    return plain.backward(dy * (x > col(mean, x)), x, scale, mean, inv_std)


@planted("backward", "dscale.*(sample|overwrit)")
def dscale_overwritten(dy, x, scale, mean, inv_std):
    dx, _, dbias = plain.backward(dy, x, scale, mean, inv_std)
    return dx, plain.backward(dy[-1:], x[-1:], scale, mean, inv_std)[1], dbias


@planted("backward", "accumulates across calls")
def gradients_accumulate(dy, x, scale, mean, inv_std, totals={}):  # noqa: B006
    dx, dscale, dbias = plain.backward(dy, x, scale, mean, inv_std)
    totals[len(scale)] = totals.get(len(scale), 0) + dscale
    return dx, totals[len(scale)], dbias


@planted("backward_eval", "dscale.*zero")
def frozen_parameters(dy, x, scale, mean, inv_std):
    return plain.backward_eval(dy, x, scale, mean, inv_std)[0], 0 * scale, 0 * scale


@planted("backward_eval", "dx.*(dy|scale.*inv_std)")
def passes_dy_through(dy, x, scale, mean, inv_std):
    return dy.copy(), *plain.backward_eval(dy, x, scale, mean, inv_std)[1:]


@planted("running", "new running mean|updated")
def centred_on_new_mean(x, running_mean, running_var, momentum):
    new_mean, _ = plain.running(x, running_mean, running_var, momentum)
    return new_mean, (1 - momentum) * running_var + momentum * np.square(x - col(new_mean, x)).mean(axes(x))


@planted("running", "standard deviation")
def averages_deviations(x, running_mean, running_var, momentum):
    new_mean, _ = plain.running(x, running_mean, running_var, momentum)
    return new_mean, ((1 - momentum) * np.sqrt(running_var) + momentum * x.std(axes(x))) ** 2


@planted("running", "momentum.*0")
def falsy_momentum(x, running_mean, running_var, momentum):
    return plain.running(x, running_mean, running_var, momentum or 0.1)


@planted("running", r"n / \(n - 1\)|n - 1")
def corrects_the_whole_average(x, running_mean, running_var, momentum):
    new_mean, new_var = plain.running(x, running_mean, running_var, momentum, unbiased=False)
    return new_mean, new_var * count(x) / max(count(x) - 1, 1)


@planted("backward_eval", "^the mean is recomputed from the batch")
def own_mean_in_eval(dy, x, scale, mean, inv_std):
    return plain.backward_eval(dy, x, scale, x.mean(axes(x)), inv_std)


@planted("train", r"^each of the mean and the variance is wrongly multiplied by H\*W$")
def rescales_finished_statistics(x, scale, bias, eps):
    inner = np.float32(np.prod(x.shape[2:]))
    return plain.inference(x, scale, bias, x.mean(axes(x)) * inner, x.var(axes(x)) * inner, eps)


@planted("inference", "group of 4 channels")
def one_parameter_a_vector(x, scale, bias, mean, var, eps):
    first = np.arange(len(scale)) // 4 * 4
    return plain.inference(x, scale[first], bias[first], mean[first], var[first], eps)


@planted("inference", "copy of x where the variance is zero")
def skips_constant_channels(x, scale, bias, mean, var, eps):
    return np.where(col(var, x) == 0, x, plain.inference(x, scale, bias, mean, var, eps))


@planted("inference", "folded slope and offset are rounded to float16")
def half_coefficients(x, scale, bias, mean, var, eps):
    slope = scale / np.sqrt(var + eps)
    return x * col(np.float16(slope), x) + col(np.float16(bias - mean * slope), x)
