"""Each way in which BatchNorm has gone wrong in public, reduced to a small input with a known result."""

import numpy as np
import pytest

import bnlab
from tests.operator.judge import F16, F32, Problem, channels_last


def f32(*values):
    return np.array(values, F32)


X13, ONE, ZERO = f32([1], [3]), f32(1), f32(0)


def near(*values, within=1e-4):
    return pytest.approx(np.array(values), rel=within, abs=1e-7)


def test_training_and_inference_differ(backend):
    assert bnlab.batch_norm_train(X13, ONE, ZERO, backend=backend)[0] == near([-1], [1])
    assert bnlab.batch_norm(X13, ONE, ZERO, ZERO, ONE, backend=backend) == near([1], [3])


@pytest.mark.parametrize(
    ("convention", "momentum", "mean", "var"),
    [("pytorch", 0.1, 0.3, 1.7), ("onnx", 0.9, 0.3, 1.3), ("daphne", 0.1, 0.3, 1.3), ("onnx", 0.1, 2.7, 3.7)],
)
def test_running_statistics_follow_the_named_convention(convention, momentum, mean, var, backend):
    x, how = f32([1], [5]), {"momentum": momentum, "convention": convention}
    in_kernel = f32(0), f32(1)
    _, *statistics, _ = bnlab.batch_norm_train(x, ONE, ZERO, running=in_kernel, **how, backend=backend)
    old = f32(0), f32(1)
    separately = bnlab.update_running(*old, *statistics, 2, **how)
    for running in in_kernel, separately:
        assert np.concatenate(running) == near(mean, var, within=1e-6)
        assert [a.dtype for a in running] == [F32, F32]
    assert old == (0, 1)


@pytest.mark.parametrize(
    ("var", "options", "y"), [(1e-4, {}, 95.346), (1e-4, {"eps": 1e-3}, 30.151), (0, {}, 316.228)]
)
def test_eps_is_1e_5_added_once_under_the_root(var, options, y, backend):
    assert bnlab.batch_norm(f32([1]), ONE, ZERO, ZERO, f32(var), **options, backend=backend) == near([y])


def test_the_saved_statistic_is_an_inverse_standard_deviation(backend):
    _, mean, var, inv_std = bnlab.batch_norm_train(f32([1], [5]), ONE, ZERO, eps=12, backend=backend)
    assert (mean, var, inv_std) == (3, 4, 0.25)


def test_one_value_per_channel_is_refused_in_training(backend):
    two = f32(1, 1)
    with pytest.raises(bnlab.BnlabError, match="per channel"):
        bnlab.batch_norm_train(np.ones((1, 2), F32), two, two, backend=backend)
    with pytest.raises(bnlab.BnlabError):
        bnlab.update_running(two, two, two, two, 1, momentum=0.1, convention="pytorch")
    Problem.draw((1, 2, 2, 2)).check_all(backend)
    Problem.draw((1, 2)).check_inference(backend)


@pytest.mark.parametrize("shape", [(0, 2, 2, 2), (0, 2), (3, 2, 0), (3, 0, 2)])
def test_an_empty_batch_gives_empty_results_and_keeps_the_statistics(shape, backend):
    p = Problem.draw(shape)
    p.check_inference(backend)
    assert not np.any(p.check_backward(backend)[1:])
    running = p.mean.copy(), p.var.copy()
    _, mean, var, _ = p.check_train(backend, running=running)
    assert np.array_equal(running, (p.mean, p.var))
    updated = bnlab.update_running(*running, mean, var, 0, momentum=0.1, convention="pytorch")
    assert np.array_equal(updated, running)


@pytest.mark.parametrize("missing", [("scale", "bias"), ("scale",), ("bias",)], ids=str)
def test_scale_and_bias_may_be_missing(missing, backend):
    p = Problem.draw((4, 3, 2, 2))
    vars(p).update(dict.fromkeys(missing))
    p.check_all(backend)


def test_rank_2_with_any_batch(backend):
    for batch in 2, 3, 17, 300:
        Problem.draw((batch, 3)).check_all(backend)


def test_a_negative_or_zero_scale(backend):
    x, scale = f32([1, 1], [3, 3]), f32(-1, 0)
    y, mean, _, inv_std = bnlab.batch_norm_train(x, scale, f32(0, 0), backend=backend)
    assert y == near([1, 0], [-1, 0])
    assert bnlab.batch_norm_backward(x, x, scale, mean, inv_std, backend=backend)[1] == near(2, 2)


def test_the_variance_does_not_cancel(backend):
    _, mean, var, _ = bnlab.batch_norm_train(f32([10000], [10001]), ONE, ZERO, backend=backend)
    assert (mean, var) == (10000.5, 0.25)


def test_statistics_are_not_cast_to_float16(backend):
    y = bnlab.batch_norm(np.full((1, 1), 1000, F16), ONE, ZERO, ZERO, f32(1e5), backend=backend)
    assert y.dtype == F16
    assert y == F16.type(3.162)


def sliced(a):
    return np.repeat(a, 2, axis=-1)[..., ::2]


@pytest.mark.parametrize("arrange_x", [np.asarray, channels_last, sliced])
@pytest.mark.parametrize("arrange_dy", [np.asarray, channels_last, sliced])
def test_x_and_dy_may_differ_in_layout(arrange_x, arrange_dy, backend):
    p = Problem.draw((2, 3, 2, 2))
    p.x, p.dy = arrange_x(p.x), arrange_dy(p.dy)
    p.check_backward(backend)


def test_eval_mode_has_its_own_gradient(backend):
    def dx(mean, training):
        arguments = np.ones_like(X13), X13, ONE, np.array([mean]), np.array([(1 + 1e-5) ** -0.5])
        return bnlab.batch_norm_backward(*arguments, training=training, backend=backend)[0]

    assert dx(0.0, training=False) == near([1], [1])
    assert dx(2.0, training=True) == near([0], [0])
