"""BatchNorm that a converter lowered to arithmetic, nodes that are another norm, and folding forwards."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bnlab
from tests.graph.builders import Net, count
from tests.graph.test_fold import fold_and_compare

FORMS = ["mul add", "written out", "frozen", "no affine"]
EPS = 2.0**-10


def lower(net, form, channels, shape=(-1, 1, 1), var=None):
    """Adds a BN in one of the forms that converters write, and returns its parameters."""
    x = net.last
    scale, bias, mean = (p.reshape(shape) for p in net.normal(3, channels))
    var = np.reshape(net.rng.uniform(0.3, 3, channels) if var is None else np.float64(var), shape)
    if form == "mul add":
        gain = scale / np.sqrt(var + EPS)
        net.add("Mul", x, x=net.constant(gain)).add("Add", bias - mean * gain)
        return {}
    std = net.add("Add", EPS, x=net.constant(var)).add("Sqrt").last
    if form == "frozen":
        gain = net.add("Reciprocal").add("Mul", scale).last
        product = net.add("Mul", gain, x=net.constant(mean)).last
        offset = net.add("Sub", product, x=net.constant(bias)).last
        net.add("Mul", gain, x=x).add("Add", offset)
    else:
        net.add("Sub", mean, x=x).add("Div", std)
        if form == "no affine":
            return {"mean": mean, "var": var}
        net.add("Mul", scale).add("Add", bias)
    return {"scale": scale, "bias": bias, "mean": mean, "var": var}


@pytest.mark.parametrize("form", FORMS)
def test_a_lowered_batch_norm_is_audited_and_folded(form):
    net = Net((2, 2, 4, 4))
    parameters = lower(net.add("Conv", net.normal(3, 2, 3, 3), name="conv"), form, 3)
    model = net.add("Relu").model()
    report = bnlab.audit(model, net.sample())
    (layer,) = report.layers
    assert (report.ok, layer.folds_into, layer.eps) == (True, "Conv node 'conv'", EPS if parameters else None)
    assert "1 lowered BatchNorm" in str(report)
    assert "no_batch_norm" not in [finding.kind for finding in report.findings]
    for role, values in parameters.items():
        np.testing.assert_allclose(layer.values[role], values.ravel(), rtol=1e-5)
    assert fold_and_compare(model, net.sample())[1].lowered == 1
    folded = bnlab.fold(model)
    assert ([node.op_type for node in folded.graph.node], len(folded.graph.initializer)) == (
        ["Conv", "Relu"],
        2,
    )


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("form", "var", "kind"),
    [
        ("frozen", [0, 0, 0], "placeholder_statistics"),
        ("written out", [1, -1, 1], "negative_variance"),
        ("mul add", [1, -1, 1], "non_finite"),
    ],
)
def test_faults_show_through_the_lowering(form, var, kind):
    lower(net := Net((2, 3, 4, 4)), form, 3, var=var)
    assert [finding.kind for finding in bnlab.audit(net.model()).errors] == [kind]


def test_constants_on_another_axis_are_not_folded_as_channels():
    net = Net((2, 3, 3, 3))
    lower(net.add("Conv", net.normal(3, 3, 1, 1)), "mul add", 3, shape=(-1,))
    _, report = fold_and_compare(net.add("Conv", net.normal(3, 3, 1, 1)).model(), net.sample())
    assert "don't run along the channels" in report.left[0].reason


def test_other_arithmetic_is_no_batch_norm():
    net = Net((2, 3, 4), opset=17)
    vector, column = net.normal(4), net.normal(3, 1)
    net.add("Sub", column).add("Div", column).add("Relu")  # preprocessing
    net.add("Mul", 2.0).add("Add", 1.0).add("Relu")
    net.add("Mul", column).add("Add", vector).add("Relu")
    net.add("InstanceNormalization", [1] * 3, [0] * 3).add("Identity").add("Mul", column).add("Add", column)
    x = net.add("Relu").last
    root = net.add("ReduceMean", axes=[-1]).add("Sqrt").last
    net.add("Div", root, x=x).add("Mul", vector).add("Add", vector)  # the end of a layer norm
    assert bnlab.audit(net.model()).layers == []


@pytest.mark.parametrize(
    ("shape", "view", "kind"),
    [
        ((2, 4, 3, 5), (1, 8, 3, 5), "instance norm"),
        (("N", 4, 3, 5), (1, -1, 15), "instance norm"),
        ((2, 4, 3, 5), (1, 2, 60), "layer norm"),
        ((2, 4, 3, 5), (1, 24, 5, 1), "layer norm"),
        ((2, 4, 3, 5), (1, 4, 30), "group norm"),
        ((2, 4, 5), (1, 8, 5), "instance or layer norm"),
        ((2, 4, 3, 5), (2, 4, 15), None),
    ],
)
def test_a_node_that_is_another_norm_is_called_that(shape, view, kind):
    net = Net(shape).add("Reshape", np.array(view)).bn(abs(view[1]), training_mode=1, extra="ab")
    model = net.add("Reshape", np.array([-1, *shape[1:]])).model()
    report = bnlab.audit(model)
    assert (report.layers[0].really, report.ok) == (kind, kind is not None)
    assert ("module.eval()" in str(report.findings)) == (kind is None)
    assert (kind or "training mode") in bnlab.fold(model, report=True)[1].left[0].reason


def test_a_model_for_one_sample_that_was_left_in_training_mode_is_still_an_error():
    net = Net((1, 4, 3, 5)).random_bn(4, training_mode=1, extra="ab").add("Reshape", np.array([1, 4, 15]))
    model = net.random_bn(4, training_mode=1, extra="cd").add("Reshape", np.array([1, 60])).model()
    assert [finding.kind for finding in bnlab.audit(model).errors] == ["training_mode"] * 2


@settings(max_examples=80)
@given(st.data(), st.integers(0, 2), st.sampled_from(["node", *FORMS]), st.integers(0, 99))
def test_a_batch_norm_folds_into_the_layer_after_it(data, spatial, form, seed):
    net = Net((3, 4, *[3] * spatial), seed=seed).add("Tanh")
    net.random_bn(4) if form == "node" else lower(net, form, 4, (-1, *[1] * spatial))
    if data.draw(st.booleans()):
        net.add("Identity")
    bias = [net.normal(6)] * data.draw(st.booleans())
    if spatial and data.draw(st.booleans()):
        groups = data.draw(st.sampled_from([1, 2]))
        net.add(
            "Conv", net.normal(6, 4 // groups, *[2] * spatial), *bias, group=groups, strides=[2] * spatial
        )
    else:
        inputs, flip = 4 * 3**spatial, data.draw(st.integers(0, 2))
        if spatial:
            net.add("Flatten") if data.draw(st.booleans()) else net.add("Reshape", np.array([-1, inputs]))
        if flip == 2:
            net.add("MatMul", net.normal(inputs, 6))
        else:
            weight = net.normal(inputs, 6)
            net.add("Gemm", weight.T if flip else weight, *bias, transB=flip, alpha=0.5, beta=-2.0)
    if second := data.draw(st.booleans()):
        net.random_bn(6)
    _, report = fold_and_compare(net.model(), net.sample())
    assert ([each.side for each in report.folded], report.left) == (["after", *["before"] * second], [])
    assert count(bnlab.fold(net.model())) == 0


@pytest.mark.parametrize(
    ("kernel", "attrs", "bias", "folds"),
    [
        (3, {"pads": [0, 1]}, 1, False),
        (3, {"auto_pad": "SAME_UPPER"}, 1, False),
        (1, {"auto_pad": "SAME_UPPER"}, 1, True),
        (3, {"pads": [1, 1]}, 0, True),
    ],
)
def test_padding_allows_a_fold_only_with_no_offset(kernel, attrs, bias, folds):
    net = Net((2, 2, 5)).bn(2, scale=[2, 3], bias=bias)
    _, report = fold_and_compare(net.add("Conv", net.normal(3, 2, kernel), **attrs).model(), net.sample())
    assert len(report.folded) == folds
    assert all("pads with zeros" in left.reason for left in report.left)


@pytest.mark.parametrize(
    ("parameters", "attrs", "shared", "reason"),
    [
        ({"mean": 1e4}, {}, False, "large mean"),
        ({}, {"transA": 1}, False, "transA"),
        ({}, {}, True, "2 readers"),
    ],
)
def test_why_a_batch_norm_stays_before_its_layer(parameters, attrs, shared, reason):
    net = Net((2, 2)).bn(2, name="bn", **parameters)
    net.add("Gemm", net.normal(2, 2), **attrs).add("Add", "bn.out" if shared else "x")
    assert reason in fold_and_compare(net.model(), net.sample())[1].left[0].reason


def test_folds_on_both_sides_of_a_shared_value():
    net = Net((3, 2))
    net.add("Gemm", net.normal(2, 2)).random_bn(2, name="shared").random_bn(2).add("Gemm", net.normal(2, 2))
    _, report = fold_and_compare(net.model("shared.out", net.last), net.sample())
    assert [each.side for each in report.folded] == ["before", "after"]
