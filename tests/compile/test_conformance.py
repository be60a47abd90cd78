"""What other projects wrote: ONNX's node tests, and the files of BNLAB_ONNX_FILES."""

import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import compose, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import bnlab
from bnlab import onnx_backend, peers
from bnlab.codegen.operators import OPERATORS
from bnlab.dtypes import FLOATS
from bnlab.runtime.cuda import nvrtc
from bnlab.runtime.emulator import backend as emulated
from bnlab.runtime.emulator.checked import CheckedModule
from bnlab.verify.comparing.files import load_test_data


def exclusion(case):
    """Why a node test of a supported operator doesn't run, or None. docs/compile.md has the same list."""
    graph, (inputs, _) = case.model.graph, case.data_sets[0]
    values = [*graph.input, *graph.output]
    if not all(value.type.HasField("tensor_type") for value in values):
        return "sequences and optionals"
    types = [helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type) for value in values]
    if any((dtype not in FLOATS and dtype.kind not in "iub") or "8_" in dtype.name for dtype in types):
        return "strings, and types of 8 bits or fewer that NumPy lacks"
    if graph.node[0].op_type == "Dropout" and len(inputs) == 3 and inputs[2] and inputs[1]:
        return "random output"
    if graph.node[0].op_type == "Pow" and types[0] not in FLOATS and types[1] in FLOATS:
        return "integers computed from floating-point data"
    return None


def arrays_of(items):
    return [numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else np.asarray(a) for a in items]


@cache
def node_tests():
    """By operator. Expanded forms are left out: they test a function's body, not the operator."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow on purpose
        cases = collect_testcases(None)
    found = {}
    for case in cases:
        if len(case.model.graph.node) == 1 and "_expanded" not in case.name:
            found.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return {name: found[name] for name in (*OPERATORS, "Constant")}


def side_by_side(cases):
    """The cases as one model, so that they cost one run of the C++ compiler between them."""
    graph = helper.make_graph([], "all", [], [])
    for case in cases:
        part = compose.add_prefix_graph(case.model.graph, f"{case.name}/")
        for field in ("node", "input", "output", "initializer"):
            getattr(graph, field).extend(getattr(part, field))
    return helper.make_model(graph, opset_imports=cases[0].model.opset_import)


def check_node_tests(operators, **options):
    """Returns the compiled models."""
    by_opset, models = {}, []
    for case in (case for operator in operators for case in node_tests()[operator]):
        if not exclusion(case):
            by_opset.setdefault(case.model.opset_import[0].version, []).append(case)
    assert by_opset
    for cases in by_opset.values():
        prepared = onnx_backend.prepare(side_by_side(cases), poison=True, **options)
        models.append(prepared.model)
        outputs = list(prepared.run([a for case in cases for a in arrays_of(case.data_sets[0][0])]))
        for case in cases:
            expected = arrays_of(case.data_sets[0][1])
            ours, outputs = outputs[: len(expected)], outputs[len(expected) :]
            try:
                Runner.assert_similar_outputs(expected, ours, case.rtol, case.atol)
            except AssertionError as error:
                pytest.fail(f"{case.name}: {error}")
    return models


@pytest.mark.parametrize("operator", [*OPERATORS, "Constant"])
def test_onnx_node_tests(backend, operator):
    check_node_tests([operator], backend=backend)


def test_onnx_node_tests_with_plain_kernels(backend, monkeypatch):
    """The emulator checks every access, too."""
    monkeypatch.setattr(emulated, "backend", lambda: emulated.Emulated(load=CheckedModule))
    models = check_node_tests(node_tests(), backend=backend, plain=True)
    assert {each.strategy for model in models for step in model.plan for each in step.choices} == {"plain"}


def test_nvrtc_compiles_the_plain_kernels_of_the_node_tests():
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC")
    for model in check_node_tests(node_tests(), backend="cpu", plain=True):
        assert "warning" not in nvrtc.build(model.source("cuda"), "sm_75").log


def test_the_rest_of_the_adapter():
    assert onnx_backend.supports_device("CPU")
    assert onnx_backend.supports_device("CUDA") == (bnlab.cuda_backend() == "cuda")
    x = np.float32([-1, 2])
    outputs = onnx_backend.run_node(helper.make_node("Add", ["x", "x"], ["y"]), [x, x])
    assert outputs["y"].tolist() == outputs[0].tolist() == [-2, 4]


def test_other_projects_files(backend, onnx_files):
    paths = [path for path in sorted(onnx_files.glob("*/*/model.onnx")) if path.parent.name != "mnist"]
    assert len(paths) >= 14
    rng = np.random.default_rng(0)
    for path in paths:
        model, data = bnlab.compile(path, backend=backend, poison=True), path.parent / "test_data_set_0"
        if data.exists():
            inputs, expected = ([*load_test_data(data, k).values()] for k in ("input", "output"))
        else:
            proto = onnx.load(path)
            shapes = [[dim.dim_value for dim in x.type.tensor_type.shape.dim] for x in proto.graph.input]
            inputs = [rng.uniform(0.5, 2, shape).astype(np.float32) for shape in shapes]
            expected = peers.session("onnxruntime", proto)(dict(zip(model.input_names, inputs, strict=True)))
        outputs = model(*inputs)
        for ours, theirs in zip(outputs if len(expected) > 1 else [outputs], expected, strict=True):
            assert ours.shape == theirs.shape, path
            assert np.abs(ours - theirs).max() <= 1e-6 * np.abs(theirs).max(), path
