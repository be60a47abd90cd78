import copy

import numpy as np
import pytest

import bnlab
from bnlab.errors import BackendError, InputError
from tests.graph.builders import Net

torch = pytest.importorskip("torch", reason="these tests compare with a PyTorch module")
nn = torch.nn
X = np.random.default_rng(0).standard_normal((4, 2, 6, 6), np.float32)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    blocks = ([nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(inplace=True)] for _ in range(3))
    module = nn.Sequential(*(layer for block in blocks for layer in block)).eval().requires_grad_(False)
    for norm in module[1::3]:
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.uniform_(0.2, 1.5)
    return module, bnlab.export(module, X, tmp_path_factory.mktemp("module") / "m.onnx")


def swap(norm):
    norm.running_mean, norm.running_var = norm.running_var, norm.running_mean


def untrack(norm):
    norm.running_mean = norm.running_var = None


def test_the_same_module_agrees(exported):
    module, path = exported
    report = bnlab.audit(path, X, module)
    assert report.ok
    assert "agrees at all 3" in str(report)
    assert "probably folded" in str(bnlab.audit(bnlab.fold(path), X, module).findings[0])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: setattr(m[4], "eps", 1e-3), "is 1e-05 in the node and 0.001 in the module"),
        (lambda m: m[4].train(), "module is in training mode"),
        (lambda m: untrack(m[4]), "track_running_stats=False"),
        (lambda m: swap(m[4]), "in place of the running mean, the node holds the module's running variance"),
        (lambda m: m[4].running_var.square_(), "holds the standard deviation"),
        (lambda m: m[4].bias[1:].add_(0.5), "bias differs, by 0.5 in channel 1"),
        (lambda m: m[3].weight.mul_(1.1), "input already differs"),
    ],
)
def test_the_first_parting_and_its_cause(exported, change, cause):
    module, path = copy.deepcopy(exported)
    change(module)
    module[7].eps = 0.1  # a later fault must not be the one named
    before = copy.deepcopy(module.state_dict())
    report = bnlab.audit(path, {"X": torch.from_numpy(X)}, module=module)
    (error,) = report.errors
    assert error.node == report.layers[1].name
    assert "('4')" in error.message
    assert cause in error.message
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"affine": False}, {"track_running_stats": False}])
def test_modules_without_parameters_agree(options, tmp_path):
    module = nn.Sequential(nn.BatchNorm2d(2, **options)).eval()
    report = bnlab.audit(bnlab.export(module, X, tmp_path / "m.onnx"), X, module)
    assert report.ok
    assert any(f.kind == "batch_statistics" for f in report.findings) == ("track_running_stats" in options)


def test_bad_modules(exported):
    module, path = exported
    for arguments, match in [
        ((None, module), "inputs="),
        ((X, "net"), "not str"),
        ((X, nn.Linear(5, 1)), "fails on"),
    ]:
        with pytest.raises(InputError, match=match):
            bnlab.audit(path, *arguments)


def test_resnet_agrees_through_its_branches(tmp_path):
    from bnlab.zoo.resnet import ResNet18

    module, x = ResNet18(classes=3, width=4).eval(), np.float32(X.reshape(2, 3, 8, 6))
    path = bnlab.export(module, x, tmp_path / "m.onnx")
    assert "agrees at all 20" in str(bnlab.audit(path, x, module))
    module.layer3[0].downsample[1].eps = 1e-3
    assert "'layer3.0.downsample.1'" in bnlab.audit(path, x, module).errors[0].message


def test_pretrained_weights_without_a_network(monkeypatch):
    from bnlab.zoo import resnet

    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr(
        pytest.importorskip("huggingface_hub", reason="it is optional"), "hf_hub_download", offline
    )
    with pytest.raises(BackendError, match="needs a network connection"):
        resnet.pretrained()


def test_untrained_statistics_are_not_taken_for_the_scale():
    module = torch.nn.BatchNorm1d(2).eval()
    module.running_var += 1
    net = Net((4, 2)).bn(2)
    (error,) = bnlab.audit(net.model(), {"x": net.sample()}, module).errors
    assert "running variance still has its initial value, 1" in error.message
