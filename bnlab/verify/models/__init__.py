"""Checks of whole models: an ONNX file alone, on inputs, or against its PyTorch module."""
