import copy

import pytest

import bnlab
from tests.nn import norms
from tests.nn.norms import nn, torch

torch_norms = pytest.importorskip("bnlab.torch_norms")


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.BatchNorm1d(4, momentum=0.2), {"eps": 1e-5, "momentum": 0.2, "updates": True, "alone": True}),
        (nn.SyncBatchNorm(4).eval(), {"uses_batch": False, "updates": False}),
        (nn.BatchNorm3d(4, track_running_stats=False).eval(), {"uses_batch": True, "updates": False}),
        (bnlab.nn.BatchNormAct2d(4), {"updates": True, "alone": False}),
        (norms.Frozen(4), {"eps": 1e-5, "frozen": True, "updates": False, "alone": True}),
        (norms.Frozen(2).half(), {"eps": 1e-5, "axis": 1}),
        (norms.NoEps(4), {"eps": 0}),
        (norms.EpsOutside(4), {"eps": 1e-3, "eps_place": "outside"}),
        (norms.FrozenFunctional(4), {"eps": 1e-3, "frozen": True}),
        (norms.FrozenRelu(4), {"eps": 1e-5, "alone": False}),
        (norms.WithAct(4, momentum=0.3), {"momentum": 0.3, "uses_batch": True, "alone": False}),
        (norms.ConvThenNorm(4), {"source": "conv", "alone": False}),
        (
            norms.Textbook(4),
            {"axis": -1, "momentum": 0.1, "names": {"scale": "b", "bias": "a", "mean": "d", "var": "c"}},
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_layer_is_known_by_what_it_does(layer, expected):
    before, random = copy.deepcopy(layer.state_dict()), torch.get_rng_state()
    (norm,) = torch_norms.find(nn.Sequential(nn.ReLU(), layer))
    assert (norm.name, norm.module) == ("1", layer)
    assert {key: getattr(norm, key) for key in expected} == expected
    assert all(torch.equal(before[key], value) for key, value in layer.state_dict().items())
    assert torch.equal(random, torch.get_rng_state())


def test_lookalikes_are_not_batch_norm():
    class Preprocess(norms.Frozen):
        def std(self):
            return self.running_var

    class Unused(norms.Frozen):
        def forward(self, x):
            return x

    class ChannelNorm(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.movedim(1, -1)).movedim(-1, 1)

    others = [Preprocess(3), Unused(3), ChannelNorm(3), nn.InstanceNorm2d(3, track_running_stats=True)]
    assert torch_norms.find(nn.Sequential(*others, nn.GroupNorm(1, 3), nn.LazyBatchNorm2d())) == []


def test_watch_sees_each_normalisation_once_with_its_own_input():
    layers = nn.BatchNorm2d(3), norms.WithAct(3), norms.ConvThenNorm(3), norms.Bare(3), norms.FrozenRelu(3)
    net, x, seen, results = nn.Sequential(*layers).eval(), torch.randn(2, 3, 4, 4), [], []
    with (
        torch.no_grad(),
        torch_norms.watch(
            net,
            lambda norm, x: seen.append((norm.name, x.clone())),
            lambda norm, y: results.append(y is not None and bool(y.min() < 0 or y.max() > 0)),
        ),
    ):
        net(x)
    expected = [x, net[:1](x), net[2].conv(net[:2](x)), 2 * net[:3](x), net[:4](x)]
    assert [name for name, _ in seen] == list("01234")
    assert all(torch.equal(got, want) for (_, got), want in zip(seen, expected, strict=True))
    assert results == [True, True, False, True, False]
