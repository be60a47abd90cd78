"""No reader of models takes an operator that is newer than bnlab."""

import numpy as np
import onnx
import pytest
from onnx import helper

import bnlab
from bnlab.errors import ModelError
from bnlab.graph import opset_changes
from tests.graph.builders import Net, with_function

READERS = {
    "audit": lambda model, folder: bnlab.audit(model),
    "bounds": lambda model, folder: bnlab.bounds(model, 0, 1),
    "collapse": lambda model, folder: bnlab.collapse(model),
    "compile": lambda model, folder: bnlab.compile(model),
    "equations": lambda model, folder: bnlab.equations(model),
    "fold": lambda model, folder: bnlab.fold(model),
    "generate": bnlab.generate,
}


@pytest.fixture
def written_for_14(monkeypatch):
    """Opset 15 redefines BatchNormalization and Pow, and brings Bernoulli."""
    monkeypatch.setattr(opset_changes, "NEWEST_OPSET", 14)


@pytest.mark.parametrize("reader", READERS)
def test_a_redefined_operator_is_refused(reader, written_for_14, tmp_path):
    with pytest.raises(ModelError, match="newer than bnlab: BatchNormalization from opset 15"):
        READERS[reader](Net((1, 2), opset=15).add("Gemm", np.eye(2)).bn(2).model(), tmp_path)
    READERS[reader](Net((1, 2), opset=15).add("Gemm", np.eye(2)).model(), tmp_path)


@pytest.mark.parametrize("reader", READERS)
def test_an_opset_that_nothing_here_knows_is_refused(reader, tmp_path):
    opset = max(onnx.defs.onnx_opset_version(), opset_changes.NEWEST_OPSET) + 1
    with pytest.raises(ModelError, match=f"opset {opset}, which is newer than bnlab and than onnx"):
        READERS[reader](Net((1, 2), opset=opset).add("Gemm", np.eye(2)).model(), tmp_path)


def test_constants_subgraphs_and_functions_count(written_for_14):
    constant = Net((1,), opset=15)
    constant.add("Pow", [2], x=constant.constant([3])).add("Add", "x")
    branch, outer = Net(None, prefix="b").bn(2).branch(), Net((1, 2), opset=15)
    outer.add("If", x=outer.constant(np.array(True)), then_branch=branch, else_branch=branch)
    called = with_function([1, 2])
    called.opset_import[0].version = 14
    called.functions[0].opset_import[0].CopyFrom(helper.make_opsetid("ai.onnx", 15))
    for model in constant.model(), outer.model(), called:
        with pytest.raises(ModelError, match="from opset 15"):
            bnlab.fold(model)


def test_a_wholly_new_operator_is_as_any_other_that_bnlab_does_not_read(written_for_14):
    model = Net((1, 2), opset=15).add("Bernoulli").model()
    assert bnlab.fold(model) == model
