import numpy as np
import pytest
from onnx import helper

from bnlab import BnlabError, peers, reference
from bnlab.dtypes import FLOAT32
from bnlab.peers.engines import make_model


def available(name):
    if why := peers.problem(name):
        pytest.skip(why)


PAIRS = [
    pytest.param(name, mode, marks=[pytest.mark.gpu] * (name == "cudnn"))
    for name, modes in peers.MODES.items()
    for mode in modes
]


@pytest.mark.parametrize("shape", [(6, 3), (4, 3, 2, 5)], ids=str)
@pytest.mark.parametrize(("name", "mode"), PAIRS)
def test_each_peer_agrees_with_the_reference(name, mode, shape, rng):
    available(name)
    x, dy = rng.standard_normal((2, *shape), np.float32) + 1
    scale, bias, mean, var = given = rng.uniform(0.5, 2, (4, 3)).astype(np.float32)
    before = given.copy()
    y, batch_mean, batch_var, inv_std = reference.batch_norm_train(x, None, bias, eps=1e-3)
    function = peers.operator(name, mode)
    if mode == "inference":
        actual, expected = [function(x, *given, eps=1e-3)], [reference.batch_norm(x, *given, eps=1e-3)]
    elif mode == "train":
        actual, expected = [function(x, None, bias, eps=1e-3)], [y]
    elif mode == "running":
        convention = "pytorch" if name == "torch" else "onnx"
        actual = function(x, mean, var, momentum=0.25)
        expected = reference.update_running(
            mean, var, batch_mean, batch_var, x.size // 3, momentum=0.25, convention=convention
        )
    else:
        actual = function(dy, x, scale, batch_mean, inv_std)
        expected = reference.batch_norm_backward(
            dy, x, scale, batch_mean, inv_std, training=mode == "backward"
        )
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)
    np.testing.assert_array_equal(given, before)


@pytest.mark.parametrize("name", peers.ENGINES)
def test_a_session_gives_outputs_in_the_graphs_order(name):
    available(name)
    nodes = [helper.make_node("Neg", ["x"], ["b"]), helper.make_node("Relu", ["x"], ["a"])]
    run = peers.session(name, make_model(nodes, FLOAT32, {"x": [2]}, ["b", "a"]), threads=1)
    assert [y.tolist() for y in run({"x": np.float32([-1, 2])})] == [[1, -2], [0, 2]]
    assert peers.version(name)[0].isdigit()


def test_bad_names():
    with pytest.raises(BnlabError, match="Unknown peer 'caffe'"):
        peers.operator("caffe")
    with pytest.raises(BnlabError, match="no mode 'backward'"):
        peers.operator("onnxruntime", "backward")
    with pytest.raises(BnlabError, match="opset 14"):
        peers.operator("onnxruntime", "train", opset=13)(np.ones((2, 2), np.float32), None, None)
