"""Convolution and pooling on every back end, against PyTorch in float64."""

import numpy as np
import pytest

import bnlab
from bnlab.dtypes import FLOAT16, FLOAT32, FLOATS
from bnlab.errors import InputError, ModelError
from bnlab.runtime.emulator import backend as emulated
from bnlab.runtime.emulator.checked import CheckedModule
from tests.compile.graphs import assert_close
from tests.compile.in_torch import F, in_torch, torch
from tests.compile.test_cnns import assert_within, in_float64
from tests.compile.test_standalone import nvcc, run
from tests.compile.windows import Net, blocks, geometries, odd_operands

SLOW = pytest.mark.slow


@pytest.fixture
def checked(monkeypatch):
    class Strict(CheckedModule):
        def launch(self, *args):
            assert not super().launch(*args).warning

    monkeypatch.setattr(emulated, "backend", lambda: emulated.Emulated(load=Strict))


def check(net, backend, plain=False):
    model = bnlab.compile(net.proto, backend=backend, plain=plain, poison=True)
    assert_close(model(*net.given), in_torch(net.proto, *net.given))
    return model


def test_random_geometries(backend, plain, checked):
    check(geometries(seed=0), backend, plain)


@SLOW
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_more_random_geometries(backend, plain, dtype, checked):
    check(geometries(1 + FLOATS.index(dtype), 4 if dtype == FLOAT32 else 1, dtype), backend, plain)


@pytest.mark.parametrize(
    "dtype",
    [FLOAT32, *(pytest.param(each, marks=SLOW) for each in FLOATS if each != FLOAT32)],
    ids=str,
)
def test_the_blocks_of_cnns(backend, dtype, checked):
    plan = check(blocks(dtype), backend).plan
    if backend != "cpu":  # every elementwise node is part of a window's kernel
        heads = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool"}
        assert all(heads.intersection(step.operators) for step in plan)


@SLOW
def test_odd_operands(backend, checked):
    check(odd_operands(), backend)


@SLOW
def test_long_sums_and_many_tiles(backend):
    """Several runs of terms, several tiles each way, and both of CUDA's strategies."""
    g = Net()
    for size in 5, 47:
        x = g.data(1, 37, size, size + 9)
        g.keep(g("Relu", g.bn(g.same(x, 37, 70), 70)))
        g.keep(
            g.conv(x, 37, 3, (6, 5), "ConvTranspose", strides=[2, 1], output_shape=[2 * size + 1, size + 11])
        )
    g.keep(g.same(x, 37, 5, 1), g.same(x, 37, 37, 17, group=37))
    model = check(g, backend)
    if backend == "emulator":
        assert [step.choices[0].strategy for step in model.plan[:4]] == ["split", "split", "tiles", "tiles"]


def test_rounding_does_not_grow_with_the_length_of_a_sum(backend, plain):
    """Equal terms round the same way every time. One chain of these additions is 1e-3 off."""
    g, length = Net(), 200_000
    deep, long = g.fed(np.full((1, length, 1), 0.1, FLOAT32)), g.fed(np.full((1, 2, length), 0.1, FLOAT32))
    g.keep(g("Conv", deep, np.ones((2, length, 1), FLOAT32)))
    g.keep(g("Conv", long, np.ones((2, 1, length), FLOAT32), group=2))
    g.keep(g("AveragePool", long, kernel_shape=[length]))
    check(g, backend, plain)


def test_dynamic_and_empty_sizes(backend, plain, checked):
    g = Net()
    x = g.input(["batch", 16, "height", "width"])
    y = g.silu(g.bn(g.same(g("Relu", g.bn(x, 16)), 16, 20), 20))
    y = g.conv(y, 20, 20, (3, 2), group=20, strides=[2, 2], auto_pad="SAME_UPPER")
    y = g.conv(y, 20, 3, (3, 2), "ConvTranspose", strides=[2, 2], dilations=[2, 1], pads=[1, 0, 0, 0])
    window = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 1, 1, 0], "ceil_mode": 1}
    g.keep(g("MaxPool", y, **window), g("AveragePool", x, count_include_pad=1, **window))
    model = bnlab.compile(g.proto, backend=backend, plain=plain, poison=True)
    for batch, height, width in (2, 7, 12), (1, 1, 1), (3, 10, 5), (0, 4, 4):
        given = g.random(batch, 16, height, width)
        assert_close(model(given), in_torch(g.proto, given))


@SLOW
def test_a_window_that_sees_only_padding(backend, plain, checked):
    g = Net()
    x, bias = g.input([2, 3, "length"]), g.random(6)
    g.keep(*(g("Conv", g.bn(x, 3), g.random(6, 3 // n, 2), bias, pads=[2, 2], group=n) for n in (1, 3)))
    for y in bnlab.compile(g.proto, backend=backend, plain=plain, poison=True)(g.random(2, 3, 0)):
        np.testing.assert_array_equal(y, np.broadcast_to(bias[:, None], (2, 6, 3)))


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_nan_and_infinity_stay_inside_their_own_windows(backend, plain, special):
    g = Net()
    x = g.data(2, 16, 13, 14)
    g.given[0][0, 0, 0, 0] = g.given[0][0, 15, 12, 13] = g.given[0][1, 9, 6, 5] = special
    g.keep(g.same(x, 16, 24), g.same(x, 16, 6, group=2, dilations=[2, 2]), g.same(x, 16, 16, group=16))
    g.keep(*(g.conv(x, 16, 16, (3, 2), "ConvTranspose", strides=[2, 3], group=n) for n in (1, 16)))
    g.keep(
        *(g(op, x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4) for op in ("MaxPool", "AveragePool"))
    )
    outputs = bnlab.compile(g.proto, backend=backend, plain=plain)(*g.given)
    for ours, theirs in zip(outputs, in_torch(g.proto, *g.given), strict=True):
        finite = np.isfinite(theirs)
        assert 0.8 < finite.mean() < 1
        np.testing.assert_array_equal(ours[~finite], theirs[~finite])
        assert_close(ours[finite], [theirs[finite]])


@pytest.mark.parametrize("dtype", [FLOAT32, pytest.param(FLOAT16, marks=SLOW)], ids=str)
def test_the_indices_of_max_pool(backend, dtype):
    g = Net(dtype=dtype)
    x = g.rng.integers(-2, 2, (2, 5, 7, 9)).astype(dtype)  # with many ties
    x[0, 1], x[1, 2, 3, 3] = -np.inf, np.nan
    window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 1, 1, 1], "dilations": [1, 2]}
    for source in g("Relu", g.input(["batch", 5, "height", 9])), x:  # computed, and known ahead
        for order in 0, 1:
            g.keep(*g("MaxPool", source, outputs=2, storage_order=order, **window))
    outputs = bnlab.compile(g.proto, backend=backend, poison=True)(x)
    for first, given in (0, np.maximum(x, 0)), (4, x):
        y, place = F.max_pool2d(torch.tensor(given).double(), (3, 2), (2, 1), 1, (1, 2), return_indices=True)
        planes, place = np.arange(10).reshape(2, 5, 1, 1) * 63, place.numpy()
        expected = y.numpy().astype(dtype), planes + place, planes + place % 9 * 7 + place // 9
        for ours, theirs in zip((first, first + 1, first + 3), expected, strict=True):
            np.testing.assert_array_equal(outputs[ours], theirs, strict=True)


def test_bn_after_a_convolution_stays_centred(backend):
    """The sums are whole numbers near 10^6. Folding BN into the weights would lose their low digits."""
    g = Net()
    x = g.fed(g.rng.integers(250_000, 250_004, (1, 4, 6, 6)).astype(FLOAT32))
    y = g("Conv", x, np.ones((3, 4, 1, 1), FLOAT32))
    scale, bias, _, var = g.statistics(3)
    g.keep(g("BatchNormalization", y, scale, bias, np.full(3, 1_000_006, FLOAT32), var))
    check(g, backend)


@pytest.mark.parametrize("opset", [6, 7, 10, 11, 22])
def test_other_opsets(opset):
    g = Net(opset=opset)
    y = g.conv(g.data(1, 2, 9), 2, 3, [3], pads=[1, 2], kernel_shape=[3])
    y = g.conv(g("MaxPool", y, kernel_shape=[2], strides=[2]), 3, 2, [2], "ConvTranspose", strides=[2])
    g.keep(g("AveragePool", y, kernel_shape=[3], pads=[1, 1]))
    check(g, "emulator", plain=True)


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "cause"),
    [
        ("Conv", [(4, 5, 3, 3)], {}, r"weights of shape \(4, 5, 3, 3\)"),
        ("Conv", [(4, 6, 3)], {}, "weights of shape"),
        ("Conv", [(4, 2, 3, 3)], {"group": 3}, "group=3"),
        ("Conv", [(4, 6, 3, 3)], {"group": 0}, "group=0"),
        ("Conv", [(4, 6, 3, 3), (5,)], {}, "bias"),
        ("Conv", [(4, 6, 3, 3)], {"kernel_shape": [2, 2]}, "kernel_shape"),
        ("Conv", [(4, 6, 3, 3)], {"strides": [1, 0]}, "strides"),
        ("Conv", [(4, 6, 3, 3)], {"dilations": [1]}, "dilations"),
        ("Conv", [(4, 6, 3, 3)], {"pads": [0, 0, -1, 0]}, "pads"),
        ("Conv", [(4, 6, 3, 3)], {"auto_pad": "SAME"}, "auto_pad"),
        ("Conv", [(4, 6, 3, 3)], {"dilations": [4, 1]}, "wider"),
        ("Conv", [(4, 6, 0, 3)], {}, "kernel"),
        ("ConvTranspose", [(4, 6, 3, 3)], {}, "weights of shape"),
        ("ConvTranspose", [(6, 4, 1, 1)], {"pads": [4] * 4}, "pads"),
        ("ConvTranspose", [(6, 4, 3, 3)], {"output_padding": [1]}, "output_padding"),
        ("MaxPool", [], {"kernel_shape": [3]}, "kernel"),
        ("MaxPool", [], {"kernel_shape": [9, 9]}, "wider"),
        ("AveragePool", [], {"kernel_shape": [2, 2], "strides": [2**40, 1]}, "strides"),
    ],
)
def test_bad_shapes_and_attributes_name_the_node(op, shapes, attributes, cause):
    g = Net()
    g.keep(g(op, g.data(1, 6, 8, 8), *(g.random(*shape) for shape in shapes), **attributes))
    with pytest.raises(ModelError, match=f"(?s){op.lower()}0.*{cause}"):
        bnlab.compile(g.proto)


def test_an_image_smaller_than_the_window_is_refused_at_the_call():
    g = Net()
    g.keep(g.conv(g.input([1, 2, "length"]), 2, 2, [5]))
    with pytest.raises(InputError, match=r"conv0.*wider"):
        bnlab.compile(g.proto)(g.random(1, 2, 4))


def test_cuda_layers_that_differ_only_in_size_share_a_kernel():
    def kernels(*layers):
        g = Net()
        x, channels = g.input([2, 64, 30, 30]), 64
        for outputs, size, stride in layers:
            x, channels = (
                g("Relu", g.bn(g.same(x, channels, outputs, size, strides=[stride] * 2), outputs)),
                outputs,
            )
        return bnlab.compile(g.model(x)).source("cuda").count("__global__")

    assert kernels((64, 3, 1), (96, 1, 2), (200, 5, 1), (70, 3, 3)) == kernels((64, 3, 1))


@SLOW
def test_standalone_cuda_compiles(tmp_path):
    g = Net()
    y = g("Relu", g.bn(g.same(g.input(["batch", 64, "height", 9]), 64, 8), 8))
    y = g.conv(g("MaxPool", y, kernel_shape=[2, 2]), 8, 4, (2, 2), "ConvTranspose", strides=[2, 2])
    made = bnlab.generate(g.model(y), tmp_path)
    nvcc(tmp_path, "-c", "-Werror=all-warnings", made.main)


@pytest.mark.gpu
def test_standalone_cuda_checks_itself(tmp_path, plain):
    nvcc(tmp_path, "-arch=native", bnlab.generate(blocks().proto, tmp_path, plain=plain).main)
    result = run(tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


@SLOW
@pytest.mark.parametrize(("name", "shape"), [("cls", (2, 3, 41, 77)), ("det", (1, 3, 64, 96))])
def test_trained_files(cnn_files, cuda_backend, plain, name, shape, rng):
    path, x = cnn_files / f"paddle-ocr-{name}/model.onnx", rng.uniform(-1, 1, shape).astype(FLOAT32)
    assert_within(bnlab.compile(path, backend=cuda_backend, plain=plain, poison=True)(x), in_float64(path, x))
