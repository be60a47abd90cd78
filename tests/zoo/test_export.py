import copy
import threading

import numpy as np
import onnx
import onnxruntime
import pytest

import bnlab

torch = pytest.importorskip("torch", reason="export needs PyTorch")
nn = torch.nn


def trained(*layers):
    """A model whose BN layers have statistics and parameters of their own."""
    torch.manual_seed(0)
    model = nn.Sequential(*layers)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return model.eval()


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def by_onnxruntime(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"X": x.numpy()})[0]


MODELS = {
    "linear": (lambda: [nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)], (2,)),
    "conv": (lambda: [nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.ReLU()], (2, 3, 3)),
    "no affine": (lambda: [nn.BatchNorm3d(2, affine=False, momentum=None)], (2, 1, 2, 3)),
    "flatten": (lambda: [nn.BatchNorm2d(2), nn.Flatten(), nn.BatchNorm1d(12, affine=False)], (2, 2, 3)),
    "view": (lambda: [Calls(lambda x: x.view(x.size(0), -1)), nn.BatchNorm1d(6, affine=False)], (2, 3)),
    "unflatten": (lambda: [nn.Unflatten(-1, (2, 3)), nn.BatchNorm1d(2, affine=False)], (6,)),
    "batch statistics": (lambda: [nn.BatchNorm2d(2, track_running_stats=False)], (2, 2, 3)),
    "nothing stored": (
        lambda: [nn.Linear(3, 3), nn.BatchNorm1d(3, affine=False, track_running_stats=False)],
        (3,),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_one_file_keeps_every_bn_and_runs_at_another_batch(name, tmp_path):
    layers, shape = MODELS[name]
    model = trained(*layers())
    path = bnlab.export(model, torch.randn(2, *shape), str(tmp_path / "m.onnx"))
    assert list(tmp_path.iterdir()) == [path]
    norms = sum("BatchNorm" in type(layer).__name__ for layer in model)
    assert operators(path).count("BatchNormalization") == norms
    x = torch.randn(5, *shape)
    expected = model(x).detach().numpy()
    np.testing.assert_allclose(by_onnxruntime(path, x), expected, atol=1e-5)
    if name != "conv":  # not an operator that bnlab compiles
        np.testing.assert_allclose(bnlab.compile(path)(x.numpy()), expected, atol=1e-5)


def test_batch_statistics_of_halves_do_not_overflow(tmp_path):
    model = nn.BatchNorm1d(1, track_running_stats=False).half().eval()
    x = np.float16([[-1000], [1000]])
    y = bnlab.compile(bnlab.export(model, x, tmp_path / "m.onnx"))(x)
    assert (y.dtype, y.tolist()) == (np.float16, [[-1], [1]])


def test_bnlab_modules_become_standard_nodes(tmp_path):
    model = trained(bnlab.nn.BatchNorm2d(2), bnlab.nn.BatchNormAct2d(2))
    path = bnlab.export(model, x := torch.randn(3, 2, 2, 2), tmp_path / "m.onnx")
    assert operators(path) == ["BatchNormalization", "BatchNormalization", "Relu"]
    np.testing.assert_allclose(by_onnxruntime(path, x), model(x).detach(), atol=1e-5)


@pytest.mark.parametrize("opset", [7, 9, 13, 14, 15, 18, 20, 21, 23])
def test_the_opset_is_the_one_asked_for(opset, tmp_path):
    model = trained(*MODELS["linear"][0]())
    path = bnlab.export(model, x := torch.randn(2, 2), tmp_path / "m.onnx", opset=opset)
    assert [(entry.domain, entry.version) for entry in onnx.load(path).opset_import] == [("", opset)]
    assert operators(path) == ["Gemm", "BatchNormalization", "Gemm"]
    np.testing.assert_allclose(by_onnxruntime(path, x), model(x).detach(), atol=1e-5)


def test_a_fixed_batch_and_several_inputs_and_outputs(tmp_path):
    model = Calls(lambda x, skip, per_channel: (x + skip, x * per_channel)).eval()
    example = (np.ones((3, 3), np.float32), torch.ones(3, 3), torch.ones(3))
    for dynamic, batch in ((True, "batch"), (False, 3)):
        graph = onnx.load(bnlab.export(model, example, tmp_path / "m.onnx", dynamic_batch=dynamic)).graph
        first = {v.name: (d := v.type.tensor_type.shape.dim[0]).dim_param or d.dim_value for v in graph.input}
        assert first == {"X0": batch, "X1": batch, "X2": 3}
        assert [value.name for value in graph.output] == ["Y0", "Y1"]


def test_the_module_and_the_example_are_left_alone(tmp_path):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.lock, self.calls = nn.BatchNorm1d(2), threading.Lock(), 0
            self.computed = self.norm.weight * 2
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            self.seen += 1
            return self.norm(x.relu_())

    model, x = Counting().eval(), -torch.ones(2, 2)
    before = copy.deepcopy(model.state_dict())
    bnlab.export(model, x, tmp_path / "m.onnx")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.calls == 0
    assert (x == -1).all()


def test_train_mode_is_refused_even_in_one_submodule(tmp_path):
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    with pytest.raises(bnlab.BnlabError, match=r"train mode.*\.eval\(\)"):
        bnlab.export(model, torch.ones(2, 1), tmp_path / "m.onnx")
    assert model.training
    model.eval()[1].train()
    with pytest.raises(bnlab.BnlabError, match=r"'1' \(BatchNorm1d\) is in train mode"):
        bnlab.export(model, torch.ones(2, 1), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_a_batch_size_baked_into_the_trace_is_refused(tmp_path):
    model, x = Calls(lambda x: x.view(len(x), -1)).eval(), torch.ones(2, 3, 2)
    with pytest.raises(bnlab.BnlabError, match=r"test_export\.py.*dynamic_batch=False"):
        bnlab.export(model, x, tmp_path / "m.onnx")
    with pytest.warns(torch.jit.TracerWarning):
        bnlab.export(model, x, tmp_path / "m.onnx", dynamic_batch=False)


def too_large():
    model = nn.Identity().eval()
    model.register_buffer("weights", torch.zeros(1).expand(2**29))
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"opset": 6}, "opset 6"),
        ({"opset": 99}, "opset 99"),
        ({"opset": "13"}, "whole number"),
        ({"module": torch.relu}, "torch.nn.Module"),
        ({"module": too_large()}, "2 GiB"),
        ({"module": nn.LazyBatchNorm1d().eval()}, "no values yet"),
        ({"module": Calls(lambda x: x.special_name).eval()}, "special_name"),
        ({"module": Calls(torch.triu).eval(), "opset": 13}, "opset 13.*triu"),
        ({"example": torch.ones(2, 5)}, r"fails on the example \(\(2, 5\)"),
        ({"example": [[1.0, 2.0]]}, "tensor or a NumPy array"),
        ({"example": ()}, "tensor or a NumPy array"),
        ({"example": np.array(["text"])}, "can't hold the example"),
        ({"module": Calls(lambda x: None).eval()}, "returns no tensor"),
        ({"path": None}, "file name"),
    ],
)
def test_bad_input_is_named_and_spares_the_old_file(change, message, tmp_path):
    (path := tmp_path / "m.onnx").write_text("old")
    arguments = {"module": nn.BatchNorm1d(2).eval(), "example": torch.ones(2, 2), "path": path}
    with pytest.raises(bnlab.BnlabError, match=message):
        bnlab.export(**arguments | change)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
