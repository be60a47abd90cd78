"""The generated text as a reader meets it.

After a change that is meant to alter it, rewrite the golden files, and read their diff:

    python tests/codegen/test_text.py
"""

import re
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import bnlab
from bnlab.codegen import helpers, tidy
from bnlab.codegen.expr import all_of, evaluate, symbol
from bnlab.codegen.program import Step, Strategy

GOLDEN = Path(__file__).with_name("golden")
SOFIE, MARABOU = "sofie_batchnorm2d", "marabou_linear_bn_linear"
FILES = [f"{name}.{end}" for name in (SOFIE, MARABOU) for end in ("cu", "cpp", "plain.cu", "plain.cpp")]


def published(name, **options):
    return bnlab.compile(bnlab.zoo.data_path(f"models/{name}.onnx"), **options)


def generated(file):
    name, *plain, end = file.split(".")
    return published(name, plain=bool(plain)).source("cuda" if end == "cu" else "cpp")


def batch_norm(shape, name="x", **changed):
    values = {"scale": [1, 2], "bias": [0, 1], "mean": [3, -1], "var": [1, 4], **changed}
    constants = [numpy_helper.from_array(np.float32(v), f"{name} {k}") for k, v in values.items()]
    node = helper.make_node("BatchNormalization", [name, *(c.name for c in constants)], ["y"], name=name)
    x, y = (helper.make_tensor_value_info(each, TensorProto.FLOAT, shape) for each in (name, "y"))
    graph = helper.make_graph([node], name, [x], [y], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 15)])


def kernels_in(text):
    return re.findall(r"__global__ void __launch_bounds__\(.*?\) (\w+)", text)


@pytest.mark.parametrize("file", FILES)
def test_the_published_models_match_their_golden_files(file):
    assert generated(file) == (GOLDEN / file).read_text(), (
        "If this is meant: python tests/codegen/test_text.py"
    )


def test_sofie_is_short_and_opens_with_what_it_does():
    text = published(SOFIE).source("cuda")
    assert len(text.splitlines()) < 130
    opening = text.split("\n\n")[0]
    for part in ("(n0, 2, 2, 2)", "(input0 - mean) / sqrt(var + eps) * scale + bias", *kernels_in(text)):
        assert part in opening


@pytest.mark.parametrize("target", ["cuda", "cpp"])
@pytest.mark.parametrize(("name", "fuse"), [(SOFIE, True), (MARABOU, True), (MARABOU, False)])
def test_every_helper_is_used(name, fuse, target):
    code = re.sub("//.*", "", published(name, fuse=fuse).source(target))
    defined = re.findall(r"(?m)^(?:template <.*?> )?(?:FORMULA|RARE|SIZES) .*?(\w+)\(", code)
    assert defined
    assert [each for each in defined if len(re.findall(rf"\b{each}\b", code)) == defined.count(each)] == []


@pytest.mark.parametrize(
    ("shape", "layouts"),
    [
        (["n", 2, 4], ["planes", "planes_scalar"]),
        (["n", 2, 5], ["planes_ragged", "planes_scalar"]),
        ([1, 2, 5], ["planes_scalar"]),
        (["n", 2, "w"], ["columns", "planes", "planes_ragged", "columns_scalar", "planes_scalar"]),
    ],
)
def test_only_kernels_that_some_input_reaches(shape, layouts):
    text = bnlab.compile(batch_norm(shape)).source("cuda")
    assert kernels_in(text) == [f"bn_inference_{layout}_f32" for layout in layouts]
    comments = re.findall(r"(?m)^(//.*)\nextern", text)
    assert len(set(comments)) == len(layouts)


def test_a_strategy_is_dropped_only_if_it_never_wins():
    a, b = symbol("a") > 0, symbol("b") > 0
    guards = {"both": all_of(a, b), "a": a, "both again": all_of(b, a), "b": b, "rest": 1}
    step = Step("", tuple(Strategy(name, "", (), guard) for name, guard in guards.items()))
    assert [strategy.name for _, strategy in step.reachable()] == ["both", "a", "b", "rest"]
    for sizes in ({"a": i, "b": j} for i in (0, 1) for j in (0, 1)):
        assert step.choose(sizes).name == next(name for name, g in guards.items() if evaluate(g, sizes))


@pytest.mark.parametrize("shape", [(3, 2, 20), (3, 2)])
@pytest.mark.parametrize(
    ("changed", "value", "slow"),
    [
        ({}, 5, False),
        ({"mean": [-3e38, 0], "var": [100, 100]}, 3e38, True),  # x - mean overflows
        ({"scale": [3e38, 1], "mean": [0, 0], "var": [1e-4, 1]}, 1e-5, True),  # the slope overflows
        ({"scale": [1e-30, 1], "var": [1e36, 1]}, 1e30, True),  # the slope underflows
    ],
)
def test_the_slow_path_is_left_out_only_where_constants_rule_it_out(backend, shape, changed, value, slow):
    proto, x = batch_norm(shape, **changed), np.full(shape, value, np.float32)
    model = bnlab.compile(proto, backend=backend, poison=True)
    expected = bnlab.reference.batch_norm(x, *map(numpy_helper.to_array, proto.graph.initializer))
    np.testing.assert_allclose(model(x), expected, rtol=1e-6)
    assert ("extreme" in model.plan[0].source()) == slow


def test_a_step_shows_its_own_kernels():
    model = published(MARABOU, backend="emulator", fuse=False)
    for step in model.plan:
        assert kernels_in(step.source()) == [name for choice in step.choices for name in choice.kernels]
        assert all(part in model.source("cuda") for part in step.source().split("\n\n"))
    assert [step.formula for step in model.plan][-1] == ("output0 = intermediate2 @ weights + bias",)
    model(np.ones((1, 2), np.float32))
    assert [len(kernels_in(step.source())) for step in model.plan] == [1, 1, 1]


@pytest.mark.parametrize("target", ["cuda", "cpp"])
def test_the_users_names_stay_out_of_the_text(target):
    odd, usual = (bnlab.compile(batch_norm(["n", 2, 4], name)) for name in ("*/ secret\n#error", "x"))
    assert odd.source(target) == usual.source(target)


def test_formulas_show_transposes_and_plain_numbers():
    nodes = [
        helper.make_node("Gemm", ["a", "b"], ["p"], transB=1, alpha=0.1),
        helper.make_node("Clip", ["p", "low"], ["q"]),
        helper.make_node("Transpose", ["q"], ["y"]),
    ]
    shapes = {"a": (2, 3), "b": (4, 3), "y": (4, 2)}
    a, b, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()
    )
    graph = helper.make_graph(nodes, "g", [a, b], [y], [numpy_helper.from_array(np.float32(-0.3), "low")])
    model = bnlab.compile(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 15)]))
    assert [step.formula for step in model.plan] == [
        ("v = 0.1 * input0 @ input1.T", "intermediate1 = clip(v, -0.3, inf)"),
        ("output0 = transpose(intermediate1)",),
    ]


def test_standalone_launches_have_no_unexplained_numbers(tmp_path):
    text = bnlab.generate(bnlab.zoo.data_path(f"models/{SOFIE}.onnx"), tmp_path).header.read_text()
    for number in (8224, 2**30):
        assert re.findall(rf".*\b{number}\b", text)
        assert len(re.findall(rf"// (\w+): .*\n.* \1 = {number};", text)) == text.count(str(number))
    assert "/*channels=*/2" in text
    assert "mean1, var1, scale1, bias1" in text


HEADER = """\
#pragma kept with the rest
#define ONE 1
// About f.
template <class T> T f(T v) {
  return g(v);  // not h

}
int g(int v) { return ONE; }
int g(long v) { return 2; }

// About h.
int h() { return 3; }
template <class V> struct alignas(16) alignas(V) Sum { V v; };
template <class V> Sum<V> operator+(Sum<V> a, Sum<V> b) { return {a.v + b.v}; }"""


def test_helpers_are_picked_by_use():
    first, second = HEADER.rsplit("\n\n", 1)
    assert helpers.used_by("f(1); // h", [HEADER]) == [first]
    assert helpers.used_by("Sum<int> s;", [HEADER]) == [
        "#pragma kept with the rest",
        second.split("\n", 2)[2],
    ]
    assert helpers.used_by("other();", [HEADER]) == []


def test_tidying_keeps_what_is_used():
    assert (
        tidy.without_conversions("y[i] = narrow<T>(f(widen(x[at[i]].a), 1));") == "y[i] = f(x[at[i]].a, 1);"
    )
    text = "using A [[maybe_unused]] = int;\nusing B [[maybe_unused]] = A;\n"
    assert tidy.without_unused_locals(f"{text}B b;") == "using A = int;\nusing B = A;\nB b;"
    assert tidy.without_unused_locals(f"{text}int b;") == "int b;"


if __name__ == "__main__":
    GOLDEN.mkdir(exist_ok=True)
    for file in FILES:
        (GOLDEN / file).write_text(generated(file))
