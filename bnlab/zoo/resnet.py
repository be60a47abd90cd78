"""ResNet-18 (He et al., 2015), with the names that timm's and torchvision's weights use."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from bnlab.errors import BackendError
from bnlab.optional import require

REPOSITORY = "timm/resnet18.a1_in1k"  # Ross Wightman's weights, Apache-2.0, trained on ImageNet-1k
PHOTO_CREDIT = "Photo: china.jpg by danielbuechele on Flickr, CC BY 2.0, as scikit-learn ships it; cropped."


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride != 1:
            self.downsample.extend(
                [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
            )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = torch.relu(self.bn1(self.conv1(x)))
        return torch.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class ResNet18(nn.Module):
    def __init__(self, classes: int = 1000, width: int = 64) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.layer1 = nn.Sequential(Block(width, width), Block(width, width))
        self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(n, 2 * n, 2), Block(2 * n, 2 * n)) for n in (width, 2 * width, 4 * width)
        )
        self.fc = nn.Linear(8 * width, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(torch.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean(dim=(2, 3)))


def pretrained() -> ResNet18:
    """The trained network, in eval mode. The first call downloads 47 MB from Hugging Face."""
    safetensors = require("safetensors.torch", "Pretrained ResNet-18")
    network = ResNet18()
    network.load_state_dict(safetensors.load_file(_download(REPOSITORY, "model.safetensors")))
    return network.eval()


def class_names() -> list[str]:
    """ImageNet's 1,000 classes. The weights come without them, so they are from another model's settings."""
    labels = json.loads(_download("microsoft/resnet-50", "config.json").read_bytes())["id2label"]
    return [labels[str(index)].partition(",")[0] for index in range(len(labels))]


def _download(repository: str, name: str) -> Path:
    hub = require("huggingface_hub", "Pretrained ResNet-18")
    try:
        return Path(hub.hf_hub_download(repository, name))
    except Exception as error:  # the hub's errors, and those of its HTTP client, share no base class
        raise BackendError(
            f"Can't download {repository} from Hugging Face ({type(error).__name__}). It needs a network "
            "connection once: connect, and try again."
        ) from error


def photo() -> Any:
    """A real photo, as (224, 224, 3) bytes. Show PHOTO_CREDIT with it."""
    datasets = require("sklearn.datasets", "The sample photo", "scikit-learn")
    image = require("PIL.Image", "The sample photo", "pillow").fromarray(
        datasets.load_sample_image("china.jpg")
    )
    return np.array(image.resize((224, 224), box=(0, 0, image.height, image.height)))
