"""The published cases, their PyTorch models (`zoo.models`) and export to ONNX (`zoo.export`)."""

from bnlab.zoo.cases import CASES, Case
from bnlab.zoo.data import data_path

__all__ = ["CASES", "Case", "data_path"]
