"""The published cases, their PyTorch models (`zoo.models`), and well-known CNNs (`zoo.cnns`)."""

from bnlab.zoo.cases import CASES, PublishedCase
from bnlab.zoo.data import data_path

__all__ = ["CASES", "PublishedCase", "data_path"]
