"""`check` on PyTorch layers and their classes."""

import copy

import pytest

import bnlab
from bnlab.errors import InputError
from tests.nn import norms
from tests.nn.norms import nn, torch


def check(layer, **options):
    return bnlab.check(layer, budget=200, progress=False, **options)


@pytest.mark.parametrize(
    ("layer", "mode", "note"),
    [
        *(
            (nn.BatchNorm2d, mode, "")
            for mode in ("inference", "train", "running", "backward", "backward_eval")
        ),
        (nn.BatchNorm2d(7, affine=False), "inference", ""),
        (norms.FrozenFunctional, "inference", "every case had eps = 0.001"),
        (norms.WithAct(3), "inference", "bypassed: act"),
        (norms.Textbook, "inference", ""),
    ],
)
def test_a_right_layer_passes(layer, mode, note):
    before = copy.deepcopy(layer)
    report = check(layer, mode=mode, ranks=4)
    assert report.ok, report
    assert note in " ".join(report.notes)
    if not isinstance(layer, type):
        torch.testing.assert_close(layer.state_dict(), before.state_dict())
        assert layer.training


class NoMean(norms.Frozen):
    def forward(self, x):
        return x * (self.weight / self.std()).view(-1, 1, 1) + self.bias.view(-1, 1, 1)


@pytest.mark.parametrize(("layer", "cause"), [(norms.NoEps(3), "eps is missing"), (NoMean, "mean")])
def test_a_faulty_layer_gets_its_cause(layer, cause):
    assert cause in check(layer, ranks=4).causes[0]


@pytest.mark.parametrize(
    ("layer", "mode", "match"),
    [
        (nn.Linear, "inference", r"Can't build Linear\(5\)"),
        (nn.Sequential(nn.BatchNorm2d(3)), "inference", "bnlab.audit takes a whole model"),
        (norms.Frozen, "train", "is frozen"),
    ],
)
def test_what_is_no_layer_for_the_mode_is_refused(layer, mode, match):
    with pytest.raises(InputError, match=match):
        check(layer, mode=mode)
