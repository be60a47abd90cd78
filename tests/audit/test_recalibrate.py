import copy
import random
import threading
from functools import partial

import numpy as np
import onnx
import pytest

import bnlab
from bnlab.errors import InputError, ModelError
from bnlab.recalibration import lockstep
from tests.graph.builders import Net, run
from tests.graph.test_lowered import EPS, lower
from tests.nn import norms
from tests.nn.norms import nn, torch

SIZES = [7, 1, 2, 14]
X = torch.randn(24, 3, 5, 5, generator=torch.Generator().manual_seed(0)) + torch.arange(24.0).view(
    -1, 1, 1, 1
)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.drop = nn.Conv2d(3, 4, 1), nn.Dropout(0.5)
        self.first, self.second, self.last = nn.BatchNorm2d(4), norms.WithAct(4), norms.Textbook(4)

    def forward(self, x, scale=1):
        self.shortcut = self.conv(x.mul_(scale))  # state on the module, which batches must not share
        y = self.second(self.drop(self.first(self.shortcut)).tanh())
        return self.last((y * self.shortcut).movedim(1, -1))


def assert_exact(net):
    """By definition: in eval mode, each layer's input over all the data has the stored statistics."""
    net, seen = copy.deepcopy(net).eval(), {}
    for layer in net.first, net.second, net.last:
        layer.register_forward_pre_hook(lambda layer, args: seen.update({layer: args[0].detach().double()}))
    net(X.clone())
    for layer in net.first, net.second:
        stored = layer.running_var.double(), layer.running_mean.double()
        torch.testing.assert_close(stored, torch.var_mean(seen[layer], (0, 2, 3)), rtol=1e-5, atol=1e-6)
    stored = net.last.c.double(), net.last.d.double()
    torch.testing.assert_close(stored, torch.var_mean(seen[net.last], (0, 1, 2)), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "batches",
    [
        lambda: X.numpy(),
        lambda: X.split(SIZES),
        lambda: iter(X.split(SIZES)),
        lambda: ({"x": x, "label": 0} for x in X.split(SIZES)),
        lambda: torch.utils.data.DataLoader(list(zip(X, range(24), strict=True)), 5, shuffle=True),
    ],
)
def test_every_layer_is_exact_however_the_data_come(batches):
    net = Mixed()
    net.second.eval()
    state, random, threads = copy.deepcopy(net.state_dict()), torch.get_rng_state(), threading.active_count()
    result = bnlab.recalibrate(net, batches())
    assert (torch.equal(random, torch.get_rng_state()), threading.active_count()) == (True, threads)
    assert_exact(result)
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert not net.last.d.any()
    assert [part.training for part in result.modules()] == [part.training for part in net.modules()]
    assert result.conv.weight.data_ptr() != net.conv.weight.data_ptr()


@pytest.mark.parametrize(("room", "most"), [(2**31, 4), (0, 4 * 4)])
def test_batches_run_once_if_there_is_room_and_are_exact_anyway(monkeypatch, room, most):
    monkeypatch.setattr(lockstep, "ACTIVATION_BYTES", room)
    calls = []
    monkeypatch.setattr(Mixed, "forward", lambda self, x, f=Mixed.forward: calls.append(1) or f(self, x))
    result = bnlab.recalibrate(Mixed(), X.split(SIZES))
    assert most / 4 < len(calls) <= most
    assert_exact(result)


def test_data_past_the_limit_can_stream(monkeypatch):
    monkeypatch.setattr(lockstep, "INPUT_BYTES", 2**17)
    with pytest.raises(InputError, match="exact=False"):
        bnlab.recalibrate(nn.BatchNorm2d(3), iter(lambda: X, None))
    layer = bnlab.recalibrate(nn.BatchNorm2d(3), X.split(SIZES), exact=False)
    torch.testing.assert_close((layer.running_var, layer.running_mean), torch.var_mean(X, (0, 2, 3)))
    assert layer.num_batches_tracked == 4


def test_a_large_mean_costs_no_accuracy():
    x = X.double() + 1e9
    layer = bnlab.recalibrate(nn.BatchNorm2d(3).double(), x.split(SIZES))
    torch.testing.assert_close(layer.running_var, X.double().var((0, 2, 3)), rtol=1e-6, atol=0)


def test_frozen_layers_change_only_if_asked_or_alone():
    net = nn.Sequential(norms.Frozen(3), nn.BatchNorm2d(3), norms.Bare(3))
    result = bnlab.recalibrate(net, X)
    assert not result[0].running_mean.any()
    torch.testing.assert_close(result[2].statistics[1], torch.full([3], 4.0))
    for frozen in bnlab.recalibrate(net, X, frozen=True)[0], bnlab.recalibrate(net[0], X):
        torch.testing.assert_close(frozen.running_mean, X.mean((0, 2, 3)))


@pytest.mark.parametrize(
    "wrap", [torch.fx.symbolic_trace, nn.DataParallel, partial(torch.compile, backend="eager")]
)
def test_wrapped_modules(wrap):
    result = bnlab.recalibrate(wrap(nn.Sequential(nn.BatchNorm2d(3))), X.split(SIZES))
    torch.testing.assert_close(next(result.buffers()), X.mean((0, 2, 3)))
    assert bnlab.audit(result, X).ok


class Copying(norms.Bare):
    def forward(self, x):
        return nn.functional.batch_norm(x, *self.statistics.clone())


def test_what_can_not_be_recalibrated_is_said():
    net, threads = Mixed(), threading.active_count()
    net.spare = nn.BatchNorm2d(1)
    with pytest.warns(UserWarning, match="left 'spare'"):
        bnlab.recalibrate(net, X)
    for module, batches, match in [
        (net, [X, X[:, :2]], "batch 2, where 'x' is"),
        (net, [X, X * torch.inf], "'first' is not finite"),
        (nn.BatchNorm2d(3).half(), (X * 100).half(), "overflow torch.float16"),
        (Copying(3), X, "computes or copies them"),
        (nn.ReLU(), X, "Nothing was recalibrated"),
    ]:
        with pytest.raises(InputError, match=match):
            bnlab.recalibrate(module, batches)
    assert threading.active_count() == threads


@pytest.mark.parametrize("form", ["node", "frozen", "written out"])
def test_a_file_is_exact_and_keeps_the_rest(form):
    net = Net(("N", 3, 5, 5))
    zeros, ones = net.constant([0, 0, 0]), net.constant([1, 1, 1])  # exporters share equal tensors
    second = net.bn(3, ones, zeros, zeros, ones).add("Relu").add("Conv", net.normal(3, 3, 1, 1)).last
    held = lower(net, form, 3) if form != "node" else {}
    if not held:
        net.bn(3, ones, zeros, zeros, ones, epsilon=EPS)
    model = net.model(second, net.last)
    model.doc_string = "kept"
    before = model.SerializeToString()
    result = bnlab.recalibrate(model, ((x, "label") for x in X.split(SIZES)))
    onnx.checker.check_model(result, full_check=True)
    assert (model.SerializeToString(), result.doc_string, result.graph.output) == (
        before,
        "kept",
        model.graph.output,
    )
    assert {t.name for t in result.graph.initializer} <= {i for n in result.graph.node for i in n.input}
    x, y = (array.astype(np.float64) for array in run(result, X.numpy()))
    mean, var = x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), ddof=1, keepdims=True)
    expected = (x - mean) / np.sqrt(var + EPS) * held.get("scale", 1) + held.get("bias", 0)
    np.testing.assert_allclose(y, expected, atol=2e-5)


def test_what_a_file_does_not_allow():
    lower(net := Net(("N", 3, 5, 5)), "mul add", 3)
    with pytest.raises(ModelError, match="merged into its constants"):
        bnlab.recalibrate(net.model(), X)
    model = net.add("Relu").bn(3).model()
    with pytest.warns(UserWarning, match="merged into its constants"):
        bnlab.recalibrate(model, X)
    with pytest.raises(InputError, match=r"Batch 2: .*'x'"):
        bnlab.recalibrate(model, [X, X[:, :2]])


@pytest.mark.parametrize("function", ["audit", "recalibrate"])
def test_every_random_state_is_kept(function):
    class Noisy(norms.Textbook):
        def forward(self, x):
            return super().forward(x + 0 * random.random() * np.random.rand() * torch.rand(()))

    def states():
        _, key, *rest = np.random.get_state()
        return random.getstate(), key.tolist(), rest, torch.get_rng_state().tolist()

    module = nn.Sequential(Noisy(3), nn.BatchNorm1d(3)).eval()
    before = states()
    getattr(bnlab, function)(module, X.mean((2, 3)))
    assert states() == before
