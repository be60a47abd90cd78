"""A whole network's training step: stock PyTorch against the same network after `bnlab.nn.convert`."""

import copy
import itertools
from functools import partial

import torch
from torch import Tensor, nn

import bnlab.nn
from bnlab.bench.cases import BenchCase
from bnlab.bench.contest import Contest, TimedCall, random_tensor
from bnlab.zoo.resnet import ResNet18

_CLASSES = 10
_LEARNING_RATE = 1e-4  # small, so that the timed steps don't fit the batch and drive the gradients to zero


def small_cnn(widths: tuple[int, ...] = (3, 16, 16, 16, 16)) -> nn.Module:
    """Conv, BN and ReLU for each width. The convolutions are narrow, so BN is a large part of the work."""
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise(widths):
        layers += [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], _CLASSES))


def _step(network: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, labels: Tensor) -> list[Tensor]:
    """Returns the logits, then each parameter's gradient."""
    optimizer.zero_grad()
    with torch.enable_grad():
        logits = network(x)
        nn.functional.cross_entropy(logits, labels).backward()
    optimizer.step()
    return [logits.detach(), *(p.grad for p in network.parameters() if p.grad is not None)]


def contest(case: BenchCase, device: str) -> Contest:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        original = small_cnn() if case.work == "cnn_step" else ResNet18()
    generator = torch.Generator(device).manual_seed(0)
    x = random_tensor(case, device, generator)
    labels = torch.randint(_CLASSES, case.shape[:1], generator=generator, device=device)
    layout = torch.channels_last if case.layout == "nhwc" else torch.contiguous_format

    def step(convert: bool = False, dtype: torch.dtype = torch.float32) -> TimedCall:
        network = copy.deepcopy(original).to(device, dtype, memory_format=layout)  # type: ignore[call-overload]
        if convert:
            bnlab.nn.convert(network)
        optimizer = torch.optim.SGD(network.parameters(), _LEARNING_RATE, momentum=0.9)
        return partial(_step, network, optimizer, x.to(dtype), labels)

    entries = {"bnlab": lambda: step(convert=True), "torch": lambda: step()}
    return Contest(lambda: step(dtype=torch.float64)(), entries, gradients_from=1)
