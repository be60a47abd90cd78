"""The forms that operators had in older opsets, and shape arithmetic."""

import numpy as np
import onnx
import pytest

import bnlab
from bnlab import reference
from tests.compile.graphs import Builder, assert_close, exact


def softmax(x, axes):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


def test_opset_6(backend, plain):
    g = Builder(6)
    x, value = g.input([2, 3, 4]), g.random(2, 3, 4)
    column, matrix, bias, statistics = g.random(3), g.random(12, 5), g.random(5), g.statistics(3, 4)
    wide = value.astype(np.float64)
    per_element = reference.batch_norm(wide.reshape(2, 12), *(p.ravel() for p in statistics))
    per_channel = g.statistics(3)
    cases = [
        (g("Sub", x, column, broadcast=1, axis=1), wide - column[:, None]),
        (g("Gemm", g("Flatten", x), matrix, bias, broadcast=1), wide.reshape(2, 12) @ matrix + bias),
        (g("Clip", x, min=-0.25), np.maximum(wide, -0.25)),
        (g("Softmax", x), softmax(wide, (1, 2))),
        (g("LogSoftmax", x, axis=0), np.log(softmax(wide, (0, 1, 2)))),
        (g("Squeeze", g("Unsqueeze", x, axes=[0, 3]), axes=[0]), wide[:, :, None]),
        (g("ReduceMean", x, axes=[0, 2], keepdims=0), wide.mean((0, 2))),
        (g("Dropout", x, is_test=1), wide),
        (g("BatchNormalization", x, *statistics, is_test=1, spatial=0), per_element.reshape(2, 3, 4)),
        (
            g("BatchNormalization", x, *per_channel, is_test=1, spatial=0),
            reference.batch_norm(wide, *per_channel),
        ),
    ]
    model = bnlab.compile(g.model(*(name for name, _ in cases)), backend=backend, plain=plain, poison=True)
    assert_close(model(value), [expected for _, expected in cases])


@pytest.mark.parametrize("opset", [7, 8, 9, 13, 14, 15, 22])
def test_bn_is_inference_by_default(opset):
    g = Builder(opset)
    ones, zeros = np.ones(1, np.float32), np.zeros(1, np.float32)
    proto = g.model(g("BatchNormalization", g.input([2, 1]), ones, zeros, zeros, ones))
    np.testing.assert_allclose(bnlab.compile(proto)(np.float32([[1], [3]])), [[1], [3]], rtol=1e-5)


def test_shape_arithmetic_keeps_sizes_dynamic():
    g = Builder()
    x = g.input(["n", 3, "h", "w"])
    shape = g("Shape", x)
    n, h, w = (g("Unsqueeze", g("Gather", shape, np.array(axis)), np.array([0])) for axis in (0, 2, 3))
    channels = g("Slice", shape, np.array([1]), np.array([2]))
    ones = g("Expand", g("CastLike", np.float64(1), x), channels)
    y = g("BatchNormalization", x, ones, g("ConstantOfShape", channels), g.random(3), ones)
    flat = g("Reshape", y, g("Concat", n, np.array([-1]), g("Mul", h, w), axis=0))
    proto = g.model(g("Add", flat, g("Expand", np.float32(2), g("Shape", flat))))
    model = bnlab.compile(proto, poison=True)
    assert [step.operators for step in model.plan] == [("BatchNormalization",), ("Expand", "Add")]
    for shape in [(2, 3, 4, 5), (1, 3, 1, 7)]:
        value = g.random(*shape)
        assert_close(model(value), exact(proto, value))


def test_a_call_that_breaks_an_assumption_gets_its_own_trace():
    g = Builder()
    a, b = g.input(["n", 1, 3]), g.input(["m", 1, 3])
    proto = g.model(g("Squeeze", g("Add", a, b)))
    model = bnlab.compile(proto)
    for n, m in [(4, 4), (4, 1), (1, 1)]:
        given = g.random(n, 1, 3), g.random(m, 1, 3)
        assert_close(model(*given), exact(proto, *given))
    with pytest.raises(
        bnlab.BnlabError, match=r"Add node 'add0'.*\(4, 1, 3\) and \(2, 1, 3\) don't broadcast"
    ):
        model(g.random(4, 1, 3), g.random(2, 1, 3))


def test_a_size_used_as_data_or_an_unknown_rank_is_decided_by_the_call():
    g = Builder()
    x = g.input(None)
    count = g("Gather", g("Shape", x), np.array(0))
    model = bnlab.compile(g.model(g("Div", x, g("Cast", count, to=1)), count))
    assert "first call" in str(model.plan)
    with pytest.raises(bnlab.BnlabError, match="Call the model once"):
        model.source("cpp")
    for shape in [(4, 2), (8,)]:
        y, n = model(np.ones(shape, np.float32))
        assert (n, n.dtype) == (shape[0], np.int64)
        assert np.array_equal(y, np.full(shape, 1 / shape[0]))
    assert "div_f32" in model.source("cuda")


def test_shapes_given_at_run_time_are_followed_by_value():
    g = Builder()
    model = bnlab.compile(g.model(g("Reshape", g.input([2, 6]), g.input([2], np.int64))))
    x, shape = g.random(2, 6), np.array([3, 4])
    assert np.array_equal(model(x, shape), x.reshape(3, 4))
    shape[:] = -1, 2
    assert np.array_equal(model(x, shape), x.reshape(6, 2))
    with pytest.raises(bnlab.BnlabError, match=r"can't reshape \(2, 6\) to \(5, 5\)"):
        model(x, np.array([5, 5]))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("like", [False, True])
@pytest.mark.parametrize(
    ("kind", "largest", "beyond"),
    [
        ("E4M3FN", 448, np.nan),
        ("E4M3FNUZ", 240, np.nan),
        ("E5M2", 57344, np.inf),
        ("E5M2FNUZ", 57344, np.nan),
    ],
)
def test_a_constant_cast_to_float8_saturates(kind, largest, beyond, like, saturate):
    g, to = Builder(24), getattr(onnx.TensorProto, f"FLOAT8{kind}")
    values, other = (
        np.float32([1e6, -np.inf, 1.06, np.nan]),
        np.zeros(1, onnx.helper.tensor_dtype_to_np_dtype(to)),
    )
    narrow = (
        g("CastLike", values, other, saturate=saturate)
        if like
        else g("Cast", values, to=to, saturate=saturate)
    )
    y = bnlab.compile(g.model(g("Add", g.input([4]), g("Cast", narrow, to=1))))(np.zeros(4, np.float32))
    end = largest if saturate else beyond
    np.testing.assert_array_equal(y, [end, -end, 1, np.nan])


@pytest.mark.parametrize(("mode", "expected"), [("up", [2, 4]), ("down", [1, 2]), ("nearest", [1, 4])])
def test_a_constant_cast_to_a_power_of_two_rounds_as_told(mode, expected):
    g = Builder(24)
    narrow = g("Cast", np.float32([1.1, 3.5]), to=onnx.TensorProto.FLOAT8E8M0, round_mode=mode)
    y = bnlab.compile(g.model(g("Add", g.input([2]), g("Cast", narrow, to=1))))(np.zeros(2, np.float32))
    np.testing.assert_array_equal(y, expected)


def test_exported_modules_match_pytorch(tmp_path):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    nn = torch.nn
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.BatchNorm2d(3, affine=False),
        nn.BatchNorm2d(3, track_running_stats=False),
        nn.ReLU6(),
        nn.Flatten(2),
        nn.Linear(20, 6),
        nn.BatchNorm1d(3, affine=False, track_running_stats=False),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(18, 4, bias=False),
        nn.BatchNorm1d(4),
        nn.LogSoftmax(1),
    ).eval()
    model = bnlab.compile(bnlab.export(module, torch.randn(2, 3, 4, 5), tmp_path / "m.onnx"), poison=True)
    x = torch.randn(7, 3, 4, 5)
    y = model(x)
    assert isinstance(y, torch.Tensor)
    assert_close(y.numpy(), [module.double()(x.double()).detach().numpy()])
