import pickle
import zipfile

import numpy as np
import onnx
import pytest

import bnlab
from bnlab.dtypes import BFLOAT16
from bnlab.verify.comparing.files import load_array, load_arrays

A = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("array", [A, A.astype(">f4"), np.asfortranarray(A), A.astype(BFLOAT16)])
def test_numpy_files(tmp_path, array):
    np.save(tmp_path / "x.npy", array)
    np.savez_compressed(tmp_path / "more.npz", y=array)
    loaded = load_arrays(tmp_path)
    assert set(loaded) == {"x", "y"}
    assert all(a.dtype.isnative and (a.astype(np.float32) == A).all() for a in loaded.values())


def test_onnx_tensors_keep_their_order_and_names(tmp_path):
    for i in (10, 2):
        onnx.save_tensor(onnx.numpy_helper.from_array(A + i), tmp_path / f"input_{i}.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(A, "Y"), tmp_path / "output_0.pb")
    assert list(load_arrays(tmp_path)) == ["input_2", "input_10", "Y"]
    assert (load_array(tmp_path / "input_2.pb") == A + 2).all()


def test_pickles_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]))
    np.savez(tmp_path / "b.npz", x=np.array([{}]))
    (tmp_path / "c.npy").write_bytes(pickle.dumps(A))
    with zipfile.ZipFile(tmp_path / "d.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(A))
    for path in tmp_path.iterdir():
        with pytest.raises(bnlab.BnlabError, match="pickle"):
            load_arrays(path)


def test_every_truncation_is_a_clear_error(tmp_path):
    np.save(tmp_path / "a.npy", A)
    np.savez_compressed(tmp_path / "a.npz", x=A)
    onnx.save_tensor(onnx.numpy_helper.from_array(A), tmp_path / "a.pb")
    for path in list(tmp_path.iterdir()):
        data = path.read_bytes()
        for length in range(len(data)):
            path.write_bytes(data[:length])
            with pytest.raises(bnlab.BnlabError, match=path.name):
                load_arrays(path)


def test_other_things_are_refused(tmp_path):
    np.save(tmp_path / "text.npy", np.array(["a"]))
    np.savez(tmp_path / "two.npz", a=A, b=A)
    (tmp_path / "empty").mkdir()
    for name in ("text.npy", "two.npz", "empty", "missing.npy"):
        with pytest.raises(bnlab.BnlabError, match=name):
            load_array(tmp_path / name)
