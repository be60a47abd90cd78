import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import bnlab
from tests.graph.builders import LIGHT, Net, count, run, with_function

LIGHT_COUNTS = {"resnet50": (53, 0), "inception_v2": (69, 0), "shufflenet": (49, 0), "densenet121": (59, 62)}


def fold_and_compare(model, x, name="x", tolerance=2e-5):
    """Outputs and report of a fold, which must be valid, be the same function, and spare its input."""
    before = model.SerializeToString()
    folded, report = bnlab.fold(model, report=True)
    assert model.SerializeToString() == before
    onnx.checker.check_model(folded, full_check=True)
    assert [value.name for value in folded.graph.output] == [value.name for value in model.graph.output]
    outputs = run(folded, x, name)
    for ours, theirs in zip(outputs, run(model, x, name), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max(), equal_nan=False)
    return outputs, report


def test_conv_transpose_is_scaled_on_its_output_axis():
    net = Net((1, 2, 1, 1)).add("ConvTranspose", np.ones((2, 2, 1, 1))).bn(2, scale=[1, 2])
    (y,), report = fold_and_compare(net.model(), np.float32([1, 0]).reshape(net.shape))
    assert not report.left
    np.testing.assert_allclose(y.ravel(), [1, 2], rtol=1e-5)


def test_gemm_beta_is_not_assumed_to_be_one():
    net = Net((1, 1)).add("Gemm", [[1]], [1], beta=2.0).bn(1, scale=2, bias=1)
    (y,), report = fold_and_compare(net.model(), np.float32([[1]]))
    assert not report.left
    np.testing.assert_allclose(y, [[7]], rtol=1e-5)


def test_linear_on_the_last_axis_is_left():
    net = Net((1, 2, 2)).add("MatMul", np.eye(2)).bn(2, scale=[1, 2])
    (y,), report = fold_and_compare(net.model(), np.ones(net.shape, np.float32))
    assert "last axis" in report.left[0].reason
    np.testing.assert_allclose(y.ravel(), [1, 1, 2, 2], rtol=1e-5)


@pytest.mark.parametrize("reader", ["node", "output", "subgraph"])
def test_a_value_with_another_reader_is_left(reader):
    net = Net((1, 1, 2)).add("Conv", [[[3]]], name="conv").random_bn(1, name="bn")
    if reader == "node":
        net.add("Relu", x="conv.out")
    if reader == "subgraph":
        branch = Net(None, prefix="b").add("Relu", x="conv.out").branch()
        net.add("If", x=net.constant(np.array(True)), then_branch=branch, else_branch=branch)
    _, report = fold_and_compare(
        net.model("bn.out", "conv.out" if reader == "output" else net.last), net.sample()
    )
    assert ("an output" if reader == "output" else "another reader") in report.left[0].reason


@pytest.mark.parametrize(
    ("opset", "attrs"), [(15, {"training_mode": 1, "extra": "ab"}), (9, {"extra": "abcd"})]
)
def test_training_mode_is_left(opset, attrs):
    net = Net((2, 1, 1), opset=opset).add("Conv", [[[1]]]).bn(1, scale=2, bias=0.5, **attrs)
    (y,), report = fold_and_compare(net.model(), np.float32([1, 3]).reshape(net.shape))
    assert "training mode" in report.left[0].reason
    np.testing.assert_allclose(y.ravel(), [-1.5, 2.5], rtol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "weight", "parameters", "reason"),
    [
        (np.float32, 1, {"mean": 1e4}, "large mean times scale"),
        (np.float16, 1, {"mean": 100}, "large mean times scale"),
        (np.float16, 1000, {"var": 0}, "overflow float16"),
        (np.float32, 1e37, {"var": 0}, "overflow float32"),
        (np.float16, 1e-3, {"var": np.float32(1e9), "mean": np.float32(0)}, "underflow float16"),
        (np.float32, 1, {"var": -1}, "not positive"),
        (np.float32, 1, {"bias": np.nan}, "not finite"),
        (np.float32, 1, {"mean": "x"}, "only at run time"),
    ],
)
def test_unsafe_folds_are_left_and_explained(dtype, weight, parameters, reason):
    model = Net((1, 1), dtype).add("Gemm", [[weight]]).bn(1, name="bn", **parameters).model()
    folded = bnlab.fold(model)
    assert list(folded.graph.node) == list(model.graph.node)
    (left,) = json.loads(folded.metadata_props[0].value)
    assert left["node"] == "bn"
    assert reason in left["reason"]


@pytest.mark.parametrize("shape", [(4,), (2, 4), (2, 4, 4), (2, 4, 3, 4), None])
def test_a_gemm_of_opset_29_folds_only_as_a_matrix(shape):
    net = Net(shape, opset=29)
    channels = 1 if shape == (4,) else 4
    _, report = bnlab.fold(net.add("Gemm", net.normal(4, channels)).random_bn(channels).model(), report=True)
    assert len(report.folded) == (shape == (2, 4))
    assert all("rank" in left.reason for left in report.left)


@settings(max_examples=60)
@given(st.integers(0, 999))
def test_no_channel_loses_accuracy_whatever_the_others_are(seed):
    net = Net((64, 5), seed=seed)
    scale, mean, weight = (np.float32(10 ** net.rng.uniform(*span, 5)) for span in [(-4, 4), (-2, 3), (0, 1)])
    model = net.add("Gemm", np.diag(weight)).bn(5, scale, mean=mean, epsilon=0.0).model()
    folded, report = bnlab.fold(model, report=True)
    assert bool(report.folded) == (mean.max() <= 256)
    if report.folded:
        x = np.float32((mean + net.normal(64, 5)) / weight)
        error = run(folded, x)[0] - (x.astype(float) * weight - mean) * scale
        assert (np.abs(error) <= 4 * 256 * 2.0**-24 * scale).all()


def test_dead_channels_fold():
    """One has lost its scale, and one its weights, which leaves it a constant with no variance."""
    net = Net((3, 2)).add("Gemm", [[1, 1, 0], [2, 1, 0]], [0, 0, 5])
    model = net.bn(3, scale=[1, 1e-12, 1e-3], mean=[0, 2, 5], var=[1, 1, 0]).model()
    assert not fold_and_compare(model, net.sample())[1].left


def test_many_small_weights_may_not_underflow_beside_one_that_does_not():
    weight = np.full((4096, 1), 2.5e-4)
    weight[0] = 0.05
    _, report = bnlab.fold(
        Net((1, 4096), np.float16).add("Gemm", weight).bn(1, var=np.float32(1e8)).model(), report=True
    )
    assert "underflow" in report.left[0].reason


@pytest.mark.parametrize(("name", "nodes"), [("paddle-ocr-cls", 35), ("paddle-ocr-det", 51)])
def test_trained_networks_fold_whole(onnx_files, name, nodes):
    if not (path := onnx_files.parent / "cnns" / name / "model.onnx").exists():
        pytest.skip("the trained CNNs are not beside BNLAB_ONNX_FILES")
    _, report = bnlab.fold(path, report=True)
    assert (len(report.folded), report.left) == (nodes, [])


def two_layers():
    net = Net((-1, 2))
    net.add("Gemm", net.normal(2, 2), name="first").random_bn(2, name="bn1").add("PRelu", [1, 2], name="act")
    return net.add("Gemm", net.normal(2, 2), name="second").random_bn(2, name="bn2").model()


def test_all_else_in_the_file_is_kept():
    model, unknown = two_layers(), b"\xc0\x3e\x07"  # field 1000, which ONNX does not have
    graph, slope = model.graph, model.graph.initializer.pop(5)
    indices = onnx.numpy_helper.from_array(np.array([0, 1]))
    graph.sparse_initializer.append(helper.make_sparse_tensor(slope, indices, [2]))
    graph.initializer.append(onnx.numpy_helper.from_array(np.float32([7]), "option"))
    graph.input.extend(helper.make_tensor_value_info(name, 1, None) for name in ("option", "c0"))
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    graph.value_info.extend(helper.make_tensor_value_info(name, 1, None) for name in ("act.out", "first.out"))
    graph.quantization_annotation.add(tensor_name="act.out")
    model.training_info.add().algorithm.name = "sgd"
    model.metadata_props.add(key="author", value="me")
    for part in (model, graph, graph.node[0], graph.node[2], graph.initializer[-1]):
        part.doc_string = "kept"
        part.MergeFromString(unknown)
    folded = bnlab.fold(model)
    assert [node.op_type for node in folded.graph.node] == ["Gemm", "PRelu", "Gemm"]
    assert (folded.graph.node[1], folded.graph.initializer[0]) == (graph.node[2], graph.initializer[-1])
    assert folded.graph.node[0].SerializeToString().endswith(unknown)
    del graph.input[-1], graph.value_info[-1]  # a weight that is folded in, and a value that is gone
    for each in (model, folded):
        each.graph.ClearField("node")
        each.graph.ClearField("initializer")
    assert folded.SerializeToString() == model.SerializeToString()


@pytest.mark.parametrize("name", ["c0", "c3", "first.out", "source"])
@pytest.mark.parametrize("part", ["training_info", "quantization_annotation"])
def test_a_fold_that_would_break_another_part_is_left(name, part):
    model = two_layers()
    model.graph.initializer[1].name = "source"
    model.graph.node.insert(0, helper.make_node("Neg", ["source"], ["c1"]))
    if part == "training_info":
        model.training_info.add().algorithm.node.append(helper.make_node("Neg", [name], ["bn2.out.weight"]))
    else:
        model.graph.quantization_annotation.add(tensor_name=name)
    folded, report = bnlab.fold(model, report=True)
    assert ([each.node for each in report.folded], report.left[0].node) == (["bn2"], "bn1")
    assert part in report.left[0].reason
    assert list(folded.graph.node[:3]) == list(model.graph.node[:3])
    assert ("bn2.out.weight" in folded.graph.node[-1].input) == (part != "training_info")


def test_the_side_files_of_training_info_are_taken_in(tmp_path):
    model = two_layers()
    rate = model.training_info.add().algorithm.initializer.add(name="rate", data_type=1, data_location=1)
    rate.external_data.add(key="location", value="rate")
    np.float32(0.25).tofile(tmp_path / "rate")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    (kept,) = bnlab.fold(tmp_path / "m.onnx").training_info[0].algorithm.initializer
    assert onnx.numpy_helper.to_array(kept) == 0.25


def test_a_chain_is_rounded_once_from_float64():
    net = Net((1, 64))
    weight, scale, var = (np.float32(a) for a in (net.normal(64, 8), net.normal(8), net.normal(8) ** 2))
    folded = bnlab.fold(net.add("MatMul", weight).bn(8, scale, var=var).bn(8, scale, var=var).model())
    gain = scale.astype(float) / np.sqrt(var.astype(float) + float(np.float32(1e-5)))
    assert [node.op_type for node in folded.graph.node] == ["Gemm"]
    stored, _ = map(onnx.numpy_helper.to_array, folded.graph.initializer)
    np.testing.assert_array_equal(stored, np.float32(weight * (gain * gain)), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_types_fold_with_float32_statistics(dtype):
    net = Net((1, 2), dtype).add("Gemm", [[1, 2], [3, 4]])
    folded = bnlab.fold(net.bn(2, [2, -1], 1, np.float32(1), np.float32(4), epsilon=0.0).model())
    weight, bias = map(onnx.numpy_helper.to_array, folded.graph.initializer)
    np.testing.assert_array_equal(weight, np.array([[1, -1], [3, -2]], dtype), strict=True)
    np.testing.assert_array_equal(bias, np.array([0, 1.5], dtype), strict=True)


def test_shared_weights_are_not_changed_under_their_other_readers():
    net = Net((2, 2))
    weight = net.constant(net.normal(2, 2))
    net.add("Gemm", weight).random_bn(2).add("Gemm", weight).random_bn(2).add("Gemm", weight)
    assert len(fold_and_compare(net.model(), net.sample())[1].folded) == 2


def test_readers_of_only_the_shape_or_type_do_not_prevent_a_fold():
    net = Net(("N", 2)).add("MatMul", np.eye(2)).add("Add", [1, 2], name="z")
    net.add("Shape", name="shape").add("Gather", np.array([1]))
    net.add("Expand", net.last, x=net.constant(np.array(3))).add("CastLike", "z.out")
    net.bn(2, scale=net.last, x="z.out").add("Reshape", "shape.out")
    assert not fold_and_compare(net.model(), net.sample())[1].left
    assert [node.op_type for node in bnlab.fold(net.model()).graph.node] == ["Gemm", "Shape", "Reshape"]


def test_opset_6_gemm_is_told_to_broadcast():
    net = Net((3, 2), opset=6).add("MatMul", np.eye(2)).bn(2, bias=[1, 2], epsilon=0.0)
    folded = onnx.version_converter.convert_version(model := bnlab.fold(net.model()), 13)
    assert helper.get_node_attr_value(model.graph.node[0], "broadcast") == 1
    np.testing.assert_allclose(run(folded, x := net.sample())[0], x + np.float32([1, 2]))


def test_subgraphs_and_functions_fold():
    inner = Net(None, prefix="b").add("Gemm", [[1, 2], [3, 4]]).random_bn(2)
    constants = [helper.make_node("Constant", [], [t.name], value=t) for t in inner.initializers]
    opsets = [helper.make_opsetid("", 15)]
    function = helper.make_function("local", "F", ["x"], [inner.last], constants + inner.nodes, opsets)
    net = Net((3, 2))
    net.add("If", x=net.constant(np.array(True)), then_branch=inner.branch(), else_branch=inner.branch())
    model = net.add("F", domain="local").model(functions=[function], domains=["local"])
    _, report = fold_and_compare(model, net.sample())
    assert (len(report.folded), report.left) == (3, [])
    _, report = fold_and_compare(with_function([1, 2]), np.ones((4, 2), np.float32))
    assert "Inline the function" in report.left[0].reason


def add_layer(net, draw, channels, spatial):
    """A random layer with a BN that must fold into it. Returns the new number of channels."""
    groups = draw(st.sampled_from([g for g in (1, 2, 3) if channels % g == 0])) if spatial else 1
    out = groups * draw(st.integers(1, 3))
    bias = [net.normal(out)] * draw(st.booleans())
    kernel, pads = [3] * spatial, [1] * 2 * spatial
    if spatial and draw(st.booleans()):
        net.add("Conv", net.normal(out, channels // groups, *kernel), *bias, group=groups, pads=pads)
    elif spatial:
        net.add("ConvTranspose", net.normal(channels, out // groups, *kernel), *bias, group=groups, pads=pads)
    elif draw(st.booleans()):
        net.add("MatMul", net.normal(channels, out))
    else:
        flip, shape = draw(st.integers(0, 1)), draw(st.sampled_from([(), (out,), (1, out), (3, 1), (3, out)]))
        weight = net.normal(*(out, channels)[:: 1 if flip else -1])
        net.add("Gemm", weight, *[net.normal(*shape)] * len(bias), alpha=0.5, beta=-2.0, transB=flip)
    for step in [*draw(st.lists(st.sampled_from(["Add", "Identity", "bn"]), max_size=2)), "bn"]:
        if step == "bn":
            net.random_bn(out, epsilon=draw(st.sampled_from([1e-5, 0.1])))
        else:
            net.add(step, *[net.normal(out, *[1] * spatial)] * (step == "Add"))
    return out


@settings(max_examples=150)
@given(st.data(), st.integers(0, 3), st.integers(1, 6), st.sampled_from([11, 15, 20]))
def test_random_graphs_are_the_same_function(data, spatial, channels, opset):
    net, stays = Net((3, channels, *[3] * spatial), opset=opset, seed=data.draw(st.integers(0, 99))), 0
    for _ in range(data.draw(st.integers(1, 3))):
        channels = add_layer(net, data.draw, channels, spatial)
        net.add("Tanh")
        if data.draw(st.booleans()):
            skip, stays = net.last, stays + 1
            net.random_bn(channels).add("Add", skip)
    _, report = fold_and_compare(net.model(), net.sample(), tolerance=2e-4)
    assert len(report.left) == stays == count(folded := bnlab.fold(net.model()))
    assert {tensor.name for tensor in folded.graph.initializer} <= {
        i for n in folded.graph.node for i in n.input
    }


@pytest.mark.parametrize("name", LIGHT_COUNTS)
def test_the_light_networks(name, rng):
    model = onnx.load(LIGHT / f"light_{name}.onnx")
    if model.graph.node[-1].op_type == "Softmax":  # it would hide an error common to all classes
        model.graph.node[-1].op_type = "Identity"
    (image,) = {value.name for value in model.graph.input} - {
        tensor.name for tensor in model.graph.initializer
    }
    _, report = fold_and_compare(model, rng.random((1, 3, 224, 224), np.float32), image, 1e-4)
    assert (len(report.folded), len(report.left)) == LIGHT_COUNTS[name]
    assert all("follows Concat" in left.reason or "Pool node" in left.reason for left in report.left)


def test_the_cnn(onnx_files, rng):
    model = onnx.load(onnx_files / "burn-onnx/mnist/model.onnx")
    _, report = fold_and_compare(model, rng.random((1, 1, 28, 28), np.float32), model.graph.input[0].name)
    assert ([each.side for each in report.folded], report.left) == (["after", "before"], [])


def test_other_projects_files_stay_valid(onnx_files):
    for path in onnx_files.rglob("model.onnx"):
        onnx.checker.check_model(bnlab.fold(path), full_check=True)


def test_work_is_linear_in_the_graph():
    """Calls are counted, not timed. All layers share their parameters, which invites a quadratic scan."""

    def calls(pairs):
        net = Net((1, 2))
        weight, ones = net.constant(np.eye(2)), net.constant([1, 1])
        for _ in range(pairs):
            net.add("MatMul", weight).bn(2, ones, ones, ones, ones)
        model, events = net.model(), iter(range(10**9))
        sys.setprofile(lambda *_: next(events))
        try:
            folded = bnlab.fold(model)
        finally:
            sys.setprofile(None)
        assert len(folded.graph.node) == pairs
        return next(events)

    calls(1)
    assert calls(2000) < 10.5 * calls(200)


@pytest.fixture
def saved(tmp_path):
    model = Net((1, 2)).add("Gemm", np.eye(2)).random_bn(2).add("Relu").random_bn(2, name="[red]last").model()
    onnx.save(
        model,
        path := tmp_path / "mon modèle.onnx",
        save_as_external_data=True,
        location="w",
        size_threshold=0,
    )
    return path


def test_command(cli, saved):
    result = cli("fold", saved)
    assert result.code == 0
    assert "Folded 1 of 2" in result.out
    assert "[red]last" in result.out
    assert count(onnx.load(saved.with_suffix(".folded.onnx"))) == 1
    report = json.loads(cli("fold", saved, "-o", saved.with_name("b.onnx"), "--json").out)
    assert "Relu" in report["left"][0]["reason"]
    assert Path(report["path"]).exists()


def test_command_never_overwrites_its_input(cli, saved):
    saved.with_name("link.onnx").symlink_to(saved)
    before = {path: path.read_bytes() for path in saved.parent.iterdir()}
    for target in before:
        result = cli("fold", saved, target)
        assert result.code == 2
        assert "overwrite the input" in result.err
    assert {path: path.read_bytes() for path in saved.parent.iterdir()} == before


def test_a_failed_write_leaves_no_partial_file(cli, saved, monkeypatch):
    def full_disk(path, data):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    (target := saved.with_name("out.onnx")).write_text("earlier")
    before = set(saved.parent.iterdir())
    monkeypatch.setattr(Path, "write_bytes", full_disk)
    result = cli("fold", saved, target)
    assert result.code == 2
    assert "No space left" in result.err
    assert (set(saved.parent.iterdir()), target.read_text()) == (before, "earlier")
