import ctypes
import json
from pathlib import Path

import numpy as np
import pytest

import bnlab
from bnlab import peers
from bnlab.runtime import cxx
from bnlab.verify.cases import Case
from bnlab.verify.comparing.files import load_arrays, load_test_data
from bnlab.verify.misses import misses, published_misses
from bnlab.verify.suite.fixtures import write_fixtures
from bnlab.verify.suite.modes import MODES
from bnlab.verify.suite.node_model import ONNX_MODES
from tests.verify import plain


@pytest.mark.parametrize("mode", ONNX_MODES)
def test_onnx_fixtures_pass_on_onnxruntime(tmp_path, mode):
    import onnx

    write_fixtures(tmp_path, mode=mode, budget=128)
    folders = list(tmp_path.iterdir())
    assert len(folders) > 50
    for folder in folders:
        model, data = onnx.load(folder / "model.onnx"), folder / "test_data_set_0"
        onnx.checker.check_model(model, full_check=True)
        feeds = {model.graph.input[i].name: x for i, x in load_test_data(data, "input").items()}
        expected = list(load_test_data(data, "output").values())
        tolerances = json.loads((folder / "data.json").read_text())
        assert bnlab.compare(peers.session("onnxruntime", model)(feeds), expected, **tolerances).ok, folder


@pytest.mark.parametrize("mode", MODES)
def test_npz_fixtures_accept_plain_numpy(tmp_path, mode):
    for path in write_fixtures(tmp_path, format="npz", mode=mode, budget=128):
        arrays = load_arrays(path)
        arguments = [arrays[name] for name in MODES[mode].inputs]
        results = getattr(plain, mode)(*arguments, *(float(arrays[k]) for k in [MODES[mode].keyword] if k))
        for name, result in zip(
            MODES[mode].outputs, [results] if mode == "inference" else results, strict=True
        ):
            assert (np.abs(result - arrays[f"expected_{name}"]) <= arrays[f"tolerance_{name}"]).all(), path


def test_headers_compile_and_tell_right_from_wrong(tmp_path):
    headers = write_fixtures(tmp_path, format="header", budget=128)
    source = (
        "".join(path.read_text().replace("#pragma once", "") for path in headers)
        + """
    #include <cmath>
    extern "C" int wrong(int with_eps) {
        using namespace batchnorm_inference_3x5x2x4;
        int count = 0;
        for (int i = 0; i < 120; i++) {
            int c = i / 8 % shape[1];
            float y = (x[i] - mean[c]) / std::sqrt(var[c] + with_eps * float(eps)) * scale[c] + bias[c];
            count += !(std::abs(y - expected_y[i]) <= tolerance_y[i]);
        }
        return count;
    }"""
    )
    built = ctypes.CDLL(str(cxx.build_library(source, ("-O0",))))
    assert built.wrong(1) == 0 < built.wrong(0)


def test_one_case_by_name_and_no_overwriting(cli, tmp_path):
    name = cli("fixtures", "--list").out.split()[0]
    for case in (name, name, "daphne_backward"):
        assert cli("fixtures", tmp_path, "--case", case, "--format", "npz").code == 0
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["daphne_backward", name]
    (tmp_path / f"{name}.npz").write_text("edited")
    assert cli("fixtures", tmp_path, "--case", name, "--format", "npz").code == 2
    assert (tmp_path / f"{name}.npz").read_text() == "edited"
    for bad in (["--case", "nothing"], ["--mode", "backward"], ["--format", "csv"]):
        assert cli("fixtures", tmp_path, *bad).code == 2


def test_what_the_published_tests_miss(cli):
    tests = {test.title: test for test in published_misses().tests}
    missed = {name: " | ".join(test.missed) for name, test in tests.items()}
    assert len(tests) == 5
    assert "eps is missing" in missed["sofie_batchnorm2d"]
    assert "scale is ignored" not in missed["sofie_batchnorm2d"]
    assert "eps is missing" not in missed["marabou_linear_bn_linear"]
    assert "the mean is not subtracted" in missed["marabou_linear_bn_linear"]
    assert "instance norm" in missed["daphne_train_forward"]
    assert "dx is not multiplied by scale" in missed["daphne_backward"]
    page = (Path(__file__).parents[2] / "docs/check.md").read_text(encoding="utf-8")
    assert all(f"`{name}` | {len(t.caught)} | {len(t.missed)} |" in page for name, t in tests.items())
    assert not tests["paddle_batch_1025"].caught
    assert cli("misses", "sofie_batchnorm2d").code == 1


def test_a_second_test_closes_a_gap(cli, tmp_path):
    for data in ("plain", "small variance"):
        np.savez(tmp_path / f"{data}.npz", **Case("inference", (3, 5, 2, 4), data).inputs())
    files = sorted(tmp_path.iterdir())
    alone, both = (" | ".join(misses(*tests, atol=1e-3).missed) for tests in (files[:1], files))
    assert "eps is missing" in alone
    assert "eps is missing" not in both
    assert "samples past 1024" in both
    assert [cli("misses", *files, *more).code for more in ([], ["--atol", "1e-3"])] == [2, 1]
