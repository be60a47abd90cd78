"""float32 against the float64 reference, where cancellation and long sums defeat the usual kernels."""

import numpy as np
import pytest

import bnlab
from bnlab import reference
from tests.operator.judge import BF16, F16, F32, F64, Problem, assert_within, channels_last, peak, schedules

LAYOUTS = {
    "channels first": ((32, 8, 28, 28), np.asarray),
    "channels last": ((32, 8, 28, 28), channels_last),
    "a million rows": ((2**20, 8), np.asarray),
}
ONES, ZEROS = np.ones(8, F32), np.zeros(8, F32)


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_output_and_gradients_are_within_1e_5(layout, offset, backend, rng):
    shape, arrange = LAYOUTS[layout]
    x, dy = (arrange(rng.standard_normal(shape, F32) + F32.type(shift)) for shift in (offset, 0))
    y, mean, _, inv_std = bnlab.batch_norm_train(x, ONES, ZEROS, backend=backend, poison=True)
    true_y, true_mean, _, true_inv_std = reference.batch_norm_train(x, ONES, ZEROS)
    assert_within(y, true_y, 1e-5)
    gradients = bnlab.batch_norm_backward(dy, x, ONES, mean, inv_std, backend=backend, poison=True)
    expected = reference.batch_norm_backward(dy, x, ONES, true_mean, true_inv_std)
    for found, true in zip(gradients, expected, strict=True):
        assert_within(found, true, 1e-5 * peak(true))


@pytest.mark.parametrize("arrange", [np.asarray, channels_last])
@pytest.mark.parametrize("fused", [False, True])
def test_inference_far_from_zero_is_within_1e_5(arrange, fused, backend):
    p = Problem.draw((8, 8, 14, 14), fused=fused, offset=1e4)
    p.x, p.residual = arrange(p.x), arrange(p.residual) if fused else None
    expected = reference.batch_norm(p.x, p.scale, p.bias, p.mean, p.var, **p.options)
    assert_within(p.check_inference(backend), expected, 1e-5)


def test_a_float64_mean_is_not_rounded_to_float32(backend):
    p = Problem.draw((8, 8, 14, 14), offset=1e4)
    _, p.mean, p.var, _ = reference.batch_norm_train(p.x, None, None)
    assert peak(p.mean - p.mean.astype(F32)) > 1e-4
    assert_within(p.check_inference(backend), reference.batch_norm(p.x, p.scale, p.bias, p.mean, p.var), 1e-5)


def outlier_first(x):
    x[0, :, 0, 0] = 1e4


def outlier_in_each_plane(x):
    x[:, :, 0, 0] += 1e3


def drifting(x):
    x += 1e4 + 100 * np.arange(len(x), dtype=F32).reshape(-1, 1, 1, 1)


def constant(x):
    x[...] = 1234.567


def zeros_then_offset(x):
    x[1:] += 1e4


def tiny(x):
    x *= 1e-12


def vast(x):
    x *= 1e15


@pytest.mark.parametrize("arrange", [np.asarray, channels_last])
@pytest.mark.parametrize(
    "spoil", [outlier_first, outlier_in_each_plane, drifting, constant, zeros_then_offset, tiny, vast]
)
def test_data_that_defeats_a_fixed_pivot(spoil, arrange, backend):
    p = Problem.draw((32, 8, 28, 28))
    spoil(p.x)
    p.x, p.dy = arrange(p.x), arrange(p.dy)
    p.check_train(backend)
    p.check_backward(backend)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_halves_accumulate_in_float32_or_better(dtype, backend):
    # 25088 values near 100: their sum and their squares' overflow float16, and stall bfloat16.
    p = Problem.draw((32, 8, 28, 28), dtype, offset=100)
    p.check_train(backend)
    p.check_backward(backend)


@pytest.mark.parametrize("arrange", [np.asarray, channels_last])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_value_spoils_its_own_channel_only(poison, arrange, backend):
    p = Problem.draw((4, 8, 6, 6))
    x = arrange(p.x)
    clean = bnlab.batch_norm_train(x, p.scale, p.bias, backend=backend)[0]
    x[2, 3, 1, 1] = poison
    y, _, var, _ = bnlab.batch_norm_train(x, p.scale, p.bias, backend=backend)
    assert np.isnan(y[:, 3]).all()
    assert np.isnan(var[3])
    assert np.array_equal(np.delete(y, 3, 1), np.delete(clean, 3, 1))


def test_relu_passes_nan_on(backend):
    p = Problem.draw((4, 8, 6, 6), fused=True)
    p.x[0, 0, 0, 0] = np.nan
    y = bnlab.batch_norm(p.x, p.scale, p.bias, p.mean, p.var, **p.options, backend=backend)
    assert np.array_equal(np.isnan(y), np.isnan(p.x))


@pytest.mark.parametrize(("where", "shape", "strategy"), schedules((16, 8, 28, 28), (2000, 40)), ids=str)
def test_two_runs_give_the_same_bits(where, shape, strategy):
    p = Problem.draw(shape)
    first, second = (
        [*p.check_train(where, strategy=strategy), *p.check_backward(where, strategy=strategy)]
        for _ in range(2)
    )
    assert [a.tobytes() for a in first] == [a.tobytes() for a in second]


@pytest.mark.parametrize("training", [True, False])
def test_gradients_match_finite_differences(training, backend):
    p = Problem.draw((3, 2, 2, 2), F64)

    def forward():
        if training:
            return bnlab.batch_norm_train(p.x, p.scale, p.bias, backend=backend)
        y = bnlab.batch_norm(p.x, p.scale, p.bias, p.mean, p.var, backend=backend)
        return y, p.mean, p.var, 1 / np.sqrt(p.var + 1e-5)

    def slope(array, index, step=1e-5):
        losses, kept = [], array[index]
        for array[index] in (kept + step, kept - step):
            losses.append((forward()[0] * p.dy).sum())
        array[index] = kept
        return (losses[0] - losses[1]) / (2 * step)

    _, mean, _, inv_std = forward()
    gradients = bnlab.batch_norm_backward(
        p.dy, p.x, p.scale, mean, inv_std, training=training, backend=backend
    )
    for array, gradient in zip((p.x, p.scale, p.bias), gradients, strict=True):
        assert_within(gradient.ravel(), [slope(array, i) for i in np.ndindex(array.shape)], 1e-8)


@pytest.mark.parametrize("fused", [False, True])
def test_gradients_match_pytorchs_float64_autograd(fused, backend):
    torch = pytest.importorskip("torch", reason="PyTorch is the witness")
    p = Problem.draw((5, 3, 4, 7), F64, fused=fused)
    leaves = [torch.tensor(a, requires_grad=True) for a in (p.x, p.scale, p.bias, p.residual)[: 3 + fused]]
    output = torch.nn.functional.batch_norm(leaves[0], None, None, *leaves[1:3], training=True)
    output = (output + leaves[3]).relu() if fused else output
    expected = torch.autograd.grad(output, leaves, torch.tensor(p.dy))

    y, mean, _, inv_std = p.check_train(backend)
    fusion = {"y": y, "activation": "relu", "residual_grad": True} if fused else {}
    gradients = bnlab.batch_norm_backward(p.dy, p.x, p.scale, mean, inv_std, **fusion, backend=backend)
    for found, true in zip((y, *gradients), (output.detach(), *expected), strict=True):
        assert_within(found, true.numpy(), 1e-12)


@pytest.mark.parametrize("size", [1e-25, 1e30])
@pytest.mark.parametrize("shape", [(6, 3, 40), (200, 4)])
def test_values_whose_squares_leave_float32(shape, size, backend, rng):
    x, dy = rng.standard_normal((2, *shape), F32)
    x, scale = x * F32.type(size), ONES[: shape[1]]
    forward = bnlab.batch_norm_train(x, scale, scale, eps=0, backend=backend)
    true = reference.batch_norm_train(x, scale, scale, eps=0)
    gradients = bnlab.batch_norm_backward(dy, x, scale, forward[1], forward[3], backend=backend)
    true += reference.batch_norm_backward(dy, x, scale, true[1], true[3])
    for found, expected in zip(forward + gradients, true, strict=True):
        assert_within(found, expected, 1e-5 * peak(expected))
