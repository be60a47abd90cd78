"""Constants and `bounds` get each operator from its one definition, so ONNX's node tests judge them too."""

import re
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.runner import Runner

import bnlab
from bnlab.codegen.constants import Constants
from bnlab.codegen.operators import OPERATORS
from bnlab.codegen.tracer import Graph
from bnlab.errors import ModelError
from bnlab.graph.load import load
from tests.compile.test_conformance import arrays_of, exclusion, node_tests
from tests.graph.builders import Net

# `bounds` takes the first three only on constants, and the node tests of the casts hold NaN.
UNBOUNDED = {"Constant", "ConstantOfShape", "Mod", "Cast", "CastLike"}


def cases_of(operator, varying):
    """(model, inputs, outputs, case), with all but the first `varying` inputs stored in the model."""
    for case in node_tests()[operator]:
        inputs, outputs = map(arrays_of, case.data_sets[0]) if not exclusion(case) else ((), ())
        if outputs and sum(x.size for x in inputs) <= 10_000:
            model = onnx.ModelProto.FromString(case.model.SerializeToString())
            for value, array in list(zip(model.graph.input, inputs, strict=True))[varying:]:
                model.graph.initializer.append(numpy_helper.from_array(array, value.name))
            yield model, inputs, outputs, case


def constant(net):
    return Constants().get(load(net.model()).graph.outputs[0])


@pytest.mark.parametrize("operator", OPERATORS)
def test_node_tests_as_constants(operator):
    cases = list(cases_of(operator, 0))
    assert cases
    for model, _, expected, case in cases:
        ours = list(map(Constants().get, load(model).graph.outputs))
        Runner.assert_similar_outputs(expected, ours, case.rtol, case.atol)


@pytest.mark.parametrize("operator", sorted(OPERATORS.keys() - UNBOUNDED))
def test_node_tests_as_boxes_of_one_point(operator):
    count = 0
    for model, (x, *_), expected, case in cases_of(operator, 1):
        usable = x.dtype in (np.float32, np.float64, bool) or operator == "Equal"
        if (
            usable
            and x.size
            and not re.search("training|argmax", case.name)
            and all(np.isfinite(a).all() for a in (x, *expected))
        ):
            for ends in bnlab.bounds(model, x, x, intervals=True):
                for ours, theirs in zip(ends if len(expected) > 1 else [ends], expected, strict=True):
                    assert ours.shape == theirs.shape
                    np.testing.assert_allclose(ours, theirs, case.rtol, 1e-6, err_msg=case.name)
            count += 1
    assert count


def test_integers_stay_exact_past_float64():
    big = 2**62 + 1
    net = Net((1,), np.int64)
    net.add("Add", 2, x=net.constant(np.array([big, -big]))).add("Div", 3).add("Clip", -big, big).add(
        "Max", -big
    )
    net.add("Tile", np.array([2])).add("Sum", 1).add("Neg")
    assert constant(net).tolist() == [-((big + 2) // 3) - 1, (big - 2) // 3 - 1] * 2


def test_each_node_of_a_constant_is_rounded_to_its_type():
    net = Net((1,), np.float16)
    net.add("Add", 1, x=net.constant([2048])).add("Sub", 2048)
    assert constant(net).tolist() == [0]


def test_a_constant_follows_the_opset_of_its_model_inside_a_subgraph():
    branch = Net(None, prefix="b")
    branch.add("Softmax", x=branch.constant(np.zeros((1, 2, 2))))
    for opset, share in (11, 0.25), (13, 0.5):
        net = Net((1,), opset=opset)
        net.add(
            "If", x=net.constant(np.array(True)), then_branch=branch.branch(), else_branch=branch.branch()
        )
        (value,) = load(net.model()).graph[0].attributes["then_branch"].value.outputs
        np.testing.assert_allclose(Constants().get(value), np.full((1, 2, 2), share))


def test_opsets_before_6_still_have_constants_and_bounds():
    net = Net((2,), opset=3)
    net.add("Reshape", x=net.constant([1, 2]), shape=[1, 2], consumed_inputs=[0]).add("Concat", [[3]])
    assert constant(net).tolist() == [[1, 2, 3]]
    assert bnlab.bounds(Net((1,), opset=4).add("Relu", consumed_inputs=[0]).model(), -1, 2) == (0, 2)


def test_a_constant_in_an_unsupported_form_is_unknown_and_a_malformed_one_is_an_error():
    net = Net((1,))
    assert constant(net.add("Dropout", 0.5, np.array(True), x=net.constant([1, 2]))) is None
    with pytest.raises(ModelError, match=r"Can't evaluate Add node 'Add1'.*don't broadcast"):
        constant(net.add("Add", [1, 2, 3], x=net.constant([1, 2])))


@pytest.mark.parametrize("reader", [bnlab.compile, lambda model: bnlab.bounds(model, 0, 1)])
def test_inputs_that_onnx_forbids_are_named(reader):
    for net, match in [
        (Net((2,)).add("Sum", ""), "Sum node 'Sum0' is malformed: one of its inputs has no name"),
        (Net((2,)).add("ReduceSum", [0]), "ReduceSum node 'ReduceSum0': the axes .* are not integers"),
    ]:
        with pytest.raises(ModelError, match=match):
            reader(net.model())


def test_an_open_condition_gives_both_sides_and_a_settled_one_keeps_its_terms():
    net = Net((3,)).add("Greater", 0).add("Where", "x", -5).add("Sub", "x")
    lower, upper = bnlab.bounds(net.model(), [1, -2, -1], [2, 0, 1])
    np.testing.assert_allclose([lower, upper], [[0, -5, -6], [0, -3, 2]], atol=1e-12)
    with pytest.raises(ModelError, match="not affine: it has Greater"):
        bnlab.collapse(net.model())


def test_weights_are_neither_copied_nor_filled_in():
    net = Net(("N", 512))
    net.add("Transpose", x=net.constant(np.ones((512, 512), np.float32))).add("MatMul", net.last, x="x")
    y = net.last
    net.add("ConstantOfShape", x=net.constant(np.array([512, 512])))
    graph = Graph(net.add("MatMul", net.last, x=y).model())
    tracemalloc.start()
    try:
        assert len(graph.trace().work) == 2
        assert tracemalloc.get_traced_memory()[1] < 2**18
    finally:
        tracemalloc.stop()


def test_casts_are_bounded_where_they_widen():
    wide = Net((1,), np.float16).add("Cast", to=onnx.TensorProto.FLOAT).add("CastLike", "double")
    wide.initializers.append(numpy_helper.from_array(np.zeros(1), "double"))
    assert bnlab.bounds(wide.model(), -1, 2) == (-1, 2)
    with pytest.raises(ModelError, match="a cast to INT64 is not affine"):
        bnlab.bounds(wide.add("Cast", to=onnx.TensorProto.INT64).model(), -1, 2)


def test_integer_inputs_are_bounded():
    net = Net((1,), np.int32).add("Mul", 3).add("Clip", "", 5).add("Neg")
    assert bnlab.bounds(net.model(), -1, 2) == (-5, 3)


def test_a_node_that_no_output_needs_is_no_reader():
    net = Net((1, 1, 2)).add("MaxPool", kernel_shape=[2], extra=["at"], name="pool").add("Sin", x="at")
    assert bnlab.bounds(net.model("pool.out"), -1, 2) == (-1, 2)


def test_an_operator_does_not_round_its_own_constants_for_bounds():
    net = Net((1,))
    net.add("Sum", 2.0**-30, "x", x=net.constant([1]))
    assert bnlab.bounds(net.model(), 0, 0) == (1 + 2.0**-30,) * 2
