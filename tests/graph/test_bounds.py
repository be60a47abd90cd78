import itertools
import json

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bnlab
from bnlab.bounding import propagate
from bnlab.errors import InputError, ModelError
from bnlab.zoo import data_path
from tests.graph.builders import Net, run

MARABOU = next(data_path("models").glob("*linear*.onnx"))
IMAGE = (1, 4, 6, 5)
AFFINE = {
    "conv": lambda n: n.add(
        "Conv", n.normal(6, 2, 3, 2), n.normal(6), group=2, strides=[2, 1], pads=[1, 0, 2, 1]
    ),
    "dilated": lambda n: n.add("Conv", n.normal(2, 4, 2, 2), dilations=[2, 3]).random_bn(2),
    "upper": lambda n: n.add("Conv", n.normal(2, 4, 3, 2), auto_pad="SAME_UPPER", strides=[2, 2]),
    "lower": lambda n: n.add("Conv", n.normal(2, 4, 3, 2), auto_pad="SAME_LOWER", strides=[2, 2]),
    "transposed": lambda n: n.add(
        "ConvTranspose",
        n.normal(4, 3, 2, 3),
        group=2,
        strides=[2, 3],
        pads=[1, 0, 0, 2],
        output_padding=[1, 1],
    ),
    "same transposed": lambda n: n.add(
        "ConvTranspose", n.normal(4, 1, 3, 3), auto_pad="SAME_UPPER", strides=[2, 2]
    ),
    "sized transposed": lambda n: n.add(
        "ConvTranspose", n.normal(4, 1, 3, 3), output_shape=[12, 10], strides=[2, 2]
    ),
    "pad": lambda n: n.add("Pad", np.array([0, 0, 1, -1, 0, 1, 0, 2]), 0.5).add("GlobalAveragePool"),
    "reflect": lambda n: n.add("Pad", np.array([0, 0, 2, 0, 0, 0, 1, 1]), mode="reflect").add(
        "MatMul", n.normal(6, 2)
    ),
    "split": lambda n: n.add("Split", axis=1, extra=["rest"]).add("Mean", "rest"),
    "nearest": lambda n: n.add("Resize", "", np.float32([1, 1, 2, 0.6])).add("MatMul", n.normal(3, 2)),
    "bilinear": lambda n: n.add("Resize", "", np.float32([1, 1, 0.5, 2]), mode="linear"),
    "bicubic": lambda n: n.add("Resize", "", np.float32([1, 1, 2, 2]), mode="cubic"),
    "masked": lambda n: n.add("Neg").add("Where", n.last, "x", x=n.constant(n.normal(6, 5) > 0)),
    "repeat": lambda n: n.add("Tile", np.array([1, 1, 2, 1])).add("Expand", np.array([2, 1, 1, 1])),
    "pool": lambda n: n.add(
        "AveragePool", kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1
    ),
    "padded pool": lambda n: n.add("AveragePool", kernel_shape=[2, 2], pads=[1] * 4, count_include_pad=1),
    "global": lambda n: (
        n.add("GlobalAveragePool").add("Flatten").add("Gemm", n.normal(3, 4), [1], transB=1, beta=2.0)
    ),
    "moves": lambda n: (
        n.add("Transpose", perm=[0, 2, 3, 1])
        .add("Reshape", np.array([1, 4, -1, 5]))
        .add("Concat", "x", axis=2)
    ),
    "arithmetic": lambda n: (
        n.add("Mul", n.normal(4, 1, 1)).add("Sub", "x").add("Div", -3).add("Neg").add("Dropout")
    ),
    "matmul": lambda n: n.add("MatMul", n.normal(4, 5, 2)).add(
        "MatMul", n.last, x=n.constant(n.normal(3, 6))
    ),
    "reduce": lambda n: n.add("ReduceMean", axes=[-1, 1], keepdims=0).add("ReduceSum", np.array([0])),
    "shape": lambda n: n.add("Shape").add("Gather", np.array([1, 0, 3, 2])).add("Reshape", n.last, x="x"),
}
ACTIVATIONS = [
    "Relu",
    "LeakyRelu",
    "Sigmoid",
    "Tanh",
    "Clip",
    "Elu",
    "Softplus",
    "Softsign",
    "HardSigmoid",
    "Abs",
    "Asinh",
    "Atan",
    "Celu",
    "Erf",
    "Selu",
]


def test_the_published_network():
    lower, upper = bnlab.bounds(MARABOU, [0, 0], [1, 1])
    np.testing.assert_allclose([lower.item(), upper.item()], [6, 9.9999800001], rtol=1e-10)
    matrix, offset = bnlab.collapse(MARABOU)
    np.testing.assert_allclose(matrix, [[1.99999, 1.99999]], rtol=1e-9)
    np.testing.assert_allclose(offset, [6])
    (node,) = bnlab.equations(MARABOU)
    assert node.lines() == [
        "0.999995 * x[0] - y[0] = -1",
        "0 * x[1] - y[1] = -2",
        "0.999995 * x[2] - y[2] = -3",
    ]
    assert node.lines()[1] in node._repr_html_()


def test_the_original_file(onnx_files):
    limits = bnlab.bounds(onnx_files / "marabou/linear2-3_bn1-linear3-1/model.onnx", 0, 1)
    np.testing.assert_allclose(limits, [[[6]], [[9.99998]]])


def test_equations_hold_for_every_element():
    net = Net((2, 3, 2, 2)).random_bn(3)
    x, ((a, rhs),) = net.sample(), (node.per_element() for node in bnlab.equations(net.model()))
    np.testing.assert_allclose(a * x.ravel() - run(net.model(), x)[0].ravel(), rhs, atol=1e-5)


@pytest.mark.parametrize("name", AFFINE)
def test_affine_networks_collapse_and_reach_their_bounds(name, monkeypatch):
    monkeypatch.setattr(propagate, "MAX_TERMS", 20_000)  # so that the inputs take several passes
    net = AFFINE[name](Net(IMAGE))
    model, x = net.model(), net.sample()
    matrix, offset = bnlab.collapse(model)
    np.testing.assert_allclose(matrix @ x.ravel() + offset, run(model, x)[0].ravel(), atol=2e-5)
    lower, upper = bnlab.bounds(model, x - 0.5, x + 0.5)
    corner = np.float32(np.sign(matrix[-1]).reshape(IMAGE) / 2)
    np.testing.assert_allclose(run(model, x + corner)[0].flat[-1], upper.flat[-1], atol=2e-5)
    np.testing.assert_allclose(run(model, x - corner)[0].flat[-1], lower.flat[-1], atol=2e-5)
    loose = bnlab.bounds(model, x - 0.5, x + 0.5, intervals=True)
    assert (loose[0] <= lower + 1e-12).all()
    assert (loose[1] >= upper - 1e-12).all()


def test_largest_and_smallest_values():
    net = Net((1, 1, 2)).add("Max", [[[1, -5]]]).add("Min", 9).add("GlobalMaxPool").add("Sqrt").add("Log")
    np.testing.assert_allclose(bnlab.bounds(net.model(), -2, 16), [[[[0]]], [[[np.log(3)]]]], atol=1e-15)


def test_a_wide_box_keeps_its_small_end():
    assert bnlab.bounds(Net((1, 1)).add("Relu").model(), -1e30, 1)[1] >= 1


def test_an_old_prelu_has_one_slope_a_channel():
    model = Net((1, 2, 2), opset=6).add("PRelu", [1, 2]).model()
    np.testing.assert_array_equal(bnlab.bounds(model, -1, 0)[0], [[[-1, -1], [-2, -2]]])


@pytest.mark.parametrize(("shape", "flip"), [((3,), 1), ((3, 3, 3), 0), ((3, 3, 3), 1), ((2, 1, 3, 5), 1)])
def test_gemm_takes_any_rank_from_opset_29(shape, flip):
    net = Net(shape, opset=29)
    x, weight, bias = net.sample(), np.float32(net.normal(3, 4)), np.float32(net.normal(4))
    expected = (x.swapaxes(-1, -2) if flip and x.ndim > 1 else x) @ weight + bias
    model = net.add("Gemm", weight, bias, transA=flip).model()
    np.testing.assert_allclose(bnlab.bounds(model, x, x), [expected] * 2, atol=1e-5)


def test_a_constant_is_cast_as_the_model_casts_it():
    net = Net((1,), np.float16).add("CastLike", "x", x="tenth").add("Mul", "x")
    net.initializers.append(onnx.numpy_helper.from_array(np.float64([0.1]), "tenth"))
    np.testing.assert_array_equal(bnlab.bounds(net.model(), 0, 1), [[0], [np.float16(0.1)]])


def test_silu_and_squares_keep_their_floor():
    silu = Net((1,)).add("Sigmoid").add("Mul", "x").model()
    np.testing.assert_allclose(bnlab.bounds(silu, -1e9, 30), [[-0.278464542761], [30]])
    norm = Net((1, 2)).add("Mul", "x").add("ReduceSum").add("Sqrt").model()
    np.testing.assert_array_equal(bnlab.bounds(norm, [-3, -1], [2, 4]), [[[0]], [[5]]])


def test_collapse_needs_a_whole_shape():
    with pytest.raises(InputError, match="shape is 2"):
        bnlab.collapse(MARABOU, 2)


def test_integer_division_is_refused():
    with pytest.raises(ModelError, match="integer division"):
        bnlab.bounds(Net((1, 1), np.int64).add("Div", 2).model(), 1, 3)


def test_one_mixing_layer_is_exact_at_any_size():
    net = Net((1, 2, 300, 300)).bn(2, scale=[2, -1], epsilon=0.0).add("Conv", np.ones((1, 2, 1, 1)))
    lower, upper = bnlab.bounds(net.bn(1, bias=1, epsilon=0.0).model(), 0, 1)
    assert (set(lower.flat), set(upper.flat)) == ({0}, {3})


@pytest.mark.parametrize("copy", [("MatMul", [[1, 1]]), ("Mul", [[1, 1]]), ("Concat", "x")])
def test_copies_of_an_input_cancel(copy):
    net = Net((1, 1)).add(*copy, **{"axis": 1} if "x" in copy else {}).add("MatMul", [[1], [-1]])
    np.testing.assert_array_equal(bnlab.bounds(net.model(), -1, 1), [[[0]], [[0]]])


def test_dependence_is_kept_where_intervals_lose_it():
    net = Net((1, 1)).add("MatMul", [[1, 1]]).add("Relu").add("MatMul", [[1], [-1]])
    np.testing.assert_array_equal(bnlab.bounds(net.model(), 1, 2), [[[0]], [[0]]])
    np.testing.assert_array_equal(bnlab.bounds(net.model(), 1, 2, intervals=True), [[[-1]], [[1]]])


@settings(max_examples=80)
@given(
    st.lists(st.sampled_from([*ACTIVATIONS, "Softmax", "LogSoftmax", "PRelu"]), min_size=1, max_size=3),
    st.sampled_from([0, 0.01, 0.3, 3]),
    st.integers(0, 99),
)
def test_bounds_are_sound_and_no_looser_than_intervals(activations, radius, seed):
    net = Net(("N", 3), seed=seed)
    for activation in activations:
        skip = net.last
        net.add("Gemm", net.normal(3, 3)).random_bn(3)
        net.add(activation, *{"Clip": (-0.5, 1), "PRelu": [net.normal(3)]}.get(activation, ())).add(
            "Sub", skip
        )
    model, centre = net.model(), net.normal(3)
    lower, upper = bnlab.bounds(model, centre - radius, centre + radius)
    steps = np.concatenate([list(itertools.product([-1, 1], repeat=3)), net.rng.uniform(-1, 1, (500, 3))])
    (y,) = run(model, np.float32(centre + radius * steps))
    rounding = 1e-4 * (1 + np.abs(y).max())
    assert ((lower - rounding <= y) & (y <= upper + rounding)).all()
    least, most = bnlab.bounds(model, centre - radius, centre + radius, intervals=True)
    assert ((least <= lower + 1e-9) & (upper <= most + 1e-9)).all()
    assert radius or np.allclose(lower, upper)


@pytest.mark.parametrize("opset", [11, 13])
def test_a_point_passes_through_max_pool_and_softmax(opset):
    net = Net(IMAGE, opset=opset).add(
        "MaxPool", kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1
    )
    model, x = net.add("Softmax", axis=2).model(), net.sample()
    np.testing.assert_allclose(bnlab.bounds(model, x, x), run(model, x) * 2, rtol=1e-5)


def test_the_cnn_is_bounded(onnx_files, rng):
    path, x = onnx_files / "burn-onnx/mnist/model.onnx", rng.random((1, 1, 28, 28), np.float32)
    lower, upper = bnlab.bounds(path, x - 1e-4, x + 1e-4)
    (y,) = run(model := bnlab.fold(path), x, model.graph.input[0].name)
    assert ((lower < y) & (y < upper)).all()


def test_several_inputs_and_outputs():
    net = Net((2,)).add("Sub", "z", name="a").add("Add", "z", name="b")
    model = net.model("a.out", "b.out")
    model.graph.input.append(net.value("z", (2,)))
    lower, upper = bnlab.bounds(model, {"x": 0, "z": [0, 1]}, {"x": 1, "z": 2})
    np.testing.assert_array_equal([lower, upper], [[[-2, -2], [0, 0]], [[1, 0], [1, 1]]])
    with pytest.raises(InputError, match="dicts"):
        bnlab.bounds(model, 0, 1)


@pytest.mark.parametrize(
    ("lower", "upper", "match"),
    [
        (1, 0, "swapped"),
        (0, np.inf, "not finite"),
        ([0] * 3, 1, "doesn't fit"),
        ([0] * 3, [1] * 2, "one shape"),
    ],
)
def test_bad_boxes(lower, upper, match):
    with pytest.raises(InputError, match=match):
        bnlab.bounds(MARABOU, lower, upper)


def test_what_has_no_bound_is_refused():
    for net, match in [
        (Net((2, 1)).add("Sin").add("Cos"), "Sin node 'Sin0', Cos node 'Cos1'"),
        (Net((2, 1)).add("PRelu", "x"), "depends on the input"),
        (Net((2, 1)).add("Sub", 0.5).add("Div", "x"), "not finite after Div"),
        (Net((2, 1), np.int32).add("ReduceMean"), "truncates"),
        (Net((2, 1), np.uint8).add("Sub", 1), "may not fit uint8"),
        (Net((2, 1)).bn(1, training_mode=1, extra="ab"), "training mode"),
        (Net((2, 1)).bn(1, var=-1), "not finite"),
    ]:
        with pytest.raises(ModelError, match=match):
            bnlab.bounds(net.model(), 0, 1)
    with pytest.raises(ModelError, match="not affine: it has Relu"):
        bnlab.collapse(Net((1, 2)).add("Relu").model())
    with pytest.raises(ModelError, match="not affine: it has Mul"):
        bnlab.collapse(Net((1, 2)).add("Neg").add("Mul", "x").model())
    with pytest.raises(InputError, match="intervals=True"):
        bnlab.bounds(Net((1, 2, 300, 300)).bn(2).add("Sub", "x").model(), 0, 1)


def test_command(cli):
    result = cli("bounds", MARABOU, "--lower", "0,0", "--upper", "1", "--equations")
    assert result.code == 0
    assert all(text in result.out for text in ("Exact", "9.99998", "y[2] = -3"))
    report = json.loads(cli("bounds", MARABOU, "--lower", "-1", "--upper", "0", "--json").out)
    assert report["outputs"][0]["upper"] == [[6]]


def test_the_command_prints_its_digits_rounded_outward(cli, tmp_path):
    onnx.save(Net((1,)).add("Div", 3).model(), tmp_path / "m.onnx")
    assert cli("bounds", tmp_path / "m.onnx", "--lower", "2", "--upper", "4").out.split()[-2:] == [
        "0.666666666",
        "1.33333334",
    ]
