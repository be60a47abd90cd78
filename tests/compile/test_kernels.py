"""Every family of kernels, in every type, against float64."""

from functools import cache

import numpy as np
import pytest

import bnlab
from bnlab import reference
from bnlab.dtypes import BFLOAT16, FLOATS
from bnlab.runtime.cuda import nvrtc
from bnlab.runtime.emulator import backend as emulated
from bnlab.runtime.emulator.checked import CheckedModule
from tests.compile.graphs import Builder, assert_close, every_kernel, exact, mlp


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_kernel(backend, dtype):
    proto, inputs = every_kernel(dtype)
    model = bnlab.compile(proto, backend=backend, poison=True)
    for batch in (2, 61) if dtype == np.float32 else (13,):
        given = inputs(batch)
        outputs = model(*given)
        assert {y.dtype for y in outputs} == {dtype}
        assert_close(outputs, exact(proto, *given))


def test_no_kernel_races_or_strays_out_of_bounds(monkeypatch):
    monkeypatch.setattr(emulated, "backend", lambda: emulated.Emulated(load=CheckedModule))
    proto, inputs = every_kernel(np.float32)
    given = inputs(35)
    assert_close(bnlab.compile(proto, backend="emulator", poison=True)(*given), exact(proto, *given))


def test_every_kernel_unfused(backend):
    proto, inputs = every_kernel(np.float32)
    given = inputs(7)
    assert_close(bnlab.compile(proto, backend=backend, fuse=False, poison=True)(*given), exact(proto, *given))


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nvrtc_compiles_every_variant(dtype, arch):
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC")
    source = bnlab.compile(every_kernel(dtype)[0]).source("cuda")
    for kernel in ("dense_chain2", "dense_", "product_", "bn_line", "_packs", "softmax_block", "mean_block"):
        assert kernel in source
    assert nvrtc.compile_cubin(source, arch).stat().st_size


@cache
def compiled_mlp(backend):
    return bnlab.compile(mlp(16, 64, 32, 32, 5), backend=backend, poison=True)


@pytest.mark.parametrize("batch", [0, 1, 5, 12, 31, 49, 256, 1025])
def test_a_chain_of_layers_is_one_launch_at_any_batch(backend, batch, rng):
    model, x = compiled_mlp(backend), rng.standard_normal((batch, 16), np.float32)
    y = model(x)
    assert_close(y, exact(mlp(16, 64, 32, 32, 5), x))
    assert [choice.kernels for step in model.plan for choice in step.choices] == [("dense_chain4_f32",)]
    assert np.array_equal(model(x[-1:]), y[-1:])  # a row's bits don't depend on its place


def test_large_products(backend):
    """Large enough for BLAS and cuBLAS, for several tiles, and for threads to split the columns."""
    g = Builder()
    a, b = g.input([300, "m"]), g.input([260, 300])
    y = g("Relu", g.bn(g("Gemm", a, b, g.random(260), transA=1, transB=1), 260))
    proto = g.model(g.linear(y, 260, 270))
    given = g.random(300, 250), g.random(260, 300)
    model = bnlab.compile(proto, backend=backend, poison=True)
    assert_close(model(*given), exact(proto, *given))
    assert model.plan[0].choices[0].strategy == ("tiles" if backend == "emulator" else "library")


@pytest.mark.parametrize("fuse", [True, False])
def test_bn_after_a_product_stays_exact_far_from_zero(backend, fuse, rng):
    x = (1e4 + rng.standard_normal((64, 8))).astype(np.float32)
    g = Builder()
    mean, var = x.mean(0, np.float64), x.var(0, np.float64)  # float64 statistics, which a float can't hold
    product = g("Gemm", g.input(["batch", 8]), np.eye(8, dtype=np.float32), np.zeros(8, np.float32))
    proto = g.model(g("BatchNormalization", product, g.random(8), g.random(8), mean, var))
    model = bnlab.compile(proto, backend=backend, fuse=fuse, poison=True)
    assert np.abs(model(x) - exact(proto, x)[0]).max() < 1e-5
    assert len(model.plan) == (1 if fuse else 2)


def test_a_large_bias_cancels_against_the_mean_before_rounding(backend, rng):
    g = Builder()
    bias, ones = g.random(8) + 1e4, np.ones(8, np.float32)
    product = g("Gemm", g.input(["batch", 8]), g.random(8, 8), bias)
    proto = g.model(g("BatchNormalization", product, ones, ones, bias + 0.25, ones))
    x = g.random(64, 8)
    assert np.abs(bnlab.compile(proto, backend=backend)(x) - exact(proto, x)[0]).max() < 1e-5


def test_bn_of_every_rank_with_mixed_and_computed_parameters(backend, plain):
    g = Builder(opset=15, dtype=np.float16)
    shapes = [(7,), (7, 3), (2, 3, 5), (2, 3, 4, 5), (2, 3, 2, 3, 2), (1, 3, 2, 1, 2, 3)]
    given, outputs = [], []
    for shape in shapes:
        channels = shape[1] if len(shape) > 1 else 1
        x, raw = g.input([None] * len(shape)), g.input([channels], np.float32)
        scale, bias, mean, _ = g.statistics(channels)
        parameters = (
            scale.astype(BFLOAT16),
            bias.astype(BFLOAT16),
            mean.astype(np.float32),
            g("Mul", raw, raw),
        )
        outputs.append(g("BatchNormalization", x, *parameters))
        given += [g.random(*shape), g.random(channels, low=1, high=2).astype(np.float32)]
    proto = g.model(*outputs)
    assert_close(
        bnlab.compile(proto, backend=backend, plain=plain, poison=True)(*given), exact(proto, *given)
    )


def test_casts_round(backend, plain):
    g = Builder(opset=19)
    x = g.input([3, 11])
    half = g("Cast", x, to=10)
    back = g("CastLike", g("Cast", half, to=11), x)
    proto = g.model(half, g("Sub", back, x), g("Cast", x, to=16))
    value = g.random(3, 11)
    half, lost, brain = bnlab.compile(proto, backend=backend, plain=plain, poison=True)(value)
    assert np.array_equal(half, value.astype(np.float16))
    assert np.array_equal(lost, half.astype(np.float32) - value)
    assert np.array_equal(brain, value.astype(BFLOAT16))


def test_nan_and_infinity_pass_through(backend, plain):
    g = Builder()
    x = g.input([2, 3])
    bounded = g("Clip", x, np.float32(-1), np.float32(1))
    proto = g.model(g("Relu", x), g("Sigmoid", x), g("Tanh", x), bounded, g("Softmax", x))
    value = np.array([[np.nan, np.inf, -200], [-np.inf, 1000, 1000]], np.float32)
    with np.errstate(all="ignore"):
        expected = exact(proto, value)
    for ours, theirs in zip(bnlab.compile(proto, backend=backend, plain=plain)(value), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-30)


@pytest.mark.parametrize(
    ("opset", "attributes", "count"), [(6, {}, 5), (9, {}, 5), (15, {"training_mode": 1}, 3)]
)
def test_training_nodes_give_all_their_outputs(backend, plain, opset, attributes, count):
    g = Builder(opset)
    scale, bias, old_mean, old_var = parameters = g.statistics(3)
    x = g.input(["n", 3, 4, 5])
    proto = g.model(*g("BatchNormalization", x, *parameters, outputs=count, momentum=0.75, **attributes))
    model = bnlab.compile(proto, backend=backend, plain=plain, poison=True)
    value = g.random(6, 3, 4, 5) + 100
    y, mean, var, _ = reference.batch_norm_train(value, scale, bias)
    expected = y, 0.75 * old_mean + 0.25 * mean, 0.75 * old_var + 0.25 * var, mean, var
    for _ in range(2):  # the stored statistics are constants, which a run must not change
        assert_close(model(value), expected[:count])
    assert_close(model(value[:0])[1:3], (old_mean, old_var))


def test_a_training_node_fuses_and_its_statistics_feed_other_nodes(backend):
    g = Builder(15)
    scale, bias, old_mean, _ = parameters = g.statistics(4)
    x = g.input([9, 4])
    first = g("BatchNormalization", x, *parameters, outputs=3, training_mode=1)
    second = g("BatchNormalization", x, *parameters, outputs=3, training_mode=1)
    proto = g.model(g("Relu", g("Add", first[0], x)), g("Add", second[0], g("Tanh", second[1])))
    value = g.random(9, 4)
    y, mean, _, _ = reference.batch_norm_train(value, scale, bias)
    model = bnlab.compile(proto, backend=backend, poison=True)
    assert_close(model(value), (np.maximum(y + value, 0), y + np.tanh(0.9 * old_mean + 0.1 * mean)))
    assert ("BatchNormalization", "Add", "Relu") in [step.operators for step in model.plan]
