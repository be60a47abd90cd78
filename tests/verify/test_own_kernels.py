"""bnlab's own kernels, under the suite that it holds other people's to."""

from functools import partial

import pytest

import bnlab
from bnlab.errors import InputError
from bnlab.functional import STRATEGIES
from bnlab.verify.cases import DTYPES
from bnlab.verify.suite.modes import MODES

SUMMING = [(mode, s) for mode in MODES if mode != "inference" for s in (None, *STRATEGIES)]


def own(mode, **options):
    def running(x, running_mean, running_var, momentum):
        statistics = running_mean, running_var
        bnlab.batch_norm_train(
            x, None, None, running=statistics, momentum=momentum, convention="pytorch", **options
        )

    return {
        "inference": partial(bnlab.batch_norm, poison=True, **options),
        "train": partial(bnlab.batch_norm_train, poison=True, **options),
        "backward": partial(bnlab.batch_norm_backward, poison=True, **options),
        "backward_eval": partial(bnlab.batch_norm_backward, training=False, poison=True, **options),
        "running": running,
    }[mode]


def check_strategy(mode, strategy, backend, **options):
    """A strategy may refuse a size. The scheduler's own choice then runs, but that must be the exception."""
    forced, refused = [], []

    def fn(*arrays, **keywords):
        try:
            result = own(mode, backend=backend, strategy=strategy)(*arrays, **keywords)
        except InputError as error:
            if "Strategy" not in str(error):
                raise
            refused.append(arrays[0].shape)
            return own(mode, backend=backend)(*arrays, **keywords)
        forced.append(arrays[0].shape)
        return result

    report = bnlab.check(fn, mode=mode, strict=True, progress=False, **options)
    assert report.ok, str(report)
    assert len(forced) > len(refused)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_on_the_emulator(strategy):
    check_strategy("train", strategy, "emulator", budget=200)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("backend", "budget"), [("cpu", 20_000), ("emulator", 400)])
def test_on_the_host(mode, backend, budget):
    report = bnlab.check(own(mode, backend=backend), mode=mode, budget=budget, strict=True, progress=False)
    assert report.ok, str(report)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("mode", "strategy"), [("inference", None), *SUMMING])
def test_on_the_gpu(mode, strategy, dtype, layout):
    budget = None if dtype == "float32" and not strategy else 140_000
    check_strategy(mode, strategy, "cuda", arrays="cupy", dtypes=dtype, layouts=layout, budget=budget)


@pytest.mark.gpu
@pytest.mark.parametrize("arrays", ["cupy", "torch-cuda"])
@pytest.mark.parametrize("mode", MODES)
def test_awkward_layouts_on_the_gpu(mode, arrays):
    layouts = ("contiguous", "channels_last", "sliced", "unaligned")
    options = {"layouts": layouts, "budget": 9000, "optional_affine": True, "strict": True}
    report = bnlab.check(own(mode), mode=mode, arrays=arrays, progress=False, **options)
    assert report.ok, str(report)
