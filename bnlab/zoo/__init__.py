"""The published cases, and their PyTorch models (`zoo.models`)."""

from bnlab.zoo.cases import CASES, PublishedCase
from bnlab.zoo.data import data_path

__all__ = ["CASES", "PublishedCase", "data_path"]
