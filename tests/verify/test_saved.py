import json

import numpy as np
import pytest

import bnlab
from bnlab.verify.cases import Case
from bnlab.verify.saved import diagnose
from bnlab.verify.suite.modes import MODES
from tests.verify import plain
from tests.verify.planted import FAULTS
from tests.verify.planted_together import (
    narrow_one_pass,
    narrow_two_passes,
    unbiased_with_eps_after_the_division,
)


def run(mode, fn, case=None):
    inputs = (case or Case(mode, (6, 7, 3, 2))).inputs()
    with np.errstate(invalid="ignore"):
        results = fn(*inputs.values())
    return inputs | dict(
        zip(MODES[mode].outputs, results if isinstance(results, tuple) else [results], strict=False)
    )


@pytest.mark.parametrize("mode", MODES)
def test_right_results_pass(mode):
    assert diagnose(run(mode, getattr(plain, mode)), mode=mode).ok


@pytest.mark.parametrize(
    "name", ["eps_outside", "keras_eps", "channel_tail", "unbiased", "no_mean_term", "tracks_std", "nonsense"]
)
def test_one_run_is_enough_to_name_these(name):
    fault = FAULTS[name]
    assert fault.cause in diagnose(run(fault.mode, fault.fn), mode=fault.mode).causes[0]


def test_cancellation_is_named():
    arrays = run("train", FAULTS["one_pass"].fn, Case("train", (6, 7), "offset"))
    assert "cancellation" in diagnose(arrays, mode="train").causes[0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_cancellation_in_16_bits_is_told_from_a_rounded_mean(dtype):
    case = Case("train", (4, 16, 4, 4), "offset", dtype)
    assert f"cancellation in {dtype}" in diagnose(run("train", narrow_one_pass, case), mode="train").causes[0]
    assert "cancellation" not in diagnose(run("train", narrow_two_passes, case), mode="train").causes[0]


def test_garbage_far_from_zero_is_not_called_cancellation():
    arrays = run("train", plain.train, Case("train", (6, 3), "offset"))
    arrays["y"] = np.sin(37 * arrays["x"]) * 3
    assert "can't tell" in diagnose(arrays, mode="train").causes[0]


def test_one_run_names_two_slips():
    arrays = run("train", unbiased_with_eps_after_the_division, Case("train", (6, 7, 3), "small variance"))
    first, second = diagnose(arrays, mode="train").causes
    assert "n - 1" in first
    assert "/ sqrt(var) + eps" in second


def test_a_long_sum_far_from_zero_is_not_excused():
    arrays = run("train", plain.train, Case("train", (1 << 16, 2), "offset"))  # NumPy adds rows one by one
    assert "long sum" in diagnose(arrays, mode="train").causes[0]


def test_arrays_that_fit_several_faults_say_so():
    ones = {name: np.ones(2, np.float32) for name in ("scale", "bias", "mean", "var")}
    x = np.array([[1, 2], [3, 5]], np.float32)
    report = diagnose(ones | {"x": x, "y": plain.inference(x, *ones.values()) - 1})
    assert "bias is ignored" in report.causes[0]
    assert "can't tell that from" in report.notes[-1]


def test_other_names_channels_last_and_a_flat_output(cli, tmp_path):
    a = run("inference", FAULTS["keras_eps"].fn)
    x, y = (np.moveaxis(a[name], 1, -1) for name in "xy")
    np.savez(
        tmp_path / "in.npz",
        input=x,
        gamma=a["scale"],
        beta=a["bias"],
        moving_mean=a["mean"],
        variance=a["var"],
    )
    np.save(tmp_path / "output.npy", y.ravel().astype(np.float64))
    assert "channel axis" in cli("check", tmp_path).err
    result = cli("check", tmp_path / "in.npz", tmp_path / "output.npy", "--channel-axis", "-1", "--json")
    assert result.code == 1
    assert "eps is 1e-3" in json.loads(result.out)["causes"][0]
    assert cli("check", tmp_path, "--channel-axis", "-1", "--eps", "1e-3").code == 0


@pytest.mark.parametrize(
    "change", [{"var": None}, {"y": None}, {"var": -np.ones(7)}, {"eps": -1}, {"x": np.ones(3)}]
)
def test_unusable_arrays_are_refused(change):
    with pytest.raises(bnlab.BnlabError):
        diagnose(run("inference", plain.inference) | change)


def test_onnxs_own_test_data(onnx_files):
    folders = sorted(onnx_files.glob("onnx-node/*/test_data_set_0"))
    assert folders
    for folder in folders:
        for mode in ("train", "running") if "training" in folder.parent.name else ("inference",):
            assert diagnose(folder, mode=mode).ok, folder


def test_the_compare_command(cli, tmp_path):
    np.save(tmp_path / "a.npy", [1.0, 2.0])
    np.savez(tmp_path / "b.npz", y=[1.0, 2.1])
    files = tmp_path / "a.npy", tmp_path / "b.npz"
    assert [cli("compare", *files, *more).code for more in ([], ["--atol", "0.2"], ["--atol", "-1"])] == [
        1,
        0,
        2,
    ]
