import math
from functools import partial

import numpy as np
import pytest
import torch

import bnlab
from bnlab import peers, reference
from bnlab.bench import cnns, contest, measure, operators, timing
from bnlab.bench.cases import PEERS, TRAFFIC, BenchCase
from bnlab.zoo import blocks
from bnlab.zoo import cnns as zoo
from bnlab.zoo.images import IMAGES


def measured(case, rivals, device="cpu"):
    with torch.no_grad():
        return measure.measure(case, device, rivals, 1, lambda name: None)


@pytest.fixture(autouse=True)
def short_bursts(monkeypatch):
    monkeypatch.setitem(timing._BURST, "cpu", 1e-4)


@pytest.mark.parametrize("work", TRAFFIC)
def test_the_right_answer_is_the_references(work):
    on = operators.Operands(BenchCase(work, (5, 3, 4, 2), layout="nhwc"), "cpu")
    x, dy, scale, bias, mean, var = (
        getattr(on, n).numpy() for n in ("x", "dy", "scale", "bias", "mean", "var")
    )
    extra = [tensor.numpy() for tensor in on.extra]
    _, batch_mean, _, inv_std = reference.batch_norm_train(x, scale, bias)
    backward = partial(reference.batch_norm_backward, dy, x, scale, batch_mean, inv_std)
    expected = {
        "inference": lambda: [reference.batch_norm(x, scale, bias, mean, var)],
        "train": lambda: reference.batch_norm_train(x, scale, bias)[:1],
        "fused_train": lambda: reference.batch_norm_train(
            x, scale, bias, residual=extra[0], activation="relu"
        )[:1],
        "backward": backward,
        "fused_backward": lambda: backward(y=extra[0], activation="relu", residual_grad=True),
    }[work]()
    for ours, right in zip(on.expected(), expected, strict=True):
        np.testing.assert_allclose(ours, right, atol=1e-12)
    assert on.x.is_contiguous(memory_format=torch.channels_last)


CASES = [
    *(BenchCase(work, (4, 6, 3, 5), layout="nhwc") for work in (*TRAFFIC, "nn")),
    BenchCase("train", (9, 4), "bfloat16"),
    BenchCase("marabou", (1, 2)),
    BenchCase("mlp", (7, 16)),
]
STEPS = [BenchCase("cnn_step", (4, 3, 8, 8), layout="nhwc"), BenchCase("resnet18_step", (4, 3, 40, 40))]


@pytest.mark.parametrize("case", CASES + STEPS, ids=str)
def test_every_contender_is_right_and_timed(case):
    rivals = [name for name in PEERS["cpu"] if name in peers.NAMES and not peers.problem(name)]
    results = measured(case, rivals)["results"]
    assert [result for result in results.values() if "failed" in result] == []
    assert all(result["call"]["median"] > 0 for result in results.values() if "skipped" not in result)
    assert "native_batch_norm" in results["torch"]["ran"]
    assert "call" in results["bnlab"]
    if case.work in ("inference", "mlp"):
        assert all("call" in results[name] for name in rivals)


@pytest.mark.slow
def test_a_cnn_is_checked_timed_and_run_in_fresh_processes(monkeypatch):
    case = BenchCase("mnist_cnn", (1, 1, 28, 28))
    monkeypatch.setattr(cnns, "_COMPILED_AFRESH", case)
    held = np.ones(2**29, np.uint8)  # this process's peak must not count
    results = measured(case, ["torch", "onnxruntime"])["results"]
    assert list(results) == ["bnlab", "onnxruntime"]
    for result in results.values():
        assert result["error"] < 1e-5
        assert min(result["call"]["median"], result["first_call"]) > 0
        assert 1e7 < result["peak_bytes"] < held.nbytes
    assert results["bnlab"]["first_call_compiling"] > 0


def test_a_network_with_gates_runs_from_either_file_at_another_size(monkeypatch):
    def gated():
        gate = blocks.SqueezeExcite(4, 2, torch.nn.ReLU, torch.nn.Sigmoid)
        return torch.nn.Sequential(blocks.conv_bn(12, 4, 3), gate, blocks.head(4, 3))

    monkeypatch.setitem(zoo.CNNS, "gated", gated)
    monkeypatch.setitem(IMAGES, "gated", (12, 6, 6))
    results = measured(BenchCase("gated", (3, 12, 9, 5)), ["onnxruntime"])["results"]
    assert [name for name in results if "call" in results[name]] == [
        "bnlab",
        "onnxruntime",
        "onnxruntime-pools",
    ]
    assert max(result["error"] for result in results.values()) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        *CASES,
        BenchCase("backward", (64, 64, 32, 32), "float16", "nhwc"),
        BenchCase("mnist_cnn", (3, 1, 28, 28)),
    ],
    ids=str,
)
def test_every_contender_on_the_gpu(case):
    with torch.cuda.stream(torch.cuda.Stream()):
        results = measured(case, ["torch", *["cudnn"] * (not peers.problem("cudnn"))], "cuda")["results"]
    assert [result for result in results.values() if "failed" in result] == []
    assert ("kernel" in results["bnlab"]) == (case.work in TRAFFIC)


@pytest.mark.parametrize(
    "fault", [lambda y: y * 1.001, lambda y: y * math.nan, lambda y: y[:1], lambda y: 1 / 0]
)
def test_a_wrong_contender_is_not_timed_and_loses_nobody_else(monkeypatch, fault):
    right = bnlab.batch_norm
    monkeypatch.setattr(bnlab, "batch_norm", lambda *args, **options: fault(right(*args, **options)))
    results = measured(CASES[0], ["torch"])["results"]
    assert set(results["bnlab"]) == {"failed"}
    assert "call" in results["torch"]


class WithoutTheStatisticsGradient(torch.nn.BatchNorm2d):
    def forward(self, x):
        var, mean = torch.var_mean(x.detach(), (0, 2, 3), correction=0, keepdim=True)
        return (x - mean) / (var + self.eps).sqrt() * self.weight[:, None, None] + self.bias[:, None, None]


class WithAnotherEps(torch.nn.BatchNorm2d):
    def forward(self, x):
        return torch.nn.functional.batch_norm(x, None, None, self.weight, self.bias, True, eps=1e-3)


@pytest.mark.parametrize(
    ("layer", "words"), [(WithoutTheStatisticsGradient, "wrong gradient"), (WithAnotherEps, "wrong")]
)
def test_one_wrong_layer_fails_a_training_step(monkeypatch, layer, words):
    monkeypatch.setattr(bnlab.nn, "convert", lambda network: setattr(network[4], "__class__", layer))
    results = measured(STEPS[0], ["torch"])["results"]
    assert words in results["bnlab"]["failed"]
    assert "call" in results["torch"]


def test_compile_never_reaches_the_recompile_limit(monkeypatch):
    graphs = []
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda g, _: graphs.append(g) or g))
    for size in range(2, 14):
        contest.compiled(operators.FORMULAS["train"])(torch.ones(size, 2), torch.ones(2), torch.ones(2))
    assert len(graphs) == 12


def test_rounds_are_interleaved_in_a_shifting_order():
    order, times = [], iter([1, 5, 5, 2, 9, 5])
    found = timing.interleave(dict.fromkeys("ab", lambda: next(times)), 3, order.append)
    assert "".join(order) == "abbaab"
    assert found == {"a": {"median": 2, "spread": 2}, "b": {"median": 5, "spread": 0}}


def test_the_next_library_waits_for_spinning_threads(monkeypatch):
    clock = iter([0, 1, 1, 2, 2, 2])  # busy through two naps, then idle
    monkeypatch.setattr(timing.time, "process_time", lambda: next(clock))
    timing.wait_for_idle_threads(patience=60)
    assert next(clock, None) is None
