"""bnlab's own kernels, under the suite that it holds other people's to."""

from functools import partial

import pytest

import bnlab
from bnlab.errors import InputError
from bnlab.functional import STRATEGIES
from bnlab.runtime.emulator.module import Module
from bnlab.verify.cases import DTYPES
from bnlab.verify.suite.modes import MODES, count_of

SUMMING = [(mode, s) for mode in MODES if mode != "inference" for s in (None, *STRATEGIES)]
STAGES = {"resident": ("resident",), "split": ("sum", "finish", "apply")}  # the kernels that each launches
ALWAYS_RESIDENT = 8192  # values in a channel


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


def forced(mode, strategy, backend):
    """Runs `strategy` or raises, except that "resident" may refuse an empty or a very long channel."""

    def fn(*arrays, **keywords):
        try:
            return own(mode, backend=backend, strategy=strategy)(*arrays, **keywords)
        except InputError as error:
            may_refuse = strategy == "resident" and not 0 < count_of(arrays[0].shape) <= ALWAYS_RESIDENT
            if not may_refuse or "Strategy" not in str(error):
                raise
            return own(mode, backend=backend, strategy="split")(*arrays, **keywords)

    return fn


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_on_the_emulator(strategy, monkeypatch):
    launched, calls, launch = [], [], Module.launch

    def record(module, name, *args):
        launched.append(next((stage for stage in ("resident", "sum", "finish") if stage in name), "apply"))
        return launch(module, name, *args)

    def fn(x, scale, bias, eps):
        launched.clear()
        result = forced("train", strategy, "emulator")(x, scale, bias, eps=eps)
        if x.size:
            calls.append(tuple(launched))
        return result

    monkeypatch.setattr(Module, "launch", record)
    report = bnlab.check(fn, mode="train", budget=200, strict=True, progress=False)
    assert report.ok, str(report)
    assert len(calls) > 100
    assert set(calls) == {STAGES[strategy]}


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
    options = {"dtypes": dtype, "layouts": layout, "budget": budget, "strict": True}
    report = bnlab.check(forced(mode, strategy, "cuda"), mode=mode, arrays="cupy", progress=False, **options)
    assert report.ok, str(report)


@pytest.mark.gpu
@pytest.mark.parametrize("arrays", ["cupy", "torch-cuda"])
@pytest.mark.parametrize("mode", MODES)
def test_awkward_layouts_on_the_gpu(mode, arrays):
    layouts = ("contiguous", "channels_last", "sliced", "unaligned")
    options = {"layouts": layouts, "budget": 9000, "optional_affine": True, "strict": True}
    report = bnlab.check(own(mode), mode=mode, arrays=arrays, progress=False, **options)
    assert report.ok, str(report)
