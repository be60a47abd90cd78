import contextlib
import io
import os
import pickle
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper

import bnlab
from bnlab.codegen.constants import Constants
from bnlab.errors import InputError, ModelError
from bnlab.graph import batchnorm
from bnlab.graph.load import load, opset_of
from tests.graph.builders import Net, run


@pytest.fixture
def model():
    return Net(("N", 2)).add("Gemm", [[1, 2], [3, 4]]).random_bn(2).model()


@contextlib.contextmanager
def refused(match):
    """A ModelError, with no large allocation before it."""
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=match):
            yield
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def save_with_side_file(model, path):
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location="poids é.data", size_threshold=0)
    return path


def edit_side_entry(path, key, value):
    model = onnx.load(path, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value
    path.write_bytes(model.SerializeToString())


def test_other_projects_files_load_sorted(onnx_files):
    paths = sorted(onnx_files.rglob("model.onnx"))
    assert paths
    for path in paths:
        graph = load(path).graph
        order = {node: index for index, node in enumerate(graph)}
        assert all(order[before] < order[node] for node in graph for before in node.predecessors())
        assert not any(value.is_initializer() for value in graph.inputs)


@pytest.mark.parametrize(
    ("content", "match"),
    [
        (b"", "is empty"),
        (b"hello, this is text\n", "not an ONNX model"),
        (b"PK\x03\x04...", "PyTorch checkpoint"),
        (pickle.dumps([1]), "pickle"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (onnx.numpy_helper.from_array(np.ones(3)).SerializeToString(), "not an ONNX model"),
    ],
)
def test_other_files_are_named(tmp_path, content, match):
    (path := tmp_path / "m.onnx").write_bytes(content)
    with refused(match):
        load(path)


def test_missing_file_folder_and_wrong_type(tmp_path):
    with refused(r"absent\.onnx' does not exist"):
        load(tmp_path / "absent.onnx")
    with refused("not a regular file"):
        load(tmp_path)
    with refused("empty"):
        load(onnx.ModelProto())
    with pytest.raises(InputError, match="not a BytesIO"):
        load(io.BytesIO())


def test_a_large_file_that_is_not_onnx_is_not_read(tmp_path):
    (path := tmp_path / "m.onnx").touch()
    os.truncate(path, 2**30)
    with refused("not an ONNX model"):
        load(path)


def test_every_truncation_is_refused(model, tmp_path):
    data = model.SerializeToString()
    for size in range(1, len(data)):
        (path := tmp_path / "m.onnx").write_bytes(data[:size])
        with pytest.raises(ModelError, match="truncated"):
            load(path)


def test_a_damaged_byte_gives_a_result_or_a_bnlab_error(model, tmp_path, rng):
    data, refusals = model.SerializeToString(), 0
    for place in range(len(data)):
        (path := tmp_path / "m.onnx").write_bytes(data[:place] + rng.bytes(1) + data[place + 1 :])
        try:
            bnlab.fold(path)
            str(bnlab.audit(path))
        except bnlab.BnlabError:
            refusals += 1
    assert 0 < refusals < len(data)


def test_side_files_load_from_beside_the_model(model, tmp_path):
    x = np.ones((1, 2), np.float32)
    expected = run(model, x)
    path = save_with_side_file(model, tmp_path / "mes modèles" / "réseau 1.onnx")
    np.testing.assert_allclose(run(bnlab.fold(path), x), expected, rtol=1e-6)
    with refused("Pass the path"):
        load(onnx.load(path, load_external_data=False))
    os.truncate(side := path.parent / "poids é.data", 20)
    with refused("truncated"):
        load(path)
    side.unlink()
    with refused(r"'poids é\.data', which is missing"):
        load(path)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_side_files_never_load_from_outside(model, tmp_path, way):
    path = save_with_side_file(model, tmp_path / "inner" / "m.onnx")
    (outside := tmp_path / "other.data").write_bytes(bytes(100))
    (path.parent / "link").symlink_to(outside)
    edit_side_entry(
        path, "location", {"parent": "../other.data", "absolute": str(outside), "link": "link"}[way]
    )
    with refused("outside the model's folder"):
        load(path)


@pytest.mark.parametrize(("key", "value"), [("length", str(2**50)), ("offset", "-4"), ("offset", "four")])
def test_absurd_side_file_entries(model, tmp_path, key, value):
    edit_side_entry(path := save_with_side_file(model, tmp_path / "m.onnx"), key, value)
    with refused("offset or length"):
        load(path)


@pytest.mark.parametrize(
    ("node", "index", "name", "match"),
    [
        (0, 0, "BatchNormalization1.out", "cycle: .*Gemm0"),
        (1, 2, "ghost", "'ghost', a dangling name"),
        (1, 4, "", "lacks its input input_var"),
    ],
)
def test_bad_wiring(model, node, index, name, match):
    model.graph.node[node].input[index] = name
    with refused(match):
        load(model)


def test_names_defined_twice_or_never(model):
    model.graph.node[1].output[0] = "elsewhere"
    with refused("An output of the graph refers to"):
        load(model)
    model.graph.node[1].output[0] = "x"
    with refused("defined twice"):
        load(model)


def test_a_cycle_through_a_subgraph():
    net = Net((1,))
    branch = Net((1,), prefix="b").add("Relu", x="loop.out").branch()
    net.add("If", x=net.constant(np.array(True)), name="loop", then_branch=branch, else_branch=branch)
    with refused("cycle"):
        load(net.model())


@pytest.mark.parametrize(("last", "match"), [("f0", "calls itself"), ("Relu", "limit of 1,000,000 nodes")])
def test_functions_may_not_recurse_or_explode(model, last, match):
    for level in range(40):
        callee = f"f{level + 1}" if level < 39 else last
        nodes = [helper.make_node(callee, [a], [b], domain="d") for a, b in ("ab", "bc")]
        model.functions.append(helper.make_function("d", f"f{level}", ["a"], ["c"], nodes, []))
    model.graph.node.append(helper.make_node("f0", ["x"], ["z"], domain="d"))
    with refused(match):
        load(model)


@pytest.mark.parametrize(
    ("dims", "match"), [([2**40, 2], "too large"), ([2**28], "another size"), ([-2, -2], "negative")]
)
def test_absurd_tensor_sizes(model, dims, match):
    model.graph.initializer[0].dims[:] = dims
    with refused(match):
        load(model)


@pytest.mark.parametrize("shape", [[2**40, 2**40], [2**30], [-1], [1] * 100])
def test_absurd_made_constants(model, shape):
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(shape), "shape"))
    model.graph.node.append(helper.make_node("ConstantOfShape", ["shape"], ["big"]))
    for reader in bnlab.fold, bnlab.audit:
        with refused("'big'"):
            reader(model)


def test_declared_input_sizes(model):
    batch = model.graph.input[0].type.tensor_type.shape.dim[0]
    batch.dim_value = -1
    assert load(model).graph.inputs[0].shape.is_dynamic(0)
    batch.dim_value = 2**50
    with refused("too large"):
        load(model)


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_initializers_become_dense(model, indices):
    del model.graph.initializer[0]
    parts = (
        onnx.numpy_helper.from_array(np.float32([5, 7]), "c0"),
        onnx.numpy_helper.from_array(np.array(indices)),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    assert load(model).graph.initializers["c0"].const_value.numpy().tolist() == [[0, 5], [7, 0]]


@pytest.mark.parametrize(
    ("opset", "attrs", "extra", "mode"),
    [
        (6, {"is_test": 1}, "", "inference"),
        (6, {"is_test": 0}, "", "train"),
        (7, {}, "", "inference"),
        (9, {}, "abcd", "train"),
        (13, {}, ["", ""], "inference"),
        (13, {}, "ab", "train"),
        (14, {}, "", "inference"),
        (15, {"training_mode": 0}, "", "inference"),
        (15, {"training_mode": 1}, "ab", "train"),
    ],
)
def test_the_opset_decides_the_mode(opset, attrs, extra, mode):
    model = load(Net((2, 1), opset=opset).bn(1, extra=extra, **attrs).model())
    spec = batchnorm.parse(model.graph[0], opset_of(model))
    assert (spec.mode, spec.eps) == (mode, np.float32(1e-5))
    assert f"opset {opset}" in spec.meaning


def test_spatial_zero_takes_either_kind_of_parameters():
    spec = batchnorm.parse(load(Net((1, 3, 2, 2), opset=7).bn(3, spatial=0).model()).graph[0], 7)
    assert spec.per_element(("N", 3, 2, 2), [(3, 2, 2)] * 4)
    assert not spec.per_element(("N", 3, 2, 2), [(3,)] * 4)
    with pytest.raises(ModelError, match=r"mean of shape \(4,\), but needs \(3,\)"):
        spec.per_element(("N", 3, 2, 2), [(3,), None, (4,), (3,)])


def test_a_channel_count_is_constant_beside_a_dynamic_batch():
    net = Net(("N", 3)).add("Shape", name="shape").add("Gather", np.array([0]), name="batch")
    net.add("Gather", np.array(1), x="shape.out").add("Unsqueeze", np.array([0]))
    net.add("Expand", net.last, x=net.constant(np.array(2))).add("CastLike", "x")
    graph, constants = load(net.model()).graph, Constants()
    assert constants.get(graph.node("shape").outputs[0]) is None
    assert constants.get(graph.node("batch").outputs[0]) is None
    np.testing.assert_array_equal(constants.get(graph.outputs[0]), np.float32([2, 2, 2]), strict=True)


def test_constants_match_onnxruntime_and_need_no_recursion():
    net = Net((1,))
    net.add("Slice", *np.array([[-1], [-9], [1], [-2]]), x=net.constant(np.arange(-12, 12).reshape(4, 6)))
    net.add("Div", np.array(5)).add("Transpose").add("Reshape", np.array([0, 2, -1])).add("Flatten", axis=-1)
    for _ in range(1100):
        net.add("Neg")
    model = net.add("Cast", to=onnx.TensorProto.FLOAT).model()
    np.testing.assert_array_equal(Constants().get(load(model).graph.outputs[0]), run(model, net.sample())[0])
