"""bnlab's own kernels run clean under every check that a user's kernel gets."""

import functools
import re

import ml_dtypes
import numpy as np
import pytest

import bnlab
from bnlab import functional
from bnlab.errors import InputError, KernelError
from bnlab.functional import prepare
from bnlab.runtime.arrays.call_cache import CallCache
from bnlab.runtime.emulator import backend as emulated
from bnlab.runtime.emulator.checked import CheckedModule

# planes: whole packs, ragged, scalar, long; columns: whole packs, repeated rows, scalar, long
SHAPES = [(3, 5, 64), (8, 3, 49), (5, 3, 3), (2, 2, 9000), (70, 24), (72, 3), (33, 5), (3000, 8)]
load = functools.cache(CheckedModule)


@pytest.fixture
def launched(monkeypatch):
    """Makes the emulator back end a checked one, and collects the names of the kernels that it runs."""
    names = set()

    class Watched:
        def __init__(self, source):
            self.module = load(source)

        def launch(self, name, *args):
            assert not self.module.launch(name, *args).warning
            names.add(name)

    monkeypatch.setattr(emulated, "backend", lambda: emulated.Emulated(Watched))
    monkeypatch.setattr(prepare, "_prepared", CallCache())
    return names


def data(rng, shape, dtype="f"):
    tensors = (rng.normal(3, 1, (3, *shape))).astype(dtype)
    return *(t.copy() for t in tensors), *(p.copy() for p in rng.uniform(0.5, 2, (4, shape[1])).astype("f"))


def layouts(names):
    return {re.search(r"(planes|columns)(_ragged|_scalar)?|finish", name)[0] for name in names}


def assert_exact(actual, expected):
    """One kernel must do better than `compare`'s default, which allows for a whole network's rounding."""
    limits, size = ml_dtypes.finfo(actual.dtype), np.abs(expected)
    largest = size.max()
    if size.size >= 8 * size.shape[1]:  # each channel by its own size, unless a ReLU has emptied it
        others = {"axis": (0, *range(2, size.ndim)), "keepdims": True}
        largest = np.where(size.all(**others), size.max(**others), largest)
    allowed = {2: 2, 4: 32, 8: 256}[actual.itemsize] * float(limits.eps) * largest
    assert actual.shape == expected.shape
    assert (np.abs(actual.astype(float) - expected) <= allowed + float(limits.smallest_subnormal)).all()


EVERY_LAYOUT = {"planes", "planes_ragged", "planes_scalar", "columns", "columns_scalar"}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_inference(dtype, launched, rng):
    for shape in SHAPES:
        x, residual, _, *parameters = data(rng, shape, dtype)
        options = {"residual": residual, "activation": "relu"}
        expected = bnlab.reference.batch_norm(x, *parameters, **options)
        assert_exact(bnlab.batch_norm(x, *parameters, backend="emulator", out=x, **options), expected)
    assert layouts(launched) == EVERY_LAYOUT


@pytest.mark.parametrize("strategy", functional.STRATEGIES)
@pytest.mark.parametrize(
    ("dtype", "fused"), [(np.float32, False), (ml_dtypes.bfloat16, True), (np.float64, True)]
)
def test_training_and_backward(strategy, dtype, fused, launched, rng):
    for shape in SHAPES:
        x, residual, dy, scale, bias, *running = data(rng, shape, dtype)
        options = {"backend": "emulator", "strategy": strategy}
        forward = {"residual": residual, "activation": "relu"} if fused else {}
        try:
            y, mean, _, inv_std = bnlab.batch_norm_train(
                x, scale, bias, running=tuple(running), **forward, **options
            )
        except InputError:  # too long a channel to keep on chip
            assert strategy == "resident"
            continue
        assert_exact(y, bnlab.reference.batch_norm_train(x, scale, bias, **forward)[0])
        backward = {"y": y, "activation": "relu", "residual_grad": True} if fused else {}
        for training in (True, False)[: 1 + (dtype == np.float32)]:
            arguments = dy, x, scale, mean, inv_std
            dx = bnlab.batch_norm_backward(*arguments, training=training, **backward, **options)[0]
            expected = bnlab.reference.batch_norm_backward(*arguments, training=training, **backward)[0]
            assert_exact(dx, expected)
    assert layouts(launched) - {"finish"} >= EVERY_LAYOUT - (
        {"planes_scalar"} if dtype == np.float64 else set()
    )


def test_sums_alone_and_a_misaligned_view(launched, rng):
    for shape in (3, 5, 64), (70, 24):
        x, _, dy, *_ = data(rng, shape)
        x = np.r_[np.float32(0), x.ravel()][1:].reshape(shape)
        mean, var = functional.moments(x, backend="emulator")
        functional.gradient_sums(dy, x, mean, var**-0.5, backend="emulator")
    assert layouts(launched) == {"planes_scalar", "columns_scalar", "finish"}


def test_the_checks_do_see_generated_kernels(monkeypatch, rng):
    def careless(source):
        return load(re.sub(r"__syncthreads(\(\);|_or)", "", source))

    monkeypatch.setattr(emulated, "backend", lambda: emulated.Emulated(careless))
    monkeypatch.setattr(prepare, "_prepared", CallCache())
    x, _, _, *parameters = data(rng, (3, 5, 64))
    with pytest.raises(KernelError, match="Race"):
        bnlab.batch_norm(x, *parameters, backend="emulator")


def test_compiled_model(launched, tmp_path, rng):
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Residual(nn.Sequential):
        def forward(self, x):
            return torch.relu(super().forward(x) + x)

    torch.manual_seed(0)
    module = nn.Sequential(
        Residual(nn.BatchNorm2d(3)),
        nn.BatchNorm2d(3, track_running_stats=False),
        nn.Linear(13, 5),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(165, 37),
        nn.BatchNorm1d(37),
        nn.LeakyReLU(),
        Residual(nn.Linear(37, 37)),
        nn.Softmax(1),
    ).eval()
    x = torch.randn(70, 3, 11, 13)
    model = bnlab.compile(bnlab.export(module, x, tmp_path / "model.onnx"), backend="emulator")
    for batch in x, x[:1]:
        assert bnlab.compare(model(batch.numpy()), module(batch).detach(), rtol=1e-4, atol=1e-6).ok
    assert len(launched) >= 5
