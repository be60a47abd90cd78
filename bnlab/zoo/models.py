"""The two published models, in PyTorch."""

from bnlab.optional import require
from bnlab.zoo.cases import CASES, PublishedCase

require("torch", "Building the published models")

import torch  # noqa: E402
from torch import nn  # noqa: E402


def sofie_batchnorm2d() -> nn.Module:
    """BatchNorm2d(2) with fixed statistics."""
    return _filled(nn.BatchNorm2d(2), CASES["sofie_batchnorm2d"]).eval()


def marabou_linear_bn_linear() -> nn.Module:
    """Linear(2, 3), BatchNorm1d(3), Linear(3, 1)."""
    norm = _filled(nn.BatchNorm1d(3), CASES["marabou_linear_bn_linear"])
    return nn.Sequential(_summing(2, 3), norm, _summing(3, 1)).eval()


MODELS = {build.__name__: build for build in (sofie_batchnorm2d, marabou_linear_bn_linear)}


def _filled(norm: nn.Module, case: PublishedCase) -> nn.Module:
    names = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}
    norm.load_state_dict({key: torch.tensor(case.arguments[name]) for key, name in names.items()})
    return norm


def _summing(inputs: int, outputs: int) -> nn.Module:
    layer = nn.utils.skip_init(nn.Linear, inputs, outputs)  # leaves the caller's random state alone
    nn.init.ones_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
