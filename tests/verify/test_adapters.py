import json
import re
from dataclasses import replace

import numpy as np
import pytest

import bnlab
from bnlab.runtime import cxx
from bnlab.verify.adapters import CFunction
from bnlab.verify.adapters.launch import launch_rule
from bnlab.verify.cases import Case
from bnlab.verify.starters import starter
from bnlab.verify.suite.modes import MODES
from tests.verify import plain

SMALL = ("--budget", "200")


def library(source):
    return cxx.build_library(re.sub(r"^void", 'extern "C" void', source, flags=re.MULTILINE), ("-O0",))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("suffix", [".py", ".cu", ".c"])
def test_every_starter_passes(cli, tmp_path, suffix, mode):
    path = tmp_path / f"my bn{suffix}"
    assert cli("check", "--starter", path, "--mode", mode).code == 0
    target = f"{library(path.read_text())}:batch_norm" if suffix == ".c" else path
    result = cli("check", target, "--mode", mode, "--json", *SMALL)
    assert (result.code, json.loads(result.out)["causes"]) == (0, [])


def test_a_starter_overwrites_nothing(cli, tmp_path):
    (path := tmp_path / "bn.py").write_text("mine")
    assert cli("check", "--starter", path).code == 2
    assert path.read_text() == "mine"


def test_a_faulty_file_exits_with_1_and_its_prints_stay_out_of_the_json(cli, tmp_path):
    source = (
        starter(".py").replace("var + eps", "var + 1e-3").replace("def batch_norm", "print('hello')\ndef bn")
    )
    (path := tmp_path / "bn.py").write_text(source)
    result = cli("check", f"{path}:bn", "--json", "--rank", "2,4", *SMALL)
    assert result.code == 1
    assert "eps is 1e-3" in json.loads(result.out)["causes"][0]
    with pytest.raises(AssertionError, match="eps"):
        exec(json.loads(result.out)["snippet"], {})


@pytest.mark.parametrize(
    ("name", "text", "target", "words"),
    [
        ("a.py", "", "b.py:f", "no file"),
        ("a.py", "def g(): ...", "a.py:f", "one of: g"),
        ("a.py", "def f(x): ...", "a.py:f", "calls fn(x, scale"),
        ("a.py", "def f(", "a.py:f", "SyntaxError"),
        ("a.so", "text", "a.so:f", "Can't load"),
        ("a.c", "", "a.c", "-shared"),
        ("a.cu", "", "a.cu", "0 __global__"),
        ("a.cu", "__global__ void k(float* y) {}", "a.cu", "launch rule"),
        ("a.cu", "// bnlab launch: 1, 1\n__global__ void k(float* q) {}", "a.cu", "parameter 'q'"),
        ("a.npy", "text", "a.npy", "not a .npy"),
    ],
)
def test_bad_targets_exit_with_2(cli, tmp_path, name, text, target, words):
    (tmp_path / name).write_text(text)
    result = cli("check", tmp_path / target)
    assert result.code == 2
    assert words in result.err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("if (N == 7) *(volatile int*)0 = 1;", "crashed"),
        ("if (N == 7) y[N * C * inner] = 1;", "write past the end of y"),
        ("if (N == 7) for (volatile int i = 0; !i;) {}", "hung"),
    ],
)
def test_a_c_function_may_crash_overrun_or_hang(line, words, monkeypatch):
    monkeypatch.setattr("bnlab.verify.suite.runner._PATIENCE", 0.0)
    source = starter(".c").replace("const int64_t count", f"{line} const int64_t count")
    report = bnlab.check(CFunction(library(source), "batch_norm", timeout=2), budget=128)
    assert words in report.causes[0]
    assert "not run" in report.notes[0]


def test_launch_rules():
    shape = (3, 5, 2, 4)
    assert launch_rule("<<<dim3((total + 6) / 7, N), min(HW, 4), 4 * C>>>")(shape) == ((18, 3), 4, 20)
    assert launch_rule(lambda C, count: (C, count))(shape) == (5, 24)
    assert launch_rule(lambda shape: (shape[0], 1))(shape) == (3, 1)
    for bad in (None, "1", "1, print(1)", "1, size.real", "1, rowz", "1, 1 / 0", "(", lambda q: (1, 1)):
        with pytest.raises(bnlab.BnlabError):
            launch_rule(bad)


class Backend:
    """An engine that takes the mode from the opset as `training(opset, attributes)` says."""

    def __init__(self, training):
        self.training = training

    def prepare(self, model):
        import onnx

        onnx.checker.check_model(model, full_check=True)
        self.attributes = {a.name: onnx.helper.get_attribute_value(a) for a in model.graph.node[0].attribute}
        self.opset = model.opset_import[0].version
        return self

    def run(self, inputs):
        eps = self.attributes.get("epsilon", 1e-5)
        if inputs[1].ndim > 1:
            raise NotImplementedError("spatial=0")
        if self.training(self.opset, self.attributes):
            return plain.train(*inputs[:3], eps)
        return [plain.inference(*inputs, eps)]


def test_an_onnx_backend_is_probed_at_every_spelling_of_the_mode():
    report = bnlab.check(Backend(lambda opset, attributes: False), budget=128)
    assert report.ok
    assert "it refuses opset 7 with spatial=0" in report.notes
    report = bnlab.check(Backend(lambda opset, a: opset < 14 and not a.get("is_test")), budget=128)
    assert re.search("only for opsets 7, 9, 13.*batch's own statistics", report.causes[0])
    report = bnlab.check(Backend(lambda opset, attributes: "training_mode" in attributes), budget=128)
    assert "batch's own statistics" in report.causes[0]


@pytest.mark.parametrize(("mode", "opset"), [("inference", None), ("train", 15), ("running", 15)])
def test_onnxruntimes_backend(mode, opset):
    backend = pytest.importorskip("onnxruntime.backend", reason="needs onnxruntime")
    report = bnlab.check(backend, mode=mode, opset=opset, budget=128, skip="empty batch")
    assert report.ok, report.causes
    assert report.convention == ("onnx" if mode == "running" else None)


def test_a_kernel_takes_its_dtype_and_names_from_its_signature(cuda_backend):
    source = """#include <cuda_fp16.h>
    __global__ void bn(int total, int channels, __half* out, const __half* in, const float* gamma,
                       const float* beta, const float* running_mean, const float* running_var,
                       float epsilon) {
        for (int i = threadIdx.x; i < total; i += blockDim.x) {
            int c = i % channels;
            float s = gamma[c] * rsqrtf(running_var[c] + epsilon);
            out[i] = __float2half((__half2float(in[i]) - running_mean[c]) * s + beta[c]);
        }
    }"""
    options = {"launch": lambda: (1, 32), "backend": cuda_backend, "budget": 128}
    report = bnlab.check(bnlab.Kernel(source, "bn"), layouts="nhwc", **options)
    assert (report.ok, report.accuracy[0].dtype) == (True, "float16")
    assert "channels-last" in bnlab.check(bnlab.Kernel(source, "bn"), **options).causes[0]
    assert np.dtype(Case("inference", (1, 1), dtype="float16").inputs()["var"].dtype) == np.float32


@pytest.mark.parametrize("seen", [True, False])
def test_a_verdict_says_when_nvrtc_has_not_seen_the_kernel(seen, monkeypatch):
    launch = bnlab.Kernel.launch
    monkeypatch.setattr(bnlab.Kernel, "launch", lambda *a, **k: replace(launch(*a, **k), nvrtc=seen))
    kernel, cases = bnlab.Kernel(starter(".cu"), "batch_norm"), [Case("inference", (2, 3, 2))]
    report = bnlab.check(kernel, launch="<<<cdiv(total, 256), 256>>>", backend="emulator", cases=cases)
    assert report.ok
    assert ("NVIDIA's compiler has not seen this text" in str(report)) != seen
