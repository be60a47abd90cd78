"""The blocks that the zoo's CNNs share, and seeded weights for a network of them."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

Activation = Callable[[], nn.Module]


def conv_bn(
    inputs: int,
    outputs: int,
    kernel: int = 1,
    stride: int = 1,
    activation: Activation | None = nn.ReLU,
    *,
    groups: int = 1,
    dilation: int = 1,
    rank: int = 2,
) -> nn.Sequential:
    """Conv, BN and an activation. An odd kernel at stride 1 keeps the size."""
    conv, norm = (getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "BatchNorm"))
    padding = dilation * (kernel - 1) // 2
    layers = [conv(inputs, outputs, kernel, stride, padding, dilation, groups, bias=False), norm(outputs)]
    return nn.Sequential(*layers, *([activation()] if activation else []))


def bn_conv(inputs: int, outputs: int, kernel: int = 1) -> nn.Sequential:
    """BN, ReLU and then Conv, as in DenseNet."""
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), conv)


def head(inputs: int, classes: int = 1000, rank: int = 2) -> nn.Sequential:
    pool = getattr(nn, f"AdaptiveAvgPool{rank}d")
    return nn.Sequential(pool(1), nn.Flatten(), nn.Linear(inputs, classes))


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body = nn.Sequential(*layers)
        self.shortcut = shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


class DenseBlock(nn.ModuleList):
    """Each layer reads the block's input and the outputs of all the layers before it."""

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self:
            features.append(layer(x))
            x = torch.cat(features, 1)
        return x


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, squeezed: int, activation: Activation, gate: Activation) -> None:
        super().__init__()
        down, up = nn.Conv2d(channels, squeezed, 1), nn.Conv2d(squeezed, channels, 1)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), down, activation(), up, gate())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)


def bottleneck(inputs: int, middle: int, outputs: int, stride: int, groups: int = 1) -> nn.Module:
    """ResNet's 1x1, 3x3, 1x1. The 3x3 has the stride, as in the trained weights that people use (v1.5)."""
    same = inputs == outputs and stride == 1
    block = Residual(
        conv_bn(inputs, middle),
        conv_bn(middle, middle, 3, stride, groups=groups),
        conv_bn(middle, outputs, activation=None),
        shortcut=None if same else conv_bn(inputs, outputs, 1, stride, None),
    )
    return nn.Sequential(block, nn.ReLU())


def inverted_residual(
    inputs: int, middle: int, outputs: int, kernel: int, stride: int, activation: Activation, *gate: nn.Module
) -> nn.Module:
    """MobileNetV2's block: widen, filter each channel, narrow. Its successors add a `gate`."""
    layers = [
        *([conv_bn(inputs, middle, activation=activation)] if middle != inputs else []),
        conv_bn(middle, middle, kernel, stride, activation, groups=middle),
        *gate,
        conv_bn(middle, outputs, activation=None),
    ]
    return Residual(*layers) if inputs == outputs and stride == 1 else nn.Sequential(*layers)


def seeded(build: Callable[[], nn.Module], image: Sequence[int]) -> nn.Module:
    """`build()` in eval mode, with the same weights in every process, for normal values of shape `image`.

    Each BN's variance is near its input's mean square, so that activations neither vanish nor overflow.
    """

    def calibrate(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # A power of two, so that the last bits of this pass, which vary by machine, don't reach the weights.
        square = 2.0 ** round(math.log2(inputs[0].square().mean()))
        state = norm.state_dict()
        state["running_var"].uniform_(0.7, 1.4).mul_(square)
        state["running_mean"].uniform_(-0.3, 0.3).mul_(math.sqrt(square))
        state["weight"].uniform_(0.6, 1.2)
        state["bias"].uniform_(-0.3, 0.3)

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        network = build().eval()
        norms = [layer for layer in network.modules() if hasattr(layer, "running_var")]
        hooks = [norm.register_forward_pre_hook(calibrate) for norm in norms]
        network(torch.randn(1, *image))
    for hook in hooks:
        hook.remove()
    return network
