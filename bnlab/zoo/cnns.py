"""Well-known CNNs, with seeded weights: the networks that `bnlab bench` times.

`build(name)` makes one.
"""

from collections.abc import Callable, Iterator, Sequence

from torch import nn

from bnlab.zoo.blocks import (
    DenseBlock,
    Residual,
    SqueezeExcite,
    bn_conv,
    bottleneck,
    conv_bn,
    head,
    inverted_residual,
    seeded,
)
from bnlab.zoo.images import IMAGES
from bnlab.zoo.resnet import ResNet18


def _blocks(inputs: int, stages: Sequence[tuple[int, ...]]) -> Iterator[tuple[int, ...]]:
    """From stages of (outputs, repeats, stride, ...), blocks of (inputs, outputs, stride, ...)."""
    for outputs, repeats, stride, *rest in stages:
        for index in range(repeats):
            yield inputs, outputs, 1 if index else stride, *rest
            inputs = outputs


def _resnet_stem() -> nn.Module:
    return nn.Sequential(conv_bn(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1))


def resnet50() -> nn.Module:
    """He et al., 2015."""
    stages = [(256, 3, 1), (512, 4, 2), (1024, 6, 2), (2048, 3, 2)]
    blocks = [bottleneck(i, o // 4, o, stride) for i, o, stride in _blocks(64, stages)]
    return nn.Sequential(_resnet_stem(), *blocks, head(2048))


def densenet121(growth: int = 32) -> nn.Module:
    """Huang et al., 2017."""
    layers, width = [_resnet_stem()], 64
    for count in (6, 12, 24, 16):
        if len(layers) > 1:
            layers += [bn_conv(width, width // 2), nn.AvgPool2d(2)]
            width //= 2
        widths = range(width, width + count * growth, growth)
        block = [nn.Sequential(bn_conv(n, 4 * growth), bn_conv(4 * growth, growth, 3)) for n in widths]
        layers.append(DenseBlock(block))
        width = widths.stop
    return nn.Sequential(*layers, nn.BatchNorm2d(width), nn.ReLU(), head(width))


def mobilenet_v2() -> nn.Module:
    """Sandler et al., 2018."""
    stages = [  # outputs, repeats, stride, expansion
        (16, 1, 1, 1),
        (24, 2, 2, 6),
        (32, 3, 2, 6),
        (64, 4, 2, 6),
        (96, 3, 1, 6),
        (160, 3, 2, 6),
        (320, 1, 1, 6),
    ]
    blocks = [inverted_residual(i, i * t, o, 3, stride, nn.ReLU6) for i, o, stride, t in _blocks(32, stages)]
    last = conv_bn(320, 1280, activation=nn.ReLU6)
    return nn.Sequential(conv_bn(3, 32, 3, 2, nn.ReLU6), *blocks, last, head(1280))


def mobilenet_v3_small() -> nn.Module:
    """Howard et al., 2019."""
    stages = [  # outputs, repeats, stride, kernel, the middle's width, the gate's width
        (16, 1, 2, 3, 16, 8),
        (24, 1, 2, 3, 72, 0),
        (24, 1, 1, 3, 88, 0),
        (40, 1, 2, 5, 96, 24),
        (40, 2, 1, 5, 240, 64),
        (48, 1, 1, 5, 120, 32),
        (48, 1, 1, 5, 144, 40),
        (96, 1, 2, 5, 288, 72),
        (96, 2, 1, 5, 576, 144),
    ]
    layers: list[nn.Module] = [conv_bn(3, 16, 3, 2, nn.Hardswish)]
    for inputs, outputs, stride, kernel, middle, squeezed in _blocks(16, stages):
        gate = [SqueezeExcite(middle, squeezed, nn.ReLU, nn.Hardsigmoid)] if squeezed else []
        activation = nn.ReLU if kernel == 3 else nn.Hardswish
        layers.append(inverted_residual(inputs, middle, outputs, kernel, stride, activation, *gate))
    last = conv_bn(96, 576, activation=nn.Hardswish)
    return nn.Sequential(*layers, last, head(576, 1024), nn.Hardswish(), nn.Linear(1024, 1000))


def efficientnet_b0() -> nn.Module:
    """Tan and Le, 2019."""
    stages = [  # outputs, repeats, stride, expansion, kernel
        (16, 1, 1, 1, 3),
        (24, 2, 2, 6, 3),
        (40, 2, 2, 6, 5),
        (80, 3, 2, 6, 3),
        (112, 3, 1, 6, 5),
        (192, 4, 2, 6, 5),
        (320, 1, 1, 6, 3),
    ]
    layers: list[nn.Module] = [conv_bn(3, 32, 3, 2, nn.SiLU)]
    for inputs, outputs, stride, expansion, kernel in _blocks(32, stages):
        gate = SqueezeExcite(middle := inputs * expansion, inputs // 4, nn.SiLU, nn.Sigmoid)
        layers.append(inverted_residual(inputs, middle, outputs, kernel, stride, nn.SiLU, gate))
    return nn.Sequential(*layers, conv_bn(320, 1280, activation=nn.SiLU), head(1280))


def mnist_cnn() -> nn.Module:
    """Two of Conv, BN, ReLU and MaxPool, then Linear."""
    convolutions = [conv_bn(1, 32, 3), nn.MaxPool2d(2), conv_bn(32, 64, 3), nn.MaxPool2d(2)]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(64 * 7 * 7, 10))


def vgg11() -> nn.Module:
    """The convolutions of Simonyan and Zisserman, 2014, with BN and a small head, as used on CIFAR."""
    layers: list[nn.Module] = []
    stages = [(64, 1, 2), (128, 1, 2), (256, 2, 2), (512, 2, 2), (512, 2, 2)]
    for inputs, outputs, stride in _blocks(3, stages):
        layers += [nn.MaxPool2d(2)] * (stride == 2 and bool(layers)) + [conv_bn(inputs, outputs, 3)]
    return nn.Sequential(*layers, head(512, 10))


def resnext26() -> nn.Module:
    """The grouped blocks of Xie et al., 2017 (32x4d), two a stage."""
    stages = [(256, 2, 1), (512, 2, 2), (1024, 2, 2), (2048, 2, 2)]
    blocks = [bottleneck(i, o // 2, o, stride, groups=32) for i, o, stride in _blocks(64, stages)]
    return nn.Sequential(_resnet_stem(), *blocks, head(2048))


def m5() -> nn.Module:
    """Dai et al., 2017: one dimension, for raw audio."""
    layers: list[nn.Module] = []
    for inputs, outputs, kernel, stride in (
        (1, 128, 80, 4),
        (128, 128, 3, 1),
        (128, 256, 3, 1),
        (256, 512, 3, 1),
    ):
        layers += [conv_bn(inputs, outputs, kernel, stride, rank=1), nn.MaxPool1d(4)]
    return nn.Sequential(*layers, head(512, 10, rank=1))


def tcn(width: int = 64) -> nn.Module:
    """One dimension, for 12-lead ECG: residual blocks whose dilation doubles."""
    layers: list[nn.Module] = [conv_bn(12, width, 7, rank=1)]
    for dilation in (1, 2, 4, 8, 16):
        pair = [conv_bn(width, width, 5, 1, then, dilation=dilation, rank=1) for then in (nn.ReLU, None)]
        layers += [Residual(*pair), nn.ReLU()]
    return nn.Sequential(*layers, head(width, 5, rank=1))


CNNS: dict[str, Callable[[], nn.Module]] = {"resnet18": ResNet18} | {
    define.__name__: define
    for define in (
        *(resnet50, densenet121, mobilenet_v2, mobilenet_v3_small, efficientnet_b0, mnist_cnn),
        *(vgg11, resnext26, m5, tcn),
    )
}


def build(name: str) -> nn.Module:
    """The network in eval mode. `IMAGES[name]` is the shape of one input."""
    return seeded(CNNS[name], IMAGES[name])
