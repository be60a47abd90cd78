import json

import numpy as np
import onnx
import pytest

from bnlab.zoo import CASES, data_path

torch = pytest.importorskip("torch", reason="the models are built in PyTorch")


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    from bnlab.reproduce.regenerate import regenerate

    regenerate(root := tmp_path_factory.mktemp("fresh"))
    return root


def meaning(path):
    """A model, less what another version of PyTorch may name differently."""
    model = onnx.load(path)
    graph = model.graph
    places = {node.output[0]: index for index, node in enumerate(graph.node)}
    nodes = [
        (node.op_type, [places.get(name, name) for name in node.input], sorted(map(str, node.attribute)))
        for node in graph.node
    ]
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor).tolist() for tensor in graph.initializer}
    return list(model.opset_import), nodes, weights, list(graph.input), [value.name for value in graph.output]


def test_the_committed_models_have_not_drifted(fresh):
    committed = {path.name: meaning(path) for path in data_path("models").glob("*.onnx")}
    assert committed == {path.name: meaning(path) for path in fresh.glob("models/*")}, "run `make references`"
    assert len(committed) == 2


@pytest.mark.parametrize("name", CASES)
def test_the_committed_references_have_not_drifted(name, fresh):
    old, new = (
        json.loads((folder / f"{name}.json").read_text())
        for folder in (data_path("references"), fresh / "references")
    )
    old_results, new_results = old.pop("float64"), new.pop("float64")
    assert old == new, "run `make references`"
    assert old_results.keys() == new_results.keys()
    for output, result in new_results.items():  # the order of a sum may differ between processors
        assert old_results[output]["shape"] == result["shape"]
        np.testing.assert_allclose(old_results[output]["values"], result["values"], rtol=1e-14, atol=1e-14)


def test_regenerating_never_writes_the_published_numbers(fresh):
    assert {path.name for path in fresh.glob("references/*")} == {f"{name}.json" for name in CASES}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_float64_agrees_with_every_published_digit(case):
    # DAPHNE prints five digits, the others six decimals or more.
    rtol, atol = (5e-5, 0) if case.name.startswith("daphne") else (0, 1e-6)
    for output, exact in case.exact().items():
        np.testing.assert_allclose(exact, case.published[output], rtol=rtol, atol=atol, equal_nan=False)


def test_marabou_s_own_file_holds_our_weights(onnx_files):
    theirs = onnx.load(onnx_files / "marabou/linear2-3_bn1-linear3-1/model.onnx").graph
    ours = onnx.load(data_path("models/marabou_linear_bn_linear.onnx")).graph

    def layers(graph):
        weights = {tensor.name: onnx.numpy_helper.to_array(tensor).tolist() for tensor in graph.initializer}
        return [(node.op_type, [weights[name] for name in node.input[1:]]) for node in graph.node]

    assert layers(ours) == layers(theirs)
