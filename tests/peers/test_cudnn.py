import ctypes

import numpy as np
import pytest

from bnlab import BnlabError, peers, reference
from bnlab.dtypes import FLOAT32
from bnlab.peers import cudnn_api, cudnn_limits
from bnlab.peers.cudnn import BatchNorm, cupy_address


@pytest.fixture(params=["mock", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    """A library, the array module whose memory it reads, and the way to a pointer."""
    if request.param == "mock":
        return cudnn_api.load(request.getfixturevalue("mock_cudnn")), np, lambda array: array.ctypes.data
    if why := peers.problem("cudnn"):
        pytest.skip(why)
    cudnn_api.load().set_stream(0)
    return cudnn_api.load(), pytest.importorskip("cupy"), cupy_address


@pytest.mark.parametrize("workspace", [False, True])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("shape", [(9, 5), (4, 3, 7), (4, 8, 3, 5), (3, 4, 2, 3, 5)], ids=str)
def test_three_passes(device, shape, last, workspace, rng):
    library, xp, address = device
    x, dy = rng.standard_normal((2, *shape), np.float32) + 1
    scale, bias, mean, var = rng.uniform(0.5, 2, (4, shape[1])).astype(np.float32)
    axis = -1 if last else 1

    def up(array):
        return xp.asarray((np.moveaxis(array, 1, axis) if array.ndim > 1 else array).copy())

    def same(actual, expected):
        expected = np.moveaxis(expected, 1, axis) if expected.ndim > 1 else expected
        np.testing.assert_allclose(actual.tolist(), expected, atol=1e-4)

    plan = BatchNorm(library, shape, channels_last=last, address=address)
    if workspace:
        plan.use_workspace(lambda size: xp.empty(size, np.uint8))
    out, (saved_mean, inv_std, dscale, dbias) = up(x * np.nan), [up(mean * np.nan) for _ in range(4)]
    plan.inference(up(x), out, *map(up, (scale, bias, mean, var)), eps=1e-3)
    same(out, reference.batch_norm(x, scale, bias, mean, var, eps=1e-3))
    plan.train(up(x), out, up(scale), up(bias), saved_mean, inv_std)
    y, batch_mean, _, batch_inv_std = reference.batch_norm_train(x, scale, bias)
    same(out, y)
    same(inv_std, batch_inv_std)
    plan.backward(up(dy), up(x), out, up(scale), saved_mean, inv_std, dscale, dbias)
    gradients = reference.batch_norm_backward(dy, x, scale, batch_mean, batch_inv_std)
    for actual, expected in zip((out, dscale, dbias), gradients, strict=True):
        same(actual, expected)


def test_the_descriptors_are_the_originals(mock_cudnn):
    plan, stride_of = (
        BatchNorm(cudnn_api.load(mock_cudnn), (1025, 512, 1, 1)),
        ctypes.CDLL(mock_cudnn).stride_of,
    )
    for tensor in (plan.tensor, plan.parameters):
        pointer = ctypes.c_void_p(int(cudnn_api.ffi.cast("size_t", tensor)))
        assert [stride_of(pointer, axis) for axis in range(4)] == [512, 1, 1, 1]


def test_a_status_keeps_cudnns_name(mock_cudnn):
    with pytest.raises(cudnn_api.CudnnError, match="DescriptorEx returned CUDNN_STATUS_NOT_SUPPORTED"):
        cudnn_api.load(mock_cudnn).descriptor(np.dtype(np.float64), (2, 2, 2, 2))
    assert cudnn_api.load(mock_cudnn).descriptor(FLOAT32, (2, 2, 2, 2))


def test_another_library_by_environment_or_a_bare_file_name(mock_cudnn, monkeypatch):
    monkeypatch.setenv("BNLAB_CUDNN", str(mock_cudnn))
    assert cudnn_api.load().version == "5.1.5"
    monkeypatch.chdir(mock_cudnn.parent)
    assert cudnn_api.load(mock_cudnn.name).version == "5.1.5"


@pytest.mark.parametrize("path", ["/no/such/libcudnn.so", __file__, "libm.so.6"])
def test_what_is_not_cudnn_is_refused(path):
    with pytest.raises(BnlabError, match=r"Can't load cuDNN from .*BNLAB_CUDNN"):
        cudnn_api.load(path)


@pytest.mark.parametrize("limit", [0, 1, 2, 3, 1024, 65535, 880801, 999_999, 10**6, 10**7])
def test_largest_accepted(limit):
    found = cudnn_limits.largest_accepted(lambda n: cudnn_api.SUCCESS if n <= limit else f"no {n}", 10**6)
    assert found == ((limit, f"no {limit + 1}") if limit < 10**6 else (10**6, None))


def test_the_search_finds_each_planted_limit(mock_cudnn, host_cupy):
    limits = cudnn_limits.search(cudnn_api.load(mock_cudnn), budget_mb=1.5)
    assert {limit.rank for limit in limits} == {2, 3, 4, 5}
    refused = "CUDNN_STATUS_NOT_SUPPORTED"
    assert {(limit.pass_name, limit.mode, limit.largest, limit.refusal) for limit in limits} == {
        ("inference", "spatial", 1024, refused),
        ("inference", "per_activation", 1024, refused),
        ("train", "spatial", 4096, None),
        ("train", "per_activation", 3000, refused),
        ("backward", "spatial", 4096, None),
        ("backward", "per_activation", 2000, cudnn_limits.UNWRITTEN),
    }
    with pytest.raises(BnlabError, match="memory budget"):
        cudnn_limits.search(cudnn_api.load(mock_cudnn), budget_mb=4096)
