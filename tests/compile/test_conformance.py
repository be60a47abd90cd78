"""What other projects wrote: ONNX's node tests, and the files of BNLAB_ONNX_FILES."""

import re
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
from bnlab.graph.opset_changes import NEWEST_OPSET
from bnlab.runtime.cuda import nvrtc
from bnlab.runtime.emulator import backend as emulated
from bnlab.runtime.emulator.checked import CheckedModule
from bnlab.verify.comparing.files import load_test_data


def exclusion(case):
    """Why a node test of a supported operator doesn't run, or None. docs/onnx-operators.md lists them too."""
    graph, (inputs, _) = case.model.graph, case.data_sets[0]
    values = [*graph.input, *graph.output]
    if not all(value.type.HasField("tensor_type") for value in values):
        return "sequences and optionals"
    types = [helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type) for value in values]
    if any((dtype not in FLOATS and dtype.kind not in "iub") or "8_" in dtype.name for dtype in types):
        return "strings, and types of 8 bits or fewer that NumPy lacks"
    if graph.node[0].op_type == "Dropout" and len(inputs) == 3 and inputs[2] and inputs[1]:
        return "random output"
    given, made = types[: len(graph.input)], types[len(graph.input) :]
    if (
        graph.node[0].op_type not in ("Shape", "MaxPool")
        and set(given) & set(FLOATS)
        and any(t.kind in "iu" for t in made)
    ):
        return "integers computed from floating-point data"
    if case.name.endswith("3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"):
        return "it counts ceil_mode's overhang in the divisor, unlike onnxruntime and PyTorch"
    if re.fullmatch(r"test_resize_downsample_scales_\w+_align_corners", case.name) and not aligns(case):
        return "older onnx releases align the corners of a fractional size, unlike the operator's text"
    return None


def aligns(case):
    (x, *_), (y,) = case.data_sets[0]
    return np.isclose(y[0, 0, 0, -1], x[0, 0, 0, -1])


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
    return {name: found[name] for name in OPERATORS}


def opset_of(case):
    """The newest opset with the same definition of the operator, so that most cases can share a model."""
    operator, own = case.model.graph.node[0].op_type, case.model.opset_import[0].version
    newest = min(onnx.defs.onnx_opset_version(), NEWEST_OPSET)
    versions = {onnx.defs.get_schema(operator, opset).since_version for opset in (own, newest)}
    return newest if len(versions) == 1 else own


def side_by_side(cases, opset):
    """The cases as one model, so that they cost one run of the C++ compiler between them."""
    graph = helper.make_graph([], "all", [], [])
    for case in cases:
        part = compose.add_prefix_graph(case.model.graph, f"{case.name}/")
        for field in ("node", "input", "output", "initializer"):
            getattr(graph, field).extend(getattr(part, field))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


@cache
def run_node_tests(backend, plain):
    """Each case's outputs by its name, and the compiled models. Plain kernels run under every check."""
    by_opset, outputs, models = {}, {}, []
    for case in (case for cases in node_tests().values() for case in cases if not exclusion(case)):
        by_opset.setdefault(opset_of(case), []).append(case)
    with pytest.MonkeyPatch.context() as patch:
        if plain:
            patch.setattr(emulated, "backend", lambda: emulated.Emulated(load=CheckedModule))
        for opset, cases in by_opset.items():
            prepared = onnx_backend.prepare(
                side_by_side(cases, opset), backend=backend, plain=plain, poison=True
            )
            models.append(prepared.model)
            results = iter(prepared.run([a for case in cases for a in arrays_of(case.data_sets[0][0])]))
            outputs |= {case.name: [next(results) for _ in case.data_sets[0][1]] for case in cases}
    return outputs, models


def test_onnx_node_tests(backend, plain, quick_builds):
    outputs, models = run_node_tests(backend, plain)
    failures = []
    for operator, cases in node_tests().items():
        assert any(case.name in outputs for case in cases), operator
        for case in (case for case in cases if case.name in outputs):
            try:
                Runner.assert_similar_outputs(
                    arrays_of(case.data_sets[0][1]), outputs[case.name], case.rtol, case.atol
                )
            except AssertionError as error:
                failures.append(f"{case.name}: {error}")
    assert not failures, "\n".join(failures)
    strategies = {each.strategy for model in models for step in model.plan for each in step.choices}
    assert (strategies == {"plain"}) == plain


def test_nvrtc_compiles_the_plain_kernels_of_the_node_tests(quick_builds):
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC")
    for model in run_node_tests("cpu", True)[1]:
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
