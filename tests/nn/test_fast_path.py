"""A step like an earlier one skips the layer's checks. Whatever changes between steps must still count."""

import pytest

import bnlab
from tests.nn.twins import SHAPE, assert_same, batch, fused_twins, step, torch, twins


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


def reweigh(layer):
    layer.weight = torch.nn.Parameter(torch.full_like(layer.weight, 3))


def forget_statistics(layer):
    layer.running_mean = layer.running_var = None


def prune(layer):
    import torch.nn.utils.prune

    torch.nn.utils.prune.l1_unstructured(layer, "weight", 1)


CHANGES = {
    "eps": lambda layer: setattr(layer, "eps", 0.5),
    "momentum": lambda layer: setattr(layer, "momentum", 0.9),
    "a whole momentum": lambda layer: setattr(layer, "momentum", 1),
    "no momentum": lambda layer: setattr(layer, "momentum", None),
    "eval": lambda layer: layer.eval(),
    "no tracking": lambda layer: setattr(layer, "track_running_stats", False),
    "no statistics": forget_statistics,
    "no counter": lambda layer: setattr(layer, "num_batches_tracked", None),
    "a narrow counter": lambda layer: setattr(layer, "num_batches_tracked", layer.num_batches_tracked.half()),
    "reset": lambda layer: layer.reset_parameters(),
    "a new weight": reweigh,
    "a shadowed weight": lambda layer: vars(layer).update(weight=layer.weight.detach() * 2),
    "frozen": lambda layer: layer.requires_grad_(False),
    "pruned": prune,
    "parametrized": lambda layer: torch.nn.utils.parametrize.register_parametrization(
        layer, "weight", Doubled()
    ),
}


@pytest.fixture
def warm(device):
    """Twins that have taken two steps."""
    pair = twins(torch.nn.BatchNorm2d(3, device=device))
    for _ in range(2):
        x = batch(device=device)
        assert_same(*(step(layer, x) for layer in pair))
    return pair


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_changes_between_steps(change, warm, device):
    for layer in warm:
        CHANGES[change](layer)
    for _ in range(3):
        x = batch(device=device)
        assert_same(*(step(layer, x) for layer in warm))


def test_inputs_that_change_between_steps(warm, device):
    x = batch(device=device)
    for each in [x, x.to(memory_format=torch.channels_last), x[:2], x.mT.contiguous().mT, x[..., ::2]] * 3:
        stock, ours = (step(layer, each) for layer in warm)
        assert_same(ours, stock)
        assert ours["y"].stride() == stock["y"].stride()


def test_a_residual_that_comes_and_goes():
    pair, x = fused_twins(), batch()
    for inputs in [(x,), (x, batch()), (x, batch(SHAPE[1:]))] * 3:
        assert_same(*(step(layer, *inputs) for layer in pair))


def test_a_repeated_step_skips_the_checks(warm, device, monkeypatch):
    monkeypatch.delattr(bnlab.nn.base, "check_parameter")
    x = batch(device=device)
    assert_same(*(step(layer, x) for layer in warm))


def test_bad_settings_and_other_layers_are_still_refused(warm, device):
    x, ours = batch(device=device), warm[1]
    with pytest.raises(bnlab.BnlabError, match="expected 2D or 3D"):
        bnlab.nn.BatchNorm1d(3, device=device)(x)
    with pytest.raises(bnlab.BnlabError, match="3 channels"):
        bnlab.nn.BatchNorm2d(4, device=device)(x)
    ours.eps = 0.0
    with pytest.raises(bnlab.BnlabError, match="eps must be positive"):
        ours(x)
    ours.eps = 1e-5
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory"):
        ours(x)


def test_a_graph_that_saved_the_buffers_still_runs_as_with_pytorch(warm, device):
    x, gradients = batch(device=device), []
    for layer in warm:
        layer.zero_grad()
        state = layer.running_mean, layer.running_var, layer.weight, layer.bias
        (torch.nn.functional.batch_norm(x, *state, True, 0.0) * layer(x)).sum().backward()
        gradients.append(layer.weight.grad)
    torch.testing.assert_close(*gradients)


class ByProperty(torch.nn.BatchNorm2d):
    @property
    def weight(self):
        return super().__getattr__("weight").abs()


class ByGetattr(torch.nn.BatchNorm2d):
    def __getattr__(self, name):
        found = super().__getattr__(name)
        return found.abs() if name == "weight" else found


@pytest.mark.parametrize("subclass", [ByProperty, ByGetattr])
def test_a_subclass_that_computes_its_weight(subclass):
    pair = twins(subclass(3))
    for layer in pair:
        layer._parameters["weight"].data.fill_(-2)
    for _ in range(3):
        x = batch()
        assert_same(*(step(layer, x) for layer in pair))


def test_a_layer_that_is_synchronised_after_a_step_asks_for_its_peers(monkeypatch):
    layer, x, asked = bnlab.nn.BatchNormAct2d(3), batch(), []
    layer(x)
    monkeypatch.setattr(bnlab.nn.sync, "has_peers", asked.append)
    layer = bnlab.nn.SyncBatchNorm.convert_sync_batchnorm(layer)
    layer(x), layer(x)
    assert len(asked) == 2
