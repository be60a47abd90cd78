"""Which saved array `bnlab run` gives to which input, and compares with which output."""

import json

import numpy as np
import onnx
import pytest

TEN, ONE = np.float32([10]), np.float32([1])


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    """Runs a model of a - b and a + b. Gives the difference, or the exit status if that is not 0."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()

    def run(*arguments, a="left", b="right"):
        text = f"(float[1] {a}, float[1] {b}) => (float[1] d, float[1] s) {{d=Sub({a},{b}) s=Add({a},{b})}}"
        onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> g {text}'), "m.onnx")
        result = cli("run", "m.onnx", *arguments, "--json")
        return result.code or json.loads(result.out)["outputs"][0]["first"][0]

    return run


def save_tensor(array, path, name=None):
    onnx.save_tensor(onnx.numpy_helper.from_array(array, name), path)


def test_names_in_a_folder_or_an_archive_state_no_order(run):
    np.save("in/image.npy", TEN)
    np.save("in/mask.npy", ONE)
    np.savez("both.npz", image=TEN, mask=ONE)
    for source in ("in", "both.npz"):
        assert run(source) == run(source, a="image") == 2
        assert (run(source, a="image", b="mask"), run(source, a="mask", b="image")) == (9, -9)


def test_the_command_line_states_an_order_unless_a_name_contradicts_it(run):
    np.save("x.npy", TEN)
    np.save("in/x.npy", ONE)
    np.save("left.npy", TEN)
    assert (run("x.npy", "in/x.npy"), run("in/x.npy", "x.npy")) == (9, -9)
    assert run("right=in/x.npy", "left=x.npy") == run("left.npy", "in/x.npy") == 9
    assert run("in/x.npy", "left.npy") == run("left=x.npy", "left=x.npy") == 2


def test_numbered_arrays_go_in_order(run):
    np.savez("plain.npz", TEN, ONE)
    save_tensor(TEN, "in/input_0.pb")
    save_tensor(ONE, "in/input_1.pb")
    assert run("plain.npz") == run("in") == run("in", a="input_1", b="input_2") == 9


def test_the_names_inside_onnx_test_data_come_first(run):
    save_tensor(ONE, "in/input_0.pb", "right")
    save_tensor(TEN, "in/input_1.pb", "left")
    save_tensor(TEN + ONE, "in/output_0.pb", "s")
    save_tensor(TEN - ONE, "in/output_1.pb", "d")
    assert run("in", "--expect", "in") == 9
    save_tensor(TEN + ONE, "in/output_0.pb")
    save_tensor(TEN - ONE, "in/output_1.pb")
    assert run("in", "--expect", "in") == 1


def test_expected_arrays_pair_by_name_or_number(run):
    np.savez("x.npz", left=TEN, right=ONE)
    np.savez("named.npz", s=TEN + ONE, d=TEN - ONE)
    np.savez("plain.npz", TEN - ONE, TEN + ONE)
    np.savez("other.npz", output_a=TEN - ONE, output_b=TEN + ONE)
    assert [run("x.npz", "--expect", f"{name}.npz") for name in ("named", "plain", "other")] == [9, 9, 2]
