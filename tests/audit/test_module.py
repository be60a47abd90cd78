import copy
import json
import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import bnlab
from bnlab.dtypes import FLOATS
from bnlab.errors import BackendError, InputError
from bnlab.runtime.arrays import from_numpy
from tests.graph.builders import Net

torch = pytest.importorskip("torch", reason="these tests compare with a PyTorch module")
nn = torch.nn
X = np.random.default_rng(0).standard_normal((4, 2, 6, 6), np.float32)


def export_by_torch(module, inputs, path, **options):
    tensors = tuple(torch.from_numpy(x) for x in inputs)
    torch.onnx.export(module, tensors, path, dynamo=True, optimize=False, verbose=False, **options)
    return path


def anonymous(path):
    """The model, with no name left that tells where a value came from."""
    model = ir.load(path)
    ir.external_data.load_to_model(model)
    values = [*model.graph.initializers.values(), *(value for node in model.graph for value in node.outputs)]
    for index, item in enumerate([*values, *model.graph]):
        item.name = f"v{index}"
    return ir.to_proto(model)


@pytest.fixture(scope="module", params=["bnlab", "torch", "anonymous"])
def exported(request, files):
    module, paths = files
    return module, paths[request.param]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    torch.manual_seed(0)
    blocks = ([nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(inplace=True)] for _ in range(3))
    module = nn.Sequential(*(layer for block in blocks for layer in block)).eval().requires_grad_(False)
    for norm in module[1::3]:
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.uniform_(0.2, 1.5)
    module.append(nn.Conv2d(2, 3, 1).requires_grad_(False)).append(nn.Dropout()).eval()
    folder = tmp_path_factory.mktemp("module")
    stock = export_by_torch(module, [X], folder / "torch.onnx", input_names=["X"])
    return module, {
        "bnlab": bnlab.export(module, X, folder / "m.onnx"),
        "torch": stock,
        "anonymous": anonymous(stock),
    }


def swap(norm):
    norm.running_mean, norm.running_var = norm.running_var, norm.running_mean


def untrack(norm):
    norm.running_mean = norm.running_var = None


def test_the_same_module_agrees(exported):
    module, path = exported
    report = bnlab.audit(path, X, module)
    assert report.ok
    assert re.fullmatch(r"The module agrees in 1[01] layers and 1 output\.", report.findings[0].message)
    assert report.not_examined == ["other inputs than those given"]
    assert re.search("agrees in [78] layers", str(bnlab.audit(bnlab.fold(path), X, module).findings[0]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: setattr(m[4], "eps", 1e-3), "epsilon is 0.001 in the module and 1e-05 in the file"),
        (lambda m: m[4].train(), "module is in training mode"),
        (lambda m: untrack(m[4]), "track_running_stats=False"),
        (lambda m: swap(m[4]), "mean and var are swapped"),
        (lambda m: m[4].running_var.square_(), "holds the standard deviation"),
        (lambda m: m[4].bias[1:].add_(0.5), "bias differs, by 0.5 in channel 1"),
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
    assert "outputs differ" in error.message
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"affine": False}, {"track_running_stats": False}])
def test_modules_without_parameters_agree(options, tmp_path):
    module = nn.Sequential(nn.BatchNorm2d(2, **options)).eval()
    report = bnlab.audit(bnlab.export(module, X, tmp_path / "m.onnx"), X, module)
    assert report.ok
    assert any(f.kind == "batch_statistics" for f in report.findings) == ("track_running_stats" in options)


def test_bad_modules(files):
    module, path = files[0], files[1]["torch"]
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
    assert "agrees in 68 layers" in str(bnlab.audit(path, x, module))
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
    assert "statistics are stale: they still have their initial values" in error.message


@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m[9].bias.add_(100), "by up to 100: "),
        (lambda m: m[9].bias[1].add_(1e-3), "only in channel 1"),
        (lambda m: m.append(nn.Flatten()), "has shape (4, 3, 6, 6), but (4, 108)"),
        (lambda m: m[10].train(), "training mode, and in eval mode they agree"),
    ],
)
def test_outputs_that_differ_after_the_last_bn_are_an_error(files, change, words, fold):
    module, path = copy.deepcopy(files[0]), files[1]["torch"]
    change(module)
    state = torch.random.get_rng_state()
    report = bnlab.audit(bnlab.fold(path) if fold else path, X, module)
    (error,) = report.errors
    assert (error.kind, report.outputs[0].ok) == ("module_mismatch", False)
    assert words in error.message
    assert "agrees" not in str(report)
    assert torch.equal(state, torch.random.get_rng_state())
    json.dumps(report.to_dict(), allow_nan=False)


def test_training_mode_is_blamed_only_if_eval_mode_agrees(files):
    module, folded = copy.deepcopy(files[0]).train(), bnlab.fold(files[1]["torch"])
    assert bnlab.audit(folded, X, module).errors[0].remedy == "Call module.eval()."
    module[9].bias.add_(1)
    assert "differ in eval mode too" in bnlab.audit(folded, X, module).errors[0].message
    assert module.training


class Wrapped(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs, **self.parts)


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17, "custom": 1]> g {text}')


def test_named_inputs_and_outputs_pair_by_name():
    class Named(nn.Module):
        def forward(self, a, *, b):
            return {"total": a + b, "more": a, "gap": a - b}

    inputs = {"a": np.float32([1, 2]), "b": np.float32([5, 7])}
    text = "(float[2] b, float[2] a) => (float[2] gap, float[2] total) {gap = Sub(%s) total = Add(a, b)}"
    report = bnlab.audit(parsed(text % "a, b"), inputs, Named())
    assert report.ok
    assert "the module's more, which the other does not give" in report.not_examined
    assert [d.ok for d in bnlab.audit(parsed(text % "b, a"), inputs, Named()).outputs] == [False, True]


def test_nested_outputs_of_any_type(tmp_path):
    def function(x, sign=1):
        return {"y": (x.relu(), None, x), "best": [(sign * x).argmax(1), x > 0]}

    path = bnlab.export(Wrapped(function).eval(), X, tmp_path / "m.onnx")  # 2.8's own exporter fails on None
    assert "and 4 outputs" in bnlab.audit(path, X, Wrapped(function)).findings[0].message
    report = bnlab.audit(path, X, Wrapped(lambda x: function(x, -1)))
    assert [d.ok for d in report.outputs] == [True, True, False, True]
    assert "can't be paired" in bnlab.audit(path, X, Wrapped(torch.relu)).errors[0].message


def test_outputs_that_can_not_be_computed_are_no_pass():
    model = parsed("(float[2] x) => (float[2] y) {y = custom.Mystery(x)}")
    (error,) = bnlab.audit(model, np.float32([1, 2]), nn.Identity()).errors
    assert (error.kind, "Mystery" in error.message) == ("not_run", True)


def test_empty_outputs_examine_nothing():
    report = bnlab.audit(Net(("N", 2)).add("Relu").model(), np.zeros((0, 2), np.float32), nn.Tanh())
    assert report.examined == []
    assert "Nothing was examined" in str(report)


def test_a_functional_batch_norm_is_a_layer_too():
    net = Net((4, 2)).bn(2, var=4).bn(2, var=9)
    norm = nn.BatchNorm1d(2)
    norm.running_var.fill_(9)

    def function(x, norm):
        return norm(nn.functional.batch_norm(x, torch.zeros(2), torch.full((2,), 4.0)))

    report = bnlab.audit(net.model(), net.sample(), Wrapped(function, norm=norm))
    assert report.ok
    assert "2 layers against the module's" in report.examined
    (error,) = bnlab.audit(
        net.model(), net.sample(), Wrapped(lambda x, norm: -function(x, norm), norm=norm)
    ).errors
    assert "the module has a step, Neg 'neg', that the file lacks" in error.message


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rounding_in_a_deep_network_is_no_alarm_in_any_type(dtype, rng):
    net, module = Net((2, 8, 6, 6), dtype, opset=22), nn.Sequential()
    for _ in range(16):
        weight = rng.standard_normal((8, 8, 3, 3)) / 6
        net.add("Conv", weight, pads=[1] * 4).bn(8, var=0.75).add("Relu")
        module.extend(
            [conv := nn.Conv2d(8, 8, 3, padding=1, bias=False), norm := nn.BatchNorm2d(8), nn.ReLU()]
        )
        conv.weight.data = torch.from_numpy(weight)
        norm.running_var.fill_(0.75)
    model, x, module = bnlab.fold(net.model()), net.sample(), module.to(getattr(torch, dtype.name)).eval()
    assert bnlab.audit(model, x, module).ok
    module[-2].bias.data += 0.5 * module(from_numpy(x, "torch")).std().item()
    assert bnlab.audit(model, x, module).errors[0].kind == "module_mismatch"
