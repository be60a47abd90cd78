"""ONNX in: the checked loader, opset rules, and questions about a graph."""
