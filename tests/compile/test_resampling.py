"""Slice, Split, Pad and Resize: their meaning against onnxruntime, and their kernels against that."""

import numpy as np
import pytest

import bnlab
from bnlab import peers
from bnlab.codegen.operators.interpret import interpret
from bnlab.codegen.tracer import Graph
from bnlab.dtypes import FLOAT16, FLOAT64, FLOATS
from bnlab.errors import BnlabError
from bnlab.runtime.cuda import nvrtc
from bnlab.runtime.emulator import backend as emulated
from bnlab.runtime.emulator.checked import CheckedModule
from tests.compile.graphs import Builder, assert_close
from tests.compile.test_standalone import cpp, run

TRANSFORMATIONS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
PAD_MODES = ["constant", "edge", "reflect", "wrap"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
ENDS = [*range(-9, 10), -(2**63), -(2**31), 10**9, 2**62]


def pick(g, options):
    return options[g.rng.integers(len(options))]


def random_slice(g, x):
    axes = g.rng.permutation(4)[: g.rng.integers(1, 4)] - pick(g, [0, 4])
    starts, ends = ([pick(g, ENDS) for _ in axes] for _ in range(2))
    steps = [pick(g, [1, 1, 2, 3]) * (1 if a % 7 <= b % 7 else -1) for a, b in zip(starts, ends, strict=True)]
    return g("Slice", x, np.array(starts), np.array(ends), axes, np.array(steps))


def random_pad(g, x):
    """No more than the inputs' least size allows."""
    mode, axes = pick(g, PAD_MODES), g.rng.permutation(3)[: g.rng.integers(1, 4)] + 1
    pads = g.rng.integers(-1, 3, 2 * len(axes))
    return g("Pad", x, pads, g.random(), axes, mode=mode)


def random_resize(g, x, axes=(2, 3)):
    """Sizes and scales are such that float32 finds the same side of a tie as exact fractions do."""
    mode, transformation = pick(g, ["nearest", "linear", "cubic"]), pick(g, TRANSFORMATIONS)
    options = {"mode": mode, "coordinate_transformation_mode": transformation, "axes": axes}
    roi = np.float32([pick(g, [-0.25, 0, 0.25]), 0.125, 0.875, pick(g, [0.5, 1, 1.25])])
    if mode == "nearest":
        options["nearest_mode"] = pick(g, ROUNDINGS)
    elif transformation != "tf_crop_and_resize":
        antialias = pick(g, [0, 0, int(transformation != "align_corners")])
        options |= {
            "antialias": antialias,
            "exclude_outside": pick(g, [0, int(mode == "cubic" or antialias)]),
        }
    if transformation in ("align_corners", "tf_crop_and_resize"):
        sizes = np.array([pick(g, [1, 2, 3, 5, 17]) for _ in axes])
        return g("Resize", x, roi, "", sizes, extrapolation_value=7.0, **options)
    scales = [0.25, 0.5, 1, 2, 4] + [0.75, 1.25, 3] * (mode != "nearest")
    return g("Resize", x, "", np.float32([pick(g, scales) for _ in axes]), **options)


def meaning(proto, x):
    """In float64, from the one trace that serves every shape."""
    traced = Graph(proto).trace()
    sizes = {size.name: n for size, n in zip(traced.inputs[0].shape, x.shape, strict=True) if size != n}
    return interpret(traced.work, {traced.inputs[0]: x}, traced.outputs, sizes)


@pytest.mark.parametrize("node", [random_slice, random_pad, random_resize])
def test_the_meaning_is_onnxruntimes(node):
    g = Builder(19)
    x = g.input(["n", "c", "h", "w"])
    proto = g.model(*(node(g, x) for _ in range(100)))
    session = peers.session("onnxruntime", proto)
    for shape in (1, 5, 8, 12), (2, 6, 7, 9):
        value = g.random(*shape)
        for n, ours, theirs in zip(g.nodes, meaning(proto, value), session({x: value}), strict=True):
            np.testing.assert_allclose(
                ours, theirs.astype(np.float64), 1e-5, 1e-5, err_msg=str(n), strict=True
            )


def random_nodes(dtype, shape, seed):
    g = Builder(19, dtype)
    g.rng, x = np.random.default_rng(seed), g.input(shape)
    outputs = [*g("Split", x, axis=pick(g, [1, 2, 3]), num_outputs=2, outputs=2)]
    for axes in (2, 3), (1, 2):  # channels first, and last
        outputs += [
            random_slice(g, x),
            random_pad(g, x),
            random_resize(g, x, axes),
            random_resize(g, x, axes),
        ]
    scales = np.float32([0.4, 1.5])  # with so many taps, each axis gets a pass of its own
    outputs.append(g("Resize", x, "", scales, mode="cubic", antialias=1, axes=(2, 3)))
    return g, g.model(*outputs)


@pytest.mark.parametrize(
    ("dtype", "plain"), [*((dtype, False) for dtype in FLOATS), (FLOAT64, True), (FLOAT16, True)], ids=str
)
def test_kernels(backend, plain, dtype, monkeypatch, request):
    """Each case has a seed of its own. In float32 and float64, the emulator checks every access."""
    if dtype != np.float32:
        request.getfixturevalue("quick_builds")
    if dtype.itemsize > 2:
        monkeypatch.setattr(emulated, "backend", lambda: emulated.Emulated(load=CheckedModule))
    number = FLOATS.index(dtype)
    declared = ["n", "c", "h", "w"] if number % 2 == 0 else ["n", 5, "h", 19]
    g, proto = random_nodes(dtype, declared, 4 * number + 2 * plain + (backend == "cpu"))
    model = bnlab.compile(proto, backend=backend, plain=plain, poison=True)
    large = [(3, 5, 1100, 19)] * (
        backend == "cpu" and not plain and dtype.itemsize > 2
    )  # several pieces and tasks
    for shape in (2, 5, 6, 19), (0, 5, 7, 19), *large:
        x = g.random(*shape)
        assert_close(model(x), meaning(proto, x))


def with_functions(dtype):
    """The other kernels that have no place in `every_kernel`, beside random ones."""
    g, proto = random_nodes(dtype, ["n", 5, 6, 19], seed=40)
    x = proto.graph.input[0].name
    positive = g("Softplus", g("Erf", g("Elu", g("HardSwish", g("Sigmoid", x)))))
    chosen = g("Where", g("Less", x, g.random()), g("Sqrt", g("Log", g("Exp", positive))), g("Tanh", x))
    reduced = [g(name, chosen, np.array([axis])) for name in ("ReduceMax", "ReduceSum") for axis in (1, 3)]
    return g.model(*(value.name for value in proto.graph.output), *reduced)


def test_standalone_code_checks_itself(tmp_path, plain):
    """With no -march, so this also covers the paths for processors without AVX."""
    cpp(tmp_path, bnlab.generate(with_functions(np.float32), tmp_path, target="cpp", plain=plain).main)
    result = run(tmp_path)
    assert (result.returncode, result.stdout.count("PASS")) == (0, 15), result.stdout


def test_nvrtc_compiles_them():
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC")
    assert (
        nvrtc.compile_cubin(bnlab.compile(with_functions(np.float16)).source("cuda"), "sm_75").stat().st_size
    )


def test_slices_of_any_length_are_pythons():
    """Axes may be empty or shorter than the indices, and the trace is still the same."""
    g = Builder()
    x, cuts = (
        g.input(["n"]),
        [slice(pick(g, ENDS), pick(g, ENDS), pick(g, [1, 2, -1, -3, 2**62])) for _ in range(300)],
    )
    proto = g.model(*(g("Slice", x, *np.array([[c.start], [c.stop], [0], [c.step]])) for c in cuts))
    for length in (0, 1, 4, 12):
        value = np.arange(length, dtype=np.float64)
        for cut, ours in zip(cuts, meaning(proto, value), strict=True):
            # Going backwards, ONNX moves a start before the first element onto it.
            start = max(cut.start, -length) if cut.step < 0 else cut.start
            assert ours.tolist() == value[start : cut.stop : cut.step].tolist(), (cut, length)


@pytest.mark.parametrize(("mode", "length"), [("reflect", 1), ("reflect", 3), ("wrap", 2), ("edge", 1)])
def test_pads_longer_than_the_axis_are_numpys(backend, plain, mode, length):
    g = Builder(19)
    x, value = g.input(["n"]), np.arange(length, dtype=np.float32)
    proto = g.model(*(g("Pad", x, np.array([7, 9]), mode=each) for each in PAD_MODES))
    ours = bnlab.compile(proto, backend=backend, plain=plain, poison=True)(value)[PAD_MODES.index(mode)]
    assert ours.tolist() == np.pad(value, (7, 9), mode).tolist()


def test_a_scale_is_the_fraction_that_it_stands_for():
    """As float32, 0.7 is a little less than 7/10, and 0.6 a little more than 3/5."""
    g = Builder()
    x, options = g.input(["n"]), {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    proto = g.model(*(g("Resize", x, "", np.float32([scale]), **options) for scale in (0.7, 0.6)))
    assert [y.tolist() for y in meaning(proto, np.arange(10.0))] == [
        [0, 1, 2, 4, 5, 7, 8],
        [0, 1, 3, 5, 6, 8],
    ]


@pytest.mark.parametrize(
    ("opset", "build"),
    [
        (7, lambda g, x: g("Upsample", x, scales=[1.0, 1.0, 2.0, 1.5], mode="linear")),
        (7, lambda g, x: g("Slice", x, starts=[1, -4], ends=[100, -1], axes=[1, 3])),
        (7, lambda g, x: g("Slice", x, starts=[0, 1], ends=[1, 2])),
        (7, lambda g, x: g("Pad", x, pads=[0, 0, 1, -1, 0, 1, 0, 2], value=1.5)),
        (7, lambda g, x: g("Split", x, split=[1, 3], axis=2, outputs=2)[1]),
        (7, lambda g, x: g("ReduceSum", x, axes=[1, 3], keepdims=0)),
        (9, lambda g, x: g("Upsample", x, np.float32([1, 1, 3, 2]))),
        (10, lambda g, x: g("Resize", x, np.float32([1, 1, 0.6, 2.5]))),
        (10, lambda g, x: g("Resize", x, np.float32([1, 1, 0.6, 2.5]), mode="linear")),
        (11, lambda g, x: g("Split", x, axis=-1, outputs=3)[2]),
        (11, lambda g, x: g("ReduceMax", x, axes=[-2])),
        (
            11,
            lambda g, x: g(
                "Resize", x, np.float32([]), np.float32([]), np.array([1, 2, 8, 3]),
                coordinate_transformation_mode="tf_half_pixel_for_nn",
            ),
        ),
        (
            18,
            lambda g, x: g(
                "Resize", x, "", "", np.array([8, 8]), axes=[2, 3], keep_aspect_ratio_policy="not_smaller"
            ),
        ),
    ],
)  # fmt: skip
def test_older_and_rarer_forms(opset, build):
    g = Builder(opset)
    x, value = g.input(["n", 2, "h", "w"]), g.random(1, 2, 4, 6)
    proto = g.model(build(g, x))
    (theirs,) = peers.session("onnxruntime", proto)({x: value})
    assert_close(theirs, meaning(proto, value))


def test_upsample_in_opset_6():
    g = Builder(6)
    x, value = g.input([1, 2, 2, 3]), g.random(1, 2, 2, 3)
    proto = g.model(g("Upsample", x, height_scale=2.0, width_scale=3.0))
    assert_close(value.repeat(2, 2).repeat(3, 3), meaning(proto, value))


def ints(*values):
    return np.array(values, np.int64)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g("Slice", x, ints(0), ints(1), ints(0), ints(0)), "a step is 0"),
        (lambda g, x: g("Slice", x, ints(0, 0), ints(1)), "differ in length"),
        (lambda g, x: g("Slice", x, ints(0, 0), ints(1, 1), ints(1, -1)), "twice"),
        (lambda g, x: g("Split", x, ints(1, 1), axis=1, outputs=2)[0], "can't split"),
        (lambda g, x: g("Split", x, ints(4, -1), axis=1, outputs=2)[0], "can't split"),
        (lambda g, x: g("Split", x, num_outputs=3, outputs=2)[0], "num_outputs is 3"),
        (lambda g, x: g("Pad", x, ints(1, 1)), "2 pads for 2 axes"),
        (lambda g, x: g("Pad", x, ints(0, -2, 0, -2)), "leave nothing"),
        (lambda g, x: g("Pad", x, ints(0, -3, 0, 1), mode="edge"), "leave nothing"),
        (lambda g, x: g("Pad", x, ints(0, 1, 0, 1), mode="mirror"), "'mirror'"),
        (lambda g, x: g("Pad", x, ints(0, 1, 0, 1), g.random(2)), "one number"),
        (lambda g, x: g("Resize", x), "either scales or sizes"),
        (lambda g, x: g("Resize", x, "", np.float32([1, 2]), ints(2, 6)), "either scales or sizes"),
        (lambda g, x: g("Resize", x, "", np.float32([2])), "each of 2 axes"),
        (lambda g, x: g("Resize", x, "", np.float32([1, np.nan])), "scale nan"),
        (lambda g, x: g("Resize", x, "", g("ReduceMax", x, ints(1), keepdims=0)), "computed from the data"),
        (lambda g, x: g("Resize", x, "", "", ints(2, -1)), "negative"),
        (lambda g, x: g("Resize", x, "", "", ints(2, 6), mode="area"), "'area'"),
        (lambda g, x: g("Resize", x, "", "", ints(2, 6), nearest_mode=""), "nearest_mode"),
        (
            lambda g, x: g("Resize", x, "", "", ints(2, 6), coordinate_transformation_mode="a"),
            "'a' is unknown",
        ),
        (lambda g, x: g("Resize", x, "", np.float32([1, 1e-3]), mode="linear", antialias=1), "limit is 256"),
        (lambda g, x: g("Where", x, x, x), "must be bool"),
        (lambda g, x: g("Where", g("Less", x, x), ints(1), ints(2)), "kernel for int64"),
        (lambda g, x: g("PRelu", x, g.random(2)), "doesn't broadcast"),
        (lambda g, x: g("Gelu", x, approximate="fast"), "'fast'"),
        (lambda g, x: g("ReduceSum", x, ints(2)), "axis 2 is outside"),
    ],
)
def test_a_bad_node_is_named(build, message):
    g = Builder(20)
    with pytest.raises(BnlabError, match=message) as error:
        bnlab.compile(g.model(build(g, g.input([2, 3]))))
    assert repr(g.nodes[-1].name) in str(error.value)
