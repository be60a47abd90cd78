"""The shape of one input of each network in `zoo.cnns`. Listing them needs no PyTorch."""

_IMAGENET = (3, 224, 224)
IMAGES: dict[str, tuple[int, ...]] = {
    "resnet18": _IMAGENET,
    "resnet50": _IMAGENET,
    "densenet121": _IMAGENET,
    "mobilenet_v2": _IMAGENET,
    "mobilenet_v3_small": _IMAGENET,
    "efficientnet_b0": _IMAGENET,
    "mnist_cnn": (1, 28, 28),
    "vgg11": (3, 32, 32),
    "resnext26": _IMAGENET,
    "m5": (1, 32000),
    "tcn": (12, 1000),
}
UNTUNED = ("vgg11", "resnext26", "m5", "tcn")  # kept apart, to show whether speed carries over
