import copy
import pickle

import pytest

import bnlab
from tests.nn import norms
from tests.nn.twins import (
    KERNEL_NODE,
    Unfused,
    assert_same,
    assert_same_steps,
    batch,
    small_cnn,
    torch,
    twins,
)

nn = torch.nn


class Frozen(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


class Ghost(nn.BatchNorm2d):
    """Normalises each half of the batch by itself; has a constructor of its own."""

    def __init__(self):
        super().__init__(3)
        self.parts = 2

    def forward(self, x):
        whole = super().forward
        return torch.cat([whole(part) for part in x.chunk(self.parts)])


class AnyRank(nn.modules.batchnorm._BatchNorm):
    def _check_input_dim(self, x):
        pass


class TimmStyle(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(3)
        self.act = nn.SiLU()

    def forward(self, x):
        stats = self.running_mean, self.running_var
        return self.act(nn.functional.batch_norm(x, *stats, self.weight, self.bias, self.training))


def uses_kernels(y):
    nodes = [y.grad_fn]
    for node in nodes:
        nodes += [parent for parent, _ in node.next_functions if parent]
    return any(node.name() == KERNEL_NODE for node in nodes)


@pytest.mark.parametrize("name", ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm"])
def test_a_bare_layer_is_converted(name):
    assert type(bnlab.nn.convert(getattr(nn, name)(3))) is getattr(bnlab.nn, name)


def test_everything_about_a_layer_is_kept():
    shared = nn.BatchNorm2d(3, eps=0.5).eval()
    shared.note = "mine"
    shared.weight.requires_grad_(False)
    calls = []
    hook = shared.register_forward_hook(lambda *_: calls.append("forward"))
    shared.register_full_backward_hook(lambda *_: calls.append("backward"))
    model = nn.Sequential(shared, nn.ModuleDict({"inner": shared})["inner"], nn.InstanceNorm2d(3))
    before = model.state_dict(keep_vars=True)

    assert bnlab.nn.convert(bnlab.nn.convert(model)) is model
    assert [type(layer) for layer in model] == [bnlab.nn.BatchNorm2d] * 2 + [nn.InstanceNorm2d]
    assert model[0] is model[1]
    assert all(tensor is before[name] for name, tensor in model.state_dict(keep_vars=True).items())
    assert (model[0].training, model[0].eps, model[0].note) == (False, 0.5, "mine")
    assert not model[0].weight.requires_grad
    model(batch().requires_grad_()).sum().backward()
    hook.remove()
    model(batch())
    assert calls == ["forward"] * 2 + ["backward"] * 2


def test_a_whole_model(device):
    assert_same_steps(*twins(small_cnn().to(device)), batch(device=device), tolerance=2e-4)


@pytest.mark.parametrize("make", [lambda: Unfused(3), lambda: Frozen(3), Ghost, lambda: AnyRank(3)])
def test_a_subclass_keeps_its_behaviour_and_gains_the_kernels(make):
    stock, ours = twins(make())
    for layer in ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert isinstance(layer, type(stock))
        assert repr(layer) == repr(stock)
        assert_same_steps(copy.deepcopy(stock), layer, batch())
        assert uses_kernels(layer(batch()))
    assert not uses_kernels(stock(batch()))


def test_a_subclass_that_computes_its_own_result_is_left():
    with pytest.warns(UserWarning, match="left 1 of 1 BatchNorm layers: TimmStyle"):
        stock, ours = twins(TimmStyle())  # it ignores eps and momentum, and counts no batches
    assert type(ours) is TimmStyle
    assert_same_steps(stock, ours, batch(), tolerance=0)


def test_a_subclass_that_is_batch_norm_and_then_its_children_gains_the_kernels():
    stock, ours = twins(norms.WithAct(3, eps=1e-3, momentum=0.3))
    for layer in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert (isinstance(layer, norms.WithAct), repr(layer)) == (True, repr(stock))
        assert_same_steps(copy.deepcopy(stock), layer, batch())
        assert uses_kernels(layer(batch()))
    x = batch()
    assert_same(torch.fx.symbolic_trace(nn.Sequential(ours))(x), stock(x))
    assert bnlab.nn.SyncBatchNorm.convert_sync_batchnorm(stock).synchronized


def test_the_report_names_what_was_left():
    class Switched(norms.WithAct):
        off = False

        def forward(self, x):
            return x if self.off else self.act(nn.BatchNorm2d.__base__.__dict__["forward"](self, x))

    class ActFirst(norms.WithAct):
        def forward(self, x):
            return nn.BatchNorm2d.__base__.__dict__["forward"](self, self.act(x))

    model = nn.Sequential(nn.BatchNorm2d(3), norms.WithAct(3), norms.Frozen(3), Switched(3), ActFirst(3))
    same, report = bnlab.nn.convert(model, report=True)
    assert (same, report.converted, sorted(report.left)) == (model, ["0", "1"], ["2", "3", "4"])
    assert "Converted 2 of 5" in str(report)
    assert "Frozen is frozen" in str(report)


def test_a_lazy_layer_becomes_ours():
    stock, ours = nn.LazyBatchNorm2d(), bnlab.nn.convert(nn.LazyBatchNorm2d())
    x = batch()
    assert_same(ours(x), stock(x))
    assert type(ours) is bnlab.nn.BatchNorm2d
    assert_same_steps(stock, ours, x)


def test_a_parametrization_works_and_can_be_removed():
    layer = nn.utils.parametrize.register_parametrization(nn.BatchNorm2d(3), "weight", nn.Softplus())
    stock, ours = twins(layer)
    assert_same_steps(stock, ours, batch())
    assert uses_kernels(ours(batch()))
    assert type(nn.utils.parametrize.remove_parametrizations(ours, "weight")) is bnlab.nn.BatchNorm2d
    assert not uses_kernels(stock(batch()))


def test_a_model_on_the_meta_device_is_converted_then_filled():
    stock = small_cnn()
    with torch.device("meta"):
        ours = bnlab.nn.convert(small_cnn())
        assert ours(batch()).shape == (4, 5)
    ours.to_empty(device="cpu").load_state_dict(stock.state_dict())
    assert_same_steps(stock, ours, batch(), tolerance=2e-4)


def test_what_is_not_a_module_is_refused():
    with pytest.raises(bnlab.BnlabError, match=r"OrderedDict.*torch\.nn\.Module"):
        bnlab.nn.convert(small_cnn().state_dict())


def test_convert_sync_batchnorm_keeps_subclasses_and_activations():
    model = nn.Sequential(nn.BatchNorm2d(3), bnlab.nn.BatchNormAct2d(3), Ghost())
    synced = bnlab.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    assert type(synced[0]) is bnlab.nn.SyncBatchNorm
    assert all(layer.synchronized for layer in synced)
    assert_same_steps(model, synced, batch(), tolerance=2e-4)


@pytest.mark.parametrize("make", [TimmStyle, nn.LazyBatchNorm2d])
def test_convert_sync_batchnorm_refuses_before_changing_anything(make):
    model = nn.Sequential(nn.BatchNorm2d(3), make())
    with pytest.raises(bnlab.BnlabError, match=f"'1', a {make.__name__}"):
        bnlab.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is nn.BatchNorm2d


@pytest.mark.parametrize("activation", ["relu", None])
def test_pytorchs_own_conversion_keeps_what_is_fused(activation):
    layer = bnlab.nn.BatchNormAct2d(3)
    layer.activation, group = activation, object()
    x, residual = batch(), batch()
    expected = copy.deepcopy(layer)(x, residual)
    for _ in range(2):
        (layer,) = torch.nn.SyncBatchNorm.convert_sync_batchnorm(torch.nn.Sequential(layer), group)
    assert (layer.synchronized, layer.process_group) == (True, group)
    assert torch.equal(layer(x, residual), expected)
    assert list(layer.state_dict()) == list(torch.nn.BatchNorm2d(3).state_dict())


def test_a_fused_layer_pickled_without_its_mark_gets_one():
    del (layer := bnlab.nn.BatchNormAct2d(3)).fused
    loaded = torch.nn.SyncBatchNorm.convert_sync_batchnorm(pickle.loads(pickle.dumps(layer)))
    assert loaded(batch()).min() == 0


def test_a_slice_keeps_the_layout_that_pytorch_gives_it(rng):
    stock, ours = twins(torch.nn.BatchNorm2d(3))
    for _ in range(40):
        order = [0, 2, 3, 1] if rng.random() < 0.6 else rng.permutation(4).tolist()
        whole = torch.randn(6, 6, 6, 6).permute([order.index(axis) for axis in range(4)])
        n, h, w = (slice(0, 6, int(step)) for step in rng.integers(1, 4, 3))
        x = whole[n, :3, h, w]
        assert ours(x).stride() == stock(x).stride()
