"""The plain kernels: what their text is like, and their results beside float64 and the tuned kernels."""

import re
from pathlib import Path

import numpy as np
import pytest

import bnlab
from bnlab import reference
from bnlab.dtypes import BFLOAT16, FLOAT32, FLOAT64, FLOATS
from bnlab.runtime.cuda import nvrtc
from bnlab.runtime.emulator import backend as emulated
from bnlab.runtime.emulator.checked import CheckedModule
from tests.compile.graphs import Builder, assert_close, every_kernel, exact, mlp, widened
from tests.operator.test_magnitudes import WIDE, Sweep

SOFIE = Path(__file__).parents[2] / "models" / "sofie_batchnorm2d.onnx"


@pytest.fixture(autouse=True)
def check_every_access(monkeypatch):
    monkeypatch.setattr(emulated, "backend", lambda: emulated.Emulated(load=CheckedModule))


def compile_plain(proto, backend="auto"):
    return bnlab.compile(proto, backend=backend, plain=True, poison=True)


def test_sofie_fits_on_a_screen():
    source = compile_plain(SOFIE).source("cuda")
    assert len(source.splitlines()) <= 35
    assert source.count("__global__") == 1
    assert "x[i] - mean[c]" in source


@pytest.mark.parametrize("target", ["cuda", "cpp"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_text_defines_nothing_that_it_does_not_use(dtype, target):
    for proto in mlp(2, 1, dtype=dtype), training_and_reductions(dtype)[1]:
        code = re.sub("//.*", "", compile_plain(proto).source(target))
        defined = re.findall(r"(?m)^(?:#define|struct) (\w+)", code) + re.findall(r"(?m)^\w.*? (\w+)\(", code)
        unused = {name for name in defined if len(re.findall(rf"\b{name}\b", code)) == defined.count(name)}
        assert {name for name in unused if "_kernel" not in name} == ({"run"} if target == "cpp" else set())


def test_layers_share_their_kernels():
    model = compile_plain(mlp(4, 8, 6, 5, 1))
    assert [step.operators for step in model.plan[:3]] == [("Gemm",), ("BatchNormalization",), ("Relu",)]
    assert {step.fusion for step in model.plan} == {""}
    kernels = re.findall(r"__global__ void (\w+)", model.source("cuda"))
    assert kernels == ["gemm_kernel", "batch_norm_kernel", "relu_kernel"]


@pytest.mark.parametrize("dtype", [FLOAT64, BFLOAT16], ids=str)  # test_standalone.py has the others
def test_every_kernel(backend, dtype):
    proto, inputs = every_kernel(dtype)
    model = compile_plain(proto, backend)
    for batch in (13, 1):
        given = inputs(batch)
        assert_close(model(*given), exact(proto, *given))


def training_and_reductions(dtype):
    g = Builder(9, dtype)
    x = g.input(["n", 3, "length"])
    outputs = [
        *g.bn(x, 3, outputs=5),
        *(g(op, g("Transpose", x), axis=2) for op in ("Softmax", "LogSoftmax")),
        g("ReduceMean", x, axes=[0]),
        g("ReduceMean", x),
        g("MatMul", x, g("Transpose", x, perm=[0, 2, 1])),
        g("Concat", x, g("Gather", x, np.array([], np.int64), axis=1), x, axis=1),
    ]
    return g, g.model(*outputs)


def test_empty_tensors_give_what_the_tuned_kernels_give(backend):
    g, proto = training_and_reductions(FLOAT64)
    plain, tuned = compile_plain(proto, backend), bnlab.compile(proto, backend=backend, poison=True)
    for shape in (0, 3, 4), (2, 3, 0), (2, 3, 4):
        x = g.random(*shape)
        for ours, theirs in zip(plain(x), tuned(x), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-12, 1e-14, strict=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nvrtc_compiles_them_and_no_index_is_32_bits_wide(dtype):
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC")
    for proto in every_kernel(dtype)[0], training_and_reductions(dtype)[1]:
        source = compile_plain(proto).source("cuda")
        assert "warning" not in nvrtc.build(source, "sm_90").log
        kernels = source[source.index("__global__") :]
        assert not re.search(r"\b(int|unsigned)\b|(?<!\(long long\))blockIdx", kernels)


@pytest.mark.parametrize("size", [pytest.param(2**30 + 1, marks=pytest.mark.huge), 2**10 + 1])
def test_past_2_to_the_31_elements(size):
    """Both sizes divide by 5, and 2^31 doesn't: an index that wraps lands on another value."""
    g = Builder(dtype=np.float16)
    proto, period = g.model(g.bn(g.input([1, 2, "length"]), 2)), g.random(1, 2, 5)
    y = compile_plain(proto)(np.tile(period, size // 5)).reshape(2, -1, 5)
    assert_close(y[None, :, 0], exact(proto, period))
    assert (y.view(np.uint16) == y.view(np.uint16)[:, :1]).all()


@pytest.mark.skipif(np.finfo(WIDE).maxexp <= 1024, reason="the judge needs a long double wider than double")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_bn_at_the_ends_of_the_range(backend, dtype):
    sweep, g = Sweep(dtype, (3, -1, 12)), Builder(15, dtype)
    mean, var = sweep.stored()
    given = g.input(sweep.x.shape), sweep.scale, sweep.bias, mean, var
    trained = g("BatchNormalization", *given, epsilon=0.0, momentum=0.0, training_mode=1, outputs=3)
    proto = g.model(g("BatchNormalization", *given, epsilon=0.0), *trained)
    y, trained_y, batch_mean, batch_var = compile_plain(proto, backend)(sweep.x)
    sweep.check_output(y, sweep.along(mean), 1 / np.sqrt(sweep.along(var)))

    mean, var, inv_std = sweep.moments(0)
    spread = np.sqrt(var) + abs(mean)
    sweep.check("mean", batch_mean, mean, spread)
    sweep.check("var", batch_var, var, var)
    sweep.check_output(trained_y, mean, inv_std, inv_std < np.finfo(FLOAT64).max, spread)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_training_far_from_zero_and_on_a_constant_channel(backend, dtype):
    g = Builder(9, dtype)
    scale, bias, *_ = parameters = g.statistics(3)
    proto = g.model(*g("BatchNormalization", g.input(["n", 3]), *parameters, outputs=5))
    x = g.random(100_003, 3)
    x[:, 0] += 1e4
    x[:, 1] = 1.234e30
    y, _, _, mean, var = compile_plain(proto, backend)(x)
    true_y, true_mean, true_var, _ = reference.batch_norm_train(x, scale, bias, eps=float(np.float32(1e-5)))
    assert np.abs(widened(y) - true_y).max() < (3e-7 if dtype == FLOAT32 else 1e-11)
    np.testing.assert_allclose([mean, var], [true_mean, true_var], 1e-7 if dtype == FLOAT32 else 1e-13)
    assert var[1] == 0


def test_bounds_that_cross_or_are_absent(backend):
    g = Builder()
    x, low, high = g.input([5]), g.input([]), g.input([])
    one, nothing = np.float32(1), np.float32(-np.inf)
    proto = g.model(
        g("Clip", x, one, -one), g("Clip", x, "", one), g("Clip", x, "", nothing), g("Clip", x, low, high)
    )
    value = np.float32([-np.inf, -2, 0, 2, np.nan])
    bounds = [(1, -1), (-np.inf, 1), (-np.inf, -np.inf), (1, -1)]
    for y, (least, most) in zip(compile_plain(proto, backend)(value, 1.0, -1.0), bounds, strict=True):
        np.testing.assert_array_equal(y, np.minimum(np.maximum(value, least), most))


def test_shapes_with_missing_lone_and_empty_axes(cuda_backend):
    g, given = Builder(), []

    def data(*shape):
        given.append(g.random(*shape))
        return g.input(shape)

    proto = g.model(
        g("MatMul", data(3), data(3)),
        g("MatMul", data(2, 1, 3, 4), data(5, 4, 1)),
        g("MatMul", data(3, 0), data(0, 2)),
        g("Gemm", data(4, 1), data(3, 4), data(1, 3), transA=1, transB=1),
        g("Gemm", data(1, 4), data(3, 1), data(4, 1), transA=1, transB=1),
        g("Add", data(), data()),
        g("Add", data(0, 3), data(3)),
        g("Max", *(data(3) for _ in range(16))),
        g("Min", data(3), data(2, 1), data(4, 1, 1)),
        g("Transpose", data(2, 1, 3, 2, 1, 2, 3), perm=[6, 0, 5, 1, 2, 4, 3]),
        g("ReduceMean", data(2, 1, 3, 2, 2, 2, 3), axes=[1, 5]),
    )
    assert_close(compile_plain(proto, cuda_backend)(*given), exact(proto, *given))
