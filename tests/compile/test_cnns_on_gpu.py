"""Whole CNNs on a GPU, tuned and plain. The zoo's networks need no download and no other project's file."""

import copy

import numpy as np
import pytest
import torch

import bnlab
from bnlab.errors import BackendError
from bnlab.zoo import cnns, resnet
from bnlab.zoo.images import IMAGES
from tests.compile.test_cnns import assert_within
from tests.compile.windows import blocks

GPU = pytest.mark.gpu


def check(module, x, backend, path):
    """A batch of 1 splits most sums between blocks, and a batch of 32 has tiles enough without."""
    bnlab.export(module, x, path)
    with torch.no_grad():
        expected = copy.deepcopy(module).double()(x.double()).numpy()
    for plain in False, True:
        model = bnlab.compile(path, backend=backend, plain=plain, poison=True)
        for batch in 1, 32 if backend == "cuda" else 3:
            samples = np.arange(batch) % len(x)
            assert_within(model(x.numpy()[samples]), expected[samples])


@pytest.mark.parametrize(
    ("name", "where"),
    [
        *(pytest.param(name, "cuda", marks=GPU) for name in IMAGES),
        pytest.param("mnist_cnn", "emulator", marks=pytest.mark.slow),  # keeps this file working with no GPU
    ],
)
def test_the_zoos_networks(name, where, tmp_path, rng):
    x = torch.from_numpy(rng.standard_normal((2, *IMAGES[name]), np.float32))
    check(cnns.build(name), x, where, tmp_path / "model.onnx")


@GPU
def test_the_trained_resnet18_on_a_photo(tmp_path):
    try:
        module, photo = resnet.pretrained(), resnet.photo()
    except BackendError as error:
        pytest.skip(str(error))
    x = (torch.from_numpy(photo).permute(2, 0, 1)[None].contiguous() / 255 - 0.45) / 0.225
    check(module, torch.cat([x, x.flip(3)]), "cuda", tmp_path / "model.onnx")


@GPU
def test_calls_on_two_streams_share_no_scratch(plain):
    net = blocks()
    model = bnlab.compile(net.proto, backend="cuda", plain=plain)
    inputs = [[torch.from_numpy(each * scale).cuda() for each in net.given] for scale in (1, 2)]
    expected = [model(*each) for each in inputs]
    torch.cuda.synchronize()
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for turn in range(20):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(model(*inputs[turn % 2]))
    torch.cuda.synchronize()
    for turn, result in enumerate(results):
        torch.testing.assert_close(result, expected[turn % 2], rtol=0, atol=0)
