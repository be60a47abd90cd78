"""Generated source builds with a compiler alone, and checks itself."""

import itertools
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import bnlab
from bnlab.runtime import cxx
from tests.compile.graphs import Builder, every_kernel, exact, mlp
from tests.compile.windows import blocks


def build(command, folder):
    result = subprocess.run([*map(str, command)], cwd=folder, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def cpp(folder, *arguments):
    build([*cxx.compiler(), "-std=c++17", "-O1", "-Wall", "-Wno-psabi", *arguments, "-o", "program"], folder)


def nvcc(folder, *arguments):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    build(["nvcc", "-std=c++17", *arguments, "-o", "program"], folder)


def run(folder, *arguments):
    return subprocess.run([folder / "program", *arguments], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_cpp_checks_itself(tmp_path, dtype, plain):
    """With no -march, so this also covers the paths for processors without AVX."""
    made = bnlab.generate(every_kernel(dtype)[0], tmp_path, target="cpp", plain=plain)
    cpp(tmp_path, made.main)
    result = run(tmp_path)
    assert (result.returncode, result.stdout.count("PASS")) == (0, 9), result.stdout


def test_a_cnn_builds_with_no_warning_and_checks_itself(tmp_path):
    net = blocks()
    cpp(tmp_path, bnlab.generate(net.proto, tmp_path, target="cpp").main)
    result = run(tmp_path)
    assert (result.returncode, result.stdout.count("PASS")) == (0, len(net.kept)), result.stdout


def test_the_check_fails_on_a_wrong_kernel(tmp_path):
    made = bnlab.generate(mlp(4, 6, 2), tmp_path, target="cpp")
    text = made.header.read_text()
    made.header.write_text(
        text.replace("(x - line.mean) * line.slope", "(x - line.mean) * line.slope * 1.001f")
    )
    cpp(tmp_path, made.main)
    result = run(tmp_path)
    assert (result.returncode, "FAIL" in result.stdout) == (1, True)


def test_a_mask_of_infinities_is_no_mismatch(tmp_path):
    made = bnlab.generate(activation("Add", np.float32([-np.inf, 1])), tmp_path, target="cpp")
    cpp(tmp_path, made.main)
    assert run(tmp_path).returncode == 0


def test_a_huge_value_hides_no_mismatch(tmp_path):
    made = bnlab.generate(activation("Add", np.float32([-1e9, 1])), tmp_path / "a", target="cpp", name="m")
    cpp(tmp_path, made.main)
    assert run(tmp_path).returncode == 0
    wrong = bnlab.generate(
        activation("Add", np.float32([-1e9, 1.01])), tmp_path / "b", target="cpp", name="m"
    )
    wrong.header.replace(made.header)
    cpp(tmp_path, made.main)
    assert run(tmp_path).returncode == 1


def test_weights_in_a_file_are_verified(tmp_path):
    made = bnlab.generate(mlp(4, 6, 2), tmp_path, target="cpp", weights="file")
    cpp(tmp_path, made.main)
    assert run(tmp_path).returncode == 0
    good = made.weights.read_bytes()
    for bad in (good[:-4], good + b"\0", bytes([good[0] ^ 1]) + good[1:]):
        made.weights.write_bytes(bad)
        result = run(tmp_path)
        assert (result.returncode, "damaged" in result.stderr) == (2, True)
    assert "Can't open elsewhere" in run(tmp_path, "elsewhere").stderr


def test_models_link_into_one_program_even_under_one_name(tmp_path):
    first, second = mlp(2, 3, 1), mlp(2, 5, 1)
    bnlab.generate(first, tmp_path / "a", target="cpp")
    bnlab.generate(second, tmp_path / "b", target="cpp")
    bnlab.generate(second, tmp_path / "b", target="cpp", name="other")
    (tmp_path / "one.cpp").write_text("""
        #include "b/model.hpp"
        #include "b/other.hpp"
        float second(const float* x) { return bnlab_model::Session().infer(1, x)[0]; }
    """)
    (tmp_path / "two.cpp").write_text("""
        #include <cstdio>
        #include "a/model.hpp"
        #include "b/other.hpp"
        float second(const float* x);
        int main() {
          const std::vector<float> x = {1, 2, 3, 4};
          const auto y = bnlab_model::Session().infer(x);
          const auto z = bnlab_other::Session().infer(x);
          std::printf("%.8g %.8g %.8g %.8g", y[0], y[1], second(x.data()), z[1]);
          try { bnlab_model::Session().infer(std::vector<float>(3)); }
          catch (const std::invalid_argument&) { return 0; }
          return 1;
        }
    """)
    cpp(tmp_path, "one.cpp", "two.cpp")
    result, x = run(tmp_path), np.float32([[1, 2], [3, 4]])
    assert result.returncode == 0
    expected = np.concatenate([*exact(first, x), *exact(second, x)]).ravel()
    np.testing.assert_allclose(np.array(result.stdout.split(), float), expected, atol=1e-5)


def training_model(dtype=np.float32):
    g = Builder(15, dtype)
    return g.model(*g.bn(g.input(["n", 3, "length"]), 3, outputs=3, training_mode=1))


def test_cuda_models_compile_and_link(tmp_path):
    made = bnlab.generate(every_kernel(np.float16)[0], tmp_path, weights="file")
    bnlab.generate(training_model(), tmp_path, name="other")
    bnlab.generate(every_kernel(np.float16)[0], tmp_path, name="plain", weights="file", plain=True)
    bnlab.generate(training_model(np.float64), tmp_path, name="wide", plain=True)
    with made.main.open("a") as main:
        main.write('#include "plain.cuh"\n#include "wide.cuh"\n')
        main.write('#include "other.cuh"\nvoid use(float* x) { bnlab_other::Session().infer(2, 2, x); }\n')
    nvcc(tmp_path, made.main)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "proto", [every_kernel(np.float32)[0], training_model()], ids=["inference", "training"]
)
def test_cuda_checks_itself(tmp_path, proto, plain):
    nvcc(tmp_path, "-arch=native", bnlab.generate(proto, tmp_path, plain=plain).main)
    result = run(tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


def test_refusals_write_nothing(tmp_path):
    with pytest.raises(bnlab.BnlabError, match="path of a folder"):
        bnlab.generate(mlp(2, 1), None)
    g = Builder()
    by_value = g.model(g("Reshape", g.input([4]), g.input([2], np.int64)))
    for proto, options, message in [
        (by_value, {}, "value of input 'x1'"),
        (mlp(2, 1), {"name": "a;b"}, "letters, digits"),
        (mlp(2, 1), {"weights": "both"}, "'embed', 'file'"),
        (mlp(2, 1), {"target": "c"}, "'cuda' or 'cpp'"),
    ]:
        with pytest.raises(bnlab.BnlabError, match=message):
            bnlab.generate(proto, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
    (tmp_path / "out").touch()
    with pytest.raises(bnlab.BnlabError, match="Can't write"):
        bnlab.generate(mlp(2, 1), tmp_path / "out")


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


def activation(op, *inputs):
    g = Builder()
    return g.model(g(op, g.input([2]), *inputs))


def unstamp(made):
    """What releases without a stamp wrote."""
    for path in made.header, made.main:
        path.write_text(path.read_text().rpartition("// bnlab stamp")[0])


@pytest.mark.parametrize("stamped", [True, False])
@pytest.mark.parametrize("edit", ["start", "middle", "end"])
@pytest.mark.parametrize("file", ["header", "main", "weights"])
def test_an_edited_file_is_not_overwritten(tmp_path, file, edit, stamped):
    proto = mlp(2, 3, 1)
    made = bnlab.generate(proto, tmp_path, target="cpp", weights="file")
    fresh, path = contents(tmp_path), getattr(made, file)
    if not stamped:
        unstamp(made)
    old = path.read_bytes()
    at = {"start": 0, "middle": len(old) // 2, "end": len(old)}[edit]
    path.write_bytes(old[:at] + b"//\xff\n" + old[at:])
    before = contents(tmp_path)
    with pytest.raises(bnlab.BnlabError, match="nothing was written"):
        bnlab.generate(proto, tmp_path, target="cpp", weights="file")
    assert contents(tmp_path) == before
    bnlab.generate(proto, tmp_path, target="cpp", weights="file", overwrite=True)
    assert contents(tmp_path) == fresh


def test_another_models_code_is_not_overwritten(tmp_path, cli):
    """These two agree on the self-check's inputs."""
    first, second = activation("Relu"), activation("Clip", np.float32(0), np.float32(6))
    for folder, proto in ("a", first), ("b", second):
        (tmp_path / folder).mkdir()
        onnx.save(proto, tmp_path / folder / "model.onnx")
    out = tmp_path / "out"
    for own, other in itertools.product(
        [first, tmp_path / "a/model.onnx"], [second, tmp_path / "b/model.onnx"]
    ):
        made, before = bnlab.generate(own, out), contents(out)
        with pytest.raises(bnlab.BnlabError, match="another model"):
            bnlab.generate(other, out)
        assert contents(out) == before
    assert [cli("generate", other, out, *force).code for force in ([], ["--force"])] == [2, 0]
    unstamp(made)
    with pytest.raises(bnlab.BnlabError, match="not this model's code"):
        bnlab.generate(activation("Tanh"), out)


@pytest.mark.parametrize("target", ["cpp", "cuda"])
def test_its_own_output_is_regenerated(tmp_path, target):
    onnx.save(mlp(2, 3, 1), path := tmp_path / "m.onnx")
    made = bnlab.generate(path, tmp_path, target=target, fuse=False, weights="file")
    made.header.rename(real := tmp_path / "real")
    made.header.symlink_to(real)
    real.chmod(0o600)
    unstamp(made)
    bnlab.generate(path, tmp_path, target=target, weights="file")
    unstamp(made)
    bnlab.generate(path, tmp_path, target=target)
    before = bnlab.generate(path, tmp_path, target=target, weights="file").weights.read_bytes()
    onnx.save(mlp(2, 4, 1), path)
    assert bnlab.generate(path, tmp_path, target=target, weights="file").weights.read_bytes() != before
    assert (made.header.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)


def test_the_command_prints_a_build_line_that_works(cli, tmp_path, plain):
    path = tmp_path / "modèle $(1).onnx"
    onnx.save(training_model(np.float64 if plain else np.float32), path)
    options = ["--target", "cpp", "--weights", "file", "--json", *["--plain"] * plain]
    result = cli("generate", path, tmp_path / "a b", *options)
    report = json.loads(result.out)
    assert ("batch_statistics" in Path(report["files"][0]).read_text()) == plain
    assert (result.code, report["session"]) == (0, "bnlab_modele_1::Session")
    assert (
        subprocess.run(report["check"], shell=True, capture_output=True, text=True).stdout.count("PASS") == 3
    )


def test_the_run_command(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proto, x = mlp(2, 3, 1), np.float32([[1, 2], [3, 4]])
    onnx.save(proto, "m.onnx")
    np.save("x.npy", x)
    np.save("right.npy", exact(proto, x)[0])
    np.save("wrong.npy", exact(proto, x)[0] + 0.01)
    result = cli("run", "m.onnx", "x.npy", "-o", "y.npz", "--plan")
    assert (result.code, "cpu back end" in result.out, "dense_chain2" in result.out) == (0, True, True)
    assert bnlab.compare("y.npz", "right.npy").ok
    assert json.loads(cli("run", "m.onnx", "x0=x.npy", "--expect", "right.npy", "--plan", "--json").out)["ok"]
    result = cli("run", "m.onnx", "x.npy", "--expect", "right.npy", "--plain", "--plan")
    assert (result.code, "batch_norm_kernel" in result.out) == (0, True)
    assert cli("run", "m.onnx", "x.npy", "--expect", "wrong.npy").code == 1
    for arguments in (["x0=x.npy", "-o", "x.npy"], ["x.npy", "-o", "y.txt"], ["right.npy"], []):
        assert cli("run", "m.onnx", *arguments).code == 2
    assert np.array_equal(np.load("x.npy"), x)
